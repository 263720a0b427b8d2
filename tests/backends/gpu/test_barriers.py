"""Barriers stand where they are needed, and nowhere else. The shared suite shows that they are enough."""

import pytest

import tilery
import tilery.language as T
from support.gpu_lowering import calls, lowered
from tilery.ir import While
from tilery.ir.traversal import walk


def kernel(*lines, threads=64):
    body = "".join(f"        {line}\n" for line in lines)
    return tilery.from_source(f"""
@T.prim_func
def main(A: T.Tensor((8, 64), "int32"), B: T.Tensor((8, 64), "int32"), n: T.int32):
    with T.Kernel(1, threads={threads}):
        tx = T.get_thread_binding()
        S = T.alloc_shared(512, "int32")
{body}""")


@pytest.mark.parametrize(
    "count, lines",
    [
        (0, ["S[tx] = A[0, tx]", "B[0, tx] = S[tx]"]),
        (1, ["S[tx] = A[0, tx]", "B[0, tx] = S[63 - tx]"]),
        (0, ["S[tx] = A[0, tx]", "B[0, tx] = S[tx + 64]"]),
        (1, ["S[tx] = A[0, tx]", "T.sync_threads()", "B[0, tx] = S[63 - tx]"]),
        (1, ["S[tx] = S[(tx + 1) % 64]"]),
        (0, ["if tx < 16:", "    S[tx] += S[tx + 16]"]),
        (1, ["if tx < 17:", "    S[tx] += S[tx + 16]"]),
        (0, ["if tx == 3:", "    S[A[0, 0] % 64] += S[A[0, 1] % 64]"]),
        (0, ["for k in T.serial(n):", "    S[k % 8 * 64 + tx] += 1"]),
        (1, ["for k in T.serial(n):", "    S[k % 8 * 63 + tx] += 1"]),
        (2, ["for k in T.serial(n):", "    S[tx] = A[k, tx]", "    B[k, tx] = S[63 - tx]"]),
        (0, ["T.atomic_add(S[tx % 4], 1)", "T.atomic_add(S[tx % 3], 1)"]),
        (1, ["T.atomic_add(S[tx % 4], 1)", "T.atomic_max(S[tx % 3], 1)"]),
        (1, ["A[0, tx] = 1", "B[0, tx] = A[0, 63 - tx]"]),
        (0, ["for k in T.serial(n):", "    B[A[0, k], tx] += 1"]),
        (0, ["for k in T.serial(tx, n, 64):", "    B[0, A[0, k]] = k"]),
    ],
)
def test_the_number_of_barriers(count, lines):
    assert len(calls(lowered(kernel(*lines)), "sync_threads")) == count


def test_one_thread_needs_none():
    assert not calls(lowered(kernel("S[1] = 1", "B[0, 0] = S[A[0, 0] % 2]", threads=1)), "sync_threads")


def test_they_can_be_turned_off():
    program = kernel("S[tx] = A[0, tx]", "B[0, tx] = S[63 - tx]")
    assert not calls(lowered(program, {"tl.disable_thread_storage_sync": True}), "sync_threads")


def test_whole_warps_meet_at_a_barrier_of_their_own():
    program = kernel("if tx >= 64:", "    S[tx] = tx", "    B[0, tx - 64] = S[191 - tx]", threads=128)
    func = lowered(program)
    assert [call.args[1].value for call in calls(func, "sync_named")] == [64]
    assert not calls(func, "sync_threads")
    assert len(calls(lowered(program, has_named_barriers=False), "sync_threads")) == 1


def test_a_loop_that_threads_leave_apart_votes_only_if_it_has_a_barrier():
    def votes(statement):
        func = lowered(kernel("for k in T.serial(tx % 5):", f"    {statement}"))
        return any(isinstance(node, While) for node in walk(func))

    assert votes("S[tx] = S[(tx + 1) % 64]")
    assert not votes("S[tx] += k")


def test_too_many_threads_are_refused():
    @T.prim_func
    def wide(A: T.Tensor(1, T.int32)):
        with T.Kernel(1, threads=(64, 32)):
            A[0] = 1

    with pytest.raises(tilery.CompileError, match=r"2048 threads.*max_threads_per_block is 1024"):
        lowered(wide)


@pytest.mark.parametrize(
    "arrival, count", [("T.mbarrier_arrive(bar)", 0), ("if tx == 0: T.mbarrier_arrive(bar)", 1)]
)
def test_an_arrival_by_one_thread_speaks_for_its_whole_role(arrival, count):
    program = kernel(
        "bar = T.alloc_barrier(1)",
        "if tx < 64:",
        "    S[tx] = tx",
        f"    {arrival}",
        "else:",
        "    T.mbarrier_wait_parity(bar, 0)",
        "    B[0, tx - 64] = S[tx - 64]",
        threads=128,
    )
    func = lowered(program)
    assert len(calls(func, "sync_named")) == count
    assert len(calls(func, "sync_threads")) == 1  # after the barrier is initialised
