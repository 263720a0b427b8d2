import numpy as np
import pytest

import tilery
import tilery.language as T
from support.abilities import has_dtype
from support.editing import in_new_process


@pytest.fixture
def printed(target, capfd):
    """Runs a program, after reading it back from its script, and gives the lines that it prints."""
    if tilery.Target(target).kind == "cpu" and not tilery.Target(target).cpu.runs_here:
        pytest.skip("the emulator's standard output carries its results")

    def run(func, *arguments):
        again = tilery.from_source(func.script())
        tilery.ir.assert_structural_equal(again, func)
        tilery.compile(func)(*arguments)
        return capfd.readouterr().out.splitlines()

    return run


def test_a_vector_prints_its_lanes(printed):
    @T.prim_func
    def show(X: T.Tensor(1, T.int32x2)):
        with T.Kernel(1, threads=1):
            T.print(X)
            T.print(X[0] * 2, "twice")

    assert printed(show, np.int32([[3, -4]])) == ["[block 0] X[0] = 3, -4", "[block 0] twice: 6, -8"]


def test_scalars_of_every_dtype(printed):
    values = {
        "bool": (True, "True"),
        "int8": (-128, "-128"),
        "uint8": (255, "255"),
        "int16": (-300, "-300"),
        "uint16": (65535, "65535"),
        "int32": (-(2**31), "-2147483648"),
        "uint32": (2**32 - 1, "4294967295"),
        "int64": (-(2**63), "-9223372036854775808"),
        "uint64": (2**64 - 1, "18446744073709551615"),
        "float16": (0.1, "0.099975586"),
        "bfloat16": (-1.5, "-1.5"),
        "float32": (0.1, "0.1"),
        "float64": (1 / 3, "0.3333333333333333"),
    }
    values = {dtype: pair for dtype, pair in values.items() if has_dtype(dtype)}

    @T.prim_func
    def show():
        with T.Kernel(1):
            cells = [T.alloc_shared((1,), dtype) for dtype in values]
            [T.fill(cell, T.cast(values[cell.dtype][0], cell.dtype)) for cell in cells]
            [T.print(cell[0], cell.dtype) for cell in cells]

    assert printed(show) == [f"[block 0] {dtype}: {text}" for dtype, (_, text) in values.items()]


def test_special_floats(printed):
    @T.prim_func
    def show(X: T.Tensor((7,))):
        with T.Kernel(1):
            T.print(X)

    x = np.array([np.nan, -np.nan, -np.inf, -0.0, 3, 1e20, 16777215], np.float32)
    texts = ["nan", "nan", "-inf", "-0.0", "3.0", "1e+20", "16777215.0"]
    assert printed(show, x) == [f"[block 0] X[{i}] = {text}" for i, text in enumerate(texts)]


def test_how_often_a_line_prints(printed):
    @T.prim_func
    def show(X: T.Tensor((4,), "int32"), n: T.int32):
        with T.Kernel(2, threads=3) as b:
            tx = T.get_thread_binding()
            same = T.alloc_var("int32", init=n + b)
            T.print(same)
            if b == 1:
                T.print(X[tx], "own")
                if tx > 0:
                    T.print(msg="some")
                for k in T.serial(tx):
                    T.print(k)
                for i in T.Parallel(4):
                    X[i] += 1
                    T.print(X[i])

    assert printed(show, np.array([5, 6, 7, 8], np.int32), 10) == [
        "[block 0] 10",
        "[block 1] 11",
        *(f"[block 1, thread {tx}] own: {5 + tx}" for tx in range(3)),
        "[block 1] some",
        "[block 1, thread 1] 0",
        "[block 1, thread 2] 0",
        "[block 1, thread 2] 1",
        *(f"[block 1, i={i}] {6 + i}" for i in range(4)),
    ]


def test_tiles_print_as_they_are_at_that_moment(printed):
    @T.prim_func
    def show(A: T.Tensor((16, 16), "float16"), C: T.Tensor((16, 16))):
        with T.Kernel(1):
            a, c = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.copy(A, a)
            T.gemm(a, a, c, clear_accum=True)
            T.print(a[3, 4:6])
            for i, j in T.Parallel(16, 16):
                c[i, j] += j
            T.print(c[15, 14:], "sum")
            for i, j in T.Parallel(16, 16):
                c[i, j] *= 2
            T.copy(c, C)

    c = np.zeros((16, 16), np.float32)
    lines = ["a[3, 4] = 1.0", "a[3, 5] = 1.0", "sum: c[15, 14] = 30.0", "sum: c[15, 15] = 31.0"]
    assert printed(show, np.ones((16, 16), np.float16), c) == [f"[block 0] {line}" for line in lines]
    assert c[15, 15] == 62


def test_a_long_loop_prints_each_iteration(printed):
    @T.prim_func
    def show(X: T.Tensor((100,))):
        with T.Kernel(1):
            for i in T.Parallel(128):
                X[i] = i
                T.print(msg="here")

    assert printed(show, np.zeros(100, np.float32)) == [f"[block 0, i={i}] here" for i in range(128)]


def test_messages_stay_text(printed, survives_faults):
    message = '%n %s "quoted" \\ ??/ */ é\nnext\0'

    @T.prim_func
    def show(n: T.int32):
        with T.Kernel(1):
            T.print(n, message)
            T.device_assert(n > 0, message[:-1])

    assert printed(show, 1) == ['[block 0] %n %s "quoted" \\ ??/ */ é', "next\\0: 1"]
    with pytest.raises(tilery.KernelError) as caught:
        printed(show, 0)
    assert (caught.value.kind, caught.value.message) == ("assertion", f"assertion failed: {message[:-1]}")
    assert "T.device_assert" in caught.value.source_text


def test_uninitialised_data_prints(printed, target):
    @T.prim_func
    def show():
        with T.Kernel(1):
            tile = T.alloc_shared((2,), "int32")
            tile[0] = 4
            T.print(tile)

    known, unknown = printed(show)
    assert known == "[block 0] tile[0] = 4" and unknown.startswith("[block 0] tile[1] = ")
    assert unknown.endswith("uninitialized") == (target == "interpreter")


def test_a_print_belongs_in_a_kernel():
    with pytest.raises(tilery.CompileError, match=r"T\.print is outside T\.Kernel"):

        @T.prim_func
        def show(n: T.int32):
            T.print(n)


def test_lines_are_whole_and_in_step_with_python_s(tmp_path):
    (tmp_path / "many.py").write_text(
        "import tilery.language as T\n"
        "@T.prim_func\n"
        "def many():\n"
        "    with T.Kernel(300) as b:\n"
        "        T.print(b * 2, 'twice')\n"
    )
    output = in_new_process(
        f"""
        import runpy
        kernel = tilery.compile(runpy.run_path({str(tmp_path / "many.py")!r})["many"], target="cpu")
        print("before"); kernel(); print("after")
        """
    )
    assert output.splitlines() == ["before", *(f"[block {b}] twice: {2 * b}" for b in range(300)), "after"]
