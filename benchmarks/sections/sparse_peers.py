"""The sparse peers that take more than a call: PyTorch's tensors, MKL called directly, and a Numba loop."""

import ctypes
import os
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np

MKL_PATHS = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.*"))


def to_torch(torch, matrix):
    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, size=matrix.shape)


class MklDescription(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("type", "mode", "diag"))


def mkl_product(matrix, dense):
    """A function that gives `matrix @ dense`, after MKL has inspected the matrix."""
    # With Intel's OpenMP beside PyTorch's, MKL's threads shared one core, and each call took 8 ms.
    os.environ.setdefault("MKL_THREADING_LAYER", "GNU")
    ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
    mkl = ctypes.CDLL(str(MKL_PATHS[0]))
    letter, number = ("d", ctypes.c_double) if matrix.dtype == np.float64 else ("s", ctypes.c_float)
    plain, row_major, general, calls = 10, 101, MklDescription(20, 0, 0), 1000

    def address(array):
        return ctypes.c_void_p(array.ctypes.data)

    handle, arrays = ctypes.c_void_p(), (matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data)
    create = getattr(mkl, f"mkl_sparse_{letter}_create_csr")
    assert create(ctypes.byref(handle), 0, *matrix.shape, *map(address, arrays)) == 0
    out = np.empty((matrix.shape[0], *dense.shape[1:]), matrix.dtype)
    if dense.ndim == 1:
        mkl.mkl_sparse_set_mv_hint(handle, plain, general, calls)
        function, rest = "mv", (address(dense), number(0), address(out))
    else:
        width = dense.shape[1]
        mkl.mkl_sparse_set_mm_hint(handle, plain, general, row_major, width, calls)
        function, rest = "mm", (row_major, address(dense), width, width, number(0), address(out), width)
    mkl.mkl_sparse_optimize(handle)
    multiply, arguments = (
        getattr(mkl, f"mkl_sparse_{letter}_{function}"),
        (plain, number(1), handle, general, *rest),
    )

    def product():
        multiply(*arguments)
        return out

    weakref.finalize(product, mkl.mkl_sparse_destroy, handle)
    return product


def numba_mttkrp(numba):
    @numba.njit(parallel=True, fastmath=True)
    def mttkrp(rows, crd0, pos1, crd1, pos2, crd2, values, C, D):
        out = np.zeros((rows, C.shape[1]), values.dtype)
        for slice_ in numba.prange(len(crd0)):
            row, fiber_sum = out[crd0[slice_]], np.empty(C.shape[1], values.dtype)
            for fiber in range(pos1[slice_], pos1[slice_ + 1]):
                fiber_sum[:] = 0
                for entry in range(pos2[fiber], pos2[fiber + 1]):
                    value, factor = values[entry], D[crd2[entry]]
                    for r in range(len(fiber_sum)):
                        fiber_sum[r] += value * factor[r]
                factor = C[crd1[fiber]]
                for r in range(len(fiber_sum)):
                    row[r] += fiber_sum[r] * factor[r]
        return out

    return mttkrp
