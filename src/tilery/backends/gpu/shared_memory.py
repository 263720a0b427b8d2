"""Gives each shared tile its place. Tiles that are never live together share one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tilery import dtypes
from tilery.backends.gpu import groups
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.touches import completed_by, synchronizes_itself
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Buffer,
    Call,
    Const,
    DeclBuffer,
    Evaluate,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Section,
    Var,
    While,
    build,
)
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import rewrite, substitute, walk
from tilery.passes.simplify import escaping_jumps

_LEAST_ALIGNMENT = 16
# The longest period of a swizzle. The arena itself starts at a multiple of it.
ARENA_ALIGNMENT = 1024
_FOR_EVER = 1 << 60
_COMMITS = {"async_commit": "async_wait", "wgmma_commit": "gemm_wait"}


@dataclass(eq=False, slots=True)
class _Tile:
    allocation: Allocate
    loops_around: int
    first_use: int = _FOR_EVER
    last_use: int = -1
    roles: set[int] = field(default_factory=set)  # the branches that use it and run side by side

    @property
    def buffer(self) -> Buffer:
        return self.allocation.buffer

    @property
    def size_bytes(self) -> int:
        return static_bytes(self.buffer) or 0

    @property
    def alignment(self) -> int:
        natural = min(self.size_bytes & -self.size_bytes, ARENA_ALIGNMENT)
        return max(natural, self.allocation.align_bytes, _LEAST_ALIGNMENT)

    def use(self, first: int, last: int) -> None:
        self.first_use, self.last_use = min(self.first_use, first), max(self.last_use, last)

    def meets(self, other: _Tile) -> bool:
        if self.roles and other.roles and len(self.roles | other.roles) > 1:
            return True
        return self.first_use <= other.last_use and other.first_use <= self.last_use


class _Lives:
    """Numbers the statements in order, and finds the first and the last at which each tile is live."""

    def __init__(self, launch: Launch) -> None:
        self.tiles: dict[Var, _Tile] = {}
        self._launch = launch
        self._now = 0
        self._loops: list[set[_Tile]] = []  # what each open loop carries from one iteration to the next
        self._in_flight: dict[str, set[_Tile]] = {}  # by the wait that completes the access
        self._uncommitted: set[str] = set()
        self._waits: dict[str, int] = {}
        self._body(launch.body, None)
        for wait, tiles in self._in_flight.items():
            for tile in tiles:
                waited = self._waits.get(wait, -1)
                tile.use(tile.first_use, waited if waited >= tile.first_use else _FOR_EVER)

    def _body(self, body: Body, role: int | None) -> None:
        earlier = {wait: set(tiles) for wait, tiles in self._in_flight.items()}
        runs_to_its_end = not escaping_jumps(body)
        for node in body:
            self._now += 1
            match node:
                case Allocate(buffer) if buffer.scope is Scope.SHARED:
                    self.tiles[buffer.data] = _Tile(node, len(self._loops))
                case If(condition, then_body, else_body):
                    self._use(condition, role)
                    are_roles = groups.for_each_thread(condition, self._launch) is not None
                    for arm in (then_body, else_body):
                        self._body(
                            arm, self._now if are_roles and synchronizes_itself(arm) and _waits(arm) else role
                        )
                case For() | While():
                    start = self._now
                    self._loops.append(set())
                    self._use(replace(node, body=()), role)
                    self._body(node.body, role)
                    for tile in self._loops.pop():
                        tile.use(start, self._now)
                case DeclBuffer():
                    pass
                case _:  # A `Section` is one moment, since no barrier can go inside it.
                    self._use(node, role)
                    if runs_to_its_end:
                        self._retire(node, earlier)

    def _retire(self, node: Node, earlier: dict[str, set[_Tile]]) -> None:
        """A wait for all groups ends what its own body has begun and committed."""
        for part in node.body if isinstance(node, Section) else (node,):
            match part:
                case Evaluate(Call("async_wait" | "gemm_wait" as wait, (Const(0),))) if (
                    wait not in self._uncommitted
                ):
                    for tile in self._in_flight.get(wait, set()) - earlier.get(wait, set()):
                        tile.use(tile.first_use, self._now)
                        self._in_flight[wait].remove(tile)

    def _use(self, node: Node, role: int | None) -> None:
        loads = (part for part in walk(node) if type(part) is Call and part.op.startswith("tensor_load"))
        fed = {tile for call in loads for tile in self._tiles_in(call.args[0]) if role and not tile.roles}
        for tile in fed:  # Whoever reads it later waits for the load, which may have begun at any time.
            tile.use(0, self._now)
        for part in walk(node):
            if type(part) is Allocate and part.buffer.scope is Scope.SHARED:
                self.tiles[part.buffer.data] = _Tile(part, len(self._loops))
            elif tile := self.tiles.get(part.data if type(part) is Buffer else part):  # type: ignore[call-overload]
                tile.use(self._now, self._now)
                tile.roles.update(() if role is None or tile in fed else (role,))
                if len(self._loops) > tile.loops_around:
                    self._loops[tile.loops_around].add(tile)
            elif type(part) is Call:
                self._call(part)
        if isinstance(node, Bind) and isinstance(node.value, AddressOf):
            self._pin(node.value)

    def _call(self, call: Call) -> None:
        if call.op.endswith("_wait"):
            self._waits[call.op] = self._now
        self._uncommitted.discard(_COMMITS.get(call.op, ""))
        wait = completed_by(call)
        if call.op in ("map_shared_rank", "reinterpret") or call.op.startswith("mbarrier"):
            self._pin(call)
        elif wait:
            self._uncommitted.add(wait)
            self._in_flight.setdefault(wait, set()).update(self._tiles_in(call))

    def _pin(self, node: Node) -> None:
        """Memory whose address is kept, or known to another block, is never anything else."""
        for tile in self._tiles_in(node):
            tile.use(0, _FOR_EVER)

    def _tiles_in(self, node: Node) -> list[_Tile]:
        addresses = (part for part in walk(node) if type(part) is AddressOf)
        return [self.tiles[each.buffer.data] for each in addresses if each.buffer.data in self.tiles]


def _waits(body: Body) -> bool:
    return any(type(node) is Call and node.op in ("mbarrier_wait", "sync_named") for node in walk(body))


def overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def place_shared_memory(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Declare all shared tiles at the start of the launch.

    Before:  A = T.alloc_shared(64, "float32"); ...last use of A...; B = T.alloc_shared(32, "int32")
    After:   shared = T.alloc_shared(256, "uint8"); A = view at shared[0]; B = view at shared[0]
    """
    launch = groups.launch_of(func)
    tiles = list(_Lives(launch).tiles.values())
    if launch.thread_level or launch.cluster != (1, 1, 1):  # Other blocks keep a time of their own.
        for tile in tiles:
            tile.use(0, _FOR_EVER)
    if not tiles:
        return func
    body = rewrite(launch.body, lambda node: () if _is_shared(node) else node)
    body = _in_arena(tiles, body) if model.casts_pointers else _in_slots(tiles, body)
    func = groups.with_launch(func, replace(launch, body=body))
    _check_fit(func, [tile.allocation for tile in tiles], model)
    return func


