"""A nest that reads along one axis and writes along the other, as transposes in registers."""

from __future__ import annotations

from tilery.arith import Analyzer
from tilery.backends.cpu import vectors
from tilery.backends.cpu.vectorize.expressions import VectorExpressions
from tilery.ir import Bind, Body, BufferStore, Expr, For, Stmt, Var, build
from tilery.ir.effects import accesses
from tilery.ir.traversal import substitute
from tilery.passes.strides import stride
from tilery.targets.cpu import CpuModel

_ZERO = build.index(0)
# Interleaving two vectors is one instruction within pieces of this size.
_PIECE_BYTES = 16


def as_transposes(outer: For, cpu: CpuModel, known: Analyzer) -> Body | None:
    match outer.body:
        case (For(body=(BufferStore() as store,)) as inner,):
            pass
        case _:
            return None
    extents = [build.as_int(loop.stop) if loop.start == _ZERO else None for loop in (outer, inner)]
    write, *reads = accesses(store)
    lanes = cpu.vector_bytes // max(4, *(access.buffer.dtype.bytes for access in (write, *reads)))
    while lanes >= 4 and any(not extent or extent % lanes for extent in extents):
        lanes //= 2
    if lanes < 4 or len(reads) != 1 or reads[0].buffer.data is write.buffer.data:
        return None
    for along_reads, along_writes in ((outer.var, inner.var), (inner.var, outer.var)):
        steps = [
            stride(access, var, known) for access in (reads[0], write) for var in (along_reads, along_writes)
        ]
        if steps[0] == steps[3] == 1 and min(steps[1], steps[2]) >= lanes:
            return _blocks(outer, inner, store, along_reads, lanes, known)
    return None


def _blocks(
    outer: For, inner: For, store: BufferStore, along_reads: Var, lanes: int, known: Analyzer
) -> Body | None:
    lane = build.var("lane")
    known = known.in_loop(lane, _ZERO, build.index(lanes))
    counts = {loop.var: build.call("floordiv", loop.stop, lanes) for loop in (outer, inner)}
    blocks = {var: build.var(var.name) for var in counts}
    for var, count in counts.items():
        known = known.in_loop(blocks[var], _ZERO, count)

    def at(node: Expr, read_offset: Expr, write_offset: Expr) -> Expr:
        offsets = {var: read_offset if var is along_reads else write_offset for var in counts}
        places = {
            var: build.call("add", build.call("mul", blocks[var], lanes), offsets[var]) for var in counts
        }
        return known.simplify(substitute(node, places))

    each = VectorExpressions(lane, lanes)
    body: list[Stmt] = []

    def named(value: Expr) -> Expr:
        body.append(Bind(var := build.var("row", value.dtype), value, span=store.span))
        return var

    rows = [named(each.vector(at(store.value, lane, build.index(row)), None, known)) for row in range(lanes)]
    for stage in _stages(lanes, min(lanes, _PIECE_BYTES // store.value.dtype.bytes)):
        rows = [named(vectors.shuffle(rows[a], rows[b], positions)) for a, b, positions in stage]
    for position, row in enumerate(rows):
        indices = tuple(at(index, build.index(position), lane) for index in store.indices)
        if each.lane_offsets(store.buffer, indices, known) != list(range(lanes)):
            return None
        body.append(
            vectors.store(store.buffer, tuple(each.in_lane(index, 0, known) for index in indices), row)
        )
    nest = For(blocks[inner.var], _ZERO, counts[inner.var], tuple(body), span=inner.span)
    return (For(blocks[outer.var], _ZERO, counts[outer.var], (nest,), span=outer.span),)


def _stages(lanes: int, piece: int) -> list[list[tuple[int, int, list[int]]]]:
    """For each stage and each new row: the two old rows that it comes from, and which of their lanes."""
    stages = []
    # Interleaving rows transposes each square of `piece` by `piece`.
    for _ in range(piece.bit_length() - 1):
        stage = []
        for row in range(lanes):
            first = row - row % piece + row % piece // 2
            picks = [
                j - j % piece + j % piece // 2 + row % 2 * piece // 2 + j % 2 * lanes for j in range(lanes)
            ]
            stage.append((first, first + piece // 2, picks))
        stages.append(stage)
    # Then squares of growing size swap with their mirror images.
    size = piece
    while size < lanes:
        stages.append(
            [
                (
                    row & ~size,
                    row | size,
                    [(j & ~size | row & size) + (lanes if j & size else 0) for j in range(lanes)],
                )
                for row in range(lanes)
            ]
        )
        size *= 2
    return stages
