"""Where 4-bit elements live: two to a byte wherever the bytes can be seen, and else one to a cell."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilery.arith import Analyzer, simplify
from tilery.dtypes import uint8
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Copy,
    DeclBuffer,
    Expr,
    Fill,
    For,
    Gemm,
    If,
    Launch,
    Parallel,
    PointerType,
    PrimFunc,
    PrimType,
    Reduce,
    Region,
    Scan,
    Scope,
    Select,
    Var,
    build,
)
from tilery.ir.build import call, cast
from tilery.ir.effects import memory_read, own_accesses
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.storage import as_stored, is_per_thread
from tilery.ir.traversal import free_vars, map_children, rewrite, substitute, walk
from tilery.passes.nibbles.pairs import half_of, pair_stores
from tilery.passes.nibbles.values import computed_in, decode, encode, is_nibble, narrow, unpacked
from tilery.passes.remarks import remark
from tilery.passes.rewriting import StorageRewriter
from tilery.passes.simplify import is_index_arithmetic
from tilery.passes.tile_loops import serial_nest, staging_region

_CLEARED_BY_A_BLOCK = 4096


def pack_nibbles(func: PrimFunc, outputs: Collection[int]) -> PrimFunc:
    """`outputs` are the positions of the tensors that each call allocates.

    Before:  S = T.alloc_shared((64,), T.uint4); S[i] = Q[i]
    After:   S = T.alloc_shared((64,), T.uint8); S[i] = Q[i // 2] >> i % 2 * 4 & 15
    """
    if not any(isinstance(node, Expr | Buffer) and is_nibble(node.dtype) for node in walk(func)):
        return func
    for param in func.params:
        if isinstance(param, Var) and is_nibble(param.dtype):
            message = f"the scalar parameter {param.name} cannot be a {param.dtype}"
            raise CompileError(message, hint="pass a wider one, and convert it", span=param.span)
    func = _with_even_sizes(func, outputs)
    packer = _Packer(func)
    return _cleared(map_children(func, packer.visit), packer.written_in_halves, outputs)


def _with_even_sizes(func: PrimFunc, outputs: Collection[int]) -> PrimFunc:
    """A dynamic size that only an array of bytes gives is twice that array's."""
    halved: list[Expr] = []
    given: list[Expr | Buffer] = list(func.params)
    for position, param in enumerate(func.params):
        if isinstance(param, Buffer) and position not in outputs:
            is_packed = is_nibble(param.dtype)
            given += param.shape[:-1] if is_packed else param.shape
            halved += (*param.shape[-1:], *(param.strides or ())[:-1]) if is_packed else ()
    sizes = [size for size in halved if isinstance(size, Var) and size not in given]
    return substitute(func, {size: call("mul", build.var(f"{size.name}_bytes"), 2) for size in sizes})


class _Packer(StorageRewriter):
    def __init__(self, func: PrimFunc) -> None:
        nodes = list(walk(func))
        tiles = {n.buffer.data: n.buffer for n in nodes if isinstance(n, Allocate)}
        exposed = {n.buffer.data for n in nodes if isinstance(n, AddressOf)}
        exposed |= {n.data for n in nodes if isinstance(n, Buffer) and n.dtype != tiles.get(n.data, n).dtype}
        self._unpacked = {
            data for data, tile in tiles.items() if is_nibble(tile.dtype) and tile.scope is not Scope.GLOBAL
        } - exposed
        binds = (n for n in nodes if isinstance(n, Bind) and is_index_arithmetic(n.value))
        self._known = Analyzer({bind.var: bind.value for bind in binds})
        self._names: dict[Var, Var] = {}
        self._in_launch = False
        self.written_in_halves: set[Var] = set()

    def _is_packed(self, buffer: Buffer) -> bool:
        return is_nibble(buffer.dtype) and buffer.data not in self._unpacked

    def _bytes_of(self, buffer: Buffer) -> Buffer | None:
        return self.visit(buffer) if self._is_packed(buffer) else None

    def rewrite(self, node: Any) -> Any:
        match node:
            case Buffer():
                return self._buffer(node)
            case Expr():
                return self._value(node)
            case Launch():
                self._in_launch = True
            case For() | Parallel() if isinstance(node, For) or not self._shows_threads(node):
                loops = pair_stores(node, self._bytes_of, self._known)
                return tuple(map_children(loop, self.visit) for loop in loops)
            case BufferStore(buffer) if self._is_packed(buffer):
                return self._store_half(node)
            case BufferStore(buffer, _, value) if is_nibble(buffer.dtype):
                return map_children(replace(node, value=cast(value, unpacked(buffer.dtype))), self.visit)
            case Atomic(buffer=buffer) | Gemm(c=Region(buffer)) if is_nibble(buffer.dtype):
                raise _cannot_accumulate(buffer)
            case Copy(src, dst, None) if not self._stays_whole(src.buffer, dst.buffer):
                return self.by_element(node, "4-bit elements")
            case Fill(dst) if self._is_packed(dst.buffer):
                return self.by_element(node, "4-bit elements")
            case Fill(dst, value) if is_nibble(dst.buffer.dtype):
                node = replace(node, value=cast(value, dst.buffer.dtype))
            case Reduce(op, src, dst) | Scan(op, src, dst) if is_nibble(dst.buffer.dtype):
                is_choice = op[:3] in ("min", "max") and not getattr(node, "absolute", False)
                if not is_choice or src.buffer.dtype != dst.buffer.dtype or self._is_packed(dst.buffer):
                    raise _cannot_accumulate(dst.buffer)
            case Copy(_, dst, str()) if is_nibble(dst.buffer.dtype):
                raise _cannot_accumulate(dst.buffer)
        if isinstance(node, Copy | Gemm | Reduce | Scan):
            for part in node.fields():
                if isinstance(part, Region) and self._is_packed(part.buffer):
                    return self._staged(node, part)
        return map_children(node, self.visit)

    def _shows_threads(self, loop: Parallel) -> bool:
        """Whether it matters which thread runs an iteration."""
        return self._in_launch and self._variance.varies(tuple(free_vars(loop)))

    def _stays_whole(self, src: Buffer, dst: Buffer) -> bool:
        is_exact = not is_nibble(dst.dtype) or src.dtype == dst.dtype
        return is_exact and not self._is_packed(src) and not self._is_packed(dst)

    def _staged(self, op: Copy | Gemm | Reduce | Scan, source: Region) -> Body:
        is_private = any(is_per_thread(access.buffer) for access in own_accesses(op))
        staged = staging_region(source, Scope.LOCAL if is_private else Scope.SHARED)
        self._unpacked.add(staged.buffer.data)
        reading = map_children(op, lambda part: staged if part is source else part)
        return self.body((Allocate(staged.buffer), Copy(source, staged, span=op.span), reading))

    # Memory

    def _pointer(self, pointer: PointerType, is_unpacked: bool = False) -> PointerType:
        dtype = pointer.element.dtype
        return replace(pointer, element=PrimType(unpacked(dtype) if is_unpacked else dtype.stored_as))

    def _buffer(self, buffer: Buffer) -> Buffer:
        buffer, is_packed = replace(buffer, data=self._value(buffer.data)), self._is_packed(buffer)
        if not is_packed:
            return replace(buffer, dtype=unpacked(buffer.dtype)) if is_nibble(buffer.dtype) else buffer
        if buffer.strides and (
            build.as_int(buffer.strides[-1]) != 1 or not all(map(self._is_even, buffer.strides[:-1]))
        ):
            raise CompileError(
                f"the rows of {buffer.name}, whose elements have 4 bits, are not made of whole bytes",
                hint="make its last stride 1, and the others even",
                span=buffer.span,
            )
        stored = as_stored(buffer)
        if not buffer.shape:
            return stored
        # Whole halves keep the form from which the host solves for a dynamic size.
        last = half_of(buffer.shape[-1], Analyzer()) or stored.shape[-1]
        steps = zip(buffer.strides or (), stored.strides or (), strict=True)
        strides = tuple(half_of(given, Analyzer()) or step for given, step in steps)
        return replace(stored, shape=(*stored.shape[:-1], last), strides=strides or None)

    def _is_even(self, size: Expr) -> bool:
        return half_of(size, self._known) is not None

    def _half(self, buffer: Buffer, indices: tuple[Expr, ...]) -> tuple[tuple[Expr, ...], Expr, Expr]:
        """An element's byte, its shift within it, and whether it is no padding at the end of a row."""
        if not indices:
            return (), build.const(0, uint8), build.TRUE
        *outer, last = indices
        size = buffer.shape[-1]
        shift = cast(simplify(call("mul", call("floormod", last, 2), 4)), uint8)
        exists = build.TRUE if self._is_even(size) else call("lt", last, size)
        return (*outer, simplify(call("floordiv", last, 2))), shift, exists

    def _store_half(self, node: BufferStore) -> Body:
        """Setting the ones and clearing the zeros never disturbs a thread that stores the same value."""
        if not is_per_thread(node.buffer):
            remark(
                f"{node.buffer.name} is written atomically, half a byte at a time: "
                "store runs of its elements that start at an even index and have an even length",
                node.span,
            )
        buffer, span = self.visit(node.buffer), node.span
        self.written_in_halves.add(buffer.data)
        given = map_children(node.indices, self.visit)
        names = {index: build.var("index") for index in given if memory_read(index)}
        indices, shift, exists = self._half(node.buffer, tuple(names.get(index, index) for index in given))
        ones = build.var("ones", uint8)
        kept = call("bit_or", ones, call("bit_not", call("shl", build.const(15, uint8), shift)))
        stores: Body = (
            Atomic("bit_or", buffer, indices, cast(ones, buffer.dtype), span=span),
            Atomic("bit_and", buffer, indices, cast(kept, buffer.dtype), span=span),
        )
        return (
            *(Bind(name, index, span=span) for index, name in names.items()),
            Bind(ones, call("shl", encode(self.visit(node.value), node.buffer.dtype), shift), span=span),
            *(stores if exists == build.TRUE else (If(exists, stores, span=span),)),
        )

    # Values

    def _value(self, node: Any) -> Any:
        dtype, wide = node.dtype, computed_in(node.dtype)
        match node:
            case Var(_, PointerType(PrimType(pointee)) as pointer) if is_nibble(pointee):
                retyped = replace(node, type=self._pointer(pointer, node in self._unpacked))
                return self._names.setdefault(node, retyped)
            case Var() if is_nibble(dtype):
                return self._names.setdefault(node, replace(node, type=PrimType(wide)))
            case Const(value):
                return Const(value, wide)
            case AddressOf(buffer) | BufferLoad(buffer) if self._is_packed(buffer):
                indices, shift, exists = self._half(buffer, map_children(node.indices, self.visit))
                byte = replace(node, buffer=self.visit(buffer), indices=indices)
                if isinstance(node, AddressOf):
                    return byte
                code = (
                    call("shr", cast(byte, uint8), shift) if build.as_int(shift) != 0 else cast(byte, uint8)
                )
                return build.select(exists, decode(code, dtype), build.const(0, wide))
            case BufferLoad() if is_nibble(dtype):
                return cast(map_children(node, self.visit), wide)
            case Cast(value):
                return (
                    narrow(self.visit(value), dtype) if is_nibble(dtype) else cast(self.visit(value), dtype)
                )
            case Call(_, _, PointerType() as pointer):
                return replace(map_children(node, self.visit), type=self._pointer(pointer))
            case Call() if is_nibble(dtype):
                return _call(node, map_children(node.args, self.visit))
        assert not is_nibble(dtype) or isinstance(node, Select), node
        return map_children(node, self.visit)


def _call(node: Call, args: tuple[Expr, ...]) -> Expr:
    op, dtype = node.op, node.dtype
    if op == "reinterpret":
        code = encode(args[0], node.args[0].dtype)
        return code if dtype.kind == "uint" else decode(code, dtype)
    if op in ("popcount", "clz"):
        return cast(call("sub", call(op, encode(args[0], dtype)), 4 * (op == "clz")), computed_in(dtype))
    wide = Call(op, args, computed_in(dtype), span=node.span)
    return wide if INTRINSICS[op].result is Result.GIVEN else narrow(wide, dtype)


def _cannot_accumulate(buffer: Buffer) -> CompileError:
    return CompileError(
        f"accumulating in {buffer.name}, whose dtype is {buffer.dtype}, is not supported",
        hint="accumulate in a wider dtype, and T.copy the result",
    )


def _cleared(func: PrimFunc, memory: Collection[Var], outputs: Collection[int]) -> PrimFunc:
    """Start fresh memory at 0 where halves are stored, since such a store reads the whole byte."""
    has_launches = any(isinstance(node, Launch) for node in walk(func))

    def clearing(buffer: Buffer) -> Body:
        if buffer.data not in memory:
            return ()
        zero = build.const(0, buffer.dtype)
        if not has_launches:
            counters = tuple(build.var("i") for _ in buffer.shape)
            return serial_nest(counters, buffer.shape, (BufferStore(buffer, counters, zero),), buffer.span)
        if buffer.scope is not Scope.GLOBAL:
            return (Fill(build.whole(buffer), zero, span=buffer.span),)
        return (_clearing_launch(buffer),)

    def rule(node: Any) -> Any:
        return (node, *clearing(node.buffer)) if isinstance(node, Allocate) else node

    allocated: list[Any] = [func.params[position] for position in outputs]
    return replace(func, body=sum(map(clearing, allocated), ()) + rewrite(func.body, rule))


def _clearing_launch(buffer: Buffer) -> Launch:
    block, threads = build.var("block"), tuple(map(build.var, ("tx", "ty", "tz")))
    zero, span = build.const(0, buffer.dtype), buffer.span
    if buffer.strides is not None:
        return Launch(
            (block,), (build.index(1),), threads, (128, 1, 1), (Fill(build.whole(buffer), zero),), span=span
        )
    size = simplify(reduce(partial(call, "mul"), buffer.shape or (build.index(1),)))
    flat, step = replace(buffer, shape=(size,)), build.index(_CLEARED_BY_A_BLOCK)
    fill = Fill(Region(flat, (call("mul", block, step),), (step,)), zero, span=span)
    blocks = call("floordiv", call("add", size, _CLEARED_BY_A_BLOCK - 1), step)
    return Launch((block,), (blocks,), threads, (128, 1, 1), (DeclBuffer(flat, span=span), fill), span=span)
