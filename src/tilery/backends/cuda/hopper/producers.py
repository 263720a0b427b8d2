"""`T.Pipelined` with a warp of its own for the copies, which TMA makes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tilery import dtypes
from tilery.backends.cuda.hopper.boxes import UNIT_BYTES, Boxes, mappable_arrays
from tilery.backends.cuda.hopper.rings import Ring
from tilery.backends.cuda.tiles.code import instruction
from tilery.backends.cuda.tiles.lookahead import Lookahead, rewrite_pipelined
from tilery.backends.cuda.tiles.matrix_moves import is_multiple
from tilery.backends.cuda.tiles.tile_flow import Obstacle, size_bytes
from tilery.backends.cuda.tiles.wgmma import GROUP_THREADS
from tilery.backends.gpu.groups import launch_of, whole_block, with_launch
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.swizzle import undescribable_memory
from tilery.backends.gpu.tiles.code import located
from tilery.backends.gpu.touches import synchronizes_itself
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    BufferStore,
    Call,
    Copy,
    CopyMode,
    DeclBuffer,
    Evaluate,
    For,
    Gemm,
    If,
    Launch,
    LoopKind,
    Node,
    PrimFunc,
    Scope,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import accesses, memory_written
from tilery.ir.intrinsics import has_effect
from tilery.ir.storage import element_strides
from tilery.ir.traversal import defined_vars, free_vars, fresh_copy, map_children, walk
from tilery.ir.warps import WARP_SIZE
from tilery.passes.remarks import remark
from tilery.passes.scoped import analyzer_for, inside, throughout
from tilery.passes.simplify import escaping_jumps, simplify

_REGISTERS = 65536  # of a multiprocessor
_PRODUCER_REGISTERS = 40
_SPARE_BYTES = 2048  # for barriers, and for the exchanges of reductions


def add_producer_warp(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Loops that cannot have one are left for `pipeline_copies`, with a remark.

    Before:  for k in T.Pipelined(n, num_stages=3): T.copy(A[k], S); T.gemm(S, ...)
    After:   if tx >= 128:
                 if tx == 128:
                     for k in T.serial(n):
                         wait(empty[k % 3])
                         T.tma_copy(A[k], S[k % 3], barrier=full[k % 3]); arrive(full[k % 3])
             else:
                 for k in T.serial(n): wait(full[k % 3]); T.gemm(S[k % 3], ...); arrive(empty[k % 3])
    """
    launch, planner = launch_of(func), _Planner(func, model)
    rewrite_pipelined(func, model.max_shared_bytes - _SPARE_BYTES, planner.consider)
    if not planner.rings:
        return func
    rings, (thread, *_), count = planner.rings, launch.thread_vars, launch.threads[0]
    added, lowered, raised = _producer_threads(count)
    producer = _way_to(launch.body, {loop: ring.producer() for loop, ring in rings.items()})
    consumer = _replaced(launch.body, {loop: ring.consumer() for loop, ring in rings.items()})
    counters = tuple(node for ring in rings.values() for node in ring.counter)
    initialise = (
        *(node for ring in rings.values() for node in ring.initialise()),
        instruction("fence_mbarrier_init"),
    )
    body = (
        *(node for ring in rings.values() for node in ring.declarations),
        If(build.call("eq", thread, count), initialise),
        Evaluate(Call("sync_threads", (), dtypes.int32)),
        If(
            build.call("ge", thread, count),
            (*lowered, If(build.call("eq", thread, count), fresh_copy(counters + producer))),
            (*raised, *counters, *consumer),
        ),
    )
    launch = replace(launch, threads=(count + added, 1, 1), body=located(body, launch.span))
    return simplify(with_launch(func, launch))


class _Threads(NamedTuple):
    added: int
    give_registers: Body = ()
    take_registers: Body = ()


