"""What Python's names, branches and calls mean in a kernel."""

import math

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same


def ints(*values):
    return np.array(values, np.int32)


def test_the_three_styles_agree():
    def program(n):
        @T.prim_func
        def double(X: T.Tensor((n,), T.int32), Y: T.Tensor((n,), T.int32)):
            with T.Kernel(1):
                for i in T.Parallel(n):
                    Y[i] = 2 * X[i]

        return double

    @tilery.jit
    def eager(X):
        n = T.const("n")
        X: T.Tensor((n,), T.int32)
        Y = T.empty((n,), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(n):
                Y[i] = 2 * X[i]
        return Y

    x, y = ints(1, 2, 3), ints(0, 0, 0)
    tilery.compile(program(3))(x, y)
    for result in (y, tilery.jit(program, out_idx=[-1])(3)(x), eager(x), eager.compile(n=3)(x)):
        assert_same(result, 2 * x)


def test_a_name_holds_the_value_from_where_it_was_bound():
    @tilery.jit
    def bind(A: T.Tensor(6, T.int32)):
        with T.Kernel(1, threads=1):
            old = A[0]
            A[0] = 5
            A[1] = old
            A[2], A[3] = A[3], A[2]
            v = T.alloc_var(T.int32, init=7)
            snapshot = v + 0
            v = 8
            old += 100
            A[4], A[5] = snapshot * 10 + v, old

    a = ints(1, 2, 3, 4, 0, 0)
    bind(a)
    assert a.tolist() == [5, 1, 4, 3, 78, 101]


def test_a_variable_starts_at_zero_converts_what_it_stores_and_is_carried():
    @tilery.jit
    def accumulate(A: T.Tensor(4, T.float32)):
        Out = T.empty((3, 2), T.float32)
        with T.Kernel(3, threads=1) as b:
            whole = T.alloc_var(T.int32)
            half = T.alloc_var(T.float16, init=2048)
            for i in range(4):
                whole += A[i]
                half = half + 0.5
            Out[b, 0] = whole
            Out[b, 1] = half
        return Out

    assert accumulate(np.full(4, 1.75, np.float32)).tolist() == [[4, 2048]] * 3


def test_a_loop_may_take_the_name_of_a_variable():
    @tilery.jit
    def shadow(A: T.Tensor(4, T.int32)):
        with T.Kernel(1, threads=1):
            i = T.alloc_var(T.int32, init=9)
            A[0] = i
            for i in T.serial(1, 4):
                A[i] = i

    a = ints(0, 0, 0, 0)
    shadow(a)
    assert a.tolist() == [9, 1, 2, 3]


def test_a_name_rebound_in_a_branch_or_loop_cannot_be_read_after_it():
    @tilery.jit
    def clamp(A: T.Tensor(2, T.int32)):
        with T.Kernel(1):
            for i in T.Parallel(2):
                v = A[i]
                if v > 5:
                    v = 5
                A[i] = v

    @tilery.jit
    def count(A: T.Tensor(2, T.int32)):
        with T.Kernel(1):
            c = 0
            for _ in T.serial(2):
                c = c + 1
            A[0] = c

    for kernel in (clamp, count):
        with pytest.raises(tilery.CompileError, match=r"T\.alloc_var"):
            kernel(ints(1, 9))


def test_branches_and_boolean_operators_evaluate_only_what_they_need():
    @tilery.jit
    def classify(A: T.Tensor(7, T.int32)):
        Out = T.empty((4, 7), T.int32)
        with T.Kernel(1):
            table = T.alloc_shared(4, T.int32)
            for i in T.Parallel(4):
                table[i] = i * 10
            for i in T.Parallel(7):
                x = A[i]
                if x < 0:
                    Out[0, i] = -1
                elif x:
                    Out[0, i] = 1
                else:
                    Out[0, i] = 0
                Out[1, i] = 0 <= x < 4 and table[x] > 10
                Out[2, i] = not (x < 0 or x > 3 or table[x] == 0)
                Out[3, i] = table[x] if 0 <= x < 4 else -1
        return Out

    assert classify(ints(-9, 0, 1, 2, 3, 4, 10**9)).tolist() == [
        [-1, 0, 1, 1, 1, 1, 1],
        [0, 0, 0, 1, 1, 0, 0],
        [0, 0, 1, 1, 1, 0, 0],
        [-1, 0, 10, 20, 30, -1, -1],
    ]


def test_python_runs_at_compile_time():
    weights = {"left": 1, "right": 100}

    def blend(values):
        return sum(value * weight for value, weight in zip(values, weights.values(), strict=True))

    @tilery.jit
    def mix(A: T.Tensor(4, T.int32), bias=None):
        Out = T.empty((3,), T.int32)
        with T.Kernel(1):
            if bias is None:
                offset = math.factorial(len(weights) + 1)
            else:
                offset = bias.missing
            for i in T.Parallel(min(3, A.shape[0])):
                Out[i] = blend([A[i + step] for step in range(2)]) + offset
        return Out

    assert mix(ints(1, 2, 3, 4)).tolist() == [207, 308, 409]


def test_macros_take_buffers_by_reference_and_scalars_by_value():
    @T.macro
    def power(x, n):
        if n == 0:
            return 1
        return x * power(x, n - 1)

    @T.macro
    def overwrite(buffer, value):
        buffer[0] = 50
        buffer[1] = value

    @T.macro
    def increment(target: T.Ref):
        target += 1

    @T.macro
    def total(buffer):
        result = T.alloc_var(T.int32, init=0)
        for i in T.serial(2):
            result += buffer[i]
        return result

    @tilery.jit
    def expand(A: T.Tensor(6, T.int32)):
        with T.Kernel(1, threads=1):
            A[2] = power(A[0], 3)
            overwrite(A, A[0])
            result = T.alloc_var(T.int32, init=7)
            increment(result)
            increment(A[3])
            A[4] = total(A) + total(A)
            A[5] = result

    a = ints(3, 0, 0, 0, 0, 0)
    expand(a)
    assert a.tolist() == [50, 3, 27, 1, 106, 8]


def test_names_that_mean_something_in_c_or_cuda_are_just_names():
    @tilery.jit
    def main(max: T.Tensor(4, T.float32), int: T.Tensor(4, T.float32), double: T.float32):
        threadIdx = T.empty((4,), T.float32)
        with T.Kernel(1) as block:
            float = T.alloc_shared(4, T.float32)
            expf = T.alloc_fragment(4, T.float32)
            T.copy(int, float)
            for signed in T.Parallel(4):
                größe = T.max(max[signed], float[signed])
                expf[signed] = größe + T.exp(double) + block
            T.copy(expf, threadIdx)
        return threadIdx

    a = np.arange(4, dtype=np.float32)
    assert main(a, a[::-1].copy(), 0.0).tolist() == [4, 3, 3, 4]


def test_a_run_time_assertion_reports_its_line_and_leaves_the_kernel_usable(survives_faults):
    @tilery.jit
    def checked(A: T.Tensor(8, T.int32)):
        with T.Kernel(8, threads=1) as b:
            assert A[b] >= 0, 'is "negative" %s\\n */'
            A[b] += 1

    with pytest.raises(tilery.TileryError, match=r"test_evaluation\.py:\d+") as caught:
        checked(ints(0, 0, 0, 0, 0, -1, 0, 0))
    assert 'is "negative" %s\\n */' in str(caught.value).splitlines()[0]
    a = np.zeros(8, np.int32)
    checked(a)
    assert (a == 1).all()


def test_membership_of_a_run_time_value_is_tested_at_run_time():
    @tilery.jit
    def members(A: T.Tensor(9, T.int32), n: T.int32):
        Out = T.empty((9, 6), T.bool)
        with T.Kernel(1):
            for i in T.Parallel(9):
                Out[i, 0] = A[i] in {1, 3}
                Out[i, 1] = A[i] not in (0, n)
                Out[i, 2] = A[i] in range(4, -4, -3)
                Out[i, 3] = A[i] in range(n)
                Out[i, 4] = 2 in [A[i], -A[i]]
                Out[i, 5] = A[i] in range(0)
        return Out

    expected = [
        [a in {1, 3}, a not in (0, 2), a in range(4, -4, -3), a in range(2), 2 in [a, -a], False]
        for a in range(-4, 5)
    ]
    assert members(ints(*range(-4, 5)), 2).tolist() == expected


def test_python_objects_may_be_rewritten_by_each_loop_that_uses_them():
    @tilery.jit
    def corners(A: T.Tensor((3, 3), T.int32)):
        with T.Kernel(1, threads=1):
            at, state = [0, 0], {"step": 2, "total": T.alloc_var(T.int32)}
            for i in range(3):
                at[0] = i
                A[at[0], at[1]] = 1
                state["total"] += state["step"]
            at[0] = 2
            at[1] += 2
            A[at[0], at[1]] = state["total"]

    a = np.zeros((3, 3), np.int32)
    corners(a)
    assert a.tolist() == [[1, 0, 0], [1, 0, 0], [1, 0, 6]]


def test_a_counter_in_a_python_list_warns_that_no_loop_carries_it():
    @tilery.jit
    def count(A: T.Tensor(3, T.int32)):
        with T.Kernel(1, threads=1):
            counter = [0]
            for i in range(3):
                counter[0] += 1
                A[i] = counter[0]

    with pytest.warns(tilery.TileryWarning, match="item 0 of a Python list.*T.alloc_var"):
        count(ints(0, 0, 0))


def test_a_deleted_variable_frees_its_name():
    @tilery.jit
    def reuse(A: T.Tensor(1, T.float32)):
        with T.Kernel(1, threads=1):
            v = T.alloc_var(T.int32)
            del v
            v = 2.5
            A[0] = v

    a = np.zeros(1, np.float32)
    reuse(a)
    assert a[0] == 2.5


def test_break_leaves_the_last_axis_of_a_grid():
    @tilery.jit
    def triangle(A: T.Tensor((3, 3), T.int32)):
        with T.Kernel(1, threads=1):
            for i, j in T.grid(3, 3):
                if j > i:
                    break
                A[i, j] = 1

    a = np.zeros((3, 3), np.int32)
    with pytest.warns(tilery.TileryWarning, match="only the last axis"):
        triangle(a)
    assert_same(a, np.tri(3, dtype=np.int32))


def test_rounding_modes_and_the_keywords_of_clamp():
    @tilery.jit
    def rounded(A: T.Tensor(7, T.float32)):
        Out = T.empty((2, 7), T.float32)
        with T.Kernel(1):
            for i in T.Parallel(7):
                Out[0, i] = T.round(A[i], "ties-away-from-zero")
                Out[1, i] = T.clamp(T.round(A[i]), min_val=-1, max_val=2)
        return Out

    a = np.array([0.5, -0.5, 2.5, -2.5, 0.49999997, 2**23 + 1, np.inf], np.float32)
    assert rounded(a).tolist() == [[1, -1, 3, -3, 0, 2**23 + 1, np.inf], [0, 0, 2, -1, 0, 2, 2]]


def test_python_may_build_a_very_deep_expression():
    def squares(x):
        result = -1
        for n in range(300):
            result = T.if_then_else(x == n, n * n, result)
        return result

    @tilery.jit
    def deep(A: T.Tensor(3, T.int32)):
        with T.Kernel(1, threads=1):
            A[0] = sum(A[n % 2] for n in range(600))
            A[1] = squares(A[2])

    a = ints(1, 2, 7)
    deep(a)
    assert a.tolist() == [900, 49, 7]


def test_the_named_result_of_an_atomic_may_be_chosen():
    @tilery.jit
    def ticket(A: T.Tensor(2, T.int32)):
        with T.Kernel(1, threads=1):
            previous = T.atomic_add(A[0], 1, return_prev=True)
            A[1] = T.if_then_else(A[1] > 0, previous, 0)

    a = ints(5, 1)
    ticket(a)
    assert a.tolist() == [6, 5]
