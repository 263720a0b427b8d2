"""What the interpreter reports of warp operations, and of blocks that wait for one another."""

import numpy as np
import pytest

import tilery.language as T


def shuffling(bug):
    @T.prim_func
    def kernel(B: T.Tensor(40, T.int32)):
        with T.Kernel(1, threads=40):
            tx = T.get_thread_binding()
            mask = {"left out": 0xFFFF, "differs": T.uint32(0xFFFFFFFF) >> (tx == 0)}.get(bug)
            below = T.shfl_down(tx, 1, mask=mask)
            B[tx] = below if bug == "absent" else T.if_then_else(tx < 39, below, -1)

    return kernel


def test_an_absent_lane_may_be_read_if_the_value_is_dropped(run):
    assert run(shuffling(""), out_idx=[0]).tolist() == [*range(1, 32), 31, *range(33, 40), -1]


@pytest.mark.parametrize(
    "bug, kind, words",
    [
        ("absent", "uninitialized", "reads a lane that takes no part"),
        ("left out", "deadlock", "thread 16 runs a warp operation whose mask leaves it out"),
        ("differs", "deadlock", "with another mask"),
    ],
)
def test_a_wrong_lane_or_mask_is_reported(fault, bug, kind, words):
    error = fault(kind, shuffling(bug), out_idx=[0])
    assert words in error.message and "T.shfl_down" in error.span.text


def test_a_grid_barrier_orders_only_what_it_separates(fault):
    @T.prim_func
    def kernel(A: T.Tensor(3)):
        with T.Kernel(3) as b:
            A[b] = 1
            T.sync_grid()
            A[b] = A[(b + 1) % 3] + 1

    assert "race between blocks on A[1]" in fault("race", kernel, np.zeros(3, np.float32)).message


def test_a_relaxed_flag_passes_no_data(fault):
    @T.prim_func
    def kernel(A: T.Tensor(2), Flag: T.Tensor(1, T.int32)):
        with T.Kernel(2, threads=1) as b:
            if b == 0:
                A[0] = 1
                T.atomic_store(Flag, 1, "relaxed")
            else:
                while T.atomic_load(Flag, "relaxed") == 0:
                    pass
                A[1] = A[0]

    assert "on A[0]" in fault("race", kernel, np.zeros(2, np.float32), np.zeros(1, np.int32)).message
