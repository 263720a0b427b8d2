import itertools

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.errors import KernelError


def ramp(n=8):
    return np.arange(1, n + 1, dtype=np.int32)


def test_accumulating_into_one_cell_is_a_race(fault):
    @T.prim_func
    def total(A: T.Tensor(8, "int32"), B: T.Tensor(1, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                B[0] += A[i]

    error = fault("race", total, ramp(), ramp(1))
    assert error.source_text == "B[0] += A[i]"
    assert "T.Parallel iterations on B[0]" in error.message


def test_a_race_names_both_lines_and_iterations(fault):
    @T.prim_func
    def rotate(A: T.Tensor((2, 4), "int32"), B: T.Tensor((2, 4), "int32")):
        with T.Kernel(1):
            S = T.alloc_shared((2, 4), "int32")
            for i, j in T.Parallel(2, 4):
                S[i, j] = A[i, j]
                B[i, j] = S[i, 3 - j]

    error = fault("race", rotate, ramp().reshape(2, 4), out_idx=[1])
    assert error.source_text == "B[i, j] = S[i, 3 - j]"
    assert "on S[0, 0]: iteration (0, 0) stores to it" in error.message
    assert "`S[i, j] = A[i, j]`" in error.message
    assert "iteration (0, 3) reads it" in error.message


@pytest.mark.parametrize("across", ["iterations", "blocks"])
def test_stores_race_only_if_their_bits_differ(run, fault, across):
    @T.prim_func
    def flag(A: T.Tensor(4, "float32"), F: T.Tensor(1, "float32"), B: T.Tensor(4, "float32")):
        with T.Kernel(4 if across == "blocks" else 1) as b:
            for i in T.Parallel(1 if across == "blocks" else 4):
                F[0] = A[b + i]
                B[b + i] = F[0]

    _, out = run(flag, np.full(4, np.nan, np.float32), out_idx=[1, 2])
    assert np.isnan(out).all()
    error = fault("race", flag, np.array([0, 0, -0.0, 0], np.float32), out_idx=[1, 2])
    assert "stores a different value" in error.message


def test_a_scatter_races_only_when_indices_repeat(run, fault):
    @T.prim_func
    def scatter(A: T.Tensor(8, "int32"), P: T.Tensor(8, "int64"), B: T.Tensor(8, "int32")):
        with T.Kernel(1):
            for i in T.Parallel(8):
                B[P[i]] = A[i]

    np.testing.assert_array_equal(run(scatter, ramp(), np.arange(8)[::-1].copy(), out_idx=[2]), ramp()[::-1])
    run(scatter, ramp(), np.array([0, 1, 2, 3, 9, 9, -1, -1]), out_idx=[2])
    error = fault("race", scatter, ramp(), np.array([0, 1, 2, 5, 4, 5, 6, 7]), out_idx=[2])
    assert "B[5]" in error.message


def test_an_offset_that_differs_between_threads_can_make_a_race(fault):
    @T.prim_func
    def collide(B: T.Tensor(8, "int32")):
        with T.Kernel(1, threads=8):
            offset = T.get_thread_binding()
            for i in T.Parallel(8):
                B[i - offset] = i

    fault("race", collide, ramp())


def test_views_of_one_memory_race_byte_by_byte(run, fault):
    def program(shift):
        @T.prim_func
        def mix(B: T.Tensor(8, "uint8")):
            with T.Kernel(1):
                words = T.alloc_shared(8, "uint32")
                octets = T.view(words, (32,), "uint8")
                T.clear(words)
                for i in T.Parallel(8):
                    words[i] = i * 256
                    B[i] = octets[(4 * i + shift) % 32]

        return mix

    np.testing.assert_array_equal(run(program(1), out_idx=[0]), np.arange(8))
    fault("race", program(5), out_idx=[0])


def test_overlapping_tiles_of_two_blocks_race(fault):
    @T.prim_func
    def overlap(B: T.Tensor((4, 8), "float32")):
        with T.Kernel(1, 2) as (_, by):
            tile = T.alloc_fragment((4, 4), "float32")
            T.fill(tile, by)
            T.copy(tile, B[0, by * 3])

    error = fault("race", overlap, out_idx=[0])
    assert error.source_text == "T.copy(tile, B[0, by * 3])"
    assert "blocks on B[0, 3]: block (0, 0)" in error.message
    assert "block (0, 1)" in error.message


@pytest.mark.parametrize("step", [1, -1])
def test_reading_what_another_block_writes_is_a_race_in_either_order(fault, step):
    @T.prim_func
    def shift(A: T.Tensor(8, "int32")):
        with T.Kernel(8) as b:
            A[b] = A[b + step]

    fault("race", shift, np.zeros(8, np.int32))


def test_a_later_launch_may_read_what_any_block_wrote(run):
    @T.prim_func
    def reverse(A: T.Tensor(8, "int32"), B: T.Tensor(8, "int32")):
        with T.Kernel(8) as b:
            A[b] += 1
        with T.Kernel(8) as b:
            B[b] = A[7 - b]

    np.testing.assert_array_equal(run(reverse, ramp(), out_idx=[1]), ramp()[::-1] + 1)


@pytest.mark.parametrize("order", ["acq_rel", "relaxed"])
def test_the_last_block_to_arrive_may_read_what_the_others_released(run, fault, order):
    @T.prim_func
    def total(Parts: T.Tensor(4, "int32"), Count: T.Tensor(1, "int32"), B: T.Tensor(1, "int32")):
        with T.Kernel(4, threads=1) as b:
            Parts[b] = b + 1
            arrived = T.atomic_add(Count[0], 1, memory_order=order, return_prev=True)
            if arrived == 3:
                B[0] = Parts[0] + Parts[1] + Parts[2] + Parts[3]

    arguments = total, ramp(4), np.zeros(1, np.int32)
    if order == "relaxed":
        fault("race", *arguments, out_idx=[2])
    else:
        assert run(*arguments, out_idx=[2])[0] == 10


READ, STORE, ADD = range(3)


def races(steps):
    """The definition of a race, on (party, step, [kind, cell, value])."""
    uses = [
        (party, kind, cell, value)
        for party, own in enumerate(steps.tolist())
        for step, (kind, cell, value) in enumerate(own)
        if kind != READ or not any(earlier[:2] == [STORE, cell] for earlier in own[:step])
    ]
    return any(
        a[0] != b[0] and a[2] == b[2] and (a[1] != b[1] or (a[1] == STORE and a[3] != b[3]))
        for a, b in itertools.combinations(uses, 2)
    )


@pytest.mark.parametrize("across", ["iterations", "blocks"])
def test_reports_agree_with_the_definition_of_a_race(rng, across):
    @T.prim_func
    def replay(Steps: T.Tensor((3, 2, 3), "int32"), M: T.Tensor(4, "int32"), Seen: T.Tensor(3, "int32")):
        with T.Kernel(3 if across == "blocks" else 1) as b:
            for i in T.Parallel(1 if across == "blocks" else 3):
                for step in range(2):
                    kind, cell, value = (Steps[b + i, step, field] for field in range(3))
                    if kind == READ:
                        Seen[b + i] = M[cell]
                    elif kind == STORE:
                        M[cell] = value
                    else:
                        T.atomic_add(M[cell], value)

    kernel = tilery.compile(replay, out_idx=[2], target="interpreter")
    outcomes = set()
    for _ in range(400):
        steps = rng.integers(0, [3, 4, 2], (3, 2, 3)).astype(np.int32)
        # Between blocks, only the value that a block leaves behind is compared.
        twice = (steps[:, 0, :2] == steps[:, 1, :2]).all(axis=1)
        steps[twice, 1] = steps[twice, 0]
        try:
            kernel(steps, np.zeros(4, np.int32))
            reported = False
        except KernelError:
            reported = True
        assert reported == races(steps), steps
        outcomes.add(reported)
    assert outcomes == {False, True}