def _producer_threads(consumers: int) -> _Threads:
    """One warp, if each thread can still have all registers. Else a whole group, which gives its own away."""
    if consumers == GROUP_THREADS:
        return _Threads(WARP_SIZE)
    everyone = consumers + GROUP_THREADS
    pool = _REGISTERS // everyone // 8 * 8 * everyone
    each = (pool - _PRODUCER_REGISTERS * GROUP_THREADS) // consumers // 8 * 8
    return _Threads(
        GROUP_THREADS,
        (instruction("set_registers", _PRODUCER_REGISTERS, 0),),
        (instruction("set_registers", each, 1),),
    )


class _Planner:
    def __init__(self, func: PrimFunc, model: GpuModel) -> None:
        self._launch = launch = launch_of(func)
        self._model, self._arrays = model, mappable_arrays(func, model)
        self._known = throughout(launch.body, inside(launch, analyzer_for(func)))
        self._found: list[Lookahead] = []
        self.rings: dict[int, Ring] = {}  # by the identity of the loop

    def consider(self, found: Lookahead) -> None:
        products = [node for node in walk(found.consumer) if isinstance(node, Gemm)]
        has_inner = any(isinstance(node, For) and node.stages for node in walk(found.consumer))
        if has_inner or not any(each.a.buffer.dtype.bits <= 16 or each.allows_tf32 for each in products):
            return
        try:
            self._check_block(found)
            self._check_copies(found)
            self._check_room([*self._found, found])
            is_nested = not any(node is found.loop for node in self._launch.body)
            ring = Ring(found, self._launch.threads[0], is_nested)
            self._check_way_there(found, ring)
        except Obstacle as obstacle:
            remark(f"this T.Pipelined loop uses cp.async, not TMA: {obstacle}", found.loop.span)
            return
        self._found.append(found)
        self.rings[id(found.loop)] = ring

    def _check_block(self, found: Lookahead) -> None:
        launch, count = self._launch, self._launch.threads[0]
        if launch.threads[1:] != (1, 1) or count % GROUP_THREADS or count > 4 * GROUP_THREADS:
            raise Obstacle(f"the block is not one to four groups of {GROUP_THREADS} threads along x")
        if count + GROUP_THREADS > self._model.max_threads:
            raise Obstacle("the block has no room for another warp")
        if found.group != whole_block(launch) or _is_synchronised_by_hand(launch):
            raise Obstacle("the kernel has roles, barriers or asynchronous operations of its own")
        if found.speculates or escaping_jumps(found.consumer):
            raise Obstacle("it has a break or a continue")

    def _check_copies(self, found: Lookahead) -> None:
        bulk = tuple(replace(each, mode=CopyMode.BULK) for each in found.copies if isinstance(each, Copy))
        if len(bulk) < len(found.copies):
            raise Obstacle("it gathers a tile in a T.Parallel loop")
        undescribable, written = undescribable_memory(bulk + found.consumer), memory_written(self._launch)
        for copy in bulk:
            tensor, tile = copy.src.buffer, copy.dst.buffer
            boxes = Boxes.of(copy, self._arrays, undescribable, self._known)
            if tensor.data in written:
                raise Obstacle(f"the kernel writes {tensor.name}")
            if tile.data in undescribable or (not boxes.swizzle and size_bytes(tile) % 128):
                raise Obstacle(f"the stages of {tile.name} would not be aligned alike for all of its uses")
            unit, sizes = UNIT_BYTES // tensor.dtype.bytes, element_strides(tensor)[:-1]
            is_dynamic = tensor.strides and None in map(build.as_int, sizes)
            if is_dynamic or not all(is_multiple(stride, unit, self._known) for stride in sizes):
                raise Obstacle(f"the rows of {tensor.name} may not be a multiple of {UNIT_BYTES} bytes apart")

    def _check_room(self, loops: list[Lookahead]) -> None:
        """The producer runs ahead, so its stages can share memory with nothing that comes before them."""
        staged = {tile.data: size_bytes(tile) * found.stages for found in loops for tile in found.tiles}
        outermost = next(
            place
            for place, node in enumerate(self._launch.body)
            if any(n is loops[-1].loop for n in walk(node))
        )
        others = {
            access.buffer.data: size_bytes(access.buffer)
            for access in accesses(self._launch.body[: outermost + 1])
            if access.buffer.scope is Scope.SHARED
        }
        if sum((others | staged).values()) + _SPARE_BYTES > self._model.max_shared_bytes:
            raise Obstacle("shared memory has no room for stages that are filled from the start")

    def _check_way_there(self, found: Lookahead, ring: Ring) -> None:
        """The producer goes through the loops and branches around this one by itself."""
        way = _way_to(self._launch.body, {id(found.loop): ring.producer()})
        own = {var for node in walk(ring.declarations + ring.counter) for var in defined_vars(node)}
        inner = {var for node in walk(self._launch.body) for var in defined_vars(node)}
        unknown = (inner | set(self._launch.thread_vars) | memory_written(self._launch)) - own
        if not unknown.isdisjoint(free_vars(way)) or any(
            isinstance(node, Bind) and has_effect(node.value) for node in walk(way)
        ):
            raise Obstacle("its copies, or whether it runs, depend on what the kernel computes")


