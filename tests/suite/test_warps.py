"""Warp and block operations. A block of 80 threads has two whole warps and half of a third."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small

THREADS = 80
THREAD = np.arange(THREADS)
LANE, WARP = THREAD % 32, THREAD // 32


def bits(flags, among=True):
    """For each thread, the lanes of its warp that have the flag."""
    votes = (flags & among).astype(np.int64) << LANE
    return np.array([votes[warp == WARP].sum() for warp in WARP])


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_shuffles(rng, dtype):
    @tilery.jit
    def shuffle(
        X: T.Tensor(THREADS, dtype), Lanes: T.Tensor(THREADS, T.int32), Y: T.Tensor((7, THREADS), dtype)
    ):
        with T.Kernel(1, threads=(16, 5)):
            t = T.get_thread_binding(1) * 16 + T.get_thread_binding(0)
            x = X[t]
            Y[0, t] = T.shfl_xor(x, 5)
            Y[1, t] = T.shfl_xor(x, 9, width=8)
            Y[2, t] = T.shfl_down(x, 3, width=16)
            Y[3, t] = T.shfl_up(x, 2)
            Y[4, t] = T.shfl_sync(x, Lanes[t], width=4)
            Y[5, t] = T.tvm_warp_shuffle(0xFFFFFFFF, x, 7, 32, 32)
            Y[6, t] = T.shfl_xor(
                x, 1, mask=T.if_then_else(t % 32 < 16, T.uint32(0xFFFF), T.uint32(0xFFFF0000))
            )

    x = (rng.permutation(THREADS) * (1 if dtype == "float16" else 2**33 + 1)).astype(dtype)
    lanes, y = rng.integers(-9, 99, THREADS, np.int32), np.zeros((7, THREADS), dtype)
    shuffle(x, lanes, y)
    sources = [
        THREAD ^ 5,
        np.where(LANE & 8, THREAD ^ 9, THREAD),
        np.where(LANE % 16 < 13, THREAD + 3, THREAD),
        np.where(LANE >= 2, THREAD - 2, THREAD),
        THREAD // 4 * 4 + lanes % 4,
        WARP * 32 + 7,
        THREAD ^ 1,
    ]
    assert_same(y, x[np.array(sources)])


def test_votes_matches_and_counts(rng):
    @tilery.jit
    def vote(X: T.Tensor(THREADS, T.int32), Y: T.Tensor((10, THREADS), T.uint32)):
        with T.Kernel(1, threads=THREADS):
            t = T.get_thread_binding()
            x = X[t]
            Y[0, t] = T.ballot(x > 0)
            Y[1, t] = T.activemask()
            Y[2, t] = T.any_sync(t == 40)
            Y[3, t] = T.all_sync(t != 3)
            Y[4, t] = T.match_any_sync(x)
            Y[5, t] = T.match_all_sync(T.min(t, 32))
            Y[6, t] = T.syncthreads_count(x > 0)
            Y[7, t] = T.syncthreads_and(t < THREADS) + 2 * T.syncthreads_and(t != 70)
            Y[8, t] = T.syncthreads_or(t == 70) + 2 * T.syncthreads_or(t < 0)
            Y[9, t] = T.warp_reduce_sum(x + 4)

    x, y = small(rng, THREADS, "int32"), np.zeros((10, THREADS), np.uint32)
    vote(x, y)
    everyone = bits(THREAD >= 0)
    expected = [
        bits(x > 0),
        everyone,
        WARP == 1,
        WARP != 0,
        [bits(x == x[t])[t] for t in THREAD],
        everyone * (WARP > 0),
        np.full(THREADS, (x > 0).sum()),
        np.ones(THREADS),
        np.ones(THREADS),
        np.bincount(WARP, x + 4)[WARP],
    ]
    assert_same(y, np.array(expected).astype(np.uint32))


def test_only_the_lanes_that_reach_an_operation_take_part(rng):
    @tilery.jit
    def diverge(X: T.Tensor(THREADS, T.int32), Y: T.Tensor((4, THREADS), T.uint32)):
        with T.Kernel(1, threads=THREADS):
            S = T.alloc_shared(THREADS, T.uint32)
            t = T.get_thread_binding()
            total = T.alloc_var(T.uint32)
            if X[t] > 0:
                Y[0, t] = T.activemask()
                Y[1, t] = T.warp_reduce_sum(t)
            else:
                Y[0, t] = T.ballot(t % 2)
                Y[1, t] = T.syncthreads_count(1)
            for step in T.serial(X[t]):
                if step == 2:
                    break
                lanes = T.activemask()
                if (lanes >> t % 32) & 1 != 0:
                    total += T.uint32(T.popcount(lanes))
            S[t] = total
            Y[2, t] = S[THREADS - 1 - t]
            left = T.alloc_var(T.int32, init=t)
            while T.syncthreads_or(left > 76):
                left -= 1
            Y[3, t] = t - left

    x, y = small(rng, THREADS, "int32"), np.zeros((4, THREADS), np.uint32)
    diverge(x, y)
    stayers = sum((x > step) * np.bincount(WARP, x > step)[WARP] for step in (0, 1))
    expected = [
        np.where(x > 0, bits(x > 0), bits(THREAD % 2 == 1, x <= 0)),
        np.where(x > 0, np.bincount(WARP, THREAD * (x > 0))[WARP], (x <= 0).sum()),
        stayers[::-1],
        np.full(THREADS, 3),
    ]
    assert_same(y, np.array(expected).astype(np.uint32))


def test_reductions_across_threads(rng):
    shape = (3, 6, 4)  # z, y and x

    @T.macro
    def allreduce(combine, identity, value, *indices, where=True):
        out = T.alloc_local(1, T.float32)
        with T.attr(
            T.comm_reducer(combine, [identity]), "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")
        ):
            T.evaluate(T.tvm_thread_allreduce(T.uint32(1), value, where, out[0], *indices, dtype="handle"))
        return out[0]

    @tilery.jit
    def reduce(
        X: T.Tensor(shape, T.float32), Y: T.Tensor((4, *shape), T.float32), Z: T.Tensor((3, 64), T.float32)
    ):
        with T.Kernel(1, threads=shape[::-1]):
            x, y, z = T.get_thread_bindings()
            Y[0, z, y, x] = allreduce(lambda a, b: a + b, 0.0, X[z, y, x], x)
            Y[1, z, y, x] = allreduce(lambda a, b: a + b, 0.0, X[z, y, x], y, where=y != 1)
            Y[2, z, y, x] = allreduce(T.max, -T.infinity(T.float32), X[z, y, x], z, x)
            Y[3, z, y, x] = allreduce(lambda a, b: a + b, 0.0, X[z, y, x], x, y, z)
        with T.Kernel(1, threads=64):
            t = T.thread_binding(0, 64, thread="threadIdx.x")
            Z[0, t] = T.warp_reduce_max(T.float16(t % 37))
            Z[1, t] = T.warp_reduce_min(t - 9)
            Z[2, t] = T.warp_reduce_bitor(t) + 100 * T.warp_reduce_bitand(t)

    x, y, z = small(rng, shape), np.zeros((4, *shape), np.float32), np.zeros((3, 64), np.float32)
    reduce(x, y, z)
    totals = [
        x.sum(2, keepdims=True),
        np.delete(x, 1, 1).sum(1, keepdims=True),
        x.max((0, 2), keepdims=True),
        x.sum(),
    ]
    assert_same(y, np.array([np.broadcast_to(total, shape) for total in totals]))
    assert_same(z, np.float32([[31, 36], [-9, 23], [31, 3263]]).repeat(32, axis=1))


def test_each_thread_knows_its_lane_its_warp_and_its_group():
    @tilery.jit
    def locate():
        Y = T.empty((6, 160), T.uint32)
        with T.Kernel(1, threads=(16, 10)):
            t = T.get_thread_binding(1) * 16 + T.get_thread_binding(0)
            Y[0, t], Y[1, t] = T.get_lane_idx(), T.get_warp_idx()
            Y[2, t], Y[3, t] = T.get_warp_idx_sync(), T.get_warp_group_idx()
            T.sync_warp()
            Y[4, t] = T.ballot_sync(t % 32 < t // 32)
            row, column = T.index_to_coordinates(t, (20, 8))
            Y[5, t] = row * 100 + column
        return Y

    t = np.arange(160, dtype=np.uint32)
    assert_same(
        locate(), np.stack([t % 32, t // 32, t // 32, t // 128, 2 ** (t // 32) - 1, t // 8 * 100 + t % 8])
    )


def test_warp_operations_in_a_thread_level_kernel(rng):
    @T.prim_func
    def kernel(X: T.Buffer((THREADS,), "int32"), Y: T.Buffer((4, THREADS), "uint32")):
        T.device_entry()
        x, y = T.thread_id([16, 5])
        t: T.let = y * 16 + x
        S = T.alloc_shared([THREADS], "int32")
        steps = 0
        for _ in range(X[t]):  # The lanes part here, and must meet again.
            steps += 1
        Y[0, t] = T.shfl_xor(steps, 5)
        Y[1, t] = T.warp_reduce_sum(steps)
        Y[2, t] = 0
        if steps > 2:
            Y[2, t] = T.ballot(steps % 2 == 1)
        S[t] = steps
        T.cuda.warp_sync()
        Y[3, t] = S[t ^ 3]

    x = rng.integers(0, 8, THREADS).astype(np.int32)
    sums = np.bincount(WARP, x)[WARP]
    expected = [x[THREAD ^ 5], sums, bits(x % 2 == 1, x > 2) * (x > 2), x[THREAD ^ 3]]
    assert_same(tilery.compile(kernel, out_idx=[1])(x), np.uint32(expected))


def test_vectors_are_shuffled_summed_and_matched(rng):
    @tilery.jit
    def trade(X: T.Tensor(32, T.float16x2), Y: T.Tensor((2, 32), T.float16x2), Alike: T.Tensor(32, T.int32)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            Y[0, t] = T.shfl_xor(X[t] if X[t] > 1 and t >= 0 else 0, 5)
            Y[1, t] = T.warp_reduce_sum(X[t])
            Alike[t] = T.popcount(T.match_any_sync(X[t]))

    x = rng.integers(0, 3, (32, 2)).astype(np.float16)
    trade(x, y := np.zeros((2, 32, 2), np.float16), alike := np.zeros(32, np.int32))
    assert_same(y, np.float16([(x * (x > 1))[np.arange(32) ^ 5], [x.sum(0)] * 32]))
    assert alike.tolist() == (x[:, None] == x).all(2).sum(1).tolist()
