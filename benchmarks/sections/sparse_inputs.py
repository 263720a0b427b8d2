"""Real and generated sparse inputs. Each comes with its kind, which is a table's column, and its name."""

import functools

import numpy as np
import scipy.sparse

from tilery import sparse

REAL = "real"


def matrices(bench, power_law_entries=None):
    """SciPy's CSR arrays, with int32 indices."""
    options = bench.options
    for name, path in _files(bench, "real matrices", "matrices", "*.mtx*"):
        yield REAL, name, _converted(sparse.read(path, format="csr").to_scipy(), options.sparse_dtype)
    yield "banded", "banded", banded(options.entries, options.sparse_dtype)
    yield "power-law", "power-law", power_law(power_law_entries or options.entries, options.sparse_dtype)


def tensors(bench):
    """Of three axes, in CSF."""
    entries, dtype = bench.options.entries, bench.options.sparse_dtype
    for name, path in _files(bench, "real tensors", "tns", "*.tns.gz"):
        yield REAL, name, sparse.read(path, format="csf").astype(dtype)
    rng, shape = np.random.default_rng(0), (20_000, 2_000, 30_000)
    coords = np.array([_power_law_indices(rng, extent, entries) for extent in shape])
    yield "power-law", "power-law", sparse.from_coords(coords, rng.random(entries, dtype), shape, "csf")


@functools.cache
def banded(entries, dtype, width=11):
    rng, offsets = np.random.default_rng(0), range(-(width // 2), width // 2 + 1)
    diagonals = [rng.random(entries // width - abs(offset)) for offset in offsets]
    return _converted(scipy.sparse.diags_array(diagonals, offsets=offsets, format="csr"), dtype)


@functools.cache
def power_law(entries, dtype):
    rng, n = np.random.default_rng(0), entries // 8
    coords = _power_law_indices(rng, n, entries), _power_law_indices(rng, n, entries)
    return _converted(scipy.sparse.coo_array((rng.random(entries), coords), shape=(n, n)).tocsr(), dtype)


def _power_law_indices(rng, extent, count):
    """The index of rank r is drawn with a probability that falls as 1 / sqrt(r)."""
    return rng.permutation(extent)[(extent * rng.random(count) ** 2).astype(np.int64)].astype(np.int32)


def _converted(matrix, dtype):
    indices = (each.astype(np.int32) for each in (matrix.indices, matrix.indptr))
    return scipy.sparse.csr_array((matrix.data.real.astype(dtype), *indices), shape=matrix.shape)


def _files(bench, what, folder, pattern):
    data = bench.options.data
    paths = sorted((data / folder).glob(pattern)) if data else []
    if not paths:
        bench.skip(what, f"--data has no {folder}/{pattern}" if data else "--data was not given")
    return [(path.name.split(".")[0], path) for path in paths]
