"""A small builder, with which the generators of this package read like the loops that they make."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import TypeGuard

from tilery import dtypes, ir
from tilery.dtypes import DType
from tilery.ir import build
from tilery.ir.traversal import defined_vars, free_vars


def _operator(op: str, *, swapped: bool = False) -> Callable[[Scalar, ScalarLike], Scalar]:
    return lambda a, b: call(op, b, a) if swapped else call(op, a, b)


@dataclass(frozen=True)
class Scalar:
    """An expression with Python's operators. On conditions, `&`, `|` and `~` are lazy logic."""

    expr: ir.Expr

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    # Only what is not negative is ever divided.
    __floordiv__, __mod__ = _operator("truncdiv"), _operator("truncmod")
    __lshift__, __rlshift__, __rshift__ = _operator("shl"), _operator("shl", swapped=True), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    equals, differs = _operator("eq"), _operator("ne")

    def __and__(self, other: ScalarLike) -> Scalar:
        return call("and" if self.dtype == dtypes.bool_ else "bit_and", self, other)

    def __or__(self, other: ScalarLike) -> Scalar:
        return call("or" if self.dtype == dtypes.bool_ else "bit_or", self, other)

    def __invert__(self) -> Scalar:
        return call("not", self)

    def __neg__(self) -> Scalar:
        return call("neg", self)

    def __bool__(self) -> bool:
        raise AssertionError("a generated value has no truth while it is generated")

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def to(self, dtype: DType) -> Scalar:
        return Scalar(build.cast(self.expr, dtype))


ScalarLike = Scalar | int | float

TRUE, FALSE = Scalar(build.TRUE), Scalar(build.FALSE)
ZERO, ONE = Scalar(build.index(0)), Scalar(build.index(1))


def scalar(value: ScalarLike, dtype: DType = dtypes.int64) -> Scalar:
    return value if isinstance(value, Scalar) else Scalar(build.const(value, dtype))


def call(op: str, *operands: ScalarLike) -> Scalar:
    dtype = next((each.dtype for each in operands if isinstance(each, Scalar)), dtypes.int64)
    args = [scalar(each, dtype) for each in operands]
    neutral = {"add": ZERO, "mul": ONE, "and": TRUE, "or": FALSE}.get(op)
    absorbing = {"mul": ZERO, "and": FALSE, "or": TRUE}.get(op)
    if absorbing is not None and absorbing in args:
        return absorbing
    if neutral in args or (op == "sub" and args[1] == ZERO):
        return args[args[0] == neutral]
    return Scalar(build.call(op, *(arg.expr for arg in args)))


def select(condition: Scalar, if_true: ScalarLike, if_false: ScalarLike) -> Scalar:
    dtype = next((each.dtype for each in (if_true, if_false) if isinstance(each, Scalar)), dtypes.int64)
    return Scalar(build.select(condition.expr, scalar(if_true, dtype).expr, scalar(if_false, dtype).expr))


def all_of(conditions: Iterable[Scalar]) -> Scalar:
    return reduce(Scalar.__and__, dict.fromkeys(conditions), TRUE)


def any_of(conditions: Iterable[Scalar]) -> Scalar:
    return reduce(Scalar.__or__, dict.fromkeys(conditions), FALSE)


def minimum(*values: ScalarLike) -> Scalar:
    return scalar(reduce(lambda a, b: call("min", a, b), dict.fromkeys(values)))


def maximum(*values: ScalarLike) -> Scalar:
    return scalar(reduce(lambda a, b: call("max", a, b), dict.fromkeys(values)))


def bit_length(value: Scalar) -> Scalar:
    return 64 - call("clz", value)


Key = ScalarLike | tuple[ScalarLike, ...]


