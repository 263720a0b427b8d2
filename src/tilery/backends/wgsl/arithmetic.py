"""Arithmetic as WGSL has it: on 32 bits, with errors for odd constants, on drivers that assume no NaN."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.backends.cfamily.printer import bits_of
from tilery.dtypes import DType, float32, int32, is_narrow_float, uint32
from tilery.ir import Call, Cast, Const, Expr, Node, PrimFunc, Select, build
from tilery.ir.intrinsics import COMPARISONS, INTRINSICS, Result
from tilery.ir.traversal import map_children, rewrite

_ON_BOOLS = {"min": "bit_and", "min_nan": "bit_and", "max": "bit_or", "max_nan": "bit_or", "bit_xor": "ne"}
_SMALLEST_NORMAL = 2.0**-126


def register_of(dtype: DType) -> DType:
    """The type that holds a value: an integer's is as signed as it is, and a narrow float is its bits."""
    if dtype.kind == "bool" or dtype == float32:
        return dtype
    return int32 if dtype.kind == "int" else uint32


def expand_remainders(func: PrimFunc) -> PrimFunc:
    """Vulkan leaves `%` of a negative number undefined, so leave it to `legalize_scalars` to make one.

    Before:  T.truncmod(a, 3)
    After:   a - T.truncdiv(a, 3) * 3
    """

    def expand(node: Node) -> Node:
        match node:
            case Call("truncmod", (a, Const(divisor) as b)) if node.dtype.kind == "int" and divisor > 0:
                return build.call("sub", a, build.call("mul", build.call("truncdiv", a, b), b))
        return node

    return replace(func, body=rewrite(func.body, expand))


def legalize_operators(func: PrimFunc) -> PrimFunc:
    """Leave narrow integers only in conversions to and from their registers, and fold every constant.

    Before:  C[i] = A[i] // 4 + B[i]                   with all three of int8
    After:   C[i] = T.int8(T.int32(T.int8(T.int32(A[i]) >> 2)) + T.int32(B[i]))

    Narrow floats have been through `legalize_arithmetic`.
    """
    return replace(func, body=rewrite(func.body, _legalize))


def _legalize(node: Node) -> Any:
    match node:
        case Select(condition, if_true, if_false) if isinstance(condition, Const):
            return build.select(condition, if_true, if_false)
        case Cast(value, dtype):
            return _convert(value, dtype)
        case Call("reinterpret", (value,)):
            return _reinterpret(value, node.dtype)
        case Call(op, args) if args and INTRINSICS[op].result is not Result.GIVEN:
            return _operate(op, *args)
    return node


def _convert(value: Expr, dtype: DType) -> Expr:
    source = value.dtype
    if source == dtype or isinstance(value, Const):
        return build.cast(value, dtype)
    if dtype.kind == "bool":
        return _operate("ne", value, build.const(0, source))
    if source.kind == "bool" and dtype.is_float:  # A driver would take `f32(false) * inf` to be 0.
        return Select(value, build.const(1, dtype), build.const(0, dtype))
    if source.is_integer and source.bits < 32:
        return _convert(Cast(value, register_of(source)), dtype)
    if dtype.is_integer and dtype.bits < 32:
        wide = _convert(value, register_of(dtype))
        if source.is_float:
            wide = build.call("max", build.call("min", wide, dtype.max_value), dtype.min_value)
        return Cast(wide, dtype)
    return Cast(value, dtype)


def _reinterpret(value: Expr, dtype: DType) -> Expr:
    if value.dtype.is_integer and dtype.is_integer:
        return _convert(value, dtype)
    if isinstance(value, Call) and value.op == "reinterpret":
        return _reinterpret(value.args[0], dtype)
    if value.dtype == dtype:
        return value
    # A narrow float and a uint16 fill their registers alike, but an int16 repeats its sign.
    if value.dtype == dtypes.int16:
        return _reinterpret(_convert(value, dtypes.uint16), dtype)
    if dtype == dtypes.int16:
        return _convert(_reinterpret(value, dtypes.uint16), dtype)
    if (
        isinstance(value, Const)
        and dtype == float32
        and not _is_plain(build.as_array(value).view("f4").item())
    ):
        value = _opaque(value)
    return build.fold(Call("reinterpret", (value,), dtype))


def _operate(op: str, *args: Expr) -> Expr:
    node, dtype = build.call(op, *args), args[0].dtype
    if not isinstance(node, Call):
        return node
    if dtype.kind == "bool":
        return build.call(_ON_BOOLS.get(op, op), *args)
    if dtype.is_float:
        # WGSL's `!=` is false for NaN.
        return build.call("not", build.call("eq", *args)) if op == "ne" else node
    if dtype.bits == 32:
        return _on_integers(node)
    if op in ("popcount", "clz"):
        count = build.call(op, _convert(_convert(args[0], DType(f"uint{dtype.bits}")), uint32))
        return _convert(build.call("sub", count, 32 - dtype.bits) if op == "clz" else count, dtype)
    return _convert(_operate(op, *(_convert(arg, register_of(dtype)) for arg in args)), node.dtype)


def _on_integers(node: Call) -> Expr:
    op, (a, *rest) = node.op, node.args
    amount = build.as_int(rest[0]) if rest else None
    if op == "neg" and a.dtype == uint32:
        return build.call("sub", 0, a)
    if op.startswith(("min_", "max_")):
        return build.call(op[:3], *node.args)
    if op in ("shl_masked", "shr_masked") and amount is not None:
        return build.call(op[:3], a, amount % 32)
    if amount is not None and amount > 0 and amount.bit_count() == 1:
        if op == "floordiv":
            return build.call("shr", a, amount.bit_length() - 1)
        if op == "floormod":
            return build.call("bit_and", a, amount - 1)
    if a.dtype == uint32 and op in ("floordiv", "floormod"):
        return build.call(op.replace("floor", "trunc"), *node.args)
    return node


def hide_from_fast_math(func: PrimFunc) -> PrimFunc:
    """Keep a driver from folding `x * 0`, `x + 0`, `x - x` or `(x + y) - y`, and spell odd constants as bits.

    Before:  B[i] = A[i] * 0.0 - A[i] + inf
    After:   B[i] = A[i] * opaque(0.0) - opaque(A[i]) + T.reinterpret(opaque(0x7f800000), "float32")
    """

    def hide(node: Node) -> Any:
        match node:
            case Const(value) if node.dtype == float32 and not _is_plain(value):
                if not bits_of(node):
                    return _opaque(node)
                return Call("reinterpret", (_opaque(build.const(bits_of(node), uint32)),), float32)
            case Const(0) if is_narrow_float(node.dtype):
                return _opaque(node)
            case Call(op, (a, Const(0) as zero)) if op in COMPARISONS:
                return replace(node, args=(hide(a), zero))
            case Call("neg", (a,)) if node.dtype == float32:
                return replace(node, args=(_opaque(hide(a)),))
            case Call("sub" | "div" as op, (a, b)) if node.dtype == float32:
                divisor = hide(b)
                is_safe = isinstance(b, Const) and (op == "div" or not _is_plain(b.value))
                return replace(node, args=(hide(a), divisor if is_safe else _opaque(divisor)))
        return map_children(node, hide)

    return replace(func, body=map_children(func.body, hide))


def _is_plain(value: float) -> bool:
    return math.isfinite(value) and abs(value) >= _SMALLEST_NORMAL


def _opaque(value: Expr) -> Expr:
    return Call("opaque", (value,), value.dtype)
