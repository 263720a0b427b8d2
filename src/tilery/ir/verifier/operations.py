"""The rules that one node must obey by itself: those of constants, calls and tile operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from tilery import dtypes
from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.ir import build, nodes
from tilery.ir.intrinsics import INTRINSICS, Result
from tilery.ir.nodes import Buffer, Call, PointerType, Region

_FOLDS = ("add", "min", "max", "min_nan", "max_nan", "bit_and", "bit_or", "bit_xor")
_MALFORMED = "the IR is malformed: unless you built or edited it by hand, please report this as a bug"


def violation(message: str, hint: str = _MALFORMED) -> CompileError:
    return CompileError(message, hint=hint)


@lru_cache(maxsize=4096, typed=True)
def is_exact(value: bool | int | float, dtype: DType) -> bool:
    if type(value) not in (bool, int, float) or (isinstance(value, float) and not dtype.is_float):
        return False
    if dtype.is_float and not math.isfinite(value):
        return math.isnan(value) or dtype.has_infinity
    return build.const(value, dtype).value == value


def check_call(node: Call) -> bool:
    """Check a call against its row of the table, and say whether it has an effect."""
    row = INTRINSICS.get(node.op)
    if row is None:
        raise violation(f"{node.op!r} is not an intrinsic")
    if row.arity not in (None, len(node.args)):
        raise violation(f"{node.op} takes {row.arity} arguments, not {len(node.args)}")
    given = [arg.dtype for arg in node.args]
    for dtype in given:
        if dtype.kind not in row.kinds:
            raise violation(f"{node.op} does not take {dtype}", "convert the operand with T.cast")
    if node.op != "reinterpret" and isinstance(node.type, PointerType):
        raise violation(f"{node.op} cannot give a pointer")
    if node.op == "reinterpret" and given[0].bytes != node.dtype.bytes:
        raise violation(
            f"{given[0]} and {node.dtype} differ in width", "reinterpret to a dtype of equal width"
        )
    if row.result is not Result.GIVEN and given:
        if len(set(given)) > 1:
            raise violation(f"the arguments of {node.op} differ in dtype: {', '.join(given)}")
        expected = given[0] if row.result is Result.SAME else dtypes.bool_.with_lanes(given[0].lanes)
        if node.dtype != expected:
            raise violation(f"{node.op} of {given[0]} gives {expected}, not {node.dtype}")
    return row.has_effect


def check_fold(op: str, dst: Buffer) -> None:
    if op not in _FOLDS or dst.dtype.kind not in INTRINSICS[op].kinds:
        raise violation(
            f"the {dst.dtype} elements of {dst.name} cannot be combined by {op}",
            "sums need a numeric destination, and bitwise operators an integer or bool one",
        )


def check_pairing(src: Region, axes: Sequence[int], dst: Region) -> None:
    left = [build.as_int(src.extents[axis]) for axis in axes]
    right = [build.as_int(dst.extents[axis]) for axis in dst.axes]
    if len(left) != len(right) or any(
        a is not None and b is not None and max(a, 0) != max(b, 0) for a, b in zip(left, right, strict=True)
    ):
        shapes = [" x ".join("?" if n is None else str(n) for n in side) or "1" for side in (left, right)]
        raise violation(
            f"{src.buffer.name} gives {shapes[0]} elements, but {dst.buffer.name} takes {shapes[1]}",
            "make the two regions the same shape, apart from axes of extent 1",
        )


def _matrix_shape(region: Region, transpose: bool) -> tuple[int, int]:
    extents = [build.as_int(extent) for extent in region.extents]
    if len(extents) < 2 or None in extents or any(extent != 1 for extent in extents[:-2]):
        raise violation(
            f"the region of {region.buffer.name} is not a matrix of constant shape",
            "give T.gemm two constant extents, after any number of extents of 1",
        )
    rows, columns = build.static_ints(region.extents[-2:])
    return (columns, rows) if transpose else (rows, columns)


def check_gemm(node: nodes.Gemm) -> None:
    a = _matrix_shape(node.a, node.transpose_a)
    b = _matrix_shape(node.b, node.transpose_b)
    c = _matrix_shape(node.c, False)
    if a[1] != b[0] or c != (a[0], b[1]):
        raise violation(
            f"T.gemm cannot multiply {a} by {b} into {c}",
            "make the shapes (M, K), (K, N) and (M, N), or check transpose_A and transpose_B",
        )
    check_fold("add", node.c.buffer)
