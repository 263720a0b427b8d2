import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def by_fragments(tensor):
    return T.Layout(tensor.shape, lambda b, r, c: [b, r // 8, c // 8, c % 2, 4 * (r % 8) + c % 8 // 2])


def test_a_layout_permutes_a_tensor_for_copies_and_atomics(rng):
    n = T.dynamic("n")

    @T.prim_func
    def through(X: T.Tensor((n, 24, 16)), Stored: T.Tensor((n, 24, 16)), Y: T.Tensor((n, 32, 16))):
        with T.Kernel(n, 2, threads=32) as (b, r):
            tile = T.alloc_fragment((16, 16), T.float32)
            T.copy(X[b, r * 16, 0], tile)
            T.atomic_add(Stored[b, r * 16, 0], tile)
            T.annotate_layout({Stored: by_fragments(Stored)})
            for i, j in T.Parallel(16, 16):
                T.atomic_add(Stored[b, r * 16 + i, j], tile[i, j])
        with T.Kernel(n, threads=32) as b:
            T.annotate_layout({Stored: by_fragments(Stored)})
            T.copy(Stored[b, 0:32, :], Y[b, :, :])

    x, stored = small(rng, (2, 24, 16), "float32"), np.zeros((2, 24, 16), np.float32)
    y = tilery.compile(tilery.from_source(through.script()), out_idx=2)(x, stored)
    assert_same(stored, 2 * x.reshape(2, 3, 8, 2, 4, 2).transpose(0, 1, 3, 5, 2, 4).reshape(x.shape))
    assert_same(y, np.pad(2 * x, [(0, 0), (0, 8), (0, 0)]))


def test_a_safe_value_pads_copies_and_loads(rng):
    @tilery.jit
    def padded(A: T.Tensor((5, 6)), B: T.Tensor(4, T.int32), low: T.int32):
        Tile, Row = T.empty((8, 8)), T.empty(8, T.int32)
        with T.Kernel(1, threads=8):
            T.annotate_safe_value({A: -T.infinity(T.float32), B: low})
            tile = T.alloc_shared((8, 8), T.float32)
            T.copy(A[0, 0], tile)
            T.copy(tile, Tile)
            Row[T.get_thread_binding()] = B[T.get_thread_binding() - 1]
        return Tile, Row

    a = small(rng, (5, 6), "float32")
    tile, row = padded(a, np.int32([1, 2, 3, 4]), -7)
    assert_same(tile, np.pad(a, [(0, 3), (0, 2)], constant_values=-np.inf))
    assert row.tolist() == [-7, 1, 2, 3, 4, -7, -7, -7]


@pytest.mark.parametrize("padded", ["X", "Y"])
def test_a_safe_value_stays_with_its_parameter_when_one_array_is_passed_twice(padded):
    @tilery.jit
    def shift(X: T.Tensor(4, T.int32), Y: T.Tensor(4, T.int32)):
        with T.Kernel(1, threads=1):
            T.annotate_safe_value({X if padded == "X" else Y: 7})
            Y[0], Y[1] = X[4], Y[4]
            Y[2] = X[0] + X[1]

    x = np.ones(4, np.int32)
    shift(x, x)
    assert x.tolist() == [7 * (padded == "X"), 7 * (padded == "Y"), 7, 1]


@pytest.mark.parametrize("is_overridden", [False, True])
def test_options_in_the_body_are_defaults(is_overridden):
    key = tilery.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS

    @T.prim_func
    def past_the_row(A: T.Tensor((2, 3)), B: T.Tensor(8), Powers: T.Tensor(8)):
        T.annotate_pass_configs({key: True, tilery.PassConfigKey.TL_ENABLE_FAST_MATH: True})
        T.annotate_compile_flags("-DUNUSED=1")
        with T.Kernel(1, threads=8):
            for i in T.Parallel(8):
                B[i] = A[0, i]
                Powers[i] = T.exp2(T.if_then_else(i < 4, -T.infinity(T.float32), B[i] * 0))

    configs = {key: False} if is_overridden else None
    kernel = tilery.compile(tilery.from_source(past_the_row.script()), [1, 2], pass_configs=configs)
    b, powers = kernel(np.float32([[1, 2, 3], [4, 5, 6]]))
    assert b.tolist() == [1, 2, 3, *([0, 0, 0] if is_overridden else [4, 5, 6]), 0, 0]
    assert powers.tolist() == [0] * 4 + [1] * 4
    assert kernel.compile_flags == ["-DUNUSED=1"]


def test_hints_layouts_of_tiles_and_macro_annotations_change_nothing():
    @T.macro
    def add(shared: T.SharedBuffer((8, 16), T.int32), total: T.FragmentBuffer((8, 16), T.int32)):
        for i, j in T.Parallel(8, 16):
            total[i, j] += shared[7 - i, j]

    @T.macro
    def set_to_one(own: T.LocalBuffer((1,), T.int32)):
        own[0] = 1

    @T.prim_func
    def hinted(X: T.Tensor((8, 16), T.int32), Y: T.Tensor((8, 16), T.int32), Z: T.Tensor(32, T.int32)):
        with T.Kernel(1, threads=32):
            T.import_source(None)
            shared, total = T.alloc_shared((8, 16), T.int32), T.alloc_fragment((8, 16), T.int32)
            own = T.alloc_local(1, T.int32)
            by_function = T.Fragment((8, 16), forward_fn=lambda i, j: (i * 4 + j % 4, j // 4))
            T.annotate_layout({shared: T.Layout((8, 16), lambda i, j: (j, i)), total: by_function})
            T.annotate_l2_hit_ratio({X: 0.5})
            T.annotate_min_blocks_per_sm(2)
            T.annotate_restrict_buffers(X, Y)
            T.no_set_max_nreg()
            T.reads(X[:, :])
            T.writes(Y[:, :])
            T.pdl_sync()
            T.copy(X, shared)
            T.copy(X, total)
            add(shared, total)
            set_to_one(own)
            T.copy(total, Y)
            Z[T.get_thread_binding()] = own[0]
            T.pdl_trigger()

    x = np.arange(128, dtype=np.int32).reshape(8, 16)
    y, z = tilery.compile(hinted, [1, 2])(x)
    assert (y == x + x[::-1]).all() and (z == 1).all()
