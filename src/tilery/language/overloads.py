"""What Python's built-in functions mean in a traced body when an argument is a run-time value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, KeysView, ValuesView
from numbers import Real
from typing import Any

from tilery import dtypes
from tilery.dtypes import DType
from tilery.language import functions, loops
from tilery.language.scalars import Scalar, as_int, is_run_time


def _range(*bounds: Any) -> range | loops.Loop:
    if any(map(is_run_time, bounds)):
        return loops.serial(*bounds)
    return range(*bounds)


def _extreme(python: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **options: Any) -> Any:
        values = list(args[0]) if len(args) == 1 else args
        if options or not any(map(is_run_time, values)):
            return python(values, **options)
        return traced(*values) if len(values) > 1 else values[0]

    return extreme


def _conversion(python: type, dtype: DType) -> Callable[..., Any]:
    def conversion(*args: Any, **options: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], Scalar) or not is_run_time(args[0]):
            return python(*args, **options)
        # Python's int and float lose nothing, so a wider value stays as it is.
        given = args[0].dtype
        holds_it = given.bits >= dtype.bits and given.is_float == dtype.is_float and dtype.kind != "bool"
        return args[0].astype(given if holds_it else dtype)

    return conversion


def _quantifier(decisive: bool, traced: Callable[..., Any]) -> Callable[..., Any]:
    def quantifier(values: Iterable[Any]) -> Any:
        unknown = []
        for value in values:
            if is_run_time(value):
                unknown.append(value)
            elif bool(value) is decisive:
                return decisive
        return traced(*unknown) if unknown else not decisive

    return quantifier


def contains(collection: Any, value: Any) -> Any:
    """`value in collection`."""
    is_listed = isinstance(collection, tuple | list | set | frozenset | dict | KeysView | ValuesView)
    if isinstance(collection, loops.Serial) and as_int(collection.step) == 1:
        return functions.And(collection.start <= value, value < collection.stop)
    if is_run_time(value) and isinstance(collection, range) and value.dtype.is_integer:
        ascending = collection if collection.step > 0 else collection[::-1]
        within = functions.And(value >= ascending.start, value < ascending.stop)
        return functions.And(within, value % ascending.step == ascending.start % ascending.step)
    if is_listed and (
        is_run_time(value) or (isinstance(value, Scalar | Real) and any(map(is_run_time, collection)))
    ):
        return _any(each is value or each == value for each in collection)
    return value in collection


_any = _quantifier(True, functions.Or)

# By the identity of the built-in, since a user's own `max` need not even be hashable.
OVERLOADS: dict[int, Callable[..., Any]] = {
    id(range): _range,
    id(min): _extreme(min, functions.min_),
    id(max): _extreme(max, functions.max_),
    id(int): _conversion(int, dtypes.int32),
    id(float): _conversion(float, dtypes.float32),
    id(bool): _conversion(bool, dtypes.bool_),
    id(any): _any,
    id(all): _quantifier(False, functions.And),
}
