"""A product by multiply-adds. Each thread keeps a small tile of C, and loads the strips that it needs."""

from __future__ import annotations

import math
from functools import partial
from itertools import product

from tilery.backends.gpu.tiles.code import counters, for_each, register_among, unrolled
from tilery.backends.gpu.tiles.loops import emit_loop
from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.unit import GemmOperands, GemmPlan
from tilery.backends.gpu.tiles.work import Fragments, Loop
from tilery.dtypes import int64
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Expr,
    Gemm,
    Parallel,
    Region,
    Scope,
    build,
)
from tilery.layout.blocked import thread_counts
from tilery.layout.threads import Digit, ThreadLayout, count_of
from tilery.passes.tile_loops import accumulator_type, element_at, serial_nest

# Elements in one load. More of a narrow type would cost registers, once they are widened.
_RUN = 4
# The multiply-adds in the text of one step that make a loop around them cost nothing.
_UNROLLED_PRODUCTS = 256


def _depth(op: Gemm) -> int:
    return build.static_ints(op.a.extents[-2:])[not op.transpose_a]


def _element(region: Region, transpose: bool, row: Expr, column: Expr) -> BufferLoad:
    last = len(region.starts) - 1
    region = Region(region.buffer, tuple(build.cast(start, int64) for start in region.starts), region.extents)
    return BufferLoad(
        region.buffer, element_at(region, (last, last - 1) if transpose else (last - 1, last), (row, column))
    )


def as_dot_products(op: Gemm) -> Parallel:
    """`op` with one iteration for each element of C, which must not overlap A or B."""
    i, j, k = counters(3)
    dtype = accumulator_type(op.c.buffer.dtype)
    total = build.buffer("total", (), dtype, Scope.VAR)
    so_far, c = BufferLoad(total, ()), _element(op.c, False, i, j)
    a, b = _element(op.a, op.transpose_a, i, k), _element(op.b, op.transpose_b, k, j)
    added = build.call("add", so_far, build.call("mul", build.cast(a, dtype), build.cast(b, dtype)))
    body = (
        Allocate(total),
        BufferStore(total, (), build.select(op.clear, build.const(0, dtype), build.cast(c, dtype))),
        *serial_nest([k], [build.index(_depth(op))], (BufferStore(total, (), added),), None),
        BufferStore(c.buffer, c.indices, build.cast(so_far, c.dtype)),
    )
    return Parallel((i, j), tuple(map(build.index, build.static_ints(op.c.extents[-2:]))), body, span=op.span)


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
        depth = math.gcd(_depth(op), _RUN if reads_along_depth else 1)
        step, steps = build.var("k"), _depth(op) // depth
        place = place.knowing(place.site.known.in_loop(step, build.index(0), build.index(steps)))
        first = build.call("mul", step, depth)
        a, load_a = self._load(operands.a, op.transpose_a, 0, first, depth, operands, place)
        b, load_b = self._load(operands.b, not op.transpose_b, 1, first, depth, operands, place)

        def multiply_add(k: Expr, register: Expr) -> Body:
            def factor(array: Buffer, axis: int) -> Expr:
                own = register_among(register, layout.registers, lambda digit: digit.axis == axis)
                lines = count_of(digit for digit in layout.registers if digit.axis == axis)
                index = build.call("add", build.call("mul", k, lines), own)
                return BufferLoad(array, (place.site.known.simplify(index),))

            total = build.call(
                "add", BufferLoad(c, (register,)), build.call("mul", factor(a, 0), factor(b, 1))
            )
            return (BufferStore(c, (register,), total),)

        products = for_each(
            "d", depth, lambda k: for_each("r", layout.register_count, partial(multiply_add, k))
        )
        most = _UNROLLED_PRODUCTS // (depth * layout.register_count)
        return unrolled(step, steps, (*load_a, *load_b, *products), most)

    def _load(
        self,
        operand: Region,
        is_depth_first: bool,
        axis: int,
        first: Expr,
        depth: int,
        operands: GemmOperands,
        place: Place,
    ) -> tuple[Buffer, Body]:
        """The strip for a thread's rows (or columns, for `axis` 1), of `depth` values of k from `first`."""
        lines = operands.c.layout.without(1 - axis)
        layout = ThreadLayout((*lines.shape, depth), lines.threads, (*lines.registers, Digit(depth, 1, 1)))
        name, dtype = f"{operand.buffer.name}_{'columns' if axis else 'rows'}", operands.c.buffer.dtype
        fragment = build.buffer(name, layout.shape, dtype, Scope.FRAGMENT)
        self._fragments.layouts[fragment] = layout
        line, k = at = counters(2)
        value = build.cast(_element(operand, is_depth_first, line, build.call("add", first, k)), dtype)
        loop = Loop(name, at, fragment.shape, (BufferStore(fragment, at, value),), place, None, layout=layout)
        array = self._fragments.registers(fragment).buffer
        return array, (Allocate(array), *emit_loop(loop, self._fragments))
