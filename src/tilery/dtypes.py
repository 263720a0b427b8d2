"""Element types. A `DType` is its own name as a string, and there is one instance of each."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import numpy as np

from tilery.errors import CompileError

Kind = Literal["bool", "int", "uint", "float"]

_ELEMENTS: dict[str, tuple[Kind, int]] = {
    "bool": ("bool", 8),
    **{f"int{bits}": ("int", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": ("uint", bits) for bits in (8, 16, 32, 64)},
    "float16": ("float", 16),
    "bfloat16": ("float", 16),
    "float32": ("float", 32),
    "tfloat32": ("float", 32),  # float32, of which a product may drop 13 bits
    "float64": ("float", 64),
    **{f"float8_{name}": ("float", 8) for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")},
    # In memory these are two to a byte, the first in the low bits.
    "int4": ("int", 4),
    "uint4": ("uint", 4),
    "float4_e2m1fn": ("float", 4),
}
# The floats that NumPy lacks, and the largest finite value of each.
_SMALL_FLOATS = {
    "bfloat16": float.fromhex("0x1.fep127"),
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
    "float8_e4m3fnuz": 240.0,
    "float8_e5m2fnuz": 57344.0,
    "float8_e8m0fnu": 2.0**127,
    "float4_e2m1fn": 6.0,
}
_ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "int": "int32",
    "short": "int16",
    "long": "int64",
    "uint": "uint32",
    "ulong": "uint64",
}
_instances: dict[str, DType] = {}


class DType(str):
    """An element type, or a vector of `lanes` of one (`float32x8`).

    Made from a name, a NumPy or PyTorch dtype, or `int`, `float` or `bool`.
    """

    kind: Kind
    bits: int
    lanes: int

    # What calling a dtype does. The front end sets it, since a cast builds IR.
    convert: ClassVar[Callable[[Any, DType], Any]]

    def __new__(cls, spec: object) -> DType:
        if type(spec) is DType:
            return spec
        name = _name_of(spec)
        if name in _instances:
            return _instances[name]
        vector = re.fullmatch(r"(.+)x([2-9]|[1-9]\d)", name)
        element, lanes = (vector[1], int(vector[2])) if vector else (name, 1)
        if element not in _ELEMENTS:
            close = difflib.get_close_matches(name, _ELEMENTS, n=1, cutoff=0.8)
            raise CompileError(
                f"{name!r} is not a supported dtype",
                hint=f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(_ELEMENTS)}",
            )
        self = super().__new__(cls, name)
        self.kind, self.bits = _ELEMENTS[element]
        self.lanes = lanes
        return _instances.setdefault(name, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return DType, (str(self),)

    def __call__(self, *values: Any) -> Any:
        return DType.convert(values, self)

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's dtype of an element."""
        if self.element not in _SMALL_FLOATS and self.bits >= 8:
            return np.dtype(str(self.stored_as))
        # Importing it can take ten times as long as importing NumPy.
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, self.element)
        return np.dtype(scalar_type)

    @property
    def bytes(self) -> int:
        return (self.bits * self.lanes + 7) // 8

    itemsize = bytes

    @functools.cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        """Signed or unsigned; bool is neither."""
        return self.kind in ("int", "uint")

    @functools.cached_property
    def element(self) -> DType:
        return self if self.lanes == 1 else DType(self.rpartition("x")[0])

    @property
    def stored_as(self) -> DType:
        """The dtype of the arrays that hold it."""
        if self.bits < 8:
            return int8 if self.kind == "int" else uint8
        return float32 if self.element == "tfloat32" else self.element

    def with_lanes(self, lanes: int) -> DType:
        return self.element if lanes == 1 else DType(f"{self.element}x{lanes}")

    @functools.cached_property
    def max_value(self) -> int | float:
        """The largest finite value."""
        if self.is_float:
            return _SMALL_FLOATS.get(self.element) or float(np.finfo(self.numpy).max)
        return 1 if self.kind == "bool" else (1 << (self.bits - (self.kind == "int"))) - 1

    @functools.cached_property
    def min_value(self) -> int | float:
        """The least finite value."""
        if self.element == "float8_e8m0fnu":  # It holds only powers of two.
            return 2.0**-127
        if self.is_float:
            return -self.max_value
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @functools.cached_property
    def has_infinity(self) -> bool:
        return self.is_float and "fn" not in self.element

    def as_torch(self) -> Any:
        import torch

        if self == "float4_e2m1fn":
            return getattr(torch, "float4_e2m1fn_x2", torch.uint8)
        return getattr(torch, self.stored_as)


def is_narrow_float(dtype: DType) -> bool:
    """Such a value is held as its bits, and only ever moved or converted to and from float32."""
    return dtype.is_float and dtype.bits < 32


def _name_of(spec: object) -> str:
    if isinstance(spec, str):
        # To ml_dtypes the short name is another type, which has infinities.
        name = "float8_e4m3fn" if spec == "float8_e4m3" else str(spec)
    elif spec is int or spec is float or spec is bool:
        name = spec.__name__
    elif isinstance(spec, np.dtype) or (isinstance(spec, type) and issubclass(spec, np.generic)):
        name = _numpy_name(np.dtype(spec))
    elif type(spec).__module__ == "torch":
        name = str(spec).removeprefix("torch.")
    else:
        raise CompileError(f"{spec!r} is not a dtype", hint='pass one such as T.float32 or "float32"')
    return _ALIASES.get(name, name)


@functools.lru_cache
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out anew each time, slowly.


bool_ = DType("bool")
int8, int16, int32, int64 = (DType(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{bits}") for bits in (16, 32, 64))
bfloat16 = DType("bfloat16")
tfloat32 = DType("tfloat32")
float8_e4m3fn = DType("float8_e4m3fn")
float8_e5m2 = DType("float8_e5m2")
float8_e4m3fnuz = DType("float8_e4m3fnuz")
float8_e5m2fnuz = DType("float8_e5m2fnuz")
float8_e8m0fnu = DType("float8_e8m0fnu")
FLOAT8 = (float8_e4m3fn, float8_e5m2, float8_e4m3fnuz, float8_e5m2fnuz, float8_e8m0fnu)
int4, uint4, float4_e2m1fn = DType("int4"), DType("uint4"), DType("float4_e2m1fn")
