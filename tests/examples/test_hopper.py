import pytest

from examples.hopper import cluster_sum, exchange_rows, multicast_matmul, specialized_matmul
from support.arrays import assert_same, normal, small

HOPPERS = ["interpreter", "cuda-sim -arch=sm_90a"]


@pytest.mark.parametrize("target", HOPPERS, indirect=True)
@pytest.mark.parametrize("rows, columns, threads", [(2, 4, 32), (6, 300, 128)])
def test_blocks_exchange_rows(target, rng, rows, columns, threads):
    a = normal(rng, (rows, columns), "float32")
    kernel = exchange_rows.exchange_rows(rows, columns, threads)
    assert_same(kernel(a), exchange_rows.reference(a))
    assert kernel.definitions[0].options.cluster_dim == (2, 1, 1)


@pytest.mark.parametrize("target", HOPPERS, indirect=True)
@pytest.mark.parametrize("rows, columns, blocks, threads", [(1, 5, 2, 32), (3, 1001, 8, 64)])
def test_a_cluster_sums_a_row(target, rng, rows, columns, blocks, threads):
    a = small(rng, (rows, columns))
    assert_same(cluster_sum.cluster_sum(rows, columns, blocks, threads)(a), cluster_sum.reference(a))


@pytest.mark.parametrize("target", [*HOPPERS, "cpu"], indirect=True)
@pytest.mark.parametrize(
    "factory, m, n, k, stages",
    [
        (specialized_matmul.specialized_matmul, 136, 72, 328, 2),
        (multicast_matmul.multicast_matmul, 50, 264, 264, 3),
    ],
    ids=["specialized", "multicast"],
)
def test_matmuls_with_roles(target, rng, factory, m, n, k, stages):
    a, b = small(rng, (m, k), "float16"), small(rng, (k, n), "float16")
    kernel = factory(m, n, k, stages=stages)
    assert_same(kernel(a, b), specialized_matmul.reference(a, b).astype("float16"))
    assert target == "cpu" or not kernel.remarks
