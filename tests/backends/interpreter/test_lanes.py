"""Threads and iterations as lanes: divergence, lockstep, and the order of their effects."""

import numpy as np
import pytest

import tilery.language as T
from tilery.errors import CompileError


def collatz_steps(n):
    steps = 0
    while n != 1 and steps < 10:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


@pytest.mark.parametrize("threads", [1, 5, 64])
def test_iterations_diverge_in_while_loops(run, threads):
    @T.prim_func
    def collatz(B: T.Tensor(20, "int32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(20):
                n = T.alloc_var("int32", init=i + 1)
                steps = T.alloc_var("int32", init=0)
                while n != 1:
                    if steps == 10:
                        break
                    steps += 1
                    if n % 2 == 0:
                        n = n // 2
                        continue
                    n = 3 * n + 1
                B[i] = steps

    assert run(collatz, out_idx=[0]).tolist() == [collatz_steps(n) for n in range(1, 21)]


def test_threads_have_loop_bounds_of_their_own(run):
    @T.prim_func
    def sums(B: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            total = T.alloc_var("int32")
            for k in range(tx, 12 - tx):
                if k % 3 == 0:
                    continue
                total += k
            B[tx] = total

    assert run(sums, out_idx=[0]).tolist() == [sum(k for k in range(t, 12 - t) if k % 3) for t in range(8)]


def test_iterations_go_round_the_threads_that_reach_the_loop(run):
    @T.prim_func
    def share(Owner: T.Tensor((3, 4), "int32"), Sums: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=8):
            tx = T.get_thread_binding()
            total = T.alloc_var("int32")
            if tx >= 3:
                for i, j in T.Parallel(3, 4):
                    total += 4 * i + j
                for i, j in T.Parallel(3, 4):
                    Owner[i, j] = 100 * tx + total
            Sums[tx] = total

    owner, sums = run(share, out_idx=[0, 1])
    assert sums.tolist() == [0, 0, 0] + [sum(range(rank, 12, 5)) for rank in range(5)]
    assert owner.ravel().tolist() == [100 * (3 + n % 5) + sums[3 + n % 5] for n in range(12)]


def test_of_several_stores_to_one_cell_the_last_thread_wins(run):
    @T.prim_func
    def last(B: T.Tensor(3, "int32")):
        with T.Kernel(1, threads=(4, 2)):
            number = T.get_thread_binding(1) * 4 + T.get_thread_binding(0)
            B[number % 2] = number
            if number < 6:
                B[2] = number

    assert run(last, out_idx=[0]).tolist() == [6, 7, 5]


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
def test_atomics_apply_in_lane_order(run, rng, dtype):
    @T.prim_func
    def tally(
        P: T.Tensor(99, "int32"), V: T.Tensor(99, dtype), B: T.Tensor(7, dtype), Old: T.Tensor(99, dtype)
    ):
        with T.Kernel(1):
            for i in T.Parallel(99):
                Old[i] = T.atomic_add(B[P[i]], V[i], return_prev=True)

    places, values = rng.integers(0, 8, 99).astype(np.int32), rng.uniform(-100, 100, 99).astype(dtype)
    bins, expected, expected_old = np.ones(7, dtype), np.ones(8, dtype), np.zeros(99, dtype)
    for i, place in enumerate(places):
        expected_old[i] = expected[place] if place < 7 else 0
        expected[place : place + 1] += values[i]
    np.testing.assert_array_equal(run(tally, places, values, bins, out_idx=[3]), expected_old)
    np.testing.assert_array_equal(bins, expected[:7])


def test_tile_operations_run_per_thread_on_local_memory(run):
    @T.prim_func
    def prefixes(A: T.Tensor((4, 4), "int32"), B: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=4):
            tx = T.get_thread_binding()
            row = T.alloc_local(4, "int32")
            total = T.alloc_local(1, "int32")
            T.copy(A[tx, 0:tx], row[0:tx])
            T.reduce_sum(row[0:tx], total, dim=0)
            B[tx] = total[0]

    a = np.arange(16, dtype=np.int32).reshape(4, 4)
    np.testing.assert_array_equal(run(prefixes, a, out_idx=[1]), np.tril(a, -1).sum(axis=1))


def test_an_arm_that_is_not_chosen_cannot_fault(run):
    @T.prim_func
    def guarded(P: T.Tensor(4, "int32"), B: T.Tensor(4, "int32")):
        with T.Kernel(1):
            tile = T.alloc_shared(2, "int32")
            T.fill(tile, 3)
            for i in T.Parallel(4):
                p = P[i]
                B[i] = (tile[p] if p < 2 else 0) + (p < 2 and tile[p] > 0) + (p >= 2 or tile[p] < 0) * 10

    assert run(guarded, np.array([0, 9, 1, 2], np.int32), out_idx=[1]).tolist() == [4, 10, 4, 10]


def test_a_failed_assertion_gives_its_message_line_and_block(run, fault):
    @T.prim_func
    def positive(A: T.Tensor((2, 4), "int32")):
        with T.Kernel(2) as b:
            for i in T.Parallel(4):
                if i != 2:
                    assert A[b, i] > 0, "A must be positive"

    run(positive, np.array([[1, 1, 0, 1]] * 2, np.int32))
    error = fault("assertion", positive, np.array([[1, 1, 0, 1], [1, 1, 1, 0]], np.int32))
    assert error.message == "assertion failed: A must be positive (in block 1)"
    assert error.source_text.startswith("assert A[b, i] > 0")


def test_lowered_code_is_refused_by_name(run):
    @T.prim_func
    def lowered(A: T.Tensor(4)):
        with T.Kernel(1):
            A[0] = T.call("load", T.ir.address(A[1]), dtype=T.float32)

    with pytest.raises(CompileError, match="the interpreter cannot run the intrinsic load"):
        run(lowered, np.zeros(4, np.float32))
