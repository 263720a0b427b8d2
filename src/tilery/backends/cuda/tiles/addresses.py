"""Takes the address arithmetic of matrix moves and asynchronous copies out of their loops.

Left alone, NVRTC computes swizzles again in each iteration, or keeps a register for every address. Here it is
handed values that it cannot see into, plus constants that the assembler folds into the instructions.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import reduce
from itertools import product
from typing import Any

from tilery.arith.analyzer import reads_memory
from tilery.backends.gpu.shared_memory import placements
from tilery.dtypes import DType, int32, int64, uint32
from tilery.ir import (
    AddressOf,
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    DeclBuffer,
    Expr,
    For,
    LoopKind,
    Node,
    PrimFunc,
    Scope,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.ptx import INSTRUCTIONS
from tilery.ir.traversal import defined_vars, free_vars, fresh_copy, map_children, rewrite, substitute, walk

_MOST_REGISTERS = 8  # for the addresses of one instruction


def hoist_addresses(func: PrimFunc) -> PrimFunc:
    """Of flattened code whose instructions have been selected.

    Before:  for k in T.serial(n):
                 for i, j in T.unroll(4), T.unroll(2): ldmatrix(S[4096 * (k % 3) + 512 * i + 8 * (j ^ lane)])
    After:   for j in T.unroll(2): rows[j] = shared_address(S[8 * (j ^ lane)])
             for k in T.serial(n):
                 stage_bytes = opaque(8192 * (k % 3))
                 for i, j in T.unroll(4), T.unroll(2): ldmatrix_at(rows[j] + stage_bytes + 1024 * i)
    """

    places = placements(func)

    def rule(node: Node) -> Any:
        if isinstance(node, Section):
            return _with_named_descriptors(node)
        if not isinstance(node, For | While) or _is_unrolled(node):
            return node
        hoister = _Hoister(node, places)
        body = map_children(node.body, lambda each: hoister.visit(each, ()))
        stages = (Bind(name, Call("opaque", (offset,), uint32)) for offset, name in hoister.stages.items())
        return (*hoister.setup, replace(node, body=(*stages, *body))) if hoister.setup else node

    return rewrite(func, rule)


def _with_named_descriptors(section: Section) -> Section:
    """Those of a product are the same for all of its instructions, but for a constant."""
    names: dict[Expr, Var] = {}

    def rule(node: Node) -> Node:
        match node:
            case Call("bit_or", (Cast(Call("address_field", (AddressOf(tile),))), _)):
                return names.setdefault(node, build.var(f"{tile.name}_descriptor", node.dtype))
        return node

    body = rewrite(section.body, rule)
    defined = {var for node in walk(body) for var in defined_vars(node)}
    if not names or not defined.isdisjoint(free_vars(tuple(names))):
        return section
    return replace(section, body=(*(Bind(name, value) for value, name in names.items()), *body))


def _is_unrolled(node: Node) -> bool:
    return (
        isinstance(node, For)
        and node.kind is LoopKind.UNROLL
        and build.as_int(node.start) == 0
        and build.as_int(node.stop) is not None
    )


def _terms(index: Expr) -> Iterator[Expr]:
    match index:
        case Call("add", operands):
            for operand in operands:
                yield from _terms(operand)
        case Call("sub", (left, right)):
            yield from _terms(left)
            yield from (build.call("neg", term) for term in _terms(right))
        case Cast(value) if value.dtype == int32 and index.dtype == int64:
            yield from _terms(value)
        case _:
            yield index


def _must_stay(value: Expr) -> bool:
    return reads_memory(value) or any(
        isinstance(node, Call) and node.op == "check_index" for node in walk(value)
    )


def _add(a: Expr, b: Expr) -> Expr:
    return build.call("add", a, b)


def _sum(terms: list[Expr], dtype: DType, factor: int = 1) -> Expr:
    if not terms:
        return build.const(0, dtype)
    common = int64 if any(term.dtype == int64 for term in terms) else int32
    found = reduce(_add, (build.cast(term, common) for term in terms))
    return build.cast(found, dtype) if factor == 1 else build.call("mul", build.cast(found, dtype), factor)


def _period(terms: tuple[Expr, ...], loop: For) -> int:
    """After how many iterations `terms` repeat, as a swizzle does along a wide row."""
    moduli: list[int] = []

    def rule(node: Node) -> Node:
        match node:
            case Call("floormod", (var, Const(int(modulus)) as stand_in)) if var is loop.var and modulus > 0:
                moduli.append(modulus)
                return stand_in
        return node

    (count,) = build.static_ints([loop.stop])
    return count if loop.var in free_vars(rewrite(terms, rule)) else min(math.lcm(*moduli), count)


class _Hoister:
    def __init__(self, loop: For | While, places: Mapping[Var, range]) -> None:
        self._places = places
        self.setup: Body = ()
        self.stages: dict[Expr, Var] = {}
        self._arrays: dict[
            object, tuple[Buffer, int]
        ] = {}  # with the start of the tile that each points into
        inside = list(walk(loop))
        self._changing = {var for node in inside if not _is_unrolled(node) for var in defined_vars(node)}
        self._defined = {var for node in inside[1:] for var in defined_vars(node)}
        self._views = {node.buffer for node in inside if isinstance(node, DeclBuffer)}

    def visit(self, node: Node, unrolled: tuple[For, ...]) -> Node:
        if isinstance(node, Call) and f"{node.op}_at" in INSTRUCTIONS:
            return self._instruction(node, unrolled)
        if isinstance(node, For) and _is_unrolled(node):
            unrolled = (*unrolled, node)
        elif isinstance(node, For | While) or not isinstance(node, Stmt):
            return node
        return map_children(node, lambda child: self.visit(child, unrolled))

    def _instruction(self, call: Call, unrolled: tuple[For, ...]) -> Call:
        args: list[Expr] = []
        for operand, arg in zip(INSTRUCTIONS[call.op].operands, call.args, strict=True):
            if operand.kind == "shared":
                address = self._shared(arg, unrolled) if isinstance(arg, AddressOf) else None
                if address is None:
                    return call
                arg = address
            elif operand.kind == "global" and isinstance(arg, AddressOf):
                # Added in 64 bits, the constant becomes the instruction's offset.
                fixed, steady, changing = self._split(arg, unrolled)
                if fixed:
                    arg = replace(arg, indices=(_add(_sum(steady + changing, int64), _sum(fixed, int64)),))
            args.append(arg)
        return replace(call, op=f"{call.op}_at", args=tuple(args))

    def _split(
        self, address: AddressOf, unrolled: tuple[For, ...]
    ) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """The terms that unrolling makes constant, those that the loop does not change, and the rest."""
        counters = {loop.var for loop in unrolled}
        parts: tuple[list[Expr], list[Expr], list[Expr]] = [], [], []
        for term in _terms(address.indices[0]):
            used = free_vars(term).keys()
            is_changing = _must_stay(term) or not self._changing.isdisjoint(used)
            parts[2 if is_changing else 0 if used <= counters else 1].append(term)
        return parts

    def _shared(self, address: AddressOf, unrolled: tuple[For, ...]) -> Expr | None:
        fixed, steady, changing = self._split(address, unrolled)
        loops = [loop for loop in unrolled if loop.var in free_vars(tuple(steady))]
        counts = [_period(tuple(steady), loop) for loop in loops]
        if math.prod(counts) > _MOST_REGISTERS or address.buffer in self._views:
            return None
        place: Expr = build.const(0, int32)
        for loop, count in zip(loops, counts, strict=True):
            digit = build.cast(loop.var, int32)
            if count != build.as_int(loop.stop):
                digit = build.call("floormod", digit, count)
            place = digit if loop is loops[0] else _add(build.call("mul", place, count), digit)
        first = replace(address, indices=(_sum(steady, int32),))
        rows, distance = self._rows(first, place, dict(zip(loops, counts, strict=True)))
        size = address.buffer.dtype.bytes
        parts = [self._stage(_sum(changing, uint32, size))] * bool(changing)
        parts += [_sum(fixed, uint32, size)] * bool(fixed)
        parts += [build.const(distance % 2**32, uint32)] * bool(distance)
        return reduce(_add, [BufferLoad(rows, (place,)), *parts])

    def _rows(self, address: AddressOf, place: Expr, counts: dict[For, int]) -> tuple[Buffer, int]:
        """An array with each value of `address` at its `place`, and the bytes to add to them.

        Tiles that are indexed alike share one, since they lie a constant distance apart.
        """
        counters = [loop.var for loop in counts]
        values = tuple(
            substitute(
                address.indices,
                {var: build.const(n, var.dtype) for var, n in zip(counters, point, strict=True)},
            )
            for point in product(*map(range, counts.values()))
        )
        tile = address.buffer
        start = self._places[tile.data].start if tile.data in self._places else 0
        key = tile.data in self._places or tile.data, tile.dtype.bytes, values
        if key not in self._arrays:
            rows = build.buffer(f"{address.buffer.name}_rows", (len(values),), uint32, Scope.LOCAL)
            value = build.var("row", uint32)
            found = Call("shared_address", (address,), uint32)
            fill: Body = (Bind(value, found), BufferStore(rows, (place,), value))
            for loop, count in reversed(counts.items()):
                fill = (replace(loop, stop=build.const(count, loop.stop.dtype), body=fill),)
            self.setup += (Allocate(rows), *fresh_copy(fill))
            self._arrays[key] = rows, start
        rows, origin = self._arrays[key]
        return rows, start - origin

    def _stage(self, offset: Expr) -> Expr:
        """`offset`, under a name if the start of an iteration can compute it."""
        if not self._defined.isdisjoint(free_vars(offset)) or _must_stay(offset):
            return offset
        return self.stages.setdefault(offset, build.var("stage_bytes", uint32))
