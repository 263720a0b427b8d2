import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilery
from support.sparse_layouts import checked_dense, random_array
from tilery import ArgumentError, sparse


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("ij,jk->ik", [(3, 4), (4, 2)]),
        (" ij , jk ", [(3, 4), (4, 2)]),
        ("ba", [(3, 4)]),
        ("aB,B", [(3, 4), (4,)]),
        ("aB", [(3, 4)]),
        ("ii", [(3, 3)]),
        ("ii->i", [(3, 3)]),
        ("i,i", [(4,), (4,)]),
        ("i,j", [(4,), (2,)]),
        ("ij->", [(3, 4)]),
        (",ij", [(), (3, 4)]),
        ("ij,k,l->j", [(3, 4), (2,), (5,)]),
        ("...ij,...jk", [(2, 3, 4), (4, 2)]),
        ("i...,i...->...", [(3, 2, 1), (3, 1, 4)]),
        ("i...i", [(3, 2, 3)]),
        ("ij,ij->ij", [(1, 4), (3, 4)]),
        ("i,i", [(1,), (5,)]),
        ("ij,jk", [(3, 0), (0, 2)]),
    ],
)
def test_it_matches_numpy(target, rng, subscripts, shapes):
    arrays = [random_array(rng, shape, 0.7) for shape in shapes]
    got = tilery.einsum(subscripts, sparse.asarray(arrays[0], "csf"), *arrays[1:])
    assert_array_equal(got, np.einsum(subscripts, *arrays), strict=True)


def test_numbers_formats_and_out(rng):
    a = random_array(rng, (3, 4), dtype="float32")
    for options in ({"format": "csc"}, {"formats": {"out": "csc", "A": "csr"}}):
        got = tilery.einsum("ij,->ij", a, 2.0, **options)
        assert got.format == "csc"
        assert_array_equal(checked_dense(got), 2 * a, strict=True)
    out = np.empty(4, np.float32)
    assert tilery.einsum("ij->j", sparse.asarray(a, "csr"), out=out) is out
    assert_array_equal(out, a.sum(0))


@pytest.mark.parametrize(
    "subscripts, message",
    [
        ("ij,jk", "2 terms, but 1"),
        ("i", "has 2 axes"),
        ("i1", "column 2"),
        ("i..j", "at most one"),
        ("ij->ii", "repeats 'i'"),
        ("ij->k", "unknown index 'k'"),
        ("ij->i->j", "must be letters"),
        ("i...->i", "needs '...'"),
        ("ii", "extent 2 .* but 1"),
    ],
)
def test_mistakes_are_named(subscripts, message):
    with pytest.raises(ArgumentError, match=message):
        tilery.einsum(subscripts, np.ones((2, 1)))
