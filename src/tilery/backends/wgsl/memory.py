"""Memory as WGSL has it: arrays of one 32-bit type, whose only atomics are on integers."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace
from functools import reduce
from typing import Any

from tilery import dtypes
from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.backends.gpu.host.signature import may_step_back
from tilery.dtypes import DType, int32, uint32
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Const,
    DeclBuffer,
    Evaluate,
    Expr,
    If,
    Node,
    PrimFunc,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.atomics import updated
from tilery.ir.effects import accesses
from tilery.ir.storage import is_per_thread, static_bytes
from tilery.ir.traversal import rewrite, walk
from tilery.passes.remarks import remark

_WORD_BYTES = 4


def pack_memory(func: PrimFunc) -> PrimFunc:
    """Give each memory one view, of one axis. It holds words of uint32 unless its own dtype will do.

    Before:  B[i] = x                                            with B of int8
    After:   T.atomic_and(B_words[i >> 2], bits | ~mask); T.atomic_or(B_words[i >> 2], bits)

    Neighbouring bytes belong to other threads, hence the atomics. They clear only the bits that must end as
    0, so that threads which store one value never undo each other. A `move` stores whole words.
    """
    launch = launch_of(func)
    packer = _Packer(func)
    body = (*packer.declarations, *rewrite(launch.body, packer.rule))
    return with_launch(func, replace(launch, body=body))


def _unsigned(size_bytes: int) -> DType:
    return DType(f"uint{8 * size_bytes}")


def _to_bits(value: Expr) -> Expr:
    return build.cast(build.reinterpret(value, _unsigned(value.dtype.bytes)), uint32)


def _from_bits(bits: Expr, dtype: DType) -> Expr:
    """The value in the low bits."""
    if dtype.is_integer:
        return build.cast(bits, dtype)
    return build.reinterpret(build.cast(bits, _unsigned(dtype.bytes)), dtype)


def _shifted(op: str, value: Expr, count: Expr | int) -> Expr:
    """`count` is less than 32."""
    amount = count if isinstance(count, int) else build.as_int(count)
    if amount is not None:
        return build.call(op, value, amount) if amount else value
    return build.call(f"{op}_masked", value, count)


def _plus(offset: Expr, count: int) -> Expr:
    return build.call("add", offset, count) if count else offset


def _word_of(offset: Expr, size_bytes: int) -> Expr:
    return _shifted("shr", offset, (_WORD_BYTES // size_bytes).bit_length() - 1)


def _first_bit(offset: Expr, size_bytes: int) -> Expr:
    if size_bytes == _WORD_BYTES:
        return build.const(0, uint32)
    place = build.call("bit_and", build.cast(offset, uint32), _WORD_BYTES // size_bytes - 1)
    return build.call("mul", place, 8 * size_bytes)


def _mask(size_bytes: int, first_bit: Expr) -> Expr:
    return _shifted("shl", build.const((1 << 8 * size_bytes) - 1, uint32), first_bit)


class _Steps(list[Stmt]):
    def named(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        self.append(Bind(var := build.var(name, value.dtype), value))
        return var


class _Packer:
    def __init__(self, func: PrimFunc) -> None:
        kinds: dict[Var, set[DType]] = defaultdict(set)
        float_atomics = set()
        for access in accesses(launch_of(func).body):
            kinds[access.buffer.data].add(access.buffer.dtype)
            if isinstance(access.node, Atomic) and access.buffer.dtype.is_float:
                float_atomics.add(access.buffer.data)
        params = [param for param in func.params if isinstance(param, Buffer)]
        allocated = [node.buffer for node in walk(launch_of(func).body) if isinstance(node, Allocate)]

        self.declarations: list[Stmt] = []
        self._views: dict[Var, Buffer] = {}
        self._packed: set[Var] = set()
        self._origins: dict[Var, tuple[Var, int]] = {}  # and the bytes that each counts in
        for owner in (*params, *allocated):
            used = kinds[owner.data] | {owner.dtype}
            if owner.scope is Scope.VAR and len(used) == 1:
                continue
            is_private = is_per_thread(owner)
            if len(used) > 1 or owner.data in float_atomics or not (is_private or owner.dtype.bits == 32):
                self._packed.add(owner.data)
            self._views[owner.data] = self._view_of(owner)
        for param in params:
            self.declarations.append(DeclBuffer(self._views[param.data]))
            if may_step_back(param) and kinds[param.data]:
                origin = build.var(f"{param.name}_origin", int32)
                self.declarations.append(Bind(origin, Call("origin", (param.data,), int32)))
                self._origins[param.data] = origin, param.dtype.bytes

    def _view_of(self, owner: Buffer) -> Buffer:
        dtype = uint32 if owner.data in self._packed else owner.dtype
        if owner.scope is Scope.GLOBAL:  # Strides say that the size of its memory is not known.
            return replace(owner, dtype=dtype, shape=(build.index(1 << 31),), strides=(build.index(1),))
        count = max(1, math.ceil((static_bytes(owner) or 0) / dtype.bytes))
        if owner.scope is Scope.VAR:
            return build.buffer(owner.name, (count,), dtype, Scope.LOCAL)
        return replace(owner, dtype=dtype, shape=(build.index(count),))

    def rule(self, node: Node) -> Any:
        steps = _Steps()
        match node:
            case Allocate(buffer) if buffer.data in self._views:
                return replace(node, buffer=self._views[buffer.data])
            case DeclBuffer():
                return ()
            case BufferLoad(buffer) if buffer.data in self._views:
                return self._load(buffer.data, buffer.dtype, self._offset(node))
            case BufferStore(buffer, _, value) if buffer.data in self._views:
                self._store(steps, buffer.data, self._offset(node), value)
            case Atomic():
                self._atomic(steps, node)
            case Evaluate(Call("move", (AddressOf() as to, AddressOf() as source, Const(size_bytes)))):
                self._move(steps, to, source, int(size_bytes))
            case _:
                return node
        return tuple(replace(step, span=node.span) for step in steps)

    def _offset(self, access: BufferLoad | BufferStore | Atomic | AddressOf) -> Expr:
        """In elements of the access's own dtype."""
        (offset,) = access.indices or (build.const(0, int32),)
        offset = build.cast(offset, int32)
        if access.buffer.data not in self._origins:
            return offset
        origin, unit = self._origins[access.buffer.data]
        doublings = unit.bit_length() - access.buffer.dtype.bytes.bit_length()
        return build.call("add", offset, _shifted("shl" if doublings > 0 else "shr", origin, abs(doublings)))

    def _cell(self, data: Var, index: Expr) -> tuple[Buffer, tuple[Expr]]:
        view, known = self._views[data], build.as_int(index)
        # No thread makes such an access, but WGSL would refuse to compile it.
        is_outside = known is not None and not 0 <= known < build.static_ints(view.shape)[0]
        return view, (build.const(0, int32) if is_outside else index,)

    def _load(self, data: Var, dtype: DType, offset: Expr) -> Expr:
        if data not in self._packed:
            return BufferLoad(*self._cell(data, offset))
        word = BufferLoad(*self._cell(data, _word_of(offset, dtype.bytes)))
        return _from_bits(_shifted("shr", word, _first_bit(offset, dtype.bytes)), dtype)

    def _store(self, steps: _Steps, data: Var, offset: Expr, value: Expr) -> None:
        size = value.dtype.bytes
        if data not in self._packed or size == _WORD_BYTES:
            steps.append(
                BufferStore(*self._cell(data, offset), build.reinterpret(value, self._views[data].dtype))
            )
            return
        offset = steps.named("offset", offset)
        cell = self._cell(data, _word_of(offset, size))
        first_bit = steps.named("first_bit", _first_bit(offset, size))
        bits = steps.named("bits", _shifted("shl", _to_bits(value), first_bit))
        others = build.call("bit_not", _mask(size, first_bit))
        if cell[0].scope is Scope.LOCAL:
            kept = build.call("bit_and", BufferLoad(*cell), others)
            steps.append(BufferStore(*cell, build.call("bit_or", kept, bits)))
        else:
            steps += (
                Atomic("bit_and", *cell, build.call("bit_or", bits, others)),
                Atomic("bit_or", *cell, bits),
            )

    def _atomic(self, steps: _Steps, node: Atomic) -> None:
        data, dtype = node.buffer.data, node.buffer.dtype
        if node.order != "relaxed":
            remark(f"WGSL's atomics are relaxed, so {node.order} orders no other access", node.span)
        if data not in self._packed:
            view, indices = self._cell(data, self._offset(node))
            op = "bit_or" if node.op == "load" else node.op.removesuffix("_nan")  # A load's value is 0.
            steps.append(replace(node, op=op, buffer=view, indices=indices))
            return
        offset, value = steps.named("offset", self._offset(node)), steps.named("operand", node.value)
        cell = self._cell(data, _word_of(offset, dtype.bytes))
        first_bit = steps.named("first_bit", _first_bit(offset, dtype.bytes))

        attempt = _Steps()
        word = attempt.named("word", BufferLoad(*cell))
        old = attempt.named("old", _from_bits(_shifted("shr", word, first_bit), dtype))
        new = _shifted("shl", _to_bits(updated(node.op, old, value)), first_bit)
        if dtype.bytes < _WORD_BYTES:
            others = build.call("bit_not", _mask(dtype.bytes, first_bit))
            new = build.call("bit_or", build.call("bit_and", word, others), new)
        exchange = Call("try_exchange", (AddressOf(*cell, writes=True), word, new), dtypes.bool_)
        is_done = attempt.named("is_done", exchange)
        result = build.buffer("previous", (), dtype, Scope.VAR)
        finish: Body = (BufferStore(result, (), old), Break()) if node.previous else (Break(),)
        loop = While(build.TRUE, (*attempt, If(is_done, finish)))
        steps += (
            (Allocate(result), loop, Bind(node.previous, BufferLoad(result, ())))
            if node.previous
            else (loop,)
        )

    def _move(self, steps: _Steps, to: AddressOf, source: AddressOf, size_bytes: int) -> None:
        piece = min(size_bytes, _WORD_BYTES)
        if to.buffer.dtype == source.buffer.dtype and self._packed.isdisjoint(
            (to.buffer.data, source.buffer.data)
        ):
            piece = to.buffer.dtype.bytes
        (to_unit, to_start), (unit, start) = (
            self._in_pieces(steps, name, address, piece) for name, address in (("to", to), ("source", source))
        )
        reads, writes = piece // unit.bytes, piece // to_unit.bytes
        for count in range(size_bytes // piece):
            parts = [
                self._load(source.buffer.data, unit, _plus(start, count * reads + n)) for n in range(reads)
            ]
            if reads == writes == 1:
                self._store(
                    steps, to.buffer.data, _plus(to_start, count), build.reinterpret(parts[0], to_unit)
                )
                continue
            placed = [_shifted("shl", _to_bits(part), n * unit.bits) for n, part in enumerate(parts)]
            bits = steps.named("bits", reduce(lambda a, b: build.call("bit_or", a, b), placed))
            for n in range(writes):
                value = _from_bits(_shifted("shr", bits, n * to_unit.bits), to_unit)
                self._store(steps, to.buffer.data, _plus(to_start, count * writes + n), value)

    def _in_pieces(
        self, steps: _Steps, name: str, address: AddressOf, piece_bytes: int
    ) -> tuple[DType, Expr]:
        """The dtype in which to access one end of a move, and where it starts in such elements."""
        dtype, offset = address.buffer.dtype, self._offset(address)
        if address.buffer.data in self._packed:
            offset = _shifted("shr", offset, (piece_bytes // dtype.bytes).bit_length() - 1)
            dtype = _unsigned(piece_bytes)
        return dtype, steps.named(name, offset)
