import numpy as np
import pytest

from tilery.errors import ArgumentError
from tilery.ptxsim import SimulationError, TensorMap

X = np.arange(20 * 40, dtype=np.float32).reshape(20, 40)
LOAD = r"""
    __shared__ __align__(1024) float tile[512];
    __shared__ unsigned long long bar;
    unsigned at = __cvta_generic_to_shared(&bar);
    asm volatile("mbarrier.init.shared.b64 [%0], 1; prefetch.tensormap [%1];" :: "r"(at), "l"(&map));
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(at), "r"(4 * n));
    asm volatile("cp.async.bulk.tensor.2d.shared::cta.global.tile.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];"
        :: "r"((unsigned)__cvta_generic_to_shared(tile + skip)), "l"(&map), "r"(j), "r"(i), "r"(at)
        : "memory");
    asm volatile("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra L; }"
        :: "r"(at) : "memory");
    for (int k = 0; k < n; k++) y[k] = tile[skip + k];
"""


def load(cuda, tensor_map, corner, shape, skip=0):
    y = np.zeros(shape, np.float32)
    parameters = "const __grid_constant__ Map map, float *y, int n, int i, int j, int skip"
    scalars = map(np.int32, (y.size, *corner, skip))
    prelude = "struct alignas(64) Map { char bytes[128]; };"
    cuda(parameters, LOAD, tensor_map, y, *scalars, block=1, arch="sm_90", prelude=prelude)
    return y


def test_a_box_takes_every_third_row_of_a_view_and_nan_beyond_it(cuda):
    view = X[2:9, 4:9]
    y = load(cuda, TensorMap(view, (11, 12), element_strides=(3, 1), fill="nan"), (-2, -4), (4, 12))
    np.testing.assert_array_equal(y, np.pad(view, [(2, 2), (4, 3)], constant_values=np.nan)[::3])


def test_a_swizzle_follows_the_address_of_the_tile(cuda):
    y = load(cuda, TensorMap(X, (4, 32), 128), (0, 0), (4, 8, 4), skip=3 * 32)
    for row in range(4):
        np.testing.assert_array_equal(y[row, np.arange(8) ^ (row + 3)].ravel(), X[row, :32])


@pytest.mark.parametrize(
    "tensor_map, corner, skip, kind",
    [
        (TensorMap(X, (1, 4)), (0, 0), 4, "misaligned"),
        (TensorMap(X, (1, 4)), (0, 1), 0, "misaligned"),
        (TensorMap(X, (2, 32)), (0, 0), 480, "out_of_bounds"),
        (TensorMap(X[0], (4,)), (0, 0), 0, "out_of_bounds"),
        (TensorMap(X, (1, 4), 64), (0, 0), 0, "unsupported"),
    ],
)
def test_a_wrong_copy_is_a_finding(cuda, tensor_map, corner, skip, kind):
    with pytest.raises(SimulationError) as caught:
        load(cuda, tensor_map, corner, 4, skip)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    "array, box, options, message",
    [
        (X.tolist(), (4, 4), {}, "NumPy array"),
        (X, (4,), {}, "2 integers"),
        (X, (257, 4), {}, "from 1 to 256"),
        (X, (4, 6), {}, "multiple of 16 bytes, not 24"),
        (X, (4, 32), {"swizzle": 64}, "more than its swizzle"),
        (X, (4, 4), {"swizzle": 16}, "swizzle is 0, 32"),
        (X, (4, 4), {"element_strides": (9, 1)}, "from 1 to 8"),
        (X.T, (4, 4), {}, "contiguous"),
        (X.reshape(80, 10), (4, 4), {}, "strides"),
        (X.astype(np.int32), (4, 4), {"fill": "nan"}, "fill"),
        (X[:, 1:], (4, 4), {}, "start at a multiple"),
    ],
)
def test_what_the_driver_would_refuse_is_refused(cuda, array, box, options, message):
    with pytest.raises(ArgumentError, match=message):
        load(cuda, TensorMap(array, box, **options), (0, 0), 16)
