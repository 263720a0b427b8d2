"""Files from other projects, which are kept beside the repository and not in it."""

from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from tilery import FormatError, sparse

DATA = Path(__file__).resolve().parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")

VECTORS = [f"fmm_vector_{kind}.mtx" for kind in ("array", "coordinate", "coordinate_dupes")]


def files(*patterns):
    paths = sorted(path for pattern in patterns for path in DATA.glob(pattern))
    return pytest.mark.parametrize("path", paths, ids=[path.name for path in paths])


@files("format/*.mtx", "matrices/*.gz")
def test_valid_matrix_market_files(path):
    tensor = sparse.read(path)
    if path.name in VECTORS:
        assert tensor.to_dense().tolist() == [101, 202, 0, 404]
        return
    expected = scipy.io.mmread(path.with_name(path.name.replace("_jumbled", "")))
    if not sp.issparse(expected):
        np.testing.assert_array_equal(tensor.to_dense(), expected, strict=True)
        return
    ours, theirs = tensor.to_scipy(), expected.tocsr()
    assert ours.shape == theirs.shape
    for field in ("indptr", "indices", "data"):
        np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field), strict=True)


@files("format/invalid/*", "tns/*zeroidx*")
def test_invalid_files(path):
    with pytest.raises(FormatError, match=rf"{path.name}, line \d+: "):
        sparse.read(path)


@files("tns/*small.tns", "tns/*4.tns", "tns/*.gz", "tns/taco*")
def test_valid_frostt_files(path):
    table = np.loadtxt(path)
    table = table[np.lexsort(table.T[-2::-1])]
    tensor = sparse.read(path)
    assert tensor.shape == tuple(table.max(axis=0)[:-1])
    np.testing.assert_array_equal(np.vstack([tensor.coords + 1, tensor.values]).T, table)