@dataclass(frozen=True)
class Array:
    """A buffer, or the part of one between fixed first and last indices. Positions load as int64."""

    buffer: ir.Buffer
    holds_positions: bool = False
    first: tuple[ScalarLike, ...] = ()
    last: tuple[ScalarLike, ...] = ()

    def __getitem__(self, key: Key) -> Scalar:
        inner = key if isinstance(key, tuple) else (key,)
        indices = tuple(scalar(each).expr for each in (*self.first, *inner, *self.last))
        element = Scalar(ir.BufferLoad(self.buffer, indices))
        return element.to(dtypes.int64) if self.holds_positions else element

    def within(self, *first: ScalarLike, last: tuple[ScalarLike, ...] = ()) -> Array:
        return replace(self, first=self.first + first, last=last + self.last)

    @property
    def length(self) -> Scalar:
        return Scalar(self.buffer.shape[len(self.first)])


def new_array(
    name: str,
    shape: Sequence[ScalarLike],
    dtype: DType,
    *,
    holds_positions: bool = False,
    scope: ir.Scope = ir.Scope.GLOBAL,
) -> Array:
    return Array(build.buffer(name, [scalar(size).expr for size in shape], dtype, scope), holds_positions)


class Code:
    """Collects statements. A variable is read where it is used, so `let` is the way to keep its value."""

    def __init__(self) -> None:
        self._bodies: list[list[ir.Stmt]] = [[]]
        self._in_launch = False

    def finish(self, outputs: Iterable[Array]) -> ir.Body:
        """All the statements, but those on which neither `outputs` nor a result depends."""
        return _remove_dead(tuple(self._bodies[0]), {array.buffer.data for array in outputs})

    def _add(self, statement: ir.Stmt) -> None:
        self._bodies[-1].append(statement)

    @contextmanager
    def _nested(self, make: Callable[[ir.Body], ir.Stmt]) -> Iterator[None]:
        self._bodies.append([])
        yield
        body = tuple(self._bodies.pop())
        self._add(make(body))

    # Names and memory

    def let(self, name: str, value: Scalar) -> Scalar:
        if isinstance(value.expr, ir.Var | ir.Const):
            return value
        var = build.var(name, value.dtype)
        self._add(ir.Bind(var, value.expr))
        return Scalar(var)

    def variable(self, name: str, value: ScalarLike) -> Scalar:
        array = new_array(name, (), scalar(value).dtype, scope=ir.Scope.VAR)
        self._add(ir.Allocate(array.buffer))
        self.set(array[()], value)
        return array[()]

    def allocate(
        self,
        name: str,
        shape: Sequence[ScalarLike],
        dtype: DType,
        *,
        holds_positions: bool = False,
        is_output: bool = False,
    ) -> Array:
        """A temporary for the rest of the call; in a launch, a workspace of the block's own."""
        scope = ir.Scope.SHARED if self._in_launch else ir.Scope.GLOBAL
        sizes = shape if self._in_launch else [self.let(f"{name}_size", scalar(size)) for size in shape]
        array = new_array(name, sizes, dtype, holds_positions=holds_positions, scope=scope)
        self._add(ir.Allocate(array.buffer, is_output))
        return array

    def set(self, place: Scalar, value: ScalarLike) -> None:
        """Store to a variable or an element."""
        load = place.expr.value if isinstance(place.expr, ir.Cast) else place.expr
        assert isinstance(load, ir.BufferLoad)
        stored = scalar(value, load.dtype).expr
        if isinstance(stored, ir.Cast) and stored.value.dtype == load.dtype and load.dtype.is_integer:
            stored = stored.value
        self._add(ir.BufferStore(load.buffer, load.indices, build.cast(stored, load.dtype)))

    def add_to(self, place: Scalar, value: ScalarLike) -> None:
        is_flag = isinstance(value, Scalar) and value.dtype == dtypes.bool_
        self.set(place, place + (scalar(value).to(place.dtype) if is_flag else value))

    def require(self, condition: Scalar, message: str) -> None:
        if condition != TRUE:
            self._add(ir.Assert(condition.expr, message))

    # Control

    @contextmanager
    def when(self, condition: Scalar) -> Iterator[None]:
        if condition == TRUE:
            yield
        else:
            with self._nested(lambda body: ir.If(condition.expr, body)):
                yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._bodies[-1].pop()
        assert isinstance(branch, ir.If)
        with self._nested(lambda body: replace(branch, else_body=body)):
            yield

    @contextmanager
    def loop(
        self, name: str, start: ScalarLike, stop: ScalarLike, *, vectorized: bool = False
    ) -> Iterator[Scalar]:
        var, kind = build.var(name), ir.LoopKind.VECTORIZED if vectorized else ir.LoopKind.SERIAL
        with self._nested(lambda body: ir.For(var, scalar(start).expr, scalar(stop).expr, body, kind)):
            yield Scalar(var)

    @contextmanager
    def while_(self, condition: Scalar) -> Iterator[None]:
        with self._nested(lambda body: ir.While(condition.expr, body)):
            yield

    def break_if(self, condition: Scalar) -> None:
        self._add(ir.If(condition.expr, (ir.Break(),)))

    def fill(self, array: Array, start: ScalarLike, stop: ScalarLike, value: ScalarLike) -> None:
        with self.loop("at", start, stop, vectorized=True) as at:
            self.set(array[at], value)

    @contextmanager
    def launch(self, chunks: Scalar) -> Iterator[Scalar]:
        """Serial code for each of `chunks` blocks, whose accesses are in range by construction."""
        chunk, threads = (
            build.var("chunk"),
            tuple(build.var(name) for name in ("tx", "ty", "tz")),
        )
        self._in_launch = True
        with self._nested(
            lambda body: ir.Launch((chunk,), (chunks.expr,), threads, (1, 1, 1), body, trusted=True)
        ):
            yield Scalar(chunk)
        self._in_launch = False


