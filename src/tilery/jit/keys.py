"""Cache keys for compile-time arguments: equal only for values that trace alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tilery.arrays import dense
from tilery.arrays.dlpack import Unusable
from tilery.dtypes import DType
from tilery.errors import ArgumentError
from tilery.language.scalars import Scalar

_OWN_KEYS = frozenset({int, str, type(None)})


def key_of(value: Any) -> Hashable:
    """Python holds 1, 1.0 and True equal, and 0.0 and -0.0 too. A kernel does not."""
    kind: Any = type(value)
    if kind in _OWN_KEYS:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is DType:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(key_of, value)
    if isinstance(value, Mapping):
        return kind, *map(key_of, value.items())
    if isinstance(value, set | frozenset):
        return kind, frozenset(map(key_of, value))
    if isinstance(value, Scalar):
        return Scalar, value.expr
    if isinstance(value, np.generic) or (hasattr(value, "__dlpack__") and not isinstance(value, type)):
        return kind, _contents(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return kind, *(key_of(getattr(value, field.name)) for field in dataclasses.fields(value))
    try:
        hash(value)
    except TypeError:
        if hasattr(value, "__dict__"):
            return kind, key_of(vars(value))
        raise ArgumentError(
            f"a compile-time argument must be usable as a cache key, but a {kind.__name__} is not",
            hint="pass numbers, strings and other hashable values, or lists and dicts of them",
        ) from None
    return kind, value


def _contents(value: Any) -> Hashable:
    try:
        array = dense.view(value)
    except Unusable as error:
        raise ArgumentError(f"a compile-time array {error}") from None
    return array.dtype, array.shape, array.tobytes()
