"""Which thread holds each element of a tile, and in which of its registers.

A thread's number and a register's number are each written in mixed-radix digits, and each digit moves
along one axis of the tile. No size has to be a power of two.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilery.arith import Linear
from tilery.dtypes import int64
from tilery.ir import Expr, build

Table = NDArray[np.int64]


class Digit(NamedTuple):
    """Takes `size` values, `step` elements apart along `axis`. With no axis, they hold the same elements."""

    size: int
    axis: int | None = None
    step: int = 0


Digits = tuple[Digit, ...]


@dataclass(frozen=True, slots=True)
class ThreadLayout:
    """Digits come fastest first. Those of one axis make a mixed-radix number, in any order.

    They may reach past `shape`, and such registers hold nothing. Only a thread's digits replicate, and
    threads past `thread_count` wrap around, as further replicas. Equal mappings compare equal.
    """

    shape: tuple[int, ...]
    threads: Digits
    registers: Digits

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", merged(self.threads))
        object.__setattr__(self, "registers", merged(self.registers))
        assert all(digit.axis is not None for digit in self.registers), self
        for axis, extent in enumerate(self.shape):
            assert not gaps(self.threads + self.registers, axis, extent), self
            assert is_positional(self.threads + self.registers, axis), self

    @property
    def thread_count(self) -> int:
        return count_of(self.threads)

    @property
    def register_count(self) -> int:
        return count_of(self.registers)

    def reach(self, axis: int) -> int:
        """The extent that the digits of `axis` cover."""
        return count_of(digit for digit in self.threads + self.registers if digit.axis == axis)

    def index(self, thread: Expr, register: Expr, threads: int) -> tuple[Expr, ...]:
        """The element in `register` of `thread`, which is one of `threads`."""
        return tuple(
            (
                _along(self.registers, axis, register, self.register_count)
                + _along(self.threads, axis, thread, threads)
            ).to_expr(int64)
            for axis in range(len(self.shape))
        )

    def holds(self, index: Sequence[Expr]) -> list[Expr]:
        """The conditions under which an `index` of this layout is an element, and not padding."""
        return [
            build.call("lt", index[axis], extent)
            for axis, extent in enumerate(self.shape)
            if self.reach(axis) > extent
        ]

    def leads(self, thread: Expr, threads: int) -> list[Expr]:
        """The conditions that hold for just one of the threads that have the same elements."""
        digits = merged((*self.threads, Digit(-(-threads // self.thread_count))))
        conditions = []
        for digit, stride in zip(digits, strides_of(digits), strict=True):
            if digit.axis is None and stride * digit.size >= threads:
                conditions.append(build.call("lt", thread, stride))
            elif digit.axis is None:
                conditions.append(build.call("eq", digit_of(thread, stride, digit.size, threads), 0))
        return conditions

    def table(self, threads: int) -> Table:
        """`index` as numbers, by axis, thread and register."""
        return _table(self, threads)

    def leaders(self, threads: int) -> NDArray[np.bool_]:
        """`leads` for each thread."""
        numbers = np.arange(threads)
        leading = numbers < self.thread_count
        for digit, stride in zip(self.threads, strides_of(self.threads), strict=True):
            if digit.axis is None:
                leading &= numbers // stride % digit.size == 0
        return leading

    def without(self, axis: int) -> ThreadLayout:
        """The layout of a reduction along `axis`: each thread holds the lines that it had a part of."""

        def renumbered(digit: Digit) -> Digit:
            if digit.axis is None or digit.axis == axis:
                return Digit(digit.size)
            return digit._replace(axis=digit.axis - (digit.axis > axis))

        return ThreadLayout(
            self.shape[:axis] + self.shape[axis + 1 :],
            tuple(map(renumbered, self.threads)),
            tuple(renumbered(digit) for digit in self.registers if digit.axis != axis),
        )


def count_of(digits: Iterable[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def strides_of(digits: Digits) -> list[int]:
    """What each digit counts for in the number of a thread or a register."""
    return [count_of(digits[:place]) for place in range(len(digits))]


def merged(digits: Iterable[Digit]) -> Digits:
    """The same mapping in the fewest digits."""
    found: list[Digit] = []
    for digit in digits:
        if digit.size == 1:
            continue
        last = found[-1] if found else None
        if last and last.axis == digit.axis and last.step * last.size == digit.step:
            found[-1] = last._replace(size=last.size * digit.size)
        else:
            found.append(digit)
    return tuple(found)


def prime_factors(number: int) -> list[int]:
    factors, factor = [], 2
    while factor * factor <= number:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return [*factors, number] if number > 1 else factors


def finest(digits: Iterable[Digit]) -> Digits:
    """The same mapping in digits of prime sizes."""
    found = []
    for size, axis, step in digits:
        for factor in prime_factors(size):
            found.append(Digit(factor, axis, step))
            step *= factor
    return tuple(found)


def _ascending(digits: Iterable[Digit], axis: int) -> list[Digit]:
    return sorted((digit for digit in digits if digit.axis == axis), key=lambda digit: digit.step)


def is_positional(digits: Iterable[Digit], axis: int) -> bool:
    """Whether the digits of `axis` are some of those of one mixed-radix number."""
    reach = 1
    for digit in _ascending(digits, axis):
        if digit.step < reach or digit.step % reach:
            return False
        reach = digit.step * digit.size
    return True


def gaps(digits: Iterable[Digit], axis: int, extent: int) -> list[Digit]:
    """The digits that `axis` lacks to cover `extent`, lowest first."""
    missing, reach = [], 1
    for digit in _ascending(digits, axis):
        missing.append(Digit(digit.step // reach, axis, reach))
        reach = digit.step * digit.size
    missing.append(Digit(-(-extent // reach), axis, reach))
    return [digit for digit in missing if digit.size > 1]


def digit_of(number: Expr, stride: int, size: int, limit: int) -> Expr:
    """`number // stride % size`, for a number below `limit`."""
    quotient = number if stride == 1 else build.call("floordiv", number, stride)
    return quotient if stride * size >= limit else build.call("floormod", quotient, size)


def _along(digits: Digits, axis: int, number: Expr, limit: int) -> Linear:
    total = Linear()
    for digit, stride in reversed(list(zip(digits, strides_of(digits), strict=True))):
        if digit.axis == axis:
            value = digit_of(number, stride, digit.size, limit)
            known = build.as_int(value)
            total += Linear({value: digit.step}) if known is None else known * digit.step
    return total


def offsets(digits: Digits, rank: int, count: int) -> Table:
    """What each of the first `count` numbers adds to each axis."""
    numbers, found = np.arange(count), np.zeros((rank, count), np.int64)
    for digit, stride in zip(digits, strides_of(digits), strict=True):
        if digit.axis is not None:
            found[digit.axis] += numbers // stride % digit.size * digit.step
    return found


@lru_cache(maxsize=32)
def _table(layout: ThreadLayout, threads: int) -> Table:
    rank = len(layout.shape)
    by_register = offsets(layout.registers, rank, layout.register_count)
    table = offsets(layout.threads, rank, threads)[:, :, None] + by_register[:, None, :]
    table.flags.writeable = False
    return table
