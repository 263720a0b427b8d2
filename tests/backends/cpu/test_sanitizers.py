"""A few kernels under each sanitiser, and proof that it bites. `pytest --sanitize` runs any test that way."""

import numpy as np
import pytest

import tilery
from support.sanitizers import sanitizing
from tilery import sparse

RACY = """
@T.prim_func
def main(A: T.Tensor((4096,), "int32"), P: T.Tensor((4096,), "int32")):
    with T.Kernel(4096, threads=1) as b:
        for k in T.serial(4096):
            A[P[k]] += b
"""


@pytest.mark.parametrize("what", ["address", "thread"])
def test_a_scheduled_product_and_a_sparse_one_run_clean(what, rng):
    a, b = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((37, 19), (19, 45)))
    with sanitizing(what), tilery.Target("cpu"):
        dense = tilery.compile("C(i,j) = A(i,k) * B(k,j)")(A=a, B=b)
        product = tilery.compile("C(i,j) = A(i,k) * B(k,j)", formats=dict.fromkeys("ABC", "csr"))
        compressed = product(A=sparse.asarray(a, "csr"), B=sparse.asarray(b, "csr"))
    np.testing.assert_array_equal(dense, a @ b)
    np.testing.assert_array_equal(compressed.to_dense(), a @ b)


def test_a_race_between_blocks_is_seen():
    with sanitizing("thread"), pytest.raises(AssertionError, match="data race"):
        tilery.compile(tilery.from_source(RACY), target="cpu")(*np.zeros((2, 4096), np.int32))
