"""Index notation on sparse tensors, against SciPy, PyTorch, MKL and Numba."""

from functools import partial

import numpy as np
import scipy.sparse

import tilery
from benchmarks.bench import BRIEF
from benchmarks.results import COST
from benchmarks.sections import sparse_peers
from benchmarks.sections.sparse_inputs import banded, matrices, tensors
from tilery import sparse

RANK = 32  # of the dense factors in SDDMM and MTTKRP
MAX_PRODUCTS = 4e8  # in one SpGEMM, beyond which the result does not fit a small machine
SUM, PRODUCT = "C(i,j) = A(i,j) + B(i,j)", "C(i,j) = A(i,k) * B(k,j)"
_rng = np.random.default_rng(0)


def _compiled(bench, text, **formats):
    return tilery.compile(text, formats=formats, dtype=bench.options.sparse_dtype)


def _random(bench, *shape):
    return _rng.random(shape, bench.options.sparse_dtype)


def _nbytes(*matrices):
    return sum(each.data.nbytes + each.indices.nbytes + each.indptr.nbytes for each in matrices)


def fingerprint(result):
    """A result of any library times a fixed vector, which takes no second copy of a large one."""
    if isinstance(result, sparse.Tensor):
        result = result.to_scipy()
    elif getattr(result, "is_sparse_csr", False):
        arrays = (each.numpy() for each in (result.values(), result.col_indices(), result.crow_indices()))
        result = scipy.sparse.csr_array(tuple(arrays), shape=result.shape)
    elif not scipy.sparse.issparse(result):
        result = np.asarray(result)
    if result.ndim == 1:
        return result
    return result @ np.random.default_rng(1).random(result.shape[1], result.dtype)


def _race(bench, work, ours, *peer_groups, view=fingerprint, **options):
    tolerance = 1000 * np.finfo(bench.options.sparse_dtype).eps
    bench.race(work, ours, *peer_groups, view=view, tolerance=tolerance, effort=BRIEF, **options)


def _times_dense(bench, work, text, *columns):
    kernel, torch = _compiled(bench, text, A="csr"), bench.optional("torch")
    if not sparse_peers.MKL_PATHS:
        bench.skip("MKL", "not installed")
    for kind, name, a in matrices(bench):
        x = _random(bench, a.shape[1], *columns)
        peers = {"SciPy": partial(a.__matmul__, x)}
        if torch:
            peers["PyTorch"] = partial(torch.matmul, sparse_peers.to_torch(torch, a), torch.from_numpy(x))
        mkl = {"MKL": sparse_peers.mkl_product(a, x)} if sparse_peers.MKL_PATHS else {}
        ours = {kind: partial(kernel, A=sparse.asarray(a), X=x)}
        _race(bench, work, ours, peers, mkl, input=name, bytes=_nbytes(a) + sum(a.shape) * x[0].nbytes)


def spmv(bench):
    _times_dense(bench, "SpMV", "Y(i) = A(i,j) * X(j)")


def spmm32(bench):
    _times_dense(bench, "SpMM, 32 columns", "Y(i,k) = A(i,j) * X(j,k)", 32)


def spmm128(bench):
    _times_dense(bench, "SpMM, 128 columns", "Y(i,k) = A(i,j) * X(j,k)", 128)


def _race_on_two(bench, work, kernel, peer, kind, name, a, b):
    call = partial(kernel, A=sparse.asarray(a), B=sparse.asarray(b))
    traffic = _nbytes(a, b, call().to_scipy())
    _race(bench, work, {kind: call}, {"SciPy": partial(peer, a, b)}, input=name, bytes=traffic)


