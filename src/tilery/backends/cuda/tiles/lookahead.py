"""Which copies of a `T.Pipelined` loop may run iterations ahead of it, into stages of their tiles."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilery.backends.cuda.tiles.gathers import Gather
from tilery.backends.cuda.tiles.tile_flow import Obstacle, check_private, size_bytes
from tilery.backends.gpu.groups import Group, launch_of, selected, whole_block, with_launch
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    Continue,
    Copy,
    DeclBuffer,
    For,
    Gemm,
    If,
    LoopKind,
    Node,
    Parallel,
    PrimFunc,
    Region,
    Scope,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import accesses, memory_read, memory_written, own_accesses
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import Tree, defined_vars, free_vars, map_children, walk
from tilery.ir.warps import WARP_SIZE
from tilery.passes.remarks import remark
from tilery.passes.simplify import escaping_jumps
from tilery.passes.variance import Variance


@dataclass(frozen=True, slots=True)
class Lookahead:
    """With a stage of each of `tiles` to itself, an iteration means `producer` and then `consumer`.

    `producer` holds the `copies`, with the bindings, branches and loops that steer them. It has no jump, and
    reads nothing that the loop writes. Both halves may define the same variables.
    """

    loop: For
    group: Group  # the threads that run the loop
    stages: int  # as many as were asked for, can be used and fit; it may be 1
    tiles: tuple[Buffer, ...]  # as allocated; neither half uses what they held before, nor does what follows
    copies: tuple[Copy | Parallel, ...]  # a loop is a `Gather`
    producer: Body
    consumer: Body
    speculates: bool  # whether `producer` may copy for a step that the loop skips or never reaches


def rewrite_pipelined(
    func: PrimFunc, max_shared_bytes: int, rule: Callable[[Lookahead], Body | None]
) -> PrimFunc:
    """Replace each pipelined loop that has copies to run ahead by what `rule` gives, unless that is None.

    Copies that must stay in place get a remark. Of nested loops, only the innermost runs ahead.
    """
    launch = launch_of(func)
    if not any(_is_pipelined(node) for node in walk(launch)):
        return func
    variance = Variance(launch)

    def visit(node: Node, group: Group | None) -> Node | Body:
        if isinstance(node, If) and variance.varies(node.condition):
            sides = [group and selected(node.condition, group, launch, holds) for holds in (True, False)]
            then_body = map_children(node.then_body, lambda each: visit(each, sides[0]))
            else_body = map_children(node.else_body, lambda each: visit(each, sides[1]))
            return replace(node, then_body=then_body, else_body=else_body)
        if not isinstance(node, If | For | While):
            return node
        if not isinstance(node, If) and variance.loop_diverges(node):
            group = None
        inner = map_children(node, lambda each: visit(each, group))
        if not _is_pipelined(node) or inner != node:
            return inner
        assert isinstance(node, For)
        try:
            found = _Analysis(func, variance, node).run(group, max_shared_bytes)
        except Obstacle as obstacle:
            if node.stages > 1:
                remark(f"this T.Pipelined loop runs serially: {obstacle}", node.span)
            return node
        return (found and rule(found)) or node

    body = map_children(launch.body, lambda each: visit(each, whole_block(launch)))
    return with_launch(func, replace(launch, body=body))


def _is_pipelined(node: Node) -> bool:
    return isinstance(node, For) and node.kind is LoopKind.PIPELINED and node.stages > 0


class _Fetch(NamedTuple):
    node: Copy | Parallel
    source: Buffer
    dst: Region


def _fetches(tree: Tree) -> list[_Fetch]:
    found = []
    for node in walk(tree):
        if isinstance(node, Copy) and node.atomic is None:
            found.append(_Fetch(node, node.src.buffer, node.dst))
        elif isinstance(node, Parallel) and (gather := Gather.of(node)):
            found.append(_Fetch(node, gather.source.buffer, gather.dst))
    return [
        each for each in found if (each.source.scope, each.dst.buffer.scope) == (Scope.GLOBAL, Scope.SHARED)
    ]


def _ends_in_jump(body: Body) -> bool:
    return bool(body) and isinstance(body[-1], Break | Continue)


class _Analysis:
    def __init__(self, func: PrimFunc, variance: Variance, loop: For) -> None:
        self._launch, self._variance, self._loop = launch_of(func), variance, loop
        self._arrays = {param.data for param in func.params if isinstance(param, Buffer)}
        self._allocated = {
            node.buffer.data: node.buffer for node in walk(self._launch) if isinstance(node, Allocate)
        }
        # What only running the loop's earlier iterations, or one's own thread, can tell.
        self._late = memory_written(loop.body)
        for node in walk(loop.body):
            if isinstance(node, Bind):
                is_late = has_effect(node.value) or not self._is_early(node.value)
            else:
                is_late = not isinstance(node, For) or not self._is_early((node.start, node.stop))
            if is_late:
                self._late.update(defined_vars(node))
        self._speculates = False

    def run(self, group: Group | None, max_shared_bytes: int) -> Lookahead | None:
        loop = self._loop
        start, stop = build.as_int(loop.start), build.as_int(loop.stop)
        stages = loop.stages if start is None or stop is None else min(loop.stages, stop - start)
        fetches = _fetches(loop.body)
        if not fetches:
            raise Obstacle("it has no T.copy from a global tensor to a shared tile")
        if group is None or (not group.is_whole_warps(WARP_SIZE) and group != whole_block(self._launch)):
            raise Obstacle("which threads run its steps depends on the thread")
        if any(map(_synchronises_by_hand, walk(loop.body))):
            raise Obstacle("it has asynchronous operations or barriers of its own")
        tiles = []
        for data in dict.fromkeys(copy.dst.buffer.data for copy in fetches):
            copies = [copy for copy in fetches if copy.dst.buffer.data is data]
            try:
                self._check(copies)
                tiles.append(self._allocated[data])
            except Obstacle as obstacle:
                if stages > 1:
                    name, span = copies[0].dst.buffer.name, copies[0].node.span
                    remark(f"the copy into {name} is not pipelined: {obstacle}", span)
        if not tiles:
            return None
        stages = self._fitting(stages, tiles, max_shared_bytes)
        staged = {tile.data for tile in tiles}
        nodes = tuple(copy.node for copy in fetches if copy.dst.buffer.data in staged)
        producer, consumer = self._producer(nodes), _without(loop.body, nodes)
        return Lookahead(loop, group, stages, tuple(tiles), nodes, producer, consumer, self._speculates)

    def _is_early(self, tree: Tree) -> bool:
        return self._late.isdisjoint(free_vars(tree)) and not self._variance.varies(tree)

    def _check(self, copies: list[_Fetch]) -> None:
        """Of all the copies into one tile."""
        loop, tile = self._loop, copies[0].dst.buffer
        if tile.data not in self._allocated:
            raise Obstacle("the tile is declared over a pointer")
        # A pointer may lead anywhere.
        writes = {
            each.buffer.data for each in accesses(loop) if each.writes and each.buffer.scope is Scope.GLOBAL
        }
        for copy in copies:
            source = copy.source
            if source.dtype != copy.dst.buffer.dtype:
                raise Obstacle(f"it converts {source.dtype} to {copy.dst.buffer.dtype}")
            if source.data in writes or (writes and not self._arrays >= writes | {source.data}):
                raise Obstacle(f"the loop writes {source.name}")
            inputs = [var for var in free_vars(copy.node) if var is not tile.data]
            if tile.data in memory_read(copy.node) or not self._is_early(tuple(inputs)):
                raise Obstacle("its place depends on the thread, or on what the loop computes")
        producer = self._producer([copy.node for copy in copies])
        waits = any(isinstance(node, Atomic | While) or has_effect(node) for node in walk(loop.body))
        for access in accesses(producer):
            if access.reads and access.buffer.scope is Scope.GLOBAL:
                if (waits or self._speculates) and access.buffer.data in memory_written(self._launch):
                    raise Obstacle(f"the kernel writes {access.buffer.name}, which may not be ready earlier")
            elif access.reads and access.indices and self._speculates:
                raise Obstacle(f"it reads {access.buffer.name}, in steps that the loop may never take")
        check_private(
            self._allocated[tile.data], {each.node: each.dst for each in copies}, loop, self._launch
        )

    def _producer(self, copies: Collection[Stmt]) -> Body:
        def sliced(body: Body) -> Body:
            kept: Body = ()
            for node in reversed(body):
                kept = before(node, kept)
            return kept

        def before(node: Stmt, rest: Body) -> Body:
            if node in copies:
                return (node, *rest)
            if isinstance(node, Bind):
                return (node, *rest) if node.var in free_vars(rest) else rest
            if isinstance(node, DeclBuffer):
                return (node, *rest) if any(each.buffer == node.buffer for each in accesses(rest)) else rest
            holds_copy = any(copy.node in copies for copy in _fetches(node))
            if isinstance(node, If) and self._is_early(node.condition) and (rest or holds_copy):
                sides = [sliced(node.then_body), sliced(node.else_body)]
                jumps = [_ends_in_jump(node.then_body), _ends_in_jump(node.else_body)]
                self._speculates |= len(escaping_jumps(node)) > sum(jumps)
                if any(jumps):
                    sides = [side if jump else side + rest for side, jump in zip(sides, jumps, strict=True)]
                    rest = ()
                return (If(node.condition, sides[0], sides[1], span=node.span), *rest) if any(sides) else rest
            if not holds_copy:
                self._speculates |= bool(rest and escaping_jumps(node))
                return rest
            if isinstance(node, For) and node.var not in self._late and not escaping_jumps(node.body):
                return (replace(node, body=sliced(node.body)), *rest)
            raise Obstacle("whether it runs depends on the thread, or on what the loop computes")

        self._speculates = any(isinstance(jump, Break) for jump in escaping_jumps(self._loop.body))
        return sliced(self._loop.body)

    def _fitting(self, stages: int, tiles: list[Buffer], max_shared_bytes: int) -> int:
        """The most stages that fit beside the tiles that are in use during the loop."""
        nodes = list(walk(self._launch.body))
        first = next(place for place, node in enumerate(nodes) if node is self._loop)
        last = first + sum(1 for _ in walk(self._loop))
        earlier, later = (
            {access.buffer.data for node in part for access in own_accesses(node)}
            for part in (nodes[:last], nodes[first:])
        )
        live = (tile for data, tile in self._allocated.items() if data in earlier & later)
        room = max_shared_bytes - sum(
            size_bytes(tile) for tile in live if tile.scope is Scope.SHARED and tile not in tiles
        )
        fitting = max(min(stages, room // max(sum(map(size_bytes, tiles)), 1)), 1)
        if fitting < stages:
            remark(
                f"shared memory has room for only {fitting} of this loop's {stages} stages", self._loop.span
            )
        return fitting


def _synchronises_by_hand(node: Node) -> bool:
    if isinstance(node, Copy):
        return not node.is_plain
    if isinstance(node, Gemm):
        return node.is_async
    return has_effect(node) and not getattr(node, "op", "").startswith(
        ("sync_threads", "sync_warp", "shfl_", "warp_")
    )


def _without(body: Body, copies: Collection[Stmt]) -> Body:
    def visit(node: Node) -> Node | Body:
        if node in copies:
            return ()
        return map_children(node, visit) if isinstance(node, If | For) else node

    return map_children(body, visit)
