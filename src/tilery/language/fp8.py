"""Which 8-bit float a format's name stands for."""

from __future__ import annotations

from typing import Any

from tilery import dtypes
from tilery.dtypes import DType
from tilery.errors import ArgumentError

__all__ = ["determine_fp8_type", "determine_torch_fp8_type"]

_FORMATS = {"e4m3": dtypes.float8_e4m3fn, "e5m2": dtypes.float8_e5m2}


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> DType:
    """`device` is a hint: every target has the same two types."""
    if fp8_format not in _FORMATS:
        raise ArgumentError(f'fp8_format must be "e4m3" or "e5m2", but is {fp8_format!r}')
    return _FORMATS[fp8_format]


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return determine_fp8_type(fp8_format).as_torch()
