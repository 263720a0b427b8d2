"""What a kernel of index notation was compiled for, and so how it binds its operands."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Operand:
    name: str
    rank: int
    format: str
    dtype: str
    index_dtype: str


@dataclass(frozen=True, slots=True)
class Signature:
    text: str
    operands: tuple[Operand, ...]
    result: Operand  # its index dtype is that of the temporaries too
    gives_tensor: bool  # whether the result is a sparse.Tensor, since a format was named for it
    # What the user stated. For the rest, a call with other operands compiles a variant.
    stated_formats: tuple[str, ...] = ()
    stated_dtypes: tuple[str, ...] = ()
    stated_index_dtypes: tuple[str, ...] = ()
    refills: bool = False  # whether it takes an assembled result, and computes only the values
    remarks: tuple[str, ...] = ()  # on its transposes
    # The extents that an all-dense variant was scheduled for, by index, with None for any.
    short_extents: tuple[int | None, ...] = ()
