"""What names, control flow and macros mean, judged by running the traced program."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery import ir
from tilery.ir.traversal import walk


def run(body, values=(0,) * 8, threads=1):
    """The contents of `A` after the macro `body(A)`."""

    @T.prim_func
    def kernel(A: T.Tensor(len(values), "int32")):
        with T.Kernel(1, threads=threads):
            body(A)

    ir.assert_structural_equal(tilery.from_source(kernel.script()), kernel)
    array = np.array(values, np.int32)
    tilery.compile(kernel, target="interpreter")(array)
    return array.tolist()


def nodes(func, kind):
    return [node for node in walk(func.body) if isinstance(node, kind)]


def test_a_load_keeps_its_value_wherever_it_is_held():
    def helper(A):
        old = A[0]
        A[0] = 50
        return old

    @T.macro
    def overwrite(A):
        A[1] = 60
        return 0

    @T.macro
    def body(A):
        held = {"pair": [A[0], A[1] + 1]}
        A[2] = helper(A)
        A[3] = A[1] + overwrite(A)
        for i in range(2):
            A[4 + i] = held["pair"][0] + held["pair"][1]
            A[0] += 1

    assert run(body, [1, 2, 0, 0, 0, 0]) == [52, 60, 1, 2, 4, 4]


def test_a_held_conditional_load_stays_conditional():
    @T.macro
    def body(A):
        S = T.alloc_shared(2, "int32")
        T.fill(S, 7)
        held = [S[A[0]] if A[0] < 2 else -1]
        T.clear(S)
        A[1] = held[0]

    assert run(body, [9, 0]) == [9, -1]
    assert run(body, [1, 0]) == [1, 7]


def test_a_named_region_keeps_its_bounds_and_copies_nothing():
    @T.macro
    def body(A):
        window = A[A[0] : A[0] + 2]
        A[0] = 5
        A[2] = 9
        T.copy(window, A[6:8])
        window[-1] = 4

    assert run(body, [2, 0, 0, 3, 0, 0, 0, 0]) == [5, 0, 9, 4, 0, 0, 9, 3]


def test_all_right_sides_are_evaluated_first():
    @T.macro
    def body(A):
        a, b = T.alloc_var("int32", A[0]), T.alloc_var("int32", init=A[1])
        a, b = b, a
        (A[0], A[1]), *rest = (a, b), A[3], A[2]
        A[2], A[3] = rest
        A[4] = c = A[4] + 1
        A[5] = c

    assert run(body, [1, 2, 3, 4, 5, 0]) == [2, 1, 4, 3, 6, 6]


def test_the_second_arm_does_not_see_what_the_first_bound():
    @T.macro
    def body(A):
        x, scale = A[1], 10

        def scaled():
            return x * scale

        if A[0] > 0:
            x, scale = x + 1, 100
            A[2] = scaled()
        elif A[0] < 0:
            x = -x
            A[2] = scaled()
        else:
            A[2] = scaled()

    assert [run(body, [sign, 3, 0])[2] for sign in (1, -1, 0)] == [400, -30, 30]


def test_a_python_value_that_every_path_agrees_on_stays_readable():
    @T.macro
    def body(A):
        same = 3
        for i in range(2):
            same, new = 3, 4
            A[i] = 1
        A[2] = same + new

    assert run(body, [0, 0, 0]) == [1, 1, 7]


def test_python_containers_change_freely_where_no_result_depends_on_how_often():
    log = []

    @T.macro
    def body(A):
        table, stack = [[1], 2, 3], []
        for i in range(2):
            log.append("loop")
            rows = [[], []]
            for row in rows:
                row.append(i + 1)
            stack.append(5)
            A[i] = rows[1][0] + len(rows[0]) + stack.pop()
        if A[0] > 0:
            log.append("then")
            table[0].append(9)
            table[1] = 7
        else:
            log.append("else")
        A[2] = table[2] + len(stack)
        table[0], table[1] = 10, 20
        A[3] = sum(table)

    assert run(body, [0] * 4) == [7, 8, 3, 33]
    assert log == ["loop", "then", "else"]


def test_a_name_rebound_in_a_loop_is_not_carried_and_warns():
    @T.macro
    def body(A):
        x = A[0]
        for i in range(1, 3):
            x = x + 1
            A[i] = x

    with pytest.warns(tilery.TileryWarning, match="x is assigned in a run-time loop.*T.alloc_var"):
        assert run(body, [5, 0, 0]) == [5, 6, 6]


def test_assigning_a_variable_stores_unless_the_value_is_new_memory():
    @T.macro
    def body(A):
        v = T.alloc_var("int32", 1)
        w = T.alloc_var("int32", "local.var", init=2)
        v = w
        copy = v
        w = 3
        v[0] += 10.9
        A[0], A[1], A[2] = v[0], w, copy
        v = T.alloc_var("float32", 0.5)
        A[3] = v * 4
        w = T.alloc_local(1, "int32")
        w[0] = 8
        A[4] = w[0]

    assert run(body, [0] * 5) == [12, 3, 2, 2, 8]


def test_variables_work_in_lists_attributes_and_closures():
    @T.macro
    def body(A):
        sums = [T.alloc_var("int32") for _ in range(2)]
        state = SimpleNamespace(count=T.alloc_var("int32"))
        total = T.alloc_var("int32")

        @T.macro
        def add(x):
            nonlocal total
            total += x

        for i in range(4):
            sums[0] += i
            for each in sums:
                each += 1
            state.count += 1
            add(i * 2)
        first = sums[0]
        first += 100
        A[0], A[1], A[2], A[3] = sums[0], sums[1], state.count, total

    assert run(body, [0] * 4) == [10, 4, 4, 12]


def test_a_variable_without_init_is_zeroed_once_and_one_with_init_each_time():
    @T.macro
    def body(A):
        for i in range(3):
            once, each = T.alloc_var("int32"), T.alloc_var("int32", 0)
            once += 1
            each += 1
            A[i] = once * 10 + each
        for i in T.Parallel(2):
            own = T.alloc_var("int32")
            own += 5
            A[3 + i] = own

    assert run(body, [0] * 5) == [11, 21, 31, 5, 5]


def test_a_loop_over_python_objects_unrolls_with_its_jumps():
    @T.macro
    def body(A):
        for position, value in enumerate([5, None, 7, "stop", 9]):
            if value is None:
                continue
            if value == "stop":
                break
            A[position] = value
        else:
            A[4] = -1

    assert run(body, [0] * 5) == [5, 0, 7, 0, 0]


def test_a_stepped_loop_reads_its_bounds_once():
    @T.macro
    def body(A):
        for i in range(A[0], A[1], A[2]):
            A[0], A[1], A[2] = 0, 0, 0
            A[i] = i

    assert run(body, [7, 2, -2, 0, 0, 0, 0, 0]) == [0, 0, 0, 3, 0, 5, 0, 7]


def test_a_while_loop_runs_the_statements_of_its_condition_each_time():
    @T.macro
    def body(A):
        while T.atomic_add(A[0], 1, return_prev=True) < 4:
            if A[0] == 2:
                continue
            A[1] += 1
        while False:
            A[1] = undefined  # noqa: F821

    assert run(body, [0, 0]) == [5, 3]


def test_a_macro_recurses_returns_and_assigns_references():
    @T.macro
    def power(x, n):
        if n == 0:
            return 1
        return x * power(x, n - 1)

    @T.macro
    def exchange(a: T.Ref, b: "T.Ref"):
        a, b = b, a

    @T.macro
    def by_value(x, *, step=1):
        x += step
        return x

    @T.macro
    def body(A):
        v = T.alloc_var("int32", 3)
        exchange(A[v], v)
        A[0] = power(v, 3)
        A[1] = by_value(v, step=5) + v

    assert run(body, [0, 0, 0, 2]) == [8, 9, 0, 3]


def test_an_element_passed_to_a_macro_is_still_the_origin_of_a_tile():
    @T.macro
    def load(origin, tile):
        T.copy(origin, tile)

    @T.macro
    def body(A):
        S = T.alloc_shared(2, "int32")
        load(A[1], S)
        T.copy(S, A[3])

    assert run(body, [1, 2, 3, 0, 0]) == [1, 2, 3, 2, 3]


def test_built_in_functions_take_run_time_values():
    @T.macro
    def body(A):
        x = A[0]
        A[1] = min(x, 2, 5) + max([x, -9]) + abs(x)
        A[2] = int(float(x) / 2) + x**2 + 2 ** abs(x)
        A[3] = any(x == c for c in (1, -3)) + 2 * all([x < 0, True]) + 4 * bool(x + 3)
        A[4] = sum(x * w for w in range(3)) + (0 if isinstance(max(1, 2), int) else 99)
        A[5] = (-4 < x <= -3 != 0) + 2 * (not x) + 4 * ((y := x + 3) == 0) + y

    assert run(body, [-3, 0, 0, 0, 0, 0]) == [-3, -3, 16, 3, -9, 5]


def test_other_python_statements_run_while_tracing():
    @T.macro
    def body(A):
        import math

        match SimpleNamespace(kind="pair", sizes=(2, 3)):
            case SimpleNamespace(sizes=(rows, columns)):
                count = rows * columns
        try:
            count += {}["missing"]
        except KeyError:
            count += math.isqrt(4)
        A[0] = int(f"{count}{len(A.shape)}")

    assert run(body, [0]) == [81]


def test_a_perfect_parallel_nest_is_one_loop_and_any_other_inner_one_is_serial():
    @T.prim_func
    def kernel(A: T.Tensor((4, 4))):
        with T.Kernel(1):
            for i in T.Parallel(4):
                for j in T.Parallel(4):
                    A[i, j] = 0
            for i in T.Parallel(4):
                for j in T.Parallel(i):
                    A[i, j] = 1

    assert [len(loop.vars) for loop in nodes(kernel, ir.Parallel)] == [2, 1]
    assert len(nodes(kernel, ir.For)) == 1


def test_a_parallel_loop_fills_each_threads_own_array():
    @T.macro
    def body(A):
        own = T.alloc_local(3, "int32")
        for i in T.Parallel(3):
            own[i] = i + T.get_thread_binding()
        A[T.get_thread_binding()] = own[0] + own[1] + own[2]

    assert run(body, [0] * 4, threads=4) == [3, 6, 9, 12]


def test_a_parallel_loop_that_accumulates_per_thread_stays_shared():
    @T.macro
    def body(A):
        own = T.alloc_local(2, "int32")
        T.clear(own)
        for i in T.Parallel(8):
            for k in T.serial(2):
                own[k] += i
        T.atomic_add(A[0], own[0] + own[1])

    assert run(body, [0], threads=4) == [56]


def test_persistent_workers_visit_each_point_once():
    @T.prim_func
    def kernel(A: T.Tensor((3, 11), "int32")):
        with T.Kernel(4, threads=1) as worker:
            for i, j in T.Persistent([3, 11], 4, worker):
                A[i, j] += 1

    counts = np.zeros((3, 11), np.int32)
    tilery.compile(kernel, target="interpreter")(counts)
    assert (counts == 1).all()


def test_nodes_carry_the_users_names_and_lines():
    def double(x):
        return x[0] * 2

    @T.prim_func
    def kernel(A: T.Tensor(4)):
        with T.Kernel(1) as (block,):
            left, right = T.alloc_shared(4, "float32"), T.alloc_local(4, "float32")
            for row in T.serial(4):
                twice = double(A)
                left[row] = right[block] = twice

    (launch,) = kernel.body
    assert [var.name for var in launch.block_vars] == ["block"]
    assert [node.buffer.name for node in nodes(kernel, ir.Allocate)] == ["left", "right"]
    assert [node.var.name for node in nodes(kernel, ir.For | ir.Bind)] == ["row", "twice"]
    assert [node.span.text.split()[0] for node in nodes(kernel, ir.Stmt | ir.BufferLoad)] == [
        *("with", "left,", "left,", "for", "twice", "return", "left[row]", "left[row]")
    ]


def test_a_buffer_describes_itself():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((2, n, 3), "half"), B: T.StridedTensor((2, 2), (1, 8)), k: "int64"):  # noqa: F821
        assert (A.name, A.dtype, A.scope(), k.dtype) == ("A", "float16", "global", "int64")
        assert (A.shape[0], A.strides[1:], B.strides) == (2, (3, 1), (1, 8))
        with T.Kernel(1):
            S = T.alloc_shared((4, 2), T.int32)
            halves = T.view(S, (16,), T.int16)
            assert isinstance(S, T.Buffer) and {S: 1}[S] and isinstance(k, T.PrimExpr)
            assert (halves.name, halves.shape, halves.scope()) == ("halves", (16,), "shared.dyn")

    assert len(kernel.params) == 3


def test_threads_trace_independently():
    def program(size):
        @T.prim_func
        def kernel(A: T.Tensor(size)):
            with T.Kernel(1):
                for i in list(range(size)):
                    A[i] = size

        return kernel

    sizes = range(100, 116)
    with ThreadPoolExecutor(4) as pool:
        for size, func in zip(sizes, pool.map(program, sizes), strict=True):
            assert [store.value.value for store in nodes(func, ir.BufferStore)] == [size] * size
