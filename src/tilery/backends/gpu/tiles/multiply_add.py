"""A product by multiply-adds. Each thread keeps a small tile of C, and loads the strips that it needs."""

from __future__ import annotations

import math
from functools import partial
from itertools import product
from typing import NamedTuple

from tilery.backends.gpu.tiles.code import counters, for_each, register_among, unrolled
from tilery.backends.gpu.tiles.loops import emit_loop
from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.serial import depth_of, matrix_element
from tilery.backends.gpu.tiles.unit import GemmOperands, GemmPlan
from tilery.backends.gpu.tiles.work import Fragments, Loop
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Expr,
    Gemm,
    Region,
    Scope,
    build,
)
from tilery.layout.blocked import thread_counts
from tilery.layout.threads import Digit, ThreadLayout

# Elements in one load. More of a narrow type would cost registers, once they are widened.
_RUN = 4
# The multiply-adds in the text of one step that make a loop around them cost nothing.
_UNROLLED_PRODUCTS = 256


class _Strip(NamedTuple):
    """The part of A or B that one thread needs in one step."""

    array: Buffer
    line_step: int
    depth_step: int
    load: Body


class MultiplyAdds:
    def __init__(self, fragments: Fragments) -> None:
        self._fragments = fragments
        # Products whose rows are reduced divide them alike, so that the results line up.
        self._grids: dict[tuple[int, int], tuple[int, int]] = {}

    def plan(self, op: Gemm, place: Place, whole_rows: bool, given: ThreadLayout | None) -> GemmPlan:
        """Any layout of C will do, so one that is `given` stays."""
        return GemmPlan(given or self._layout(op, place, whole_rows), None, partial(self._emit, op, place))

    def _layout(self, op: Gemm, place: Place, whole_rows: bool) -> ThreadLayout:
        rows, columns = build.static_ints(op.c.extents[-2:])
        threads, run = place.site.group.count, _RUN if place.site.model.vector_bytes else 1

        def runs(extent: int, is_contiguous: bool) -> list[int]:
            return [n for n in (4, 2, 1) if extent % n == 0 and n <= (run if is_contiguous else 1)]

        def cost(choice: tuple[tuple[int, int], int, int]) -> tuple[float, int]:
            (down, across), row_run, column_run = choice
            height = -(-rows // (down * row_run)) * row_run
            width = -(-columns // (across * column_run)) * column_run
            loads = height / (row_run if op.transpose_a else run) + width / (
                run if op.transpose_b else column_run
            )
            # Eight threads on a row read one address of A, and all banks of B.
            is_awkward = (
                across < min(8, columns // column_run)
                or across & (across - 1)
                or (whole_rows and across > 32)
            )
            return (height * width + 4 * loads) * (1.25 if is_awkward else 1), across

        grids = [
            (down, across)
            for across in thread_counts(columns, threads)
            for down in thread_counts(rows, threads // across)
        ]
        if whole_rows and (rows, threads) in self._grids:
            grids = [self._grids[rows, threads]]
        choices = product(grids, runs(rows, op.transpose_a), runs(columns, not op.transpose_b))
        (down, across), row_run, column_run = min(choices, key=cost)
        if whole_rows:
            self._grids[rows, threads] = down, across
        return ThreadLayout(
            (rows, columns),
            (Digit(across, 1, column_run), Digit(down, 0, row_run)),
            (
                Digit(column_run, 1, 1),
                Digit(-(-columns // (across * column_run)), 1, across * column_run),
                Digit(row_run, 0, 1),
                Digit(-(-rows // (down * row_run)), 0, down * row_run),
            ),
        )

    def _emit(self, op: Gemm, place: Place, operands: GemmOperands) -> Body:
        c, layout = operands.c
        assert isinstance(operands.a, Region)
        reads_along_depth = place.site.model.vector_bytes and (not op.transpose_a or op.transpose_b)
        depth = math.gcd(depth_of(op), _RUN if reads_along_depth else 1)
        step, steps = build.var("k"), depth_of(op) // depth
        place = place.knowing(place.site.known.in_loop(step, build.index(0), build.index(steps)))
        first = build.call("mul", step, depth)
        a = self._load(operands.a, op.transpose_a, 0, first, depth, operands, place)
        b = self._load(operands.b, not op.transpose_b, 1, first, depth, operands, place)

        def multiply_add(k: Expr, register: Expr) -> Body:
            def factor(strip: _Strip, axis: int) -> Expr:
                line = register_among(register, layout.registers, lambda digit: digit.axis == axis)
                index = build.call(
                    "add", build.call("mul", line, strip.line_step), build.call("mul", k, strip.depth_step)
                )
                return BufferLoad(strip.array, (place.site.known.simplify(index),))

            total = build.call(
                "add", BufferLoad(c, (register,)), build.call("mul", factor(a, 0), factor(b, 1))
            )
            return (BufferStore(c, (register,), total),)

        products = for_each(
            "d", depth, lambda k: for_each("r", layout.register_count, partial(multiply_add, k))
        )
        most = _UNROLLED_PRODUCTS // (depth * layout.register_count)
        return unrolled(step, steps, (*a.load, *b.load, *products), most)

    def _load(
        self,
        operand: Region,
        is_depth_first: bool,
        axis: int,
        first: Expr,
        depth: int,
        operands: GemmOperands,
        place: Place,
    ) -> _Strip:
        """The strip for a thread's rows (or columns, for `axis` 1), of `depth` values of k from `first`."""
        lines = operands.c.layout.without(1 - axis)
        # Registers go in the order of memory, so that a move can fill several.
        registers = (
            (*lines.registers, Digit(depth, 1, 1))
            if is_depth_first
            else (Digit(depth, 1, 1), *lines.registers)
        )
        steps = (1, lines.register_count) if is_depth_first else (depth, 1)
        layout = ThreadLayout((*lines.shape, depth), lines.threads, registers)
        name, dtype = f"{operand.buffer.name}_{'columns' if axis else 'rows'}", operands.c.buffer.dtype
        fragment = build.buffer(name, layout.shape, dtype, Scope.FRAGMENT)
        self._fragments.layouts[fragment] = layout
        line, k = at = counters(2)
        value = build.cast(matrix_element(operand, is_depth_first, line, build.call("add", first, k)), dtype)
        loop = Loop(name, at, fragment.shape, (BufferStore(fragment, at, value),), place, None, layout=layout)
        array = self._fragments.registers(fragment).buffer
        return _Strip(array, *steps, (Allocate(array), *emit_loop(loop, self._fragments)))
