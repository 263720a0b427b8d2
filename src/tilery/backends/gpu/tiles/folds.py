"""Reductions and scans of a fragment: in registers, then by shuffles, then through shared memory.

Each takes the digits of the folded axis one by one. The order is fixed, so the result is too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from tilery.backends.gpu.tiles.code import for_each, only_if, register_among, section
from tilery.backends.gpu.tiles.homes import scratch_budget
from tilery.backends.gpu.tiles.work import Fold, Fragments
from tilery.dtypes import int32
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Expr,
    Scan,
    Scope,
    Stmt,
    build,
)
from tilery.ir.intrinsics import identity
from tilery.layout.threads import Digit, Digits, count_of, digit_of, finest, strides_of
from tilery.passes.tile_loops import combine, fold_input

# Each thread reads what all of its partners wrote, so a larger circle goes in two rounds.
_MOST_PARTNERS = 16


class _Partners(NamedTuple):
    """The `size` threads, `stride` apart, that hold parts of one line, `step` elements apart."""

    step: int
    stride: int
    size: int
    by_shuffle: bool


def emit_fold(fold: Fold, fragments: Fragments) -> Body:
    folding = _Folding(fold, fragments)
    return folding.scan(fold.op.reverse) if isinstance(fold.op, Scan) else folding.reduce()


def _length(array: Buffer) -> int:
    return build.static_ints(array.shape)[0]


class _Folding:
    def __init__(self, fold: Fold, fragments: Fragments) -> None:
        self._fold, self._site, self._axis = fold, fold.place.site, fold.op.axis
        self._src, self._layout = fragments.registers(fold.src)
        self._dst = fragments.registers(fold.dst).buffer
        self._identity = build.const(identity(fold.op.op, self._dst.dtype), self._dst.dtype)

    def reduce(self) -> Body:
        totals, digits = self._dst, self._layout.registers

        def take_in(register: Expr) -> Body:
            value: Expr = BufferLoad(self._src, (register,))
            value = value if self._fold.is_converted else fold_input(self._fold.op, value)
            line = register_among(register, digits, lambda digit: digit.axis != self._axis)
            return only_if(self._holds(register), (self._update(totals, line, value),))

        circles = sorted(self._circles(), key=lambda circle: not circle.by_shuffle)
        body = self._clear(totals) + for_each("r", _length(self._src), take_in)
        body = self._section(body + self._shuffle(totals, [each for each in circles if each.by_shuffle]))
        return body + tuple(
            node for circle in circles if not circle.by_shuffle for node in self._exchange(totals, circle)
        )

    def scan(self, reverse: bool) -> Body:
        """Total ever larger blocks, noting what precedes each, and then hand that down to the elements."""
        values, digits = self._src, self._layout.registers
        body: Body = ()
        if self._layout.reach(self._axis) > self._layout.shape[self._axis]:
            body += self._section(for_each("r", _length(values), self._neutralise))
        totals = values
        earlier: list[tuple[Buffer, Digits]] = [(values, digits)]
        for level in self._levels():
            before = self._array("before", count_of(digits))
            earlier.append((before, digits))
            if isinstance(level, Digit):
                totals, code = self._scan_registers(totals, digits, level, before, reverse)
                digits = tuple(digit for digit in digits if digit != level)
            else:
                totals, code = self._scan_threads(totals, level, before, reverse)
            body += (Allocate(before), Allocate(totals), *code)
        down = [self._hand_down(*earlier[n], *earlier[n - 1]) for n in reversed(range(1, len(earlier)))]
        if not down:  # The fold of one element is not always that element: the maximum skips NaN.
            down = [for_each("r", _length(values), lambda r: (self._update(values, r, self._identity),))]
        return body + self._section(sum(down, ()))

    def _levels(self) -> list[Digit | list[_Partners]]:
        """The digits of the axis from the lowest, with neighbouring ones of threads together."""
        own = [digit for digit in self._layout.registers if digit.axis == self._axis]
        parts: list[Digit | _Partners] = [*own, *self._circles()]
        levels: list[Digit | list[_Partners]] = []
        for part in sorted(parts, key=lambda part: part.step):
            if isinstance(part, Digit):
                levels.append(part)
            elif levels and isinstance(levels[-1], list):
                levels[-1].append(part)
            else:
                levels.append([part])
        return levels

    def _neutralise(self, register: Expr) -> Body:
        is_padding = build.call("not", build.all_of(self._holds(register)))
        return only_if([is_padding], (BufferStore(self._src, (register,), self._identity),))

    def _scan_registers(
        self, values: Buffer, digits: Digits, level: Digit, before: Buffer, reverse: bool
    ) -> tuple[Buffer, Body]:
        totals = self._array("total", _length(values) // level.size)

        def take_in(turn: Expr) -> Body:
            register = build.call("sub", _length(values) - 1, turn) if reverse else turn
            block = register_among(register, digits, lambda digit: digit != level)
            note = BufferStore(before, (register,), BufferLoad(totals, (block,)))
            return note, self._update(totals, block, BufferLoad(values, (register,)))

        return totals, self._section(self._clear(totals) + for_each("r", _length(values), take_in))

    def _scan_threads(
        self, values: Buffer, circles: Sequence[_Partners], before: Buffer, reverse: bool
    ) -> tuple[Buffer, Body]:
        totals = self._array("total", _length(values))
        copy = for_each(
            "r", _length(values), lambda r: (BufferStore(totals, (r,), BufferLoad(values, (r,))),)
        )

        def note(register: Expr, value: Expr, theirs: Expr, mine: Expr) -> Body:
            precedes = build.call("gt" if reverse else "lt", theirs, mine)
            return only_if([precedes], (self._update(before, register, value),))

        body = self._section(self._clear(before) + copy)
        for by_shuffle, run in groupby(circles, key=lambda circle: circle.by_shuffle):
            if by_shuffle:
                body += self._section(self._shuffle(totals, list(run), note))
            else:
                body += tuple(node for circle in run for node in self._exchange(totals, circle, note))
        return totals, body

    def _hand_down(self, upper: Buffer, kept: Digits, lower: Buffer, digits: Digits) -> Body:
        def take_in(register: Expr) -> Body:
            block = register_among(register, digits, lambda digit: digit in kept)
            return (self._update(lower, register, BufferLoad(upper, (block,))),)

        return for_each("r", _length(lower), take_in)

    def _circles(self) -> list[_Partners]:
        warp_size, digits = self._site.model.warp_size, finest(self._layout.threads)
        circles: list[_Partners] = []
        for (size, axis, step), stride in zip(digits, strides_of(digits), strict=True):
            if axis != self._axis:
                continue
            is_lane_bit = size == 2 and warp_size % (2 * stride) == 0
            circle = _Partners(step, stride, size, is_lane_bit and self._site.group.is_whole_warps(warp_size))
            if circles and not circle.by_shuffle:
                last = circles[-1]
                continues = circle[:2] == (last.step * last.size, last.stride * last.size)
                if continues and not last.by_shuffle and last.size * size <= _MOST_PARTNERS:
                    circle = circles.pop()._replace(size=last.size * size)
            circles.append(circle)
        return circles

    def _shuffle(self, totals: Buffer, circles: Sequence[_Partners], note: _Note | None = None) -> Body:
        def butterfly(register: Expr) -> Body:
            body: Body = ()
            for circle in circles:
                other = build.var("other", totals.dtype)
                operands = BufferLoad(totals, (register,)), build.const(circle.stride, int32)
                body += (
                    Bind(other, Call("shfl_xor", operands, totals.dtype)),
                    self._update(totals, register, other),
                )
                if note:
                    mine = self._position(circle)
                    body += note(register, other, build.call("sub", 1, mine), mine)
            return body

        return for_each("r", _length(totals), butterfly) if circles else ()

    def _exchange(self, totals: Buffer, circle: _Partners, note: _Note | None = None) -> Body:
        """Every partner totals what all of them hold, in the same order."""
        site, holders, length = self._site, self._layout.thread_count, _length(totals)
        fitting = max(scratch_budget(site.model) // (holders * totals.dtype.bytes), 1)
        rows = max(n for n in range(1, min(fitting, length) + 1) if length % n == 0)
        tile = build.buffer(f"{self._fold.dst.name}_exchange", (rows, holders), totals.dtype, Scope.SHARED)
        thread, threads, span = site.thread, site.group.count, circle.stride * circle.size
        first = build.call(
            "add",
            build.call("mul", digit_of(thread, span, holders // span, threads), span),
            digit_of(thread, 1, circle.stride, threads),
        )

        def piece(number: Expr) -> Body:
            def register(row: Expr) -> Expr:
                return site.known.simplify(build.call("add", build.call("mul", number, rows), row))

            def publish(row: Expr) -> Body:
                return (BufferStore(tile, (row, thread), BufferLoad(totals, (register(row),))),)

            def take_in(row: Expr, partner: Expr) -> Body:
                slot = site.known.simplify(
                    build.call("add", first, build.call("mul", partner, circle.stride))
                )
                other = build.var("other", totals.dtype)
                noted = note(register(row), other, partner, self._position(circle)) if note else ()
                return (
                    Bind(other, BufferLoad(tile, (row, slot))),
                    self._update(totals, register(row), other),
                    *noted,
                )

            def collect(row: Expr) -> Body:
                start = BufferStore(totals, (register(row),), self._identity)
                return start, *for_each("partner", circle.size, lambda partner: take_in(row, partner))

            is_holder = site.known.simplify(build.call("lt", thread, holders))
            published = self._section(only_if([is_holder], for_each("r", rows, publish)))
            return published + self._section(for_each("r", rows, collect))

        return (Allocate(tile), *for_each("piece", length // rows, piece))

    def _position(self, circle: _Partners) -> Expr:
        place = digit_of(self._site.thread, circle.stride, circle.size, self._site.group.count)
        return self._site.known.simplify(place)

    def _holds(self, register: Expr) -> list[Expr]:
        return self._layout.holds(self._layout.index(self._site.thread, register, self._site.group.count))

    def _update(self, array: Buffer, register: Expr, value: Expr) -> Stmt:
        return BufferStore(
            array, (register,), combine(self._fold.op.op, BufferLoad(array, (register,)), value)
        )

    def _clear(self, array: Buffer) -> Body:
        return for_each("r", _length(array), lambda r: (BufferStore(array, (r,), self._identity),))

    def _array(self, name: str, length: int) -> Buffer:
        return build.buffer(name, (length,), self._dst.dtype, Scope.LOCAL)

    def _section(self, body: Body) -> Body:
        return section(self._fold.name, body)


# (register, a partner's value, its position, this thread's position) -> what a scan does with the value
_Note = Callable[[Expr, Expr, Expr, Expr], Body]
