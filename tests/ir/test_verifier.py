import pytest

from tilery import ir
from tilery.dtypes import DType, bool_, float16, float32, int8, int32
from tilery.errors import CompileError, Span
from tilery.ir import Scope, build

ZERO, FOUR, ONE = build.index(0), build.index(4), build.const(1, float32)
A = build.buffer("A", [4, 4], float32, Scope.GLOBAL)
TILE = build.buffer("tile", [4, 4], float32, Scope.SHARED)
ROW = build.buffer("row", [4], float32, Scope.LOCAL)
i, j, x = build.var("i"), build.var("j"), build.var("x", float32)
whole = build.whole


def launch(*body):
    threads = tuple(map(build.var, "xyz"))
    return ir.Launch((build.var("b"),), (FOUR,), threads, (4, 1, 1), body)


def kernel(*body):
    return ir.PrimFunc("f", (A,), (launch(ir.Allocate(TILE), ir.Allocate(ROW), *body),))


def store(value):
    return ir.BufferStore(A, (ZERO, ZERO), value)


def parallel(*body, var=i):
    return ir.Parallel((var,), (FOUR,), body)


MISTAKES = {
    "x is used where it is not defined": [ir.If(build.TRUE, (ir.Bind(x, ONE),)), store(x)],
    "x is defined more than once": [ir.If(build.TRUE, (ir.Bind(x, ONE),), (ir.Bind(x, ONE),))],
    "view is used where": [ir.BufferStore(ir.Buffer("view", A.data, float32, ()), (), ONE)],
    "takes 128 bytes of a memory that has 64": [
        ir.DeclBuffer(ir.Buffer("view", TILE.data, float32, (build.index(32),)))
    ],
    "has 2 axes but is given 1": [ir.BufferStore(A, (ZERO,), ONE)],
    "an index of A must be an integer": [ir.BufferStore(A, (ZERO, ONE), ONE)],
    "must be float32, not int64": [store(ZERO)],
    "differ in dtype": [store(ir.Call("add", (ONE, ZERO), float32))],
    "floordiv does not take float32": [store(ir.Call("floordiv", (ONE, ONE), float32))],
    "gives bool, not float32": [store(ir.Call("lt", (ONE, ONE), float32))],
    "takes 1 arguments": [store(ir.Call("exp", (ONE, ONE), float32))],
    "is not an intrinsic": [store(ir.Call("frobnicate", (), float32))],
    "has an effect": [store(ir.Call("prefetch", (ir.AddressOf(A, (ZERO, ZERO)),), float32))],
    "differ in width": [store(ir.Call("reinterpret", (ZERO,), float32))],
    "int8 cannot hold": [store(ir.Cast(ir.Const(200, int8), float32))],
    "float16 cannot hold": [store(ir.Cast(ir.Const(0.1, float16), float32))],
    "boolx4 condition cannot choose": [store(ir.Select(ir.Const(True, DType("boolx4")), ONE, ONE))],
    "a condition must be bool": [ir.While(ZERO, ())],
    "the stop of i must be int64": [ir.For(i, ZERO, build.const(4, int32), ())],
    "break cannot leave a T.Parallel": [ir.For(j, ZERO, FOUR, (parallel(ir.Break()),))],
    "continue has no loop": [ir.For(j, ZERO, FOUR, (ir.Section("s", (ir.Continue(),)),))],
    "T.Parallel loops cannot nest": [parallel(parallel(var=j))],
    "cannot be inside T.Parallel": [parallel(ir.Fill(whole(TILE), ONE))],
    "T.Kernel blocks cannot nest": [launch()],
    "allocated in a kernel": [ir.Allocate(build.buffer("G", [4], float32, Scope.GLOBAL))],
    "run-time shape": [parallel(ir.Allocate(build.buffer("L", [i], float32, Scope.LOCAL)))],
    "tile gives 4 x 4 elements, but row takes 4": [ir.Copy(whole(TILE), whole(ROW))],
    "tile gives 4 elements, but A takes 4 x 4": [ir.Reduce("add", whole(TILE), whole(A), 1)],
    "has no axis 2": [ir.Scan("add", whole(TILE), whole(TILE), 2)],
    "cannot be combined by bit_or": [ir.Atomic("bit_or", A, (ZERO, ZERO), ONE)],
    "is not a matrix": [ir.Gemm(whole(ROW), whole(TILE), whole(TILE), False, False, build.FALSE)],
    "cannot multiply": [
        ir.Gemm(ir.Region(A, (ZERO, ZERO), (FOUR, ZERO)), whole(A), whole(TILE), False, False, build.TRUE)
    ],
}


@pytest.mark.parametrize("message", MISTAKES)
def test_each_rule_is_enforced(message):
    with pytest.raises(CompileError, match=message):
        ir.verify(kernel(*MISTAKES[message]))


def test_tile_code_must_be_in_a_kernel_and_the_error_has_its_line():
    span = Span("user.py", 7)
    with pytest.raises(CompileError, match="outside any kernel") as caught:
        ir.verify(ir.PrimFunc("f", (A,), (ir.Fill(whole(A), ONE, span=span),)))
    assert caught.value.span == span


def test_lowered_code_is_accepted():
    vector = DType("float32x4")
    loaded = ir.Call("load", (ir.AddressOf(A, (i, ZERO)),), vector)
    positive = ir.Call("gt", (loaded, ir.Const(0.0, vector)), bool_.with_lanes(4))
    value = ir.Select(positive, loaded, ir.Const(-0.0, vector))
    write = ir.Evaluate(ir.Call("store", (ir.AddressOf(A, (i, ZERO), True), value), vector))
    func = kernel(
        ir.Section("relu", (ir.For(i, ZERO, FOUR, (write,)),)), parallel(ir.Fill(whole(ROW), ONE), var=j)
    )
    assert ir.verify(func) is func
