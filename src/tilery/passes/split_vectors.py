"""Turn the vector dtypes of a program into their elements. Back ends choose wide accesses themselves."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Atomic,
    Bind,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Const,
    Copy,
    Expr,
    Fill,
    Gemm,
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
from tilery.ir.effects import memory_read, own_accesses
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.storage import as_stored
from tilery.ir.traversal import map_children, walk
from tilery.passes.rewriting import StorageRewriter

_BY_LANE = "work on the elements, through T.view or T.extract_lane"


def split_vectors(func: PrimFunc) -> PrimFunc:
    """Give each buffer of vectors a last axis of lanes, and compute each lane by itself.

    Before:  V = T.alloc_shared((8,), T.float32x2); V[i] = V[j] * 2
    After:   V = T.alloc_shared((8, 2), T.float32); x = V[j, 0] * 2; y = V[j, 1] * 2; V[i, 0] = x; V[i, 1] = y
    """
    if not any(isinstance(node, Expr | Buffer) and node.dtype.lanes > 1 for node in walk(func)):
        return func
    for param in func.params:
        if isinstance(param, Var) and param.dtype.lanes > 1:
            message = f"the scalar parameter {param.name} cannot be a {param.dtype}"
            raise CompileError(message, hint="pass each lane by itself", span=param.span)
    return map_children(func, _Splitter().visit)


class _Splitter(StorageRewriter):
    def __init__(self) -> None:
        self._names: dict[Var, list[Var]] = {}

    def rewrite(self, node: Any) -> Any:
        match node:
            case Buffer():
                stored = as_stored(node) if node.dtype.lanes > 1 else node
                return replace(stored, data=self._lanes(node.data)[0])
            case Expr():
                (value,) = self._lanes(node)
                return value
            case Region(buffer, starts, extents) if (lanes := buffer.dtype.lanes) > 1:
                starts, extents = map_children(starts, self.visit), map_children(extents, self.visit)
                return Region(self.visit(buffer), (*starts, build.index(0)), (*extents, build.index(lanes)))
            case Bind(var, value):
                pairs = zip(self._lanes(var), self._lanes(value), strict=True)
                return tuple(Bind(*pair, span=node.span) for pair in pairs)
            case BufferStore(buffer) | Atomic(buffer=buffer) if buffer.dtype.lanes > 1:
                return self._store(node)
            case Fill(dst) if dst.buffer.dtype.lanes > 1:
                return self.by_element(node, "vectors")
            case Copy(src, dst) if src.buffer.dtype.lanes != dst.buffer.dtype.lanes:
                message = f"a copy cannot convert {src.buffer.dtype} to {dst.buffer.dtype}"
                raise CompileError(message, hint="take a T.view of one side in the dtype of the other")
            case Gemm() | Reduce() | Scan() if any(use.buffer.dtype.lanes > 1 for use in own_accesses(node)):
                raise CompileError(
                    "products, reductions and scans of vectors are not supported", hint=_BY_LANE
                )
        return map_children(node, self.visit)

    def _store(self, node: BufferStore | Atomic) -> tuple[Any, ...]:
        """All that it reads is read before its first lane is written."""
        binds: list[Bind] = []

        def named(name: str, value: Expr) -> Expr:
            if not memory_read(value):
                return value
            binds.append(Bind(build.var(name, value.dtype), value, span=node.span))
            return binds[-1].var

        buffer, indices = self.visit(node.buffer), [named("index", self.visit(each)) for each in node.indices]
        stores: list[Any] = [
            replace(node, buffer=buffer, indices=(*indices, build.index(lane)), value=named("lane", value))
            for lane, value in enumerate(self._lanes(node.value))
        ]
        if isinstance(node, Atomic) and node.previous is not None:
            pairs = zip(stores, self._lanes(node.previous), strict=True)
            stores = [replace(store, previous=previous) for store, previous in pairs]
        return (*binds, *stores)

    def _lanes(self, node: Expr) -> list[Any]:
        count, element = node.dtype.lanes, node.dtype.element
        match node:
            case Var(name, PointerType(PrimType(pointee)) as pointer) if pointee.lanes > 1:
                return self._names.setdefault(node, [Var(name, _to_elements(pointer), span=node.span)])
            case Var(name) if count > 1:
                return self._names.setdefault(node, [build.var(f"{name}_{i}", element) for i in range(count)])
            case Const(value) if count > 1:
                return [Const(value, element)] * count
            case BufferLoad(buffer) | AddressOf(buffer) if buffer.dtype.lanes > 1:
                whole = map_children(node, self.visit)
                return [replace(whole, indices=(*whole.indices, build.index(i))) for i in range(count)]
            case Cast(value):
                return [build.cast(each, element) for each in self._lanes(value)]
            case Select(condition, if_true, if_false):
                conditions = self._lanes(condition) * (count // condition.dtype.lanes)
                return list(map(Select, conditions, self._lanes(if_true), self._lanes(if_false)))
            case Call(op, args, PointerType() as pointer):
                return [Call(op, map_children(args, self.visit), _to_elements(pointer), span=node.span)]
            case Call(op, args) if count > 1 or any(arg.dtype.lanes > 1 for arg in args):
                return _call(node, [self._lanes(arg) for arg in args])
        return [map_children(node, self.visit)]


def _to_elements(pointer: PointerType) -> PointerType:
    dtype, scope = pointer.element.dtype, pointer.storage_scope
    return PointerType(PrimType(dtype.element), Scope.LOCAL if scope == Scope.VAR else scope)


def _call(node: Call, args: list[list[Expr]]) -> list[Expr]:
    match node:
        case Call("broadcast"):
            return args[0] * node.dtype.lanes
        case Call("vector"):
            return [lanes[0] for lanes in args]
        case Call("lane", (_, Const(position))):
            return [args[0][int(position)]]
        case Call("reinterpret"):
            return _regrouped(args[0], node.dtype.element)
        case Call("warp_index" | "warp_xor" | "warp_up" | "warp_down" as op):
            (mask,), lanes, (distance,), (width,) = args
            return [Call(op, (mask, each, distance, width), each.dtype, span=node.span) for each in lanes]
        case Call(op) if INTRINSICS[op].result is not Result.GIVEN:
            return [Call(op, each, node.dtype.element, span=node.span) for each in zip(*args, strict=True)]
    raise CompileError(f"{node.op} of a vector is not supported", hint=_BY_LANE)


def _regrouped(values: list[Expr], dtype: DType) -> list[Expr]:
    """The same bits as elements of `dtype`, the first of either in the lowest bits."""
    given, wanted = values[0].dtype.bits, dtype.bits
    word = DType(f"uint{wanted}")
    words = [build.reinterpret(value, DType(f"uint{given}")) for value in values]
    if given >= wanted:
        shifts = range(0, given, wanted)
        words = [build.cast(build.call("shr", w, n) if n else w, word) for w in words for n in shifts]
    else:
        moved = [build.call("shl", build.cast(w, word), i * given % wanted) for i, w in enumerate(words)]
        step, join = wanted // given, partial(build.call, "bit_or")
        words = [reduce(join, moved[first : first + step]) for first in range(0, len(moved), step)]
    return [build.reinterpret(each, dtype) for each in words]
