import pytest

from examples.hopper import cluster_sum, exchange_rows
from support.arrays import assert_same, normal, small

pytestmark = pytest.mark.parametrize("target", ["interpreter", "cuda-sim -arch=sm_90a"], indirect=True)


@pytest.mark.parametrize("rows, columns, threads", [(2, 4, 32), (6, 300, 128)])
def test_blocks_exchange_rows(target, rng, rows, columns, threads):
    a = normal(rng, (rows, columns), "float32")
    kernel = exchange_rows.exchange_rows(rows, columns, threads)
    assert_same(kernel(a), exchange_rows.reference(a))
    assert kernel.definitions[0].options.cluster_dim == (2, 1, 1)


@pytest.mark.parametrize("rows, columns, blocks, threads", [(1, 5, 2, 32), (3, 1001, 8, 64)])
def test_a_cluster_sums_a_row(target, rng, rows, columns, blocks, threads):
    a = small(rng, (rows, columns))
    assert_same(cluster_sum.cluster_sum(rows, columns, blocks, threads)(a), cluster_sum.reference(a))
