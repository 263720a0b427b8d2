"""`T.Parallel` loops that only fill a shared tile from a global tensor, as those of `T.im2col` do."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import WORD_BYTES, total
from tilery.backends.gpu.tiles.runs import for_all_lanes
from tilery.backends.gpu.tiles.vectors import Lanes
from tilery.backends.gpu.tiles.work import Memory
from tilery.ir import (
    Bind,
    Buffer,
    BufferLoad,
    BufferStore,
    Const,
    Expr,
    Node,
    Parallel,
    Region,
    Scope,
    Select,
    Var,
    build,
)
from tilery.ir.effects import accesses
from tilery.ir.traversal import free_vars, substitute, walk
from tilery.passes.scoped import inside
from tilery.passes.simplify import simplify_body


class Gather(NamedTuple):
    """`for i, j in T.Parallel(...): names...; dst[i, j] = source if condition else 0`."""

    source: BufferLoad
    condition: Expr
    dst: Region

    @classmethod
    def of(cls, node: Node) -> Gather | None:
        if not isinstance(node, Parallel) or not node.body:
            return None
        *names, store = node.body
        if not isinstance(store, BufferStore) or not all(isinstance(each, Bind) for each in names):
            return None
        match store.value:
            case Select(condition, BufferLoad() as source, Const() as other) if other == build.const(
                0, other.dtype
            ):
                pass
            case BufferLoad() as source:
                condition = build.TRUE
            case _:
                return None
        tile = store.buffer
        if (source.buffer.scope, tile.scope) != (Scope.GLOBAL, Scope.SHARED) or store.indices != node.vars:
            return None
        is_for_the_block = all(each.buffer.scope in (Scope.GLOBAL, Scope.SHARED) for each in accesses(node))
        if not is_for_the_block or node.vars[-1] not in free_vars(source.indices[-1:]):
            return None
        return cls(source, condition, replace(build.whole(tile), extents=node.extents))


def asynchronous_gather(
    loop: Parallel, known: Analyzer, vector_bytes: int, aligned: Collection[Var]
) -> Parallel:
    """`loop` over runs of elements, each with a `move_async`; or unchanged, if it has no such runs."""
    gather = Gather.of(loop)
    assert gather is not None
    tile: Buffer = gather.dst.buffer
    (extent,), column = build.static_ints(loop.extents[-1:]), loop.vars[-1]
    width = vector_bytes // tile.dtype.bytes
    while width * tile.dtype.bytes >= WORD_BYTES and width:
        if extent % width == 0 and build.static_ints(tile.shape)[-1] % width == 0:
            run, lane = build.var(column.name), build.var("lane")
            runs = replace(
                loop, vars=(*loop.vars[:-1], run), extents=(*loop.extents[:-1], build.index(extent // width))
            )
            inner = inside(runs, known).in_loop(lane, build.index(0), build.index(width))
            *names, store = simplify_body(substitute(loop.body, {column: total((run, width), lane)}), inner)
            assert isinstance(store, BufferStore)
            lanes = Lanes(lane, width, vector_bytes, Memory({*aligned, tile.data}, set()), is_async=True)
            if (plain := _without_condition(store, lanes, inner)) and (
                moves := lanes.together((*names, plain), inner)
            ):
                if any(getattr(each, "op", "") == "move_async" for each in walk(moves)):
                    return replace(runs, body=moves)
        width //= 2
    return loop


def _without_condition(store: BufferStore, lanes: Lanes, known: Analyzer) -> BufferStore | None:
    """A load outside its tensor gives 0 too."""
    match store.value:
        case BufferLoad():
            return store
        case Select(condition, BufferLoad(_, (first, *others)) as load) if others:
            found = for_all_lanes(build.conjuncts(condition), lanes.var, lanes.width, known)
            if found and found[1]:
                first = build.select(found[0], first, build.const(-1, first.dtype))
                return replace(store, value=replace(load, indices=(first, *others)))
    return None
