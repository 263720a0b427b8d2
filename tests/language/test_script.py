import functools
import operator
import runpy

import pytest

import tilery
import tilery.language as T
from support.random_ir import random_function
from tilery import ir
from tilery.errors import ArgumentError, CompileError

SCRIPT = """\
# Tilery script, version 2
import tilery.language as T

m = T.dynamic("m")


@T.prim_func
def scaled_product(
    A: T.Tensor((m, 64), T.float16),
    B: T.StridedTensor((32, 64), (1, 32), T.float16),
    scale: T.float32,
):
    C = T.empty((m, 32), dtype=T.float32)
    with T.Kernel((m + 15) // 16, threads=64) as bx:
        a = T.alloc_shared((16, 32), T.float16)
        b = T.alloc_shared((32, 32), T.float16)
        c = T.alloc_fragment((16, 32), T.float32)
        top = T.alloc_fragment((16,), T.float32)
        T.clear(c)
        for k in T.Pipelined(2, num_stages=2):
            T.copy(A[bx * 16 : bx * 16 + 16, k * 32 : k * 32 + 32], a)
            T.copy(B[:, k * 32 : k * 32 + 32], b)
            T.gemm(a, b, c, transpose_B=True)
        T.reduce_max(c, top, dim=1)
        for i, j in T.Parallel(16, 32):
            total = T.alloc_var(T.float32, init=0.0)
            row = bx * 16 + i
            if m > row and j % 2 == 0:
                total = T.exp2((c[i, j] - top[i]) * scale)
            elif j > 30:
                total = -T.infinity(T.float32)
            C[row, j] = T.max(total, 0.1)
    return C
"""


def assert_round_trip(func):
    again = tilery.from_source(ir.verify(func).script())
    ir.assert_structural_equal(again, func)
    assert again.name == func.name


def test_a_script_is_ordinary_source_that_prints_as_itself():
    assert tilery.from_source(SCRIPT).script() == SCRIPT


def test_a_script_runs_as_a_file(tmp_path):
    (tmp_path / "kernel.py").write_text(SCRIPT)
    func = runpy.run_path(str(tmp_path / "kernel.py"))["scaled_product"]
    ir.assert_structural_equal(func, tilery.from_source(SCRIPT))


@pytest.mark.parametrize("seed", range(100))
def test_any_verified_function_survives_the_round_trip(seed):
    assert_round_trip(random_function(seed))


def test_a_very_long_expression_survives_the_round_trip():
    @T.prim_func
    def polynomial(A: T.Tensor(200)):
        with T.Kernel(1):
            if A[0] > 0:
                A[0] = 1
            elif A[0] < functools.reduce(operator.add, [A[n] for n in range(200)]):
                A[0] = 2

    assert_round_trip(polynomial)


def test_hand_written_source_may_be_indented_and_use_given_names():
    func = tilery.from_source(
        """
        @T.prim_func
        def bump(X: T.Tensor((n,), "int32")):
            with T.Kernel(1, threads=n):
                X[T.get_thread_binding()] += 1
        """,
        extra_vars={"n": 8},
    )
    assert (func.name, func.body[0].threads) == ("bump", (8, 1, 1))


@pytest.mark.parametrize(
    ("old", "new", "message", "line"),
    [
        ("version 2", "version 3", "this script has version 3", 1),
        ("T.clear(c)", "T.clear(c))", "SyntaxError", 19),
        ("T.clear(c)", "T.claer(c)", "did you mean T.clear", 19),
        ("T.clear(c)", 'c[0, 0] = T.call("exp", 1, dtype=T.float32)', "exp does not take int32", 19),
        ("T.clear(c)", "assert 1 > 2", "AssertionError", 19),
        ('T.dynamic("m")', "1 // 0", "ZeroDivisionError", 4),
    ],
)
def test_a_mistake_in_a_script_quotes_its_line(old, new, message, line):
    with pytest.raises(CompileError, match=message) as caught:
        tilery.from_source(SCRIPT.replace(old, new))
    assert caught.value.span.line == line
    assert new in caught.value.source_text


def test_a_script_holds_exactly_one_function():
    with pytest.raises(CompileError, match="defines none"):
        tilery.from_source("x = 1")
    with pytest.raises(CompileError, match="defines scaled_product, other"):
        tilery.from_source(SCRIPT + SCRIPT.replace("scaled_product", "other"))
    with pytest.raises(ArgumentError, match="source text"):
        tilery.from_source(SCRIPT.encode())
