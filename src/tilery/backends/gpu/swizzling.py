"""Give each shared tile the swizzle that its instructions need, or that spares it the most bank conflicts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.arith import Analyzer
from tilery.backends.gpu.groups import computed, launch_of, thread_indices
from tilery.backends.gpu.model import BANK_BYTES, BANKS
from tilery.backends.gpu.swizzle import CHUNK_BYTES, LINE_BYTES, Swizzle
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    DeclBuffer,
    Expr,
    For,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Var,
    build,
    evaluate,
)
from tilery.ir.storage import element_offset
from tilery.ir.traversal import children, free_vars, rewrite
from tilery.passes.scoped import ScopedRewriter

Element = BufferLoad | BufferStore | Atomic | AddressOf

_ASSUMED_TRIPS = 8
_ON_ARRAYS = {
    "add": np.add,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "bit_xor": np.bitwise_xor,
}


def swizzle_tiles(func: PrimFunc) -> PrimFunc:
    """Permute the shared tiles of per-thread code, in every access and through every view.

    Before:  ldmatrix(words, S[lane, 8 * j])            # S is 64 x 64 halves
    After:   ldmatrix(words, S[64 * lane + 8 * (j ^ lane % 8)])

    A tile whose address goes to anything but a move of up to 16 bytes stays row-major.
    """
    launch = launch_of(func)
    survey = _Survey(launch)
    chosen = dict(survey.described)
    assert survey.escaping.isdisjoint(chosen)
    # Whoever writes a thread-level kernel lays out its memory.
    for data, tile in survey.tiles.items() if not launch.thread_level else ():
        if data not in chosen and data not in survey.escaping and (best := _best(tile, survey.uses[data])):
            chosen[data] = best
    return _Permuter(chosen).run(func) if chosen else func


class _Use(NamedTuple):
    width_bytes: int
    weight: int  # how often it runs
    offsets: NDArray[np.int64] | None  # in bytes, for the lanes of one warp the first time


def _size(tile: Buffer) -> int:
    return math.prod(build.static_ints(tile.shape))


def _unchecked(index: Expr) -> Expr:
    return rewrite(
        index, lambda node: node.args[0] if isinstance(node, Call) and node.op == "check_index" else node
    )


class _Survey:
    def __init__(self, launch: Launch) -> None:
        self.tiles: dict[Var, Buffer] = {}
        self.uses: defaultdict[Var, list[_Use]] = defaultdict(list)
        self.described: dict[Var, Swizzle] = {}
        self.escaping: set[Var] = set()
        # Whatever else an index depends on is taken to be 0.
        self._values: dict[Var, evaluate.Array] = {
            var: np.resize(lanes, BANKS) for var, lanes in thread_indices(launch).items()
        }
        for node in launch.body:
            self._visit(node, 1)

    def _visit(self, node: Node, weight: int, width_bytes: int = 0) -> None:
        match node:
            case Allocate(buffer) if buffer.scope is Scope.SHARED:
                self.tiles[buffer.data] = buffer
            case Var():
                self.escaping.add(node)
            case For(_, start, stop):
                trips = build.as_int(build.call("sub", stop, start))
                weight *= _ASSUMED_TRIPS if trips is None else trips
            case Bind(var, value) if var.dtype.is_integer and (found := self._sample(value)) is not None:
                self._values[var] = found
            case Call("described", (AddressOf(buffer) as address,)):
                swizzle = Swizzle.described(buffer)
                assert swizzle and self.described.setdefault(buffer.data, swizzle) == swizzle
                return self._visit(address, weight, CHUNK_BYTES)
            case Call("move" | "move_async" | "ldmatrix" | "stmatrix" as op, args):
                width = build.static_ints(args[2:3])[0] if op.startswith("move") else CHUNK_BYTES
                for arg in args:
                    self._visit(arg, weight, width)
                return
            case AddressOf(buffer) if not width_bytes:
                self.escaping.add(buffer.data)
            case BufferLoad() | BufferStore() | Atomic() | AddressOf() if node.buffer.data in self.tiles:
                size = node.buffer.dtype.bytes
                found = self._sample(element_offset(node.buffer, node.indices))
                offsets = None if found is None else np.broadcast_to(found * size, BANKS)
                width = width_bytes if isinstance(node, AddressOf) else size
                self.uses[node.buffer.data].append(_Use(width, weight, offsets))
        for child in children(node):
            self._visit(child, weight)

    def _sample(self, value: Expr) -> evaluate.Array | None:
        zeros = {var: np.zeros((), var.dtype.numpy) for var in free_vars(value)}
        return computed(_unchecked(value), zeros | self._values)


def _best(tile: Buffer, uses: list[_Use]) -> Swizzle | None:
    def cost(swizzle: Swizzle | None) -> int:
        return sum(use.weight * _conflicts(use, swizzle) for use in uses)

    if len(tile.shape) < 2 or not cost(None):
        return None
    return min([None, *_candidates(tile, max(use.width_bytes for use in uses))], key=cost)


def _candidates(tile: Buffer, widest_bytes: int) -> Iterator[Swizzle]:
    """The first suits `ldmatrix`. The others suit words and bytes that are read down columns."""
    row_bytes = build.static_ints(tile.shape)[-1] * tile.dtype.bytes
    # Short rows can also be taken together, a line at a time.
    joins_rows = row_bytes < LINE_BYTES and _size(tile) * tile.dtype.bytes % LINE_BYTES == 0
    for width in (row_bytes, *[LINE_BYTES] * joins_rows):
        span = math.gcd(width, LINE_BYTES)
        for rows, granule in product((1, 2, 4, 8), (16, 32, 8, 4)):
            if widest_bytes <= granule < span:
                yield Swizzle(width, span, granule, rows * LINE_BYTES // span)


def _conflicts(use: _Use, swizzle: Swizzle | None) -> int:
    """The extra passes over the banks. One pass serves the lanes that move 128 bytes in all."""
    if use.offsets is None:
        return 0
    offsets = (
        swizzle.place(use.offsets, 1, lambda op, *args: _ON_ARRAYS[op](*args)) if swizzle else use.offsets
    )
    width = max(use.width_bytes, BANK_BYTES)
    banks = LINE_BYTES // width
    passes = (offsets // width).reshape(-1, banks)
    return sum(int(np.bincount(np.unique(lanes) % banks).max()) - 1 for lanes in passes)


class _Permuter(ScopedRewriter):
    """Each view of a swizzled tile becomes flat."""

    def __init__(self, chosen: dict[Var, Swizzle]) -> None:
        self._chosen = chosen

    def _flat(self, view: Buffer) -> Buffer:
        return replace(view, shape=(build.index(_size(view)),))

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Call) and node.op == "described":
            return self.visit(node.args[0], known)
        node = self.descend(node, known)
        if not isinstance(node, Allocate | DeclBuffer | Element) or node.buffer.data not in self._chosen:
            return node
        swizzle = self._chosen[node.buffer.data]
        if isinstance(node, DeclBuffer):
            return replace(node, buffer=self._flat(node.buffer))
        if isinstance(node, Allocate):
            alignment = max(node.align_bytes, swizzle.repeat_bytes if swizzle.panel_rows else LINE_BYTES)
            return replace(node, buffer=self._flat(node.buffer), align_bytes=alignment)
        offset = known.simplify(element_offset(node.buffer, node.indices))
        place = known.simplify(swizzle.place(offset, node.buffer.dtype.bytes))
        return replace(node, buffer=self._flat(node.buffer), indices=(place,))
