"""The table of everything that a `Call` can name."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

from tilery.dtypes import DType, Kind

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
    # Stands only in an `Evaluate`, and is never moved or dropped.
    has_effect: bool = False


def _rows(names: str, row: Intrinsic) -> dict[str, Intrinsic]:
    return dict.fromkeys(names.split(), row)


INTRINSICS: dict[str, Intrinsic] = {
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
    "reinterpret": Intrinsic(1, _ANY, Result.GIVEN),
}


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
