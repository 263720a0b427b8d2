import numpy as np
import pytest

import tilery.language as T
from examples.varlen_attention import varlen_attention
from support.arrays import DTYPES
from tilery.abi import Param
from tilery.profiler import TensorSupplyType, get_tensor_supply
from tilery.profiler.libraries import to_numpy
from tilery.profiler.supply import copy_of, make_arguments


@pytest.mark.parametrize("kind", TensorSupplyType)
def test_every_supply_makes_every_dtype(kind):
    for dtype in DTYPES:
        array = to_numpy(get_tensor_supply(kind)(Param("A", T.dtype(dtype), (5, 20))))
        assert (array.shape, array.dtype) == ((5, 20), dtype)
        values = set(array.astype(np.float64).flat)
        assert values == {"Zero": {0}, "One": {1}}.get(kind.name) or len(values) > 1


def test_declared_strides_are_kept_by_inputs_and_their_copies(rng):
    free = T.dynamic("free")

    @T.prim_func
    def program(A: T.StridedTensor((3, 4), (2, 10), T.int16), B: T.StridedTensor((3, 4), (1, free), T.int16)):
        with T.Kernel(1):
            T.copy(A, B)

    a, b = make_arguments(program, [0, 1], {}, TensorSupplyType.Auto, rng)
    assert (a.strides, b.strides) == ((4, 20), (2, 6))
    copy = copy_of(a[::-1])
    assert copy.strides == (-4, 20)
    assert copy.tolist() == a[::-1].tolist()
    assert not np.shares_memory(copy, a)


def test_indices_cover_their_axis_and_a_scatter_does_not_collide(rng):
    @T.prim_func
    def program(A: T.Tensor(400, T.int8), Pages: T.Tensor(300, T.int32), To: T.Tensor(300, T.int64)):
        with T.Kernel(300) as b:
            page = Pages[b]
            A[To[b]] = A[page * 8 + 1]

    pages, to = make_arguments(program, [1, 2], {}, TensorSupplyType.Auto, rng)
    assert (pages.min(), pages.max()) == (0, 49)
    assert len(set(to) & set(range(400))) == 300


def test_offsets_cut_their_axis_into_segments(rng):
    sizes = {"tokens": 100, "sequences": 5}
    (offsets,) = make_arguments(varlen_attention.get_tir(), [3], sizes, TensorSupplyType.Auto, rng)
    assert (len(offsets), offsets[0], offsets[-1]) == (6, 0, 100)
    assert (np.diff(offsets) >= 0).all()


@pytest.mark.parametrize("kind, mean", [(TensorSupplyType.Normal, -1), (TensorSupplyType.Randn, 0)])
def test_the_normal_supplies_are_centred_as_in_tilelang(kind, mean):
    @T.prim_func
    def takes(A: T.Tensor(10_000, T.float32)):
        pass

    (drawn,) = make_arguments(takes, [0], {}, kind, np.random.default_rng(0))
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, 1), abs=0.05)
