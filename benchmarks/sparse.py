"""Index notation against SciPy, PyTorch, MKL and Numba. Each figure is the peer's time over ours.

python benchmarks/sparse.py [WORK ...] [--data FOLDER] [--only NAME ...] [--entries N] [--dtype float32]

FOLDER holds real inputs: Matrix Market files in `matrices`, and FROSTT ones in `tns`.
"""

import argparse
import ctypes
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import scipy.sparse
import timing
from timing import race

import tilery
from tilery import sparse

RANK = 32  # of the dense factors in SDDMM and MTTKRP
MAX_PRODUCTS = 4e8  # in one SpGEMM, beyond which the result does not fit a small machine
rng = np.random.default_rng(0)


# Inputs


def banded(entries, width=11):
    n = entries // width
    offsets = range(-(width // 2), width // 2 + 1)
    return scipy.sparse.diags_array([rng.random(n - abs(k)) for k in offsets], offsets=offsets, format="csr")


def power_law_indices(extent, count):
    """The index of rank r is drawn with a probability that falls as 1 / sqrt(r)."""
    return rng.permutation(extent)[(extent * rng.random(count) ** 2).astype(np.int64)].astype(np.int32)


def power_law(entries):
    n = entries // 8
    coords = power_law_indices(n, entries), power_law_indices(n, entries)
    return scipy.sparse.coo_array((rng.random(entries), coords), shape=(n, n)).tocsr()


def matrices(options):
    makers = {
        path.name.split(".")[0]: lambda path=path: sparse.read(path, format="csr").to_scipy()
        for path in (sorted((options.data / "matrices").glob("*.mtx*")) if options.data else ())
    }
    makers |= {"banded": lambda: banded(options.entries), "power-law": lambda: power_law(options.entries)}
    for name, make in makers.items():
        if not options.only or name in options.only:
            matrix = make()
            values = matrix.data.real.astype(options.dtype)
            indices = (each.astype(np.int32) for each in (matrix.indices, matrix.indptr))
            yield name, scipy.sparse.csr_array((values, *indices), shape=matrix.shape)


def tensors(options):
    for path in sorted((options.data / "tns").glob("*.tns.gz")) if options.data else ():
        yield path.name.split(".")[0], sparse.read(path, format="csf").astype(options.dtype)
    shape = (20_000, 2_000, 30_000)
    coords = np.array([power_law_indices(extent, options.entries) for extent in shape])
    yield "power-law", sparse.from_coords(coords, rng.random(options.entries, options.dtype), shape, "csf")


# Peers


def is_installed(module):
    return importlib.util.find_spec(module) is not None


def to_torch(matrix):
    import torch

    warnings.filterwarnings("ignore", "Sparse (CSR|invariant)")
    arrays = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(*arrays, size=matrix.shape)


MKL_PATHS = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.*"))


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

    return product


def numba_mttkrp():
    import numba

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


# Work. Each yields a name for the input, and the functions that race on it.


def compiled(text, options, **formats):
    return tilery.compile(text, formats=formats, dtype=options.dtype, target="cpu")


def dense_products(options, text, *columns):
    kernel = compiled(text, options, A="csr")
    for name, matrix in matrices(options):
        A, X = sparse.asarray(matrix), rng.random((matrix.shape[1], *columns), options.dtype)
        contenders = {"ours": lambda A=A, X=X: kernel(A=A, X=X), "SciPy": lambda A=matrix, X=X: A @ X}
        if is_installed("torch"):
            import torch

            contenders["PyTorch"] = functools.partial(torch.matmul, to_torch(matrix), torch.from_numpy(X))
        if MKL_PATHS:
            # MKL writes to a result that exists, so against it we do too.
            out = kernel(A=A, X=X)
            contenders["ours, out="] = lambda A=A, X=X, out=out: kernel(A=A, X=X, out=out)
            contenders["MKL"] = mkl_product(matrix, X)
        yield name, contenders


def spgemm(options):
    kernel = compiled("C(i,j) = A(i,k) * B(k,j)", options, A="csr", B="csr", C="csr")

    def sorted_product(a, b):
        product = a @ b
        product.sort_indices()
        return product

    for name, a in matrices(options):
        b = a if a.shape[0] == a.shape[1] else a.T.tocsr()
        if np.diff(b.indptr)[a.indices].sum() > MAX_PRODUCTS:
            print(f"{name}: skipped, since the product is too large")
            continue
        A, B = sparse.asarray(a), sparse.asarray(b)
        yield (
            name,
            {"ours": lambda A=A, B=B: kernel(A=A, B=B), "SciPy": lambda a=a, b=b: sorted_product(a, b)},
        )


def addition(options):
    kernel = compiled("C(i,j) = A(i,j) + B(i,j)", options, A="csr", B="csr", C="csr")
    for name, a in matrices(options):
        # The transpose has the very same pattern if the matrix is symmetric. Shifted rows never do.
        others = {"shifted": a[np.roll(np.arange(a.shape[0]), 1)]}
        if a.shape[0] == a.shape[1]:
            others["transposed"] = a.T.tocsr()
        for kind, b in others.items():
            A, B = sparse.asarray(a), sparse.asarray(b)
            yield (
                f"{name} + {kind}",
                {"ours": lambda A=A, B=B: kernel(A=A, B=B), "SciPy": lambda a=a, b=b: a + b},
            )


def sddmm(options):
    if not is_installed("torch"):
        return
    import torch

    kernel = compiled("C(i,j) = A(i,j) * U(i,k) * V(j,k)", options, A="csr", C="csr")
    for name, matrix in matrices(options):
        matrix.data[:] = 1  # sampled_addmm uses only the pattern
        A, pattern = sparse.asarray(matrix), to_torch(matrix)
        U, V = (rng.random((extent, RANK), options.dtype) for extent in matrix.shape)
        factors = torch.from_numpy(U), torch.from_numpy(V).T
        yield (
            name,
            {
                "ours": lambda A=A, U=U, V=V: kernel(A=A, U=U, V=V),
                "PyTorch": lambda A=pattern, factors=factors: torch.sparse.sampled_addmm(A, *factors, beta=0),
            },
        )


def mttkrp(options):
    if not is_installed("numba"):
        return
    kernel, peer = compiled("A(i,r) = B(i,k,l) * C(k,r) * D(l,r)", options, B="csf"), numba_mttkrp()
    for name, B in tensors(options):
        C, D = (rng.random((extent, RANK), options.dtype) for extent in B.shape[1:])
        arguments = (B.shape[0], B.crd[0], B.pos[1], B.crd[1], B.pos[2], B.crd[2], B.values, C, D)
        yield (
            name,
            {
                "ours": lambda B=B, C=C, D=D: kernel(B=B, C=C, D=D),
                "Numba": lambda each=arguments: peer(*each),
            },
        )


RACES = {
    "spmv": lambda options: dense_products(options, "Y(i) = A(i,j) * X(j)"),
    "spmm32": lambda options: dense_products(options, "Y(i,k) = A(i,j) * X(j,k)", 32),
    "spmm128": lambda options: dense_products(options, "Y(i,k) = A(i,j) * X(j,k)", 128),
    "spgemm": spgemm,
    "add": addition,
    "sddmm": sddmm,
    "mttkrp": mttkrp,
}


def fingerprint(result):
    """A result of any library times a fixed vector, which takes no second copy of a large one."""
    if isinstance(result, sparse.Tensor):
        result = result.to_scipy()
    elif hasattr(result, "crow_indices") and result.is_sparse_csr:
        arrays = (each.numpy() for each in (result.values(), result.col_indices(), result.crow_indices()))
        result = scipy.sparse.csr_array(tuple(arrays), shape=result.shape)
    elif not scipy.sparse.issparse(result):
        result = np.asarray(result)
    return (
        result
        if result.ndim == 1
        else result @ np.random.default_rng(1).random(result.shape[1], result.dtype)
    )


def run_races(work, options):
    ratios = defaultdict(list)
    for name, contenders in RACES[work](options):
        want = fingerprint(contenders["ours"]())
        for function in contenders.values():
            tolerance = 1000 * np.finfo(want.dtype).eps * np.abs(want).max()
            np.testing.assert_allclose(fingerprint(function()), want, rtol=0, atol=tolerance)
        times = race(contenders)
        ours, in_place, mkl = times.pop("ours"), times.pop("ours, out=", None), times.pop("MKL", None)
        found = {" or ".join(times): min(times.values()) / ours}
        if mkl:
            found |= {"MKL": mkl / ours, "MKL with out=": mkl / in_place}
        for peer, ratio in found.items():
            ratios[peer].append(ratio)
        print(
            f"{work:8}{name:28}{ours * 1e3:10.3f} ms",
            *(f"{ratio:6.2f} of {peer}" for peer, ratio in found.items()),
            flush=True,
        )
    means = (f"{statistics.geometric_mean(each):6.2f} of {peer}" for peer, each in ratios.items())
    print(f"{work:8}{'geometric mean':41}", *means, flush=True)


def scaling(options):
    kernels = {
        text: compiled(text, options, A="csr", B="csr", C="csr")
        for text in ("C(i,j) = A(i,j) + B(i,j)", "C(i,j) = A(i,j) + B(j,i)", "C(i,j) = A(i,k) * B(k,j)")
    }
    small, large = (sparse.asarray(banded(options.entries // part).astype(options.dtype)) for part in (10, 1))
    for text, kernel in kernels.items():
        times = race({A: lambda A=A, kernel=kernel: kernel(A, A) for A in (small, large)})
        print(f"{text:28} ten times the entries take {times[large] / times[small]:.1f} times as long")
    values = np.ones(3, options.dtype)
    A, B = (
        sparse.from_coords(rng.integers(10**9, size=(2, 3)), values, (10**9, 10**9), "dcsr") for _ in "AB"
    )
    for text in kernels:
        kernel = compiled(text, options, A="dcsr", B="dcsr", C="dcsr")
        (seconds,) = race({text: functools.partial(kernel, A, B)}).values()
        print(f"{text:28} on 10^9 x 10^9 with 3 entries: {seconds * 1e6:.0f} us")


def compile_times(options):
    terms = [f"{name}(i,j)" for name in "ABDEFGHK"]
    for text, formats in {
        "y(i) = A(i,j) * x(j)": {"A": "csr"},
        "Y(i,k) = A(i,j) * X(j,k)": {"A": "csr"},
        "C(i,j) = A(i,k) * B(k,j)": dict.fromkeys("ABC", "csr"),
        "C(i,j) = A(i,j) + B(j,i)": dict.fromkeys("ABC", "csr"),
        "A(i,r) = B(i,k,l) * C(k,r) * D(l,r)": {"B": "csf"},
        f"C(i,j) = {' + '.join(terms)}": dict.fromkeys("ABCDEFGHK", "dcsr"),
        f"C(i,j) = {' + '.join(reversed(terms))}": dict(
            zip("ABCDEFGHK", ["csr", "csc", "coo"] * 3, strict=True)
        ),
    }.items():
        program = (
            "import time, numpy, tilery; start = time.perf_counter(); "
            f"tilery.compile({text!r}, formats={formats}, target='cpu'); print(time.perf_counter() - start)"
        )
        environment = os.environ | {"TILERY_DISABLE_CACHE": "1"}
        seconds = float(subprocess.check_output([sys.executable, "-c", program], env=environment))
        print(
            f"{seconds:5.2f} s in a new process: {text}  ({', '.join(sorted(set(formats.values())))})",
            flush=True,
        )


def main():
    others = {"scaling": scaling, "compile": compile_times}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", nargs="*", help=f"of {', '.join([*RACES, *others])}; all by default")
    parser.add_argument("--data", type=Path, help="without it, only generated inputs are used")
    parser.add_argument("--only", nargs="+", help="names of matrices")
    parser.add_argument("--entries", type=int, default=10**7, help="of each generated input")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS, help="of each race")
    options = parser.parse_args()
    timing.ROUNDS = options.rounds
    if unknown := set(options.work) - {*RACES, *others}:
        parser.error(f"unknown work: {', '.join(unknown)}")
    for peer, is_there in {
        "PyTorch": is_installed("torch"),
        "Numba": is_installed("numba"),
        "MKL": MKL_PATHS,
    }.items():
        if not is_there:
            print(f"{peer} is not installed, and is skipped")
    for work in options.work or [*RACES, *others]:
        others[work](options) if work in others else run_races(work, options)


if __name__ == "__main__":
    main()
