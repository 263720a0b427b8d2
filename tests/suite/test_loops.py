import itertools

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small


def visited(loop, *bounds):
    """The values that `loop(*bounds)` takes, with the bounds as constants and as run-time values."""

    @tilery.jit
    def record(Bounds: T.Tensor(len(bounds), T.int32), Seen: T.Tensor((2, 16), T.int32)):
        with T.Kernel(1, threads=1):
            for row, given in [(0, bounds), (1, [Bounds[n] for n in range(len(bounds))])]:
                count = T.alloc_var(T.int32, init=0)
                for i in loop(*given):
                    Seen[row, count] = i
                    count += 1

    seen = np.full((2, 16), 99, np.int32)
    record(np.array(bounds, np.int32), seen)
    assert_same(seen[0], seen[1])
    return [value for value in seen[0].tolist() if value != 99]


@pytest.mark.parametrize(
    "bounds", [(4,), (-3,), (-2, 3), (0, 0, 2), (1, 8, 3), (5, 0, -2), (0, 5, -1)], ids=str
)
def test_serial_loops_are_like_range(bounds):
    assert visited(T.serial, *bounds) == list(range(*bounds))


def test_loops_between_far_loaded_bounds_are_like_range():
    @tilery.jit
    def record(Bounds: T.Tensor(3, T.int32), Seen: T.Tensor((2, 8), T.int32)):
        with T.Kernel(1, threads=1):
            for row, step in enumerate([Bounds[2], 2**30]):
                count = T.alloc_var(T.int32, init=0)
                for i in range(Bounds[0], Bounds[1], step):
                    Seen[row, count] = i
                    count += 1

    ends = (-(2**31), -2_000_000_000, 0, 5, 2**31 - 1)
    for start, stop, step in itertools.product(ends, ends, (10**9, -(10**9), 2**31 - 1)):
        seen = np.full((2, 8), 99, np.int32)
        record(np.array([start, stop, step], np.int32), seen)
        assert [list(row[row != 99]) for row in seen] == [list(range(start, stop, s)) for s in (step, 2**30)]


@pytest.mark.parametrize(
    "name, bounds",
    [("unroll", (0, 0, 2)), ("unroll", (7, 0, -3)), ("vectorized", (2, 6)), ("Pipelined", (3, 7))],
)
def test_other_loops_are_like_range_too(name, bounds):
    assert visited(getattr(T, name), *bounds) == list(range(*bounds))


def test_grid_is_a_serial_nest_and_parallel_has_one_axis():
    @tilery.jit
    def number():
        Order = T.empty((2, 3, 4), T.int32)
        Squares = T.empty((5,), T.int32)
        with T.Kernel(1, threads=1):
            count = T.alloc_var(T.int32)
            for i, j, k in T.grid(2, 3, 4):
                Order[i, j, k] = count
                count += 1
            for i in T.parallel(2, 7):
                Squares[i - 2] = i * i
        return Order, Squares

    order, squares = number()
    assert order.ravel().tolist() == list(range(24))
    assert squares.tolist() == [4, 9, 16, 25, 36]


def test_no_element_of_an_uneven_split_runs_twice():
    @tilery.jit
    def bump(A: T.Tensor(10, T.int32)):
        with T.Kernel(3, threads=7) as b:
            for outer, inner in T.Parallel(2, 3):
                if outer * 3 + inner < 4:
                    A[b * 4 + outer * 3 + inner] += 1

    a = np.zeros(10, np.int32)
    bump(a)
    assert a.tolist() == [1] * 10


def test_break_and_continue_act_on_the_innermost_loop():
    @tilery.jit
    def mark(Seen: T.Tensor((4, 6), T.int32)):
        with T.Kernel(1, threads=1):
            for i in range(4):
                for j in T.unroll(6):
                    if j == 1:
                        continue
                    if j > i + 1:
                        break
                    Seen[i, j] = 1
                if i == 2:
                    T.loop_break()

    seen = np.zeros((4, 6), np.int32)
    mark(seen)
    assert seen.tolist() == [[1, 0, 0, 0, 0, 0], [1, 0, 1, 0, 0, 0], [1, 0, 1, 1, 0, 0], [0] * 6]