def _is_synchronised_by_hand(launch: Launch) -> bool:
    return (
        launch.cluster != (1, 1, 1)
        or synchronizes_itself(launch)
        or any(
            (isinstance(node, Copy) and node.mode is CopyMode.BULK)
            or (isinstance(node, Gemm) and node.is_async)
            or (isinstance(node, Call) and node.op in ("set_registers", "sync_grid"))
            for node in walk(launch)
        )
    )


def _replaced(body: Body, loops: dict[int, Body]) -> Body:
    def visit(node: Node) -> Any:
        if id(node) in loops:
            return loops[id(node)]
        return map_children(node, visit) if isinstance(node, If | For | While) else node

    return map_children(body, visit)


def _way_to(body: Body, loops: dict[int, Body]) -> Body:
    """`_leading_to`, with a copy of each variable that it reads, if plain statements alone assign that."""
    plain = list(_plain_statements(body))
    assigned = memory_written(tuple(node for node in plain if not isinstance(node, BufferStore)))
    variables = {
        node.buffer.data for node in plain if isinstance(node, Allocate) and node.buffer.scope is Scope.VAR
    }
    while True:
        way = _leading_to(body, loops)
        needed = (variables - assigned) & free_vars(way).keys()
        if not needed:
            return way
        variables -= needed
        loops = loops | {
            id(node): (node,)
            for node in plain
            if isinstance(node, Allocate | BufferStore) and node.buffer.data in needed
        }


def _plain_statements(body: Body) -> Iterator[Stmt]:
    """Those within branches and loops. A pipelined loop is one statement, since a ring may replace it."""
    for node in body:
        if isinstance(node, If):
            yield from _plain_statements(node.then_body + node.else_body)
        elif isinstance(node, While) or (isinstance(node, For) and not node.stages):
            yield from _plain_statements(node.body)
        else:
            yield node


def _leading_to(body: Body, loops: dict[int, Body]) -> Body:
    """What takes the place of `loops`, with the bindings, branches and loops that it needs."""
    kept: Body = ()
    for node in reversed(body):
        if id(node) in loops:
            kept = loops[id(node)] + kept
        elif isinstance(node, Bind):
            kept = (node,) * (node.var in free_vars(kept)) + kept
        elif isinstance(node, DeclBuffer):
            kept = (node,) * any(each.buffer == node.buffer for each in accesses(kept)) + kept
        elif isinstance(node, If):
            arms = _leading_to(node.then_body, loops), _leading_to(node.else_body, loops)
            kept = (If(node.condition, *arms, span=node.span),) * any(arms) + kept
        elif isinstance(node, For | While) and any(id(inner) in loops for inner in walk(node)):
            jumps = {id(jump): (jump,) for jump in escaping_jumps(node.body)}
            inner = _leading_to(node.body, loops | jumps)
            plain = replace(node, kind=LoopKind.SERIAL, stages=0) if isinstance(node, For) else node
            kept = (replace(plain, body=inner), *kept)
    return kept
