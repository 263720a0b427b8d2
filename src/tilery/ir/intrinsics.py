"""The table of everything that a `Call` can name."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tilery.dtypes import DType, Kind
from tilery.ir.externs import EXTERN, extern_name
from tilery.ir.ptx import INSTRUCTIONS

_BOOL: tuple[Kind, ...] = ("bool",)
_FLOAT: tuple[Kind, ...] = ("float",)
_INTEGER: tuple[Kind, ...] = ("int", "uint")
_NUMBER = _INTEGER + _FLOAT
_BITS = _INTEGER + _BOOL
_ANY = _NUMBER + _BOOL


class Result(Enum):
    SAME = auto()  # the arguments share one dtype, which is the result's
    BOOL = auto()  # the arguments share one dtype, and the result is bool
    GIVEN = auto()  # the call states it


@dataclass(frozen=True, slots=True)
class Intrinsic:
    arity: int | None  # None for any number
    kinds: tuple[Kind, ...] = _ANY
    result: Result = Result.SAME
    # Stands only in an `Evaluate` or as the whole value of a `Bind`, and is never moved or dropped.
    has_effect: bool = False


def _rows(names: str, row: Intrinsic) -> dict[str, Intrinsic]:
    return dict.fromkeys(names.split(), row)


class _Table(dict[str, Intrinsic]):
    def __missing__(self, op: str) -> Intrinsic:
        if extern_name(op) is None:
            raise KeyError(op)
        return Intrinsic(None, _ANY, Result.GIVEN, has_effect=op.startswith(EXTERN))

    def get(self, op: str, default: Any = None) -> Any:
        return self[op] if op in self or extern_name(op) else default


_ROWS = {
    **_rows("add sub mul", Intrinsic(2, _NUMBER)),
    **_rows("neg abs", Intrinsic(1, _NUMBER)),
    **_rows("div pow atan2 fmod copysign", Intrinsic(2, _FLOAT)),
    **_rows("floordiv floormod truncdiv truncmod shl shr", Intrinsic(2, _INTEGER)),
    # `min` and `max` skip NaN; the other two propagate it.
    **_rows("min max min_nan max_nan", Intrinsic(2)),
    **_rows("bit_and bit_or bit_xor", Intrinsic(2, _BITS)),
    **_rows("bit_not popcount clz", Intrinsic(1, _INTEGER)),
    **_rows("lt le gt ge eq ne", Intrinsic(2, _ANY, Result.BOOL)),
    # The right side is evaluated only if it is needed.
    **_rows("and or", Intrinsic(2, _BOOL)),
    "not": Intrinsic(1, _BOOL),
    **_rows("exp exp2 exp10 log log2 log10 log1p sqrt rsqrt erf sigmoid", Intrinsic(1, _FLOAT)),
    **_rows("sin cos tan asin acos atan sinh cosh tanh floor ceil trunc round", Intrinsic(1, _FLOAT)),
    **_rows("isnan isinf isfinite", Intrinsic(1, _FLOAT, Result.BOOL)),
    "mul_high": Intrinsic(2, ("uint",)),  # the upper half of the product of two uint32
    "reinterpret": Intrinsic(1, _ANY, Result.GIVEN),
    "sync_threads": Intrinsic(0, _ANY, Result.GIVEN, has_effect=True),
    "sync_grid": Intrinsic(0, _ANY, Result.GIVEN, has_effect=True),
    # Among the lanes of a mask that reach them together. (mask, value, the lane or its distance, width)
    **_rows("warp_index warp_xor warp_up warp_down", Intrinsic(4, _ANY, Result.GIVEN, has_effect=True)),
    # (mask, value): a bit for each lane in which the value is true, or is equal to this lane's
    **_rows("warp_ballot warp_match", Intrinsic(2, _ANY, Result.GIVEN, has_effect=True)),
    "block_count": Intrinsic(1, _BOOL, Result.GIVEN, has_effect=True),  # a barrier, which counts the trues
    # Annotations that hold throughout their launch. The first stands in a loop over the tensor.
    "stored_at": Intrinsic(2, _ANY, Result.GIVEN, has_effect=True),  # (an element, the one that holds it)
    "safe_value": Intrinsic(2, _ANY, Result.GIVEN, has_effect=True),  # (any element, what loads outside give)
    # The rest come from lowering.
    # For the CPU's fibers: see `backends.cpu.fibers`.
    **_rows(
        """fiber_start fiber_wait fiber_yield fiber_stop
        barrier_update barrier_update_each barrier_count barrier_count_each""",
        Intrinsic(None, _ANY, Result.GIVEN, has_effect=True),
    ),
    "neighbour": Intrinsic(2, _ANY, Result.GIVEN),  # (address, ranks): the same place, so many blocks on
    "check_index": Intrinsic(2, _INTEGER),  # (index, size): the index, or a fault
    "round_to_odd": Intrinsic(1, _NUMBER, Result.GIVEN),  # to float32, on the way to a half
    **_rows("min_ordered max_ordered", Intrinsic(2, _NUMBER)),  # give the second operand if either is NaN
    # (sum, a, b): adds the four products of a's unsigned bytes and b's signed ones
    "dot_bytes": Intrinsic(3, _INTEGER),
    "dot_byte_pairs": Intrinsic(2, _INTEGER, Result.GIVEN),  # the same products, two in each int16
    "dot_halves": Intrinsic(2, _INTEGER, Result.GIVEN),  # products of int16, two in each int32
    "broadcast": Intrinsic(1, _ANY, Result.GIVEN),
    "vector": Intrinsic(None, _ANY, Result.GIVEN),  # (one scalar for each lane)
    "lane": Intrinsic(2, _ANY, Result.GIVEN),  # (vector, constant position)
    "shuffle": Intrinsic(None, _ANY, Result.GIVEN),  # (a, b, constant positions in a followed by b)
    **_rows("any all", Intrinsic(1, _BOOL, Result.GIVEN)),
    **_rows(
        "reduce_add reduce_min reduce_max reduce_bit_and reduce_bit_or reduce_bit_xor",
        Intrinsic(1, _ANY, Result.GIVEN),
    ),
    **_rows(
        "reduce_min_ordered reduce_max_ordered reduce_min_nan reduce_max_nan",
        Intrinsic(1, _ANY, Result.GIVEN),
    ),
    "load": Intrinsic(1, _ANY, Result.GIVEN),  # (address of the first lane)
    "load_masked": Intrinsic(2, _ANY, Result.GIVEN),  # (address, mask)
    "store": Intrinsic(2, _ANY, Result.GIVEN, has_effect=True),  # (address, vector)
    "store_masked": Intrinsic(3, _ANY, Result.GIVEN, has_effect=True),  # (address, vector, mask)
    "prefetch": Intrinsic(1, _ANY, Result.GIVEN, has_effect=True),  # (any address, valid or not)
    # (value, the lane or its distance). Every lane of the warp takes part.
    **_rows("shfl_xor shfl_up shfl_down shfl_idx", Intrinsic(2, _ANY, Result.GIVEN, has_effect=True)),
    # (a parameter's first element, swizzle in bytes, the box): the address of a map that the host encodes
    "tensor_map": Intrinsic(None, _ANY, Result.GIVEN),
    **_rows("shl_masked shr_masked", Intrinsic(2, _INTEGER)),  # by the count modulo the width
    "opaque": Intrinsic(1),  # the value, of which the target's compiler may assume nothing
    "origin": Intrinsic(1, _ANY, Result.GIVEN),  # (an array's data): the elements that lie before its first
    # (address, expected, new): whether it stored, which it may fail to do for no reason
    "try_exchange": Intrinsic(3, _ANY, Result.GIVEN, has_effect=True),
    "load_uniform": Intrinsic(1, _ANY, Result.GIVEN, has_effect=True),  # (address), between two barriers
    "sync_global": Intrinsic(0, _ANY, Result.GIVEN, has_effect=True),  # a block's barrier for global memory
    "sync_named": Intrinsic(2, _INTEGER, Result.GIVEN, has_effect=True),  # (barrier, number of threads)
    "move": Intrinsic(3, _ANY, Result.GIVEN, has_effect=True),  # (to, from, constant bytes), both aligned
    "move_async": Intrinsic(4, _ANY, Result.GIVEN, has_effect=True),  # (to, from, bytes, else zeros)
    "async_commit": Intrinsic(0, _ANY, Result.GIVEN, has_effect=True),
    "async_wait": Intrinsic(1, _INTEGER, Result.GIVEN, has_effect=True),  # (groups that may be pending)
    **{
        name: Intrinsic(len(row.operands), _ANY, Result.GIVEN, row.has_effect)
        for name, row in INSTRUCTIONS.items()
    },
}
INTRINSICS: dict[str, Intrinsic] = _Table(_ROWS)


def has_effect(value: object) -> bool:
    """Of an expression as a whole."""
    row = INTRINSICS.get(getattr(value, "op", ""))
    return row is not None and row.has_effect


def identity(op: str, dtype: DType) -> int | float:
    """The value that a reduction by `op` starts from."""
    if op in ("add", "bit_or", "bit_xor"):
        return 0
    if op == "bit_and":
        return -1
    if op in ("max", "max_nan"):
        return -math.inf if dtype.has_infinity else dtype.min_value
    assert op in ("min", "min_nan"), op
    return math.inf if dtype.has_infinity else dtype.max_value


COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
# What `widen_indices` computes exactly, where its operands are counters and sizes.
INDEX_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "abs", "floordiv", "floormod", "truncdiv", "truncmod", "min", "max"}
    | {"shl", "shr", "bit_and", "bit_or", "bit_xor", "bit_not"}
)