def test_parallel_iterations_hold_loops_of_their_own_lengths():
    @tilery.jit
    def collatz(Start: T.Tensor(37, T.int32)):
        Steps = T.empty((37,), T.int32)
        Sums = T.empty((37,), T.int32)
        with T.Kernel(1, threads=8):
            for i in T.Parallel(37):
                value = T.alloc_var(T.int32, init=Start[i])
                steps = T.alloc_var(T.int32, init=0)
                while value != 1:
                    value = value // 2 if value % 2 == 0 else 3 * value + 1
                    steps += 1
                Steps[i] = steps
                Sums[i] = 0
                for j in T.serial(i):
                    Sums[i] += Start[j]
        return Steps, Sums

    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    steps, sums = collatz(np.arange(1, 38, dtype=np.int32))
    assert steps.tolist() == [count(n) for n in range(1, 38)]
    assert sums.tolist() == [n * (n + 1) // 2 for n in range(37)]


def test_a_loop_reads_its_bounds_once():
    @tilery.jit
    def grow(N: T.Tensor(1, T.int32)):
        with T.Kernel(1, threads=1):
            for _ in T.serial(N[0]):
                N[0] += 1

    n = np.array([3], np.int32)
    grow(n)
    assert n[0] == 6


def test_a_vectorized_loop_keeps_its_dependences():
    @tilery.jit
    def carry(A: T.Tensor(4, T.float32), B: T.Tensor(17, T.float32)):
        with T.Kernel(1, threads=1):
            m = T.alloc_local(1, T.float32)
            m[0] = 0
            for j in T.vectorized(4):
                m[0] = T.max(m[0], A[j])
            B[0] = m[0]
            for j in T.vectorized(16):
                B[j + 1] = B[j] + 1

    b = np.zeros(17, np.float32)
    carry(np.array([1, 9, 2, 3], np.float32), b)
    assert b.tolist() == list(range(9, 26))


@pytest.mark.parametrize("stages", [0, 3])
def test_a_pipelined_loop_sums_any_number_of_tiles(rng, stages):
    @tilery.jit
    def total(A: T.Tensor((5, 24), T.float32), count: T.int32):
        Sum = T.empty((24,), T.float32)
        Last = T.empty((24,), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared(24, T.float32)
            acc = T.alloc_fragment(24, T.float32)
            T.clear(tile)
            T.clear(acc)
            for k in T.Pipelined(count, num_stages=stages):
                T.copy(A[k, 0], tile)
                for i in T.Parallel(24):
                    acc[i] += tile[i]
            T.copy(acc, Sum)
            T.copy(tile, Last)
        return Sum, Last

    a = small(rng, (5, 24))
    for count in (0, 1, 2, 4):
        result, last = total(a, count)
        assert_same(result, a[:count].sum(0))
        assert_same(last, a[count - 1] * (count > 0))


def test_a_pipelined_loop_may_load_its_rows_and_skip_steps(rng):
    @tilery.jit
    def sparse_product(
        A: T.Tensor((4, 16, 16), T.float32), Rows: T.Tensor(6, T.int32), Flags: T.Tensor(6, T.bool)
    ):
        C = T.empty((16, 16), T.float32)
        with T.Kernel(1):
            tile = T.alloc_shared((16, 16), T.float32)
            acc = T.alloc_fragment((16, 16), T.float32)
            T.clear(acc)
            for k in T.Pipelined(6, num_stages=3):
                if Flags[k]:
                    row = Rows[k]
                    T.copy(A[row, :, :], tile)
                    T.gemm(tile, tile, acc)
            T.copy(acc, C)
        return C

    a = small(rng, (4, 16, 16))
    rows, flags = np.array([3, 0, 10**9, 1, 3, -1], np.int32), np.array([1, 0, 1, 1, 1, 0], bool)
    assert_same(sparse_product(a, rows, flags), 2 * a[3] @ a[3] + a[1] @ a[1])


def test_a_pipelined_loop_reads_what_its_last_step_wrote():
    @tilery.jit
    def double_down(A: T.Tensor((6, 16), T.float32)):
        with T.Kernel(1, threads=16):
            tile = T.alloc_shared(16, T.float32)
            for k in T.Pipelined(5, num_stages=3):
                T.copy(A[k, 0], tile)
                for i in T.Parallel(16):
                    A[k + 1, i] = tile[i] * 2

    a = np.ones((6, 16), np.float32)
    double_down(a)
    assert a.T.tolist() == [[1, 2, 4, 8, 16, 32]] * 16


@pytest.mark.parametrize("is_indirect", [False, True])
def test_a_pipelined_product_of_cleared_tiles_takes_just_the_steps_that_it_is_given(rng, is_indirect):
    """The tiles are large enough for asynchronous copies and tensor cores."""

    @tilery.jit
    def product(A: T.Tensor((5, 64, 32), T.float16), Rows: T.Tensor(5, T.int32), count: T.int32):
        C = T.empty((64, 64), T.float32)
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), T.float16), T.alloc_shared((64, 32), T.float16)
            acc = T.alloc_fragment((64, 64), T.float32)
            for each in (a, b, acc):
                T.clear(each)
            for k in T.Pipelined(count, num_stages=3):
                row = Rows[k] if is_indirect else k
                T.copy(A[row, :, :], a)
                T.copy(A[k, :, :], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C)
        return C

    for count in (0, 1, 2, 4):
        a, rows = small(rng, (5, 64, 32), "float16"), np.arange(5, dtype=np.int32)
        rows[:count] = rows[:count][:: -1 if is_indirect else 1].copy()
        a[count:] = np.nan  # A step too many would show.
        x = a.astype(np.float32)
        assert_same(product(a, rows, count), np.einsum("sik,sjk->ij", x[rows[:count]], x[:count]))


def test_a_parallel_range_of_unsigned_bounds_may_be_empty():
    @tilery.jit
    def mark(Marks: T.Tensor(6, T.int32), start: T.uint32, stop: T.uint32):
        with T.Kernel(1, threads=32):
            for i in T.parallel(start, stop):
                Marks[i] += 1

    marks = np.zeros(6, np.int32)
    for start, stop in ((1, 4), (3, 2)):
        mark(marks, start, stop)
    assert marks.tolist() == [0, 1, 1, 1, 0, 0]