def _is_shared(node: Node) -> bool:
    return type(node) is Allocate and node.buffer.scope is Scope.SHARED


def _in_arena(tiles: list[_Tile], body: Body) -> Body:
    places: dict[_Tile, range] = {}
    for tile in sorted(tiles, key=lambda tile: (-tile.alignment, -tile.size_bytes)):
        start = 0
        for taken in sorted((places[each] for each in places if each.meets(tile)), key=lambda r: r.start):
            if overlap(range(start, start + tile.size_bytes), taken):
                start = _rounded_up(taken.stop, tile.alignment)
        places[tile] = range(start, start + tile.size_bytes)
    size_bytes = _rounded_up(max(1, *(place.stop for place in places.values())), _LEAST_ALIGNMENT)
    arena = build.buffer("shared", (size_bytes,), dtypes.uint8, Scope.SHARED)
    views = [part for tile in tiles for part in _view(arena, tile.allocation, places[tile].start)]
    return (Allocate(arena, align_bytes=max(tile.alignment for tile in tiles)), *views, *body)


def _view(arena: Buffer, allocation: Allocate, offset: int) -> Body:
    tile = allocation.buffer
    address = Call("reinterpret", (AddressOf(arena, (build.index(offset),)),), tile.data.type)  # type: ignore[arg-type]
    return Bind(tile.data, address, span=allocation.span), DeclBuffer(tile, span=allocation.span)


