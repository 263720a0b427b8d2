"""Gemv on a CPU. Memory is fastest as a few long streams, so both forms take several whole rows at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilery.ir import Allocate, Bind, Body, BufferLoad, Expr, Fill, For, build
from tilery.ir.traversal import fresh_copy, substitute
from tilery.schedules.contraction import Contraction
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import (
    Choice,
    Point,
    Space,
    Tiles,
    at_point,
    element,
    fastest_axis,
    in_memory_order,
    index,
    launch,
    loop,
    loops,
    main_access,
    round_up,
    scaled,
    store,
    tile,
    update,
    variable,
    when,
)

_BLOCK_ELEMENTS = 1 << 17
_MOST_BLOCK_ROWS = 512
# Rows of a power of two in length would compete for the same places in the cache.
_PADDING = 16
_STRIP_BYTES = 16384
_LONG_ROW_BYTES = 8192
# More streams than these compete for the ways of the first-level cache.
_MOST_ROWS_AT_ONCE = 8
# The sums take a way too, and an unaligned load needs its line twice.
_ROWS_FOR_ONE_VECTOR = 6
_MOST_VECTORS_AT_ONCE = 4
_STAGED_DEPTH = 4096
_REGISTERS_IN_A_ROW = 2


def dot_products(product: Contraction, most_vectors: int, machine: Machine) -> Choice:
    """The matrix runs along the depth. A few of its rows meet a few vectors, with all sums in registers."""
    vectors, dtype = Space(product.rows), product.dtype
    count = vectors.size or most_vectors
    axes = in_memory_order(product.fold.axes, main_access(product.right, product.fold.axes))
    group = _group_size(count, _MOST_VECTORS_AT_ONCE)
    at_once = min(_MOST_ROWS_AT_ONCE, machine.cpu.vector_registers // (group + 1))
    wanted = max(_BLOCK_ELEMENTS // max(Space(axes).estimate, 1), 32 if count == 1 else 96)
    height = round_up(min(wanted, _MOST_BLOCK_ROWS, Space(product.columns).estimate), at_once)
    columns, batch = Tiles.of(product.columns, height, "bx"), Tiles.of(product.batch, 1, "bz")
    is_plain = isinstance(product.left, BufferLoad) and product.left.dtype == dtype
    stages = count > 2 or not (is_plain and fastest_axis(product.left, product.rows + axes) == axes[-1])
    depth = Tiles.of(axes[-1:], min(axes[-1].size or _STAGED_DEPTH, _STAGED_DEPTH), "ko")
    sums = tile("sums", (count, height), dtype)
    staged = tile("vectors", (count, round_up(depth.size, _PADDING) + _PADDING), dtype)
    k, b, step = build.var("k"), build.var("b"), build.var("rows")
    inner = batch.at(0) | (depth.at(k) if stages else {axes[-1].var: k})
    # They are far apart, so that each is followed by the next in memory.
    rows = [build.call("add", step, row * (height // at_once)) for row in range(at_once)]

    def vector(number: Expr) -> Expr:
        return substitute(build.cast(product.left, dtype), inner | vectors.at(number))

    def registers(numbers: list[Expr]) -> Body:
        matrix = build.cast(product.right, dtype)
        ws = [_bound(f"w{r}", substitute(matrix, inner | columns.nearest(row))) for r, row in enumerate(rows)]
        start: Body = ()
        terms: Body = tuple(ws)
        finish: Body = ()
        for n, number in enumerate(numbers):
            x = _bound(f"x{n}", element(staged, number, k) if stages else vector(number))
            terms += (x,)
            for r, w in enumerate(ws):
                total, declaration = variable(f"sum{n}_{r}", product.fold.neutral)
                start += declaration
                terms += (update(total, "add", build.call("mul", x.var, w.var)),)
                finish += (update(element(sums, number, rows[r]), "add", total),)
        return (*start, *loop(k, depth.length if stages else axes[-1].extent, terms), *finish)

    body = loop(
        step, height // at_once, when([columns.holds(rows[0])], _in_groups(vectors, count, group, registers))
    )
    if stages:
        fill = loop(
            b, _at_most(vectors, count), loop(k, depth.length, (store(element(staged, b, k), vector(b)),))
        )
        body = (Allocate(staged), *loop(depth.counter, depth.count, fresh_copy(fill) + body))
    values = {
        "block_rows": height,
        "rows_at_once": at_once,
        "vectors_at_once": group,
        "stages_vector": stages,
    }
    return _kernel(
        product, count, partial(element, sums), loops(axes[:-1], body), columns, batch, values, machine
    )


def scaled_rows(product: Contraction, most_vectors: int, machine: Machine) -> Choice:
    """The matrix runs along the columns. A few of its rows are scaled and added to a strip of sums."""
    vectors, dtype, axes = Space(product.rows), product.dtype, product.depth
    count = vectors.size or most_vectors
    *outer, last = in_memory_order(product.columns, main_access(product.right, product.columns))
    width = _STRIP_BYTES // dtype.bytes
    width = min(width, last.size or width)
    columns, batch = Tiles.of([last], width, "bx"), Tiles.of((*product.batch, *outer), 1, "bz")
    wide, lanes, piece = _REGISTERS_IN_A_ROW, machine.lanes(dtype), build.var("jo")
    in_registers = (machine.cpu.vector_registers - 4) // wide
    at_once = _ROWS_FOR_ONE_VECTOR if count == 1 else min(in_registers, _MOST_ROWS_AT_ONCE)
    sums = tile("sums", (-(-width // (lanes * wide)), count, wide, lanes), dtype)
    staged = tile("vectors", (count, at_once), dtype)
    b, j, r, step, rest = (build.var(name) for name in ("b", "j", "r", "ko", "k"))

    def strip(first: Expr, size: int, apart: Expr | int) -> Body:
        """Every vector uses the matrix while it is in registers, so memory is read at an even pace."""

        def at(offset: Expr | int) -> Point:
            return batch.at(0) | {axes[-1].var: scaled(index(offset), apart, first)}

        matrix, vector = build.cast(product.right, dtype), build.cast(product.left, dtype)
        fill = store(element(staged, b, r), substitute(vector, at(r) | vectors.at(b)))
        places = [scaled(piece, lanes * wide, build.call("add", j, lanes * each)) for each in range(wide)]
        ws: Body = ()
        updates: Body = ()
        for n, place in enumerate(places):
            total: Expr = element(sums, piece, b, n, j)
            for row in range(size):
                ws += (w := _bound(f"w{row}_{n}", substitute(matrix, at(row) | columns.at(place))),)
                total = build.call("add", total, build.call("mul", element(staged, b, row), w.var))
            updates += (store(element(sums, piece, b, n, j), total),)
        pieces = loop(j, lanes, (*ws, *loop(b, _at_most(vectors, count), updates)))
        whole = build.call("floordiv", columns.length, lanes * wide)
        is_ragged = build.call("lt", scaled(whole, lanes * wide), columns.length)
        return (
            *fresh_copy(loop(b, _at_most(vectors, count), loop(r, size, (fill,)))),
            *fresh_copy(loop(piece, whole, pieces)),
            *fresh_copy(when([is_ragged], substitute(pieces, {piece: whole}))),
        )

    steps = build.call("floordiv", axes[-1].extent, at_once)
    # Short rows are taken from far apart, so that each is followed by the next in memory.
    is_short = width * dtype.bytes < _LONG_ROW_BYTES
    first, apart = (step, steps) if is_short else (scaled(step, at_once), 1)
    body = (
        Allocate(staged),
        *loop(step, steps, strip(first, at_once, apart)),
        For(rest, scaled(steps, at_once), axes[-1].extent, strip(rest, 1, 1)),
    )
    values = {"block_columns": width, "rows_at_once": at_once, "stages_vector": True}

    def result(number: Expr, column: Expr) -> BufferLoad:
        register, lane = (build.call(op, column, lanes) for op in ("floordiv", "floormod"))
        whole, part = (build.call(op, register, wide) for op in ("floordiv", "floormod"))
        return element(sums, whole, number, part, lane)

    return _kernel(product, count, result, loops(axes[:-1], body), columns, batch, values, machine)


def _bound(name: str, value: Expr) -> Bind:
    return Bind(build.var(name, value.dtype), value)


def _group_size(count: int, most: int) -> int:
    return -(-count // -(-count // most))


def _at_most(vectors: Space, count: int) -> Expr:
    """Their number, in a form that shows it to fit the tiles."""
    return build.call("min", vectors.extent, count)


def _in_groups(vectors: Space, count: int, size: int, make: Callable[[list[Expr]], Body]) -> Body:
    """`make(numbers)` for each group of vectors. What a run-time number leaves over goes one at a time."""
    group, rest, total = build.var("group"), build.var("rest"), _at_most(vectors, count)
    groups = build.call("floordiv", total, size)
    body = loop(group, groups, fresh_copy(make([scaled(group, size, each) for each in range(size)])))
    if vectors.size is None:
        return body + (For(rest, scaled(groups, size), total, fresh_copy(make([rest]))),) * (size > 1)
    left = [index(number) for number in range(count - count % size, count)]
    return body + (fresh_copy(make(left)) if left else ())


def _kernel(
    product: Contraction,
    count: int,
    result: Callable[[Expr, Expr], BufferLoad],
    body: Body,
    columns: Tiles,
    batch: Tiles,
    values: dict[str, int],
    machine: Machine,
) -> Choice:
    vectors, i, j = Space(product.rows), build.var("i"), build.var("j")
    point = batch.at(0) | vectors.at(i) | columns.at(j) | {product.fold.var: result(i, j)}
    sums = result(i, j).buffer
    clear = Fill(build.whole(sums), product.fold.neutral)
    epilogue = loop(i, _at_most(vectors, count), loop(j, columns.length, at_point(product.work, point)))
    return Choice(
        "gemv",
        values,
        (
            launch(
                [columns, batch], (Allocate(sums), clear, *substitute(body, batch.at(0)), *epilogue), machine
            ),
        ),
    )
