"""What each tile operation but `Gemm` means, as loops over elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilery import dtypes
from tilery.dtypes import DType, is_narrow_float
from tilery.errors import CompileError, Span
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    BufferLoad,
    BufferStore,
    Copy,
    CopyMode,
    Expr,
    Fill,
    For,
    Gemm,
    Node,
    Parallel,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    Var,
    build,
)
from tilery.ir.effects import memory_read, own_accesses
from tilery.ir.intrinsics import identity
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import map_children, rewrite
from tilery.passes.variance import Variance

ElementOp = Copy | Fill | Reduce | Scan
_Op = TypeVar("_Op", bound=Stmt)
ASYNC_COPY = "async_copy"  # starts the name of the section of such a copy
_ZERO = build.index(0)


def accumulator_type(dtype: DType) -> DType:
    return dtypes.float32 if is_narrow_float(dtype) else dtype


def name_of(op: ElementOp | Gemm) -> str:
    """For the section that it becomes."""
    if isinstance(op, Fill):
        return f"fill_{op.dst.buffer.name}"
    if isinstance(op, Copy):
        verb = ASYNC_COPY if op.mode is CopyMode.ASYNC else op.atomic or "copy"
        return f"{verb}_{op.src.buffer.name}_to_{op.dst.buffer.name}"
    if isinstance(op, Gemm):
        return f"gemm_{op.c.buffer.name}"
    return f"{'reduce' if isinstance(op, Reduce) else 'scan'}_{op.op}_{op.src.buffer.name}"


def serial_nest(counters: Sequence[Var], extents: Sequence[Expr], body: Body, span: Span | None) -> Body:
    for var, extent in reversed(list(zip(counters, extents, strict=True))):
        body = (For(var, _ZERO, extent, body, span=span),)
    return body


def as_loops(op: ElementOp, staging: Scope = Scope.LOCAL) -> Body:
    """`op` as `Parallel` loops. Operands that it might overwrite are first read into a `staging` tile."""
    binds, op = bind_loaded_operands(op)
    if not isinstance(op, Fill) and _overwrites_source(op):
        staged = staging_region(op.src, staging)
        first, second = (
            Copy(op.src, staged, span=op.span),
            map_children(op, lambda n: staged if n is op.src else n),
        )
        body = (Allocate(staged.buffer), *_loops(first), *_loops(second))
    else:
        body = _loops(op)
    return rewrite(binds + body, lambda node: _with_span(node, op.span))


def as_elements(op: ElementOp, variance: Variance) -> Body:
    """`as_loops`, or serial loops if each thread runs `op` for itself."""
    if not variance.varies(op) and not any(is_per_thread(access.buffer) for access in own_accesses(op)):
        return as_loops(op, Scope.SHARED)
    return serially(as_loops(op))


def serially(body: Body) -> Body:
    """With a serial nest for each `Parallel` loop."""

    def rule(node: Node) -> Node | Body:
        return (
            serial_nest(node.vars, node.extents, node.body, node.span) if isinstance(node, Parallel) else node
        )

    return rewrite(body, rule)


def _with_span(node: Stmt, span: Span | None) -> Stmt:
    return type(node)(*node.fields(), span=span) if isinstance(node, Stmt) else node


def bind_loaded_operands(op: _Op) -> tuple[Body, _Op]:
    """Evaluate once, before `op`, each start, extent and value that loads from memory."""
    names: dict[Expr, Var] = {}

    def bind(node: Region | Expr) -> Region | Expr:
        if isinstance(node, Region):
            return map_children(node, lambda part: bind(part) if isinstance(part, Expr) else part)
        return names.setdefault(node, build.var("operand", node.dtype)) if memory_read(node) else node

    op = map_children(op, bind)
    return tuple(Bind(var, value, span=op.span) for value, var in names.items()), op


def _overwrites_source(op: Copy | Reduce | Scan) -> bool:
    in_place = op.src == op.dst and not isinstance(op, Reduce)
    return op.src.buffer.data is op.dst.buffer.data and not in_place


def staging_region(source: Region, scope: Scope) -> Region:
    """A new tile that can hold `source`, however long its run-time extents turn out."""
    shape = [
        extent if build.as_int(extent) is not None else size
        for extent, size in zip(source.extents, source.buffer.shape, strict=True)
    ]
    if any(build.as_int(size) is None for size in shape):
        raise CompileError(
            f"this copies a part of {source.buffer.name} of run-time size onto {source.buffer.name} itself",
            hint="copy it through a tile from T.alloc_shared",
            span=source.span,
        )
    tile = build.buffer(f"{source.buffer.name}_staged", shape, source.buffer.dtype, scope)
    return Region(tile, (_ZERO,) * len(shape), source.extents)


def element_at(region: Region, axes: Sequence[int], counters: Sequence[Expr]) -> tuple[Expr, ...]:
    offsets = dict(zip(axes, counters, strict=True))
    return tuple(
        build.call("add", start, offsets[axis]) if axis in offsets else start
        for axis, start in enumerate(region.starts)
    )


def _over(region: Region, axes: Sequence[int], make_body: Callable[[tuple[Var, ...]], Body]) -> Body:
    counters = tuple(build.var("ijklmn"[position % 6]) for position in range(len(axes)))
    body = make_body(counters)
    return (Parallel(counters, tuple(region.extents[axis] for axis in axes), body),) if axes else body


def _loops(op: ElementOp) -> Body:
    match op:
        case Fill(dst, value):
            value = build.cast(value, dst.buffer.dtype)
            return _over(
                dst, dst.axes, lambda at: (BufferStore(dst.buffer, element_at(dst, dst.axes, at), value),)
            )
        case Copy():
            return _over(op.dst, op.dst.axes, lambda at: (_copy_element(op, at),))
    kept = [axis for axis in op.src.axes if axis != op.axis]
    return _over(
        op.src,
        kept,
        lambda at: _reduce_line(op, kept, at) if isinstance(op, Reduce) else _scan_line(op, kept, at),
    )


def _copy_element(op: Copy, at: tuple[Var, ...]) -> Stmt:
    src, dst = op.src, op.dst
    value = build.cast(BufferLoad(src.buffer, element_at(src, src.axes, at)), dst.buffer.dtype)
    indices = element_at(dst, dst.axes, at)
    return (
        Atomic(op.atomic, dst.buffer, indices, value)
        if op.atomic
        else BufferStore(dst.buffer, indices, value)
    )


def combine(op: str, a: Expr, b: Expr) -> Expr:
    return build.call("bit_or" if op == "add" and a.dtype.kind == "bool" else op, a, b)


def fold_input(op: Reduce | Scan, value: Expr) -> Expr:
    """An element of the source, as the accumulator takes it in."""
    dtype = op.dst.buffer.dtype
    if isinstance(op, Reduce) and op.absolute and value.dtype.kind != "bool":
        if value.dtype.kind == "int" and value.dtype != dtype:
            # The most negative integer has no absolute value in its own type.
            wider = dtypes.int32 if value.dtype.bits < 32 else dtypes.int64
            value = build.cast(value, dtype if dtype.is_float else wider)
        value = build.call("abs", value)
    return build.cast(build.cast(value, dtype), accumulator_type(dtype))


def _fold(op: Reduce | Scan, value: Expr) -> tuple[Body, Stmt, Expr]:
    """An accumulator for `op`: its declaration, the statement that takes in `value`, and its load."""
    dtype = accumulator_type(op.dst.buffer.dtype)
    total = build.buffer("total", (), dtype, Scope.VAR)
    load = BufferLoad(total, ())
    start = BufferStore(total, (), build.const(identity(op.op, dtype), dtype))
    value = fold_input(op, value)
    # The total is never NaN, so the cheaper comparison still skips NaN.
    is_ordered = op.op in ("min", "max") and dtype.is_float
    update = build.call(f"{op.op}_ordered", value, load) if is_ordered else combine(op.op, load, value)
    return (Allocate(total), start), BufferStore(total, (), update), load


def _reduce_line(op: Reduce, kept: list[int], at: tuple[Var, ...]) -> Body:
    src, dst, step = op.src, op.dst, build.var("k")
    value: Expr = BufferLoad(src.buffer, element_at(src, [*kept, op.axis], [*at, step]))
    setup, update, total = _fold(op, value)
    indices = element_at(dst, dst.axes, at)
    if not op.clear:
        total = combine(op.op, build.cast(BufferLoad(dst.buffer, indices), total.dtype), total)
    store = BufferStore(dst.buffer, indices, build.cast(total, dst.buffer.dtype))
    return (*setup, For(step, _ZERO, src.extents[op.axis], (update,)), store)


def _scan_line(op: Scan, kept: list[int], at: tuple[Var, ...]) -> Body:
    src, dst, step = op.src, op.dst, build.var("k")
    length = src.extents[op.axis]
    position = build.call("sub", build.call("sub", length, 1), step) if op.reverse else step
    offsets = dict(zip([*kept, op.axis], [*at, position], strict=True))
    paired = [offsets[axis] for axis in src.axes]
    setup, update, total = _fold(op, BufferLoad(src.buffer, element_at(src, src.axes, paired)))
    store = BufferStore(dst.buffer, element_at(dst, dst.axes, paired), build.cast(total, dst.buffer.dtype))
    return (*setup, For(step, _ZERO, length, (update, store)))