def spgemm(bench):
    """The power-law matrix has a tenth of the entries, since its square has eight times as many."""
    kernel = _compiled(bench, PRODUCT, A="csr", B="csr", C="csr")

    def sorted_product(a, b):
        product = a @ b
        product.sort_indices()
        return product

    for kind, name, a in matrices(bench, power_law_entries=bench.options.entries // 10):
        b = a if a.shape[0] == a.shape[1] else a.T.tocsr()
        if np.diff(b.indptr)[a.indices].sum() > MAX_PRODUCTS:
            bench.skip(name, "its product is too large")
        else:
            _race_on_two(bench, "SpGEMM, sorted", kernel, sorted_product, kind, name, a, b)


def add(bench):
    kernel = _compiled(bench, SUM, A="csr", B="csr", C="csr")
    for kind, name, a in matrices(bench):
        # The transpose has the very same pattern if the matrix is symmetric. Shifted rows never do.
        others = {"shifted": a[np.roll(np.arange(a.shape[0]), 1)]}
        if a.shape[0] == a.shape[1]:
            others["transposed"] = a.T.tocsr()
        for other, b in others.items():
            _race_on_two(bench, "addition", kernel, type(a).__add__, kind, f"{name} + {other}", a, b)


def sddmm(bench):
    torch = bench.require("torch")
    kernel = _compiled(bench, "C(i,j) = A(i,j) * U(i,k) * V(j,k)", A="csr", C="csr")
    for kind, name, matrix in matrices(bench):
        a = matrix.copy()
        a.data[:] = 1  # sampled_addmm uses only the pattern
        u, v = (_random(bench, extent, RANK) for extent in a.shape)
        operands = sparse_peers.to_torch(torch, a), torch.from_numpy(u), torch.from_numpy(v).T
        peers = {"PyTorch": partial(torch.sparse.sampled_addmm, *operands, beta=0)}
        ours = {kind: partial(kernel, A=sparse.asarray(a), U=u, V=v)}
        _race(bench, "SDDMM", ours, peers, input=name, bytes=_nbytes(a, a) + u.nbytes + v.nbytes)


def mttkrp(bench):
    peer = sparse_peers.numba_mttkrp(bench.require("numba"))
    kernel = _compiled(bench, "A(i,r) = B(i,k,l) * C(k,r) * D(l,r)", B="csf")
    for kind, name, b in tensors(bench):
        c, d = (_random(bench, extent, RANK) for extent in b.shape[1:])
        arrays = b.crd[0], b.pos[1], b.crd[1], b.pos[2], b.crd[2], b.values, c, d
        traffic = sum(each.nbytes for each in arrays) + b.shape[0] * c[0].nbytes
        ours, peers = {kind: partial(kernel, B=b, C=c, D=d)}, {"Numba": partial(peer, b.shape[0], *arrays)}
        _race(bench, "MTTKRP", ours, peers, input=name, bytes=traffic)


def scaling(bench):
    """Time follows the entries, and not the shape."""
    entries, dtype = bench.options.entries, bench.options.sparse_dtype
    references = {
        SUM: lambda a: a + a,
        "C(i,j) = A(i,j) + B(j,i)": lambda a: a + a.T,
        PRODUCT: lambda a: a @ a,
    }
    small, large, tenth = banded(entries // 10, dtype), banded(entries, dtype), "a tenth of the entries"
    for text, reference in references.items():
        kernel = _compiled(bench, text, A="csr", B="csr", C="csr")
        ours, peer = (partial(kernel, *[sparse.asarray(each)] * 2) for each in (large, small))
        expected = {"banded": fingerprint(reference(large)), tenth: fingerprint(reference(small))}
        _race(bench, f"`{text}`", {"banded": ours}, {tenth: peer}, expected=expected, unit=COST)

    # A 3 x 3 matrix, spread out.
    a, stride = np.diag(np.array([1, 2, 3], dtype))[::-1], 4 * 10**8
    spread = sparse.from_coords(np.array(a.nonzero()) * stride, a[a != 0], (10**9, 10**9), "dcsr")

    def gathered(result):
        entries = result.to_scipy().tocoo()
        return scipy.sparse.coo_array((entries.data, np.array(entries.coords) // stride), a.shape).toarray()

    for text, reference in references.items():
        kernel = _compiled(bench, text, A="dcsr", B="dcsr", C="dcsr")
        ours = {"DCSR of 10^9 x 10^9 with 3 entries": partial(kernel, spread, spread)}
        _race(bench, f"`{text}`", ours, expected=reference(a), view=gathered)


SECTIONS = spmv, spmm32, spmm128, spgemm, add, sddmm, mttkrp, scaling
