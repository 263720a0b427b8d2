"""Recognises a launch whose blocks each sum one tile of a product, and then finish it in any way."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.arith import Analyzer
from tilery.backends.cpu.fibers import needs_fibers
from tilery.backends.cpu.gemm.operands import compute_type
from tilery.ir import (
    AddressOf,
    Allocate,
    Assert,
    Atomic,
    Body,
    Buffer,
    Const,
    Copy,
    DeclBuffer,
    Expr,
    Fill,
    For,
    Gemm,
    Launch,
    Node,
    PrimFunc,
    Print,
    Region,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import memory_read, memory_written
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import defined_vars, free_vars, substitute, walk
from tilery.passes.scoped import inside
from tilery.passes.simplify import escaping_jumps

_ZERO = build.index(0)


@dataclass(frozen=True, slots=True)
class ProductLoop:
    """`for step in range(steps): copy_a; fill_b; gemm`, which sums from 0, between `before` and `after`."""

    before: Body
    step: Var
    steps: Expr
    copy_a: Copy
    fill_b: Body
    gemm: Gemm
    after: Body
    # The block indices that move one operand by a whole tile, and do nothing else in the loop.
    row_block: Var | None
    column_block: Var | None
    is_contiguous: bool  # whether each step copies both operands from where the last one ended
    ends_in_padding: bool  # whether any further steps would copy only zeros

    @property
    def copy_b(self) -> Copy | None:
        return _sole_copy(self.fill_b, self.gemm.b.buffer)


def as_product_loop(func: PrimFunc, known: Analyzer) -> ProductLoop | None:
    """Of a simplified function of one launch."""
    (launch,) = func.body
    assert isinstance(launch, Launch)
    gemms = [node for node in walk(launch) if isinstance(node, Gemm)]
    if len(gemms) != 1 or not _is_plain(gemms[0]) or not _has_independent_blocks(launch):
        return None
    (gemm,) = gemms
    if needs_fibers(func) or (parts := _split(launch.body, gemm)) is None:
        return None
    before, loop, after = parts
    a, b = gemm.a.buffer, gemm.b.buffer
    fill_b = tuple(node for node in loop.body[:-1] if a.data not in free_vars(node))
    copy_a = _sole_copy(tuple(node for node in loop.body[:-1] if a.data in free_vars(node)), a)
    if copy_a is None or not fill_b or not _stands_alone(loop, launch, gemm, before + after):
        return None
    known = inside(launch, known)
    zeroing = tuple(node for node in before if _touches(node, gemm.c.buffer))
    if not _starts_from_zero(loop, gemm, zeroing, known):
        return None

    def moves(region: Region, axis: int, var: Var) -> bool:
        at = region.axes[axis]
        moving, _ = known.linear(region.starts[at]).partition(lambda term: var in free_vars(term))
        others = region.starts[:at] + region.starts[at + 1 :]
        return moving.terms == {var: build.as_int(region.extents[at])} and var not in free_vars(others)

    def block_of(region: Region, axis: int, other: Body) -> Var | None:
        free = (var for var in launch.block_vars if var not in free_vars((*other, loop.stop)))
        return next((var for var in free if moves(region, axis, var)), None)

    def runs_past_the_end(region: Region, axis: int) -> bool:
        at = region.axes[axis]
        end = substitute(region.starts[at], {loop.var: loop.stop})
        return known.proves(build.call("ge", end, region.buffer.shape[at]))

    copy_b, b_depth = _sole_copy(fill_b, b), int(gemm.transpose_b)
    depths = [(copy_a.src, 1), (copy_b.src, b_depth)] if copy_b else []
    is_contiguous = bool(depths) and all(moves(*each, loop.var) for each in depths)
    ends_in_padding = is_contiguous and all(runs_past_the_end(*each) for each in depths)
    if not ends_in_padding and (build.as_int(loop.stop) or 0) < 1:
        return None
    before = tuple(node for node in before if node not in zeroing)
    row_block = block_of(copy_a.src, 0, fill_b)
    column_block = block_of(copy_b.src, 1 - b_depth, (copy_a,)) if copy_b else None
    return ProductLoop(
        before, loop.var, loop.stop, copy_a, fill_b, gemm, after,
        row_block, column_block, is_contiguous, ends_in_padding,
    )  # fmt: skip


def _is_plain(gemm: Gemm) -> bool:
    regions = gemm.a, gemm.b, gemm.c
    return (
        not gemm.transpose_a
        and not gemm.is_async
        and compute_type(gemm) == gemm.c.buffer.dtype  # Narrower sums are rounded after each step.
        and len({region.buffer.data for region in regions}) == len(regions)
        and all(
            region == build.whole(region.buffer)
            and region.buffer.scope in (Scope.SHARED, Scope.FRAGMENT)
            and len(region.extents) == 2
            and min(build.static_ints(region.extents)) > 1
            for region in regions
        )
    )


def _has_independent_blocks(launch: Launch) -> bool:
    """Whether nothing can tell in which order they and their parts run, and all memory has one name."""

    def tells(node: Node) -> bool:
        return (
            isinstance(node, Print | Assert | While | DeclBuffer | AddressOf)
            or has_effect(node)
            or (isinstance(node, Atomic) and node.order != "relaxed")
            or (isinstance(node, Copy) and not node.is_plain)
        )

    is_ordinary = not (launch.trusted or launch.thread_level) and launch.cluster == (1, 1, 1)
    return is_ordinary and not memory_read(launch.grid) and not any(map(tells, walk(launch.body)))


def _split(body: Body, gemm: Gemm) -> tuple[Body, For, Body] | None:
    """What precedes the loop that ends in `gemm`, that loop, and what follows. One step needs no loop."""
    for position, node in enumerate(body):
        before, after = body[:position], body[position + 1 :]
        if isinstance(node, For) and node.start == _ZERO and node.body[-1:] == (gemm,):
            return before, node, after
        if node is gemm:
            operands = {gemm.a.buffer.data, gemm.b.buffer.data}
            fills = tuple(each for each in before if operands & memory_written(each))
            loop = For(build.var("ko"), _ZERO, build.index(1), (*fills, gemm), span=gemm.span)
            return tuple(each for each in before if not operands & memory_written(each)), loop, after
    return None


def _touches(node: Stmt, tile: Buffer) -> bool:
    return not isinstance(node, Allocate) and tile.data in free_vars(node)


def _sole_copy(body: Body, tile: Buffer) -> Copy | None:
    match body:
        case (Copy(src, dst, None) as copy,) if (
            dst == build.whole(tile)
            and src.buffer.scope is Scope.GLOBAL
            and all(isinstance(extent, Const) for extent in src.extents)
            and not memory_read(src.starts)
        ):
            return copy
    return None


def _stands_alone(loop: For, launch: Launch, gemm: Gemm, rest: Body) -> bool:
    """Whether `loop` could as well run before the `rest`, of this block or of another."""
    a, b, sums = gemm.a.buffer, gemm.b.buffer, gemm.c.buffer
    own = {var for node in walk(rest) for var in defined_vars(node)} | {*launch.thread_vars}
    unstable = (own | memory_written(launch.body)) - {a.data, b.data}
    return (
        unstable.isdisjoint(free_vars((*loop.body[:-1], loop.stop)).keys())
        and not memory_read(loop.stop)
        and not escaping_jumps(loop.body)
        and not any(_touches(node, tile) for node in rest for tile in (a, b))
        and {a.data, b.data, sums.data} <= own
    )


def _starts_from_zero(loop: For, gemm: Gemm, zeroing: Body, known: Analyzer) -> bool:
    later = known.in_loop(loop.var, build.index(1), loop.stop)
    if loop.stop != build.index(1) and not later.proves(gemm.clear, False):
        return False
    match zeroing:
        case (Fill(dst, Const(value)),):
            return dst == gemm.c and value == 0
        case ():
            return known.proves(substitute(gemm.clear, {loop.var: _ZERO}))
    return False