def _in_slots(tiles: list[_Tile], body: Body) -> Body:
    slots: list[list[_Tile]] = []
    for tile in sorted(tiles, key=lambda tile: -tile.size_bytes):
        for slot in slots:
            if slot[0].buffer.dtype == tile.buffer.dtype and not any(map(tile.meets, slot)):
                slot.append(tile)
                break
        else:
            slots.append([tile])
    views = [DeclBuffer(tile.buffer, span=tile.allocation.span) for slot in slots for tile in slot[1:]]
    owners = {tile.buffer.data: slot[0].buffer.data for slot in slots for tile in slot[1:]}
    return (*(slot[0].allocation for slot in slots), *substitute((*views, *body), owners))


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def reserve(func: PrimFunc, cells: Sequence[Buffer], model: GpuModel) -> PrimFunc:
    """Add small shared buffers to a launch whose tiles have their places."""
    if not cells:
        return func
    launch = groups.launch_of(func)
    added = tuple(Allocate(cell) for cell in cells)
    tiles = [
        Allocate(node.buffer, span=node.span)
        for node in walk(launch.body)
        if isinstance(node, Allocate | DeclBuffer) and node.buffer.scope is Scope.SHARED
    ]
    if model.casts_pointers and launch.body and _is_shared(launch.body[0]):
        allocation = launch.body[0]
        assert isinstance(allocation, Allocate)
        start = shared_bytes(func)
        size = build.index(start + _LEAST_ALIGNMENT * len(cells))
        arena = replace(allocation.buffer, shape=(size,))
        views = [
            part
            for count, cell in enumerate(added)
            for part in _view(arena, cell, start + count * _LEAST_ALIGNMENT)
        ]
        rest = substitute(launch.body[1:], {allocation.buffer: arena})
        body = (replace(allocation, buffer=arena), *views, *rest)
        tiles = tiles[1:]
    elif model.casts_pointers:
        body = _in_arena([_Tile(cell, 0, 0, _FOR_EVER) for cell in added], launch.body)
    else:
        body = added + launch.body
    func = groups.with_launch(func, replace(launch, body=body))
    _check_fit(func, [*tiles, *added], model)
    return func


def placements(func: PrimFunc) -> dict[Var, range]:
    """The bytes of the arena that each tile's memory has."""
    body = groups.launch_of(func).body
    places = {}
    for node, following in pairwise(body):
        match node, following:
            case Bind(data, Call("reinterpret", (AddressOf(arena, (offset,)),))), DeclBuffer(tile) if (
                _is_shared(body[0]) and arena == body[0].buffer  # type: ignore[attr-defined]
            ):
                (start,) = build.static_ints((offset,))
                places[data] = range(start, start + (static_bytes(tile) or 0))
    return places


def shared_bytes(func: PrimFunc) -> int:
    """What a block of a lowered launch needs."""
    return sum(
        _rounded_up(static_bytes(node.buffer) or 0, _LEAST_ALIGNMENT)
        for node in walk(groups.launch_of(func).body)
        if isinstance(node, Allocate) and node.buffer.scope is Scope.SHARED
    )


def _check_fit(func: PrimFunc, tiles: list[Allocate], model: GpuModel) -> None:
    needed = shared_bytes(func)
    if needed <= model.max_shared_bytes:
        return
    tiles = sorted(tiles, key=lambda tile: -(static_bytes(tile.buffer) or 0))
    listed = "".join(
        f"\n  {tile.buffer.name}: {' x '.join(map(str, build.static_ints(tile.buffer.shape))) or 1} "
        f"{tile.buffer.dtype}, {static_bytes(tile.buffer)} bytes"
        for tile in tiles
    )
    raise CompileError(
        f"this kernel needs {needed} bytes of shared memory, but max_shared_memory_per_block is "
        f"{model.max_shared_bytes} on {model.name}. Its tiles are:{listed}",
        hint="use smaller tiles or fewer stages, or name an architecture that has more",
        span=tiles[0].span or groups.launch_of(func).span,
    )
