"""`T.ir`: explicit forms that scripts use for IR which ordinary source would not give exactly.

Each builds one node from its arguments as they are: nothing is converted, folded or checked.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from tilery import dtypes, ir
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import Buffer, Expr, PointerType, PrimFunc, PrimType, Scope, Var, build
from tilery.language import loops
from tilery.language.allocation import sizes
from tilery.language.buffers import Array, Slice, suggested_name
from tilery.language.declarations import define_parameter
from tilery.language.diagnostics import builtin, here
from tilery.language.launch import Launcher
from tilery.language.program import Trace, TracedFunction
from tilery.language.regions import point_of, region_of
from tilery.language.scalars import Scalar, Symbol, converted, expression
from tilery.language.tile_ops import warp_policy
from tilery.language.tracer import Kind, Tracer, current

__all__ = [
    "address",
    "allocate",
    "atomic",
    "bind",
    "cast",
    "condition",
    "const",
    "copy",
    "data",
    "declare",
    "evaluate",
    "fill",
    "function",
    "gemm",
    "jump",
    "kernel",
    "loop",
    "nan",
    "never",
    "parallel",
    "pointer",
    "print",
    "reduce",
    "region",
    "scan",
    "section",
    "select",
    "tensor",
    "var",
]

# Values


@builtin
def call(op: str, *args: object, dtype: object) -> Scalar:
    """Any operator or intrinsic, by its name in the IR."""
    result = dtype if isinstance(dtype, PointerType) else DType(dtype)
    return Scalar(ir.Call(op, tuple(map(expression, args)), result, span=here()))


@builtin
def const(value: bool | int | float | str, dtype: object) -> Scalar:
    """A constant of any dtype. "inf", "-inf" and "nan" are given as strings."""
    return Scalar(
        ir.Const(float(value), DType(dtype)) if isinstance(value, str) else build.const(value, DType(dtype))
    )


@builtin
def nan(bits: int, dtype: object) -> Scalar:
    """The NaN that has these `bits` as a float64."""
    return Scalar(ir.Const(struct.unpack("d", struct.pack("Q", bits))[0], DType(dtype)))


@builtin
def cast(value: object, dtype: object) -> Scalar:
    return Scalar(ir.Cast(expression(value), DType(dtype), span=here()))


@builtin
def select(condition: object, if_true: object, if_false: object) -> Scalar:
    return Scalar(ir.Select(*map(expression, (condition, if_true, if_false)), span=here()))


class _Undecided(Scalar):
    __slots__ = ()

    @property
    def constant(self) -> None:
        return None


@builtin
def condition(value: bool) -> Scalar:
    """A constant that `if`, `while` and `assert` test at run time."""
    return _Undecided(expression(value))


@builtin
def pointer(dtype: object, scope: str) -> PointerType:
    return PointerType(PrimType(DType(dtype)), scope)


def _type(spec: object) -> PrimType | PointerType:
    return spec if isinstance(spec, PointerType) else PrimType(DType(spec))


@builtin
def var(name: str, type: object) -> Scalar:
    """A scalar parameter of any type, to be used as its own annotation."""
    return Symbol(Var(name, _type(type), span=here()))


@builtin
def bind(value: object, type: object = None) -> Scalar:
    expr = expression(value)
    name = Var(suggested_name("value"), expr.ty if type is None else _type(type), span=here())
    current("T.ir.bind").emit(ir.Bind(name, expr, span=here()))
    return Symbol(name)


# Memory


@builtin
def data(buffer: Array) -> Scalar:
    return Scalar(buffer.buffer.data)


@builtin
def address(element: object, writes: bool = False) -> Scalar:
    point = point_of(element, "the argument of T.ir.address")
    return Scalar(ir.AddressOf(point.buffer, point.index_exprs(), writes, span=here()))


def _buffer(memory: Var, name: str, shape: object, dtype: object, strides: object) -> Buffer:
    steps = None if strides is None else sizes(strides, "a stride")
    return Buffer(name, memory, DType(dtype), sizes(shape, "a size"), steps, span=here())


def _fresh_buffer(
    scope: str, shape: object, dtype: object, strides: object, pointer: PointerType | None
) -> Buffer:
    name = suggested_name("buffer")
    memory = Var(name, pointer or PointerType(PrimType(DType(dtype)), Scope(scope)), span=here())
    return _buffer(memory, name, shape, dtype, strides)


@builtin
def tensor(
    shape: object, dtype: object, strides: object = None, pointer: PointerType | None = None
) -> Buffer:
    """The annotation of a parameter of a `T.ir.function`."""
    return _fresh_buffer(Scope.GLOBAL, shape, dtype, strides, pointer)


@builtin
def allocate(
    scope: str,
    shape: object,
    dtype: object,
    strides: object = None,
    pointer: PointerType | None = None,
    is_output: bool = False,
    align_bytes: int = 0,
) -> Array:
    buffer = _fresh_buffer(scope, shape, dtype, strides, pointer)
    current("T.ir.allocate").emit(ir.Allocate(buffer, is_output, align_bytes, span=here()))
    return Array(buffer)


@builtin
def declare(data: Scalar, shape: object, dtype: object, strides: object = None) -> Array:
    memory: Any = data.expr
    buffer = _buffer(memory, suggested_name("view"), shape, dtype, strides)
    current("T.ir.declare").emit(ir.DeclBuffer(buffer, span=here()))
    return Array(buffer)


@builtin
def region(buffer: Array, starts: object, extents: object) -> Slice:
    first, counts = (tuple(map(Scalar, sizes(each, "a bound"))) for each in (starts, extents))
    return Slice(buffer.buffer, first, counts, tuple(range(len(first))))


# Statements


def _emit(node: Callable[..., ir.Stmt], *fields: object) -> None:
    parts = [region_of(each, "an operand") if isinstance(each, Array | Slice) else each for each in fields]
    current("T.ir").emit(node(*parts, span=here()))


@builtin
def evaluate(call: object) -> None:
    _emit(ir.Evaluate, expression(call))


@builtin
def print(texts: Sequence[str], *values: object) -> None:
    _emit(ir.Print, tuple(texts), tuple(map(expression, values)))


@builtin
def atomic(
    op: str, dst: object, value: object, memory_order: str = "relaxed", return_prev: bool = False
) -> Any:
    point = point_of(dst, "the destination of T.ir.atomic")
    dtype = point.buffer.dtype
    previous = Var(suggested_name("previous"), PrimType(dtype), span=here()) if return_prev else None
    _emit(
        ir.Atomic,
        op,
        point.buffer,
        point.index_exprs(),
        converted(value, dtype, "a value"),
        previous,
        memory_order,
    )
    return previous and Symbol(previous)


@builtin
def copy(
    src: object,
    dst: object,
    atomic: str | None = None,
    mode: str = "sync",
    barrier: object = None,
    multicast: int = 0,
    dst_block: object = None,
) -> None:
    barrier, dst_block = (None if each is None else expression(each) for each in (barrier, dst_block))
    _emit(ir.Copy, src, dst, atomic, ir.CopyMode(mode), barrier, multicast, dst_block)


@builtin
def fill(dst: object, value: object) -> None:
    _emit(ir.Fill, dst, expression(value))


@builtin
def gemm(
    A: object,
    B: object,
    C: object,
    transpose_A: bool = False,
    transpose_B: bool = False,
    clear_accum: object = False,
    policy: int = 0,
    is_async: bool = False,
    allows_tf32: bool = False,
) -> None:
    manner = warp_policy(policy), is_async, allows_tf32
    _emit(ir.Gemm, A, B, C, transpose_A, transpose_B, expression(clear_accum), *manner)


@builtin
def reduce(op: str, src: object, dst: object, dim: int, clear: bool = True, absolute: bool = False) -> None:
    _emit(ir.Reduce, op, src, dst, dim, clear, absolute)


@builtin
def scan(op: str, src: object, dst: object, dim: int, reverse: bool = False) -> None:
    _emit(ir.Scan, op, src, dst, dim, reverse)


@builtin
def jump(word: str) -> None:
    """`break` or `continue`, after which the body is still traced."""
    loops.jump(current("T.ir.jump"), word)


# Statements that have a body


@dataclass(eq=False)
class _Loop(loops.Loop):
    name: str
    kind: Kind
    index_dtypes: Sequence[DType]
    make: Callable[[tuple[Var, ...], ir.Body, Span | None], ir.Stmt]

    @property
    def rank(self) -> int:
        return len(self.index_dtypes)

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        indices = _indices(names, self.index_dtypes)
        block = tracer.open(self.kind, indices)
        yield list(map(Scalar, indices))
        tracer.emit_compound(self.make(indices, tracer.close(block), block.span))


def _indices(names: Sequence[str], types: Sequence[DType]) -> tuple[Var, ...]:
    return tuple(Var(name, PrimType(dtype), span=here()) for name, dtype in zip(names, types, strict=True))


def _index_dtypes(given: object, implied: list[DType]) -> list[DType]:
    if given is None:
        return implied
    return list(map(DType, given if isinstance(given, tuple) else [given] * len(implied)))


@builtin
def loop(start: object, stop: object, kind: str = "serial", stages: int = 0) -> loops.Loop:
    first, last = expression(start), expression(stop)

    def make(indices: tuple[Var, ...], body: ir.Body, span: Span | None) -> ir.Stmt:
        return ir.For(indices[0], first, last, body, ir.LoopKind(kind), stages, span=span)

    return _Loop("T.ir.loop", Kind.LOOP, [last.dtype], make)


@builtin
def never() -> loops.Loop:
    """`while False`, whose body is kept."""
    return _Loop(
        "T.ir.never", Kind.LOOP, [dtypes.int32], lambda _, body, span: ir.While(build.FALSE, body, span=span)
    )


@builtin
def parallel(*extents: object, index_dtype: object = None) -> loops.Loop:
    counts = tuple(map(expression, extents))

    def make(indices: tuple[Var, ...], body: ir.Body, span: Span | None) -> ir.Stmt:
        return ir.Parallel(indices, counts, body, span=span)

    return _Loop("T.ir.parallel", Kind.PARALLEL, _index_dtypes(index_dtype, [n.dtype for n in counts]), make)


class _Kernel(Launcher):
    def __init__(
        self,
        grid: tuple[Expr, ...],
        threads: tuple[int, ...],
        prelude: str,
        index_dtype: object,
        **options: Any,
    ) -> None:
        super().__init__(list(map(Scalar, grid)), threads, prelude)
        self._options = options
        self._dtypes = _index_dtypes(index_dtype, [extent.dtype for extent in grid] + [dtypes.int32] * 3)

    def __enter__(self) -> Any:
        tracer, grid = current("T.ir.kernel"), tuple(extent.expr for extent in self._grid)
        names = loops.index_names(self._pattern, len(grid), "T.ir.kernel")
        indices = _indices([*names, "tx", "ty", "tz"], self._dtypes)
        tracer.launch = ir.Launch(
            indices[:-3], grid, indices[-3:], self._threads, (), self._prelude, **self._options, span=here()
        )
        self._block = tracer.open(Kind.KERNEL, indices)
        return loops.packed(list(map(Scalar, indices[:-3])), self._pattern)


@builtin
def kernel(
    *blocks: object,
    threads: int | tuple[int, ...],
    prelude: str = "",
    index_dtype: object = None,
    cluster_dims: tuple[int, ...] = (1, 1, 1),
    trusted: bool = False,
    thread_level: bool = False,
) -> Launcher:
    """`index_dtype` is one for all indices, or one for each block index and then each thread index."""
    counts = threads if isinstance(threads, tuple) else (threads, 1, 1)
    options = {"cluster": tuple(cluster_dims), "trusted": trusted, "thread_level": thread_level}
    return _Kernel(tuple(map(expression, blocks)), counts, prelude, index_dtype, **options)


@contextmanager
def _section(name: str, span: Span | None) -> Iterator[None]:
    tracer = current("T.ir.section")
    block = tracer.open(Kind.BRANCH)
    yield
    tracer.emit_compound(ir.Section(name, tracer.close(block), span=span))


@builtin
def section(name: str) -> Any:
    return _section(name, here())


class _ExplicitTrace(Trace):
    def declare(self, name: str, annotation: Any, span: Span | None) -> Array | Scalar:
        if not isinstance(annotation, Buffer):
            return super().declare(name, annotation, span)
        buffer = self.parameters[name] = replace(
            annotation, name=name, data=replace(annotation.data, name=name)
        )
        define_parameter(self.tracer, buffer)
        return Array(buffer)

    def _finish(self, result: object) -> PrimFunc:
        body = self.tracer.close(self.tracer.blocks[0])
        return PrimFunc("", tuple(self.parameters.values()), body, (), *self.options(), span=self.traced.span)


@builtin
def function(name: str, outputs: tuple[int, ...] = ()) -> Callable[[Callable[..., Any]], PrimFunc]:
    """Like T.prim_func, for any name, any positions of outputs, and any statements outside kernels."""

    def decorate(body: Callable[..., Any]) -> PrimFunc:
        traced = _ExplicitTrace(TracedFunction(body, "T.ir.function"), {}).run()
        return replace(traced, name=name, outputs=tuple(outputs))

    return decorate
