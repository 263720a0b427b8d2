"""The run-time loops: `T.serial` and its kin, `T.Parallel`, `T.grid` and `T.Persistent`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from tilery import dtypes, ir
from tilery.errors import CompileError
from tilery.ir import Body, Expr, LoopKind, Scope, Stmt, Var, build
from tilery.ir.effects import Access, accesses
from tilery.ir.traversal import defined_vars, free_vars, rewrite, walk
from tilery.language import functions, promotion
from tilery.language.diagnostics import Traced, builtin, here, mistake
from tilery.language.division import count_steps
from tilery.language.rewriter import Pattern
from tilery.language.scalars import Scalar, as_int, integer, static_int
from tilery.language.tracer import Kind, Tracer, current


class Loop(Traced):
    """What a `for` statement of a traced body runs over."""

    name: str

    @property
    def rank(self) -> int:
        """How many indices it gives."""
        return 1

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        """Open the loop and yield its indices; emit it when resumed."""
        raise NotImplementedError

    def describe(self) -> str:
        return f"a {self.name} loop"

    def __iter__(self) -> Iterator[NoReturn]:
        raise mistake(
            f"Python cannot iterate over {self.name} here: only a traced `for` statement can",
            "decorate this function with @T.macro; in a comprehension, use range with compile-time bounds",
        )


def index_bound(value: object, role: str) -> Scalar:
    """A bound of a loop or a grid, in a dtype that its index can have."""
    expr = integer(value, role)
    return Scalar(expr if expr.dtype.bits >= 32 else build.cast(expr, dtypes.int32))


def index_var(tracer: Tracer, name: str, stop: Expr, start: Expr | None = None) -> Var:
    tracer.check_live(stop, start or stop)
    var = Var(name, stop.ty, span=here())
    tracer.facts.iterate(var, start or build.const(0, stop.dtype), stop)
    return var


def index_names(pattern: Pattern, count: int, construct: str) -> list[str]:
    """Names for the `count` indices of a loop or a launch, from the target that receives them."""
    if isinstance(pattern, str):
        return [pattern or "i"] if count == 1 else [f"{pattern or 'i'}_{axis}" for axis in range(count)]
    if len(pattern) != count:
        raise mistake(
            f"{construct} has {count} {'extent' if count == 1 else 'extents'}, "
            f"but its indices are given {len(pattern)} {'name' if len(pattern) == 1 else 'names'}",
            "write one name for each extent",
        )
    return [name if isinstance(name, str) and name else "i" for name in pattern]


def packed(indices: list[Scalar], pattern: Pattern) -> Scalar | list[Scalar]:
    return indices[0] if len(indices) == 1 and isinstance(pattern, str) else indices


@dataclass(eq=False)
class Serial(Loop):
    name: str
    start: Scalar
    stop: Scalar
    step: Scalar
    kind: LoopKind = LoopKind.SERIAL
    stages: int = 0

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        start, stop, step = self.start.expr, self.stop.expr, self.step.expr
        is_plain = build.as_int(step) == 1
        dtype = promotion.promoted((start, stop) if is_plain else (start, stop, step))
        if dtype.kind == "uint" and not (
            is_plain and min(tracer.facts.bounds(b)[0] for b in (start, stop)) >= 0
        ):
            dtype = dtypes.int64
        first, last = build.cast(start, dtype), build.cast(stop, dtype)
        if not is_plain:
            first, last = build.const(0, dtype), count_steps(first, last, build.cast(step, dtype))
        var = index_var(tracer, names[0] if is_plain else f"{names[0]}_step", last, first)
        block = tracer.open(Kind.LOOP, [var])
        index = Scalar(var)
        if not is_plain:
            index = index * self.step.astype(dtype)
            index = index if as_int(self.start) == 0 else self.start.astype(dtype) + index
            index = Scalar(tracer.bind(names[0], index.expr))
        yield [index]
        body = tracer.close(block)
        tracer.emit_compound(ir.For(var, first, last, body, self.kind, self.stages, span=block.span))


@dataclass(eq=False)
class Grid(Loop):
    name: str
    extents: list[Scalar]

    @property
    def rank(self) -> int:
        return len(self.extents)

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        loops = []
        for name, extent in zip(names, self.extents, strict=True):
            stop = extent.expr
            var = index_var(tracer, name, stop)
            loops.append((var, stop, tracer.open(Kind.LOOP, [var])))
        yield [Scalar(var) for var, _, _ in loops]
        for var, stop, block in reversed(loops):
            body = tracer.close(block)
            if self.rank > 1 and (jump := _own_break(body)):
                tracer.warnings[jump.span] = (
                    "`break` leaves only the last axis of a T.grid; nested T.serial loops say so more clearly"
                )
            tracer.emit_compound(ir.For(var, build.const(0, var.dtype), stop, body, span=block.span))


def _own_break(body: Body) -> Stmt | None:
    for statement in body:
        if isinstance(statement, ir.Break):
            return statement
        if isinstance(statement, ir.If) and (found := _own_break(statement.then_body + statement.else_body)):
            return found
    return None


class ParallelLoop(Grid):
    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        extents = tuple(extent.expr for extent in self.extents)
        variables = tuple(index_var(tracer, *each) for each in zip(names, extents, strict=True))
        block = tracer.open(Kind.PARALLEL, variables)
        yield list(map(Scalar, variables))
        loop = ir.Parallel(variables, extents, tracer.close(block), span=block.span)
        tracer.emit_compound(loop if tracer.innermost(Kind.PARALLEL) else _outermost(loop))


def _outermost(loop: ir.Parallel) -> Stmt:
    """Merge a perfect nest of parallel loops into one, and make any other inner one serial."""
    while len(loop.body) == 1 and isinstance(inner := loop.body[0], ir.Parallel):
        if any(node in loop.vars or isinstance(node, ir.BufferLoad) for node in walk(inner.extents)):
            break
        loop = ir.Parallel(loop.vars + inner.vars, loop.extents + inner.extents, inner.body, span=loop.span)
    if any(isinstance(node, ir.Parallel) for node in walk(loop.body)):
        body = rewrite(loop.body, lambda node: _as_serial(node) if isinstance(node, ir.Parallel) else node)
        loop = ir.Parallel(loop.vars, loop.extents, body, span=loop.span)
    return _as_serial(loop) if _fills_local_arrays(loop) else loop


def _fills_local_arrays(loop: ir.Parallel) -> bool:
    """Each thread has its own such array, so each must run all of the iterations."""
    own = {var for node in walk(loop) for var in defined_vars(node)}
    writes = [access for access in accesses(loop.body) if access.writes and access.buffer.data not in own]
    indices = set(loop.vars)
    for node in walk(loop.body):
        if isinstance(node, ir.Bind) and not indices.isdisjoint(free_vars(node.value)):
            indices.add(node.var)
    return bool(writes) and all(
        write.buffer.scope is Scope.LOCAL and not indices.isdisjoint(free_vars(_written_at(write)))
        for write in writes
    )


def _written_at(write: Access) -> tuple[Expr, ...]:
    if write.indices is not None:
        return write.indices
    assert isinstance(write.node, ir.TileOp)
    return (write.node.c if isinstance(write.node, ir.Gemm) else write.node.dst).starts


def _as_serial(loop: ir.Parallel) -> Stmt:
    body = loop.body
    for var, extent in reversed(list(zip(loop.vars, loop.extents, strict=True))):
        body = (ir.For(var, build.const(0, var.dtype), extent, body, span=loop.span),)
    return body[0]


@dataclass(eq=False)
class PersistentLoop(Grid):
    waves: Serial

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        for (tile,) in self.waves.trace(tracer, ["tile"]):
            coordinates = functions.index_to_coordinates(tile, self.extents)
            yield [
                Scalar(tracer.bind(name, each.expr)) for name, each in zip(names, coordinates, strict=True)
            ]


def _serial(name: str, start: object, stop: object, step: object, kind: LoopKind) -> Serial:
    if stop is None:
        start, stop = 0, start
    if step is not None and as_int(step) == 0:
        raise mistake(f"the step of {name} is 0", "give a positive or a negative step")
    roles = {"start": start, "stop": stop, "step": 1 if step is None else step}
    first, last, stride = (index_bound(value, f"the {role} of {name}") for role, value in roles.items())
    return Serial(name, first, last, stride, kind)


def _extents(name: str, extents: Sequence[Any]) -> list[Scalar]:
    if len(extents) == 1 and isinstance(extents[0], tuple | list):
        extents = extents[0]
    if not extents:
        raise mistake(f"{name} needs at least one extent", f"write {name}(n) or {name}(m, n)")
    return [index_bound(extent, f"an extent of {name}") for extent in extents]


@builtin
def serial(start: object, stop: object = None, step: object = None, *, annotations: object = None) -> Loop:
    return _serial("T.serial", start, stop, step, LoopKind.SERIAL)


@builtin
def unroll(
    start: object,
    stop: object = None,
    step: object = None,
    *,
    explicit: object = False,
    unroll_factor: object = None,
    annotations: object = None,
) -> Loop:
    return _serial("T.unroll", start, stop, step, LoopKind.UNROLL)


@builtin
def vectorized(start: object, stop: object = None, *, annotations: object = None) -> Loop:
    return _serial("T.vectorized", start, stop, None, LoopKind.VECTORIZED)


@builtin
def Pipelined(
    start: object,
    stop: object = None,
    num_stages: object = 0,
    order: object = None,
    stage: object = None,
    sync: object = None,
    group: object = None,
    annotations: object = None,
) -> Loop:
    loop = _serial("T.Pipelined", start, stop, None, LoopKind.PIPELINED)
    return replace(loop, stages=max(static_int(num_stages or 0, "num_stages"), 0))


@builtin
def grid(*extents: object, annotations: object = None) -> Loop:
    return Grid("T.grid", _extents("T.grid", extents))


@builtin
def Parallel(
    *extents: object,
    coalesced_width: object = None,
    loop_layout: object = None,
    prefer_async: object = None,
    annotations: object = None,
) -> Loop:
    return ParallelLoop("T.Parallel", _extents("T.Parallel", extents))


@dataclass(eq=False)
class _OffsetParallel(ParallelLoop):
    start: Scalar

    def trace(self, tracer: Tracer, names: Sequence[str]) -> Iterator[list[Scalar]]:
        for (offset,) in super().trace(tracer, [f"{names[0]}_offset"]):
            yield [Scalar(tracer.bind(names[0], (self.start + offset).expr))]


@builtin
def parallel(start: object, stop: object = None, *, annotations: object = None) -> Loop:
    bounds = _serial("T.parallel", start, stop, None, LoopKind.SERIAL)
    if as_int(bounds.start) == 0:
        return ParallelLoop(bounds.name, [bounds.stop])
    count = promotion.signed_difference(bounds.stop.expr, bounds.start.expr)
    return _OffsetParallel(bounds.name, [Scalar(count)], bounds.start)


@builtin
def Persistent(
    domain: Sequence[object],
    wave_size: object,
    index: object,
    group_size: object = 8,
    annotations: object = None,
) -> Loop:
    """Worker `index` of `wave_size` takes every `wave_size`-th point of `domain`."""
    extents = _extents("T.Persistent", [domain])
    count = math.prod(extents[1:], start=extents[0])
    return PersistentLoop(
        "T.Persistent", extents, _serial("T.Persistent", index, count, wave_size, LoopKind.SERIAL)
    )


def jump(tracer: Tracer, word: str) -> None:
    """Emit `break` or `continue`."""
    if not tracer.loops:
        raise mistake(f"`{word}` is outside any loop", "put it in a `for` or `while` loop")
    loop = tracer.loops[-1]
    if loop is None:
        raise jump_in_unrolled_loop(word)
    if tracer.innermost(Kind.LOOP, Kind.PARALLEL, Kind.KERNEL) is not loop:
        raise mistake(f"`{word}` cannot leave a T.Kernel block", "skip the rest of the block with `if`")
    if word == "break" and loop.kind is Kind.PARALLEL:
        raise mistake(
            "`break` cannot leave a T.Parallel loop, whose iterations have no order",
            "skip iterations with `if` or `continue`, or make the loop T.serial",
        )
    tracer.emit(ir.Break(span=here()) if word == "break" else ir.Continue(span=here()))


def jump_in_unrolled_loop(word: str) -> CompileError:
    return mistake(
        f"a run-time `{word}` cannot act on a loop over Python objects, which is unrolled while tracing",
        "loop over range(n) or T.serial(n), or guard the rest of the body with `if`",
    )


@builtin
def loop_break() -> None:
    jump(current("T.loop_break"), "break")