def _remove_dead(body: ir.Body, wanted: set[ir.Var]) -> ir.Body:
    """Drop what has no effect on `wanted`, so that counting runs the same generator as filling."""
    needs: defaultdict[ir.Var | None, set[ir.Var]] = defaultdict(set, {None: wanted})

    def product_of(node: ir.Stmt) -> ir.Var | None:
        if isinstance(node, ir.Bind):
            return node.var
        is_kept = isinstance(node, ir.Assert) or (isinstance(node, ir.Allocate) and node.is_output)
        return None if is_kept else getattr(node, "buffer").data  # noqa: B009

    def survey(statements: ir.Body, control: set[ir.Var]) -> None:
        for node in statements:
            if isinstance(node, ir.If):
                survey(node.then_body + node.else_body, control.union(free_vars(node.condition)))
            elif isinstance(node, ir.For | ir.While | ir.Launch):
                exits = tuple(each.condition for each in node.body if _is_exit(each))
                survey(node.body, control.union(free_vars((replace(node, body=()), *exits))))
            elif not isinstance(node, ir.Break):
                needs[product_of(node)].update(control, free_vars(node), defined_vars(node))

    survey(body, set())
    live: set[ir.Var | None] = set()
    pending: list[ir.Var | None] = [None]
    while pending:
        if (var := pending.pop()) not in live:
            live.add(var)
            pending += needs[var]

    def prune(statements: ir.Body) -> ir.Body:
        kept: list[ir.Stmt] = []
        for node in statements:
            if isinstance(node, ir.If):
                node = replace(node, then_body=prune(node.then_body), else_body=prune(node.else_body))
                kept += [node] if node.then_body or node.else_body else []
            elif isinstance(node, ir.For | ir.While | ir.Launch):
                node = replace(node, body=prune(node.body))
                kept += [] if all(map(_is_exit, node.body)) else [node]
            elif isinstance(node, ir.Break) or product_of(node) in live:
                kept.append(node)
        return tuple(kept)

    return prune(body)


def _is_exit(node: ir.Stmt) -> TypeGuard[ir.If]:
    return isinstance(node, ir.If) and node.then_body == (ir.Break(),)
