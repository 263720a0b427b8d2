"""Gemv on a CPU. Memory is fastest as a few long streams, so both forms take several whole rows at once."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from tilery.ir import Allocate, Bind, Body, Buffer, BufferLoad, Expr, Fill, For, build
from tilery.ir.traversal import fresh_copy, substitute
from tilery.schedules.contraction import Contraction
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import (
    Choice,
    Index,
    Space,
    Tiles,
    at_point,
    ceildiv,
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
)

_ROWS_AT_ONCE = 4
_BLOCK_ELEMENTS = 1 << 17
_STAGED_DEPTH = 4096
_STRIP_BYTES = 8192
_STEPS_AT_ONCE = 8


def dot_products(product: Contraction, most_vectors: int, machine: Machine) -> Choice:
    """The matrix runs along the depth. A few of its rows meet a few vectors, with all sums in registers."""
    vectors, dtype = Space(product.rows), product.dtype
    count = vectors.size or most_vectors
    axes = in_memory_order(product.fold.axes, main_access(product.right, product.fold.axes))
    group = _group_size(count, 4)
    at_once = min(_ROWS_AT_ONCE, max((machine.cpu.vector_registers - 1) // (group + 1), 1))
    wanted = max(_BLOCK_ELEMENTS // max(Space(axes).estimate, 1), 32 if count == 1 else 96)
    height = round_up(min(wanted, 512, Space(product.columns).estimate), at_once)
    columns, batch = Tiles.of(product.columns, height, "bx"), Tiles.of(product.batch, 1, "bz")
    is_plain = isinstance(product.left, BufferLoad) and product.left.dtype == dtype
    stages = not (is_plain and fastest_axis(product.left, product.rows + axes) == axes[-1])
    depth = Tiles.of(axes[-1:], min(axes[-1].size or _STAGED_DEPTH, _STAGED_DEPTH), "ko")
    sums = tile("sums", (round_up(count, group), height), dtype)
    staged = tile("vectors", (round_up(count, group), depth.size), dtype)
    k, b, step = build.var("k"), build.var("b"), build.var("rows")
    inner = batch.at(0) | (depth.at(k) if stages else {axes[-1].var: k})

    def vector(row: Index) -> Expr:
        return substitute(build.cast(product.left, dtype), inner | vectors.at(index(row)))

    def registers(first: Expr, size: int) -> Body:
        rows = [scaled(step, at_once, row) for row in range(at_once)]
        numbers = [build.call("add", first, each) for each in range(size)]
        matrix = build.cast(product.right, dtype)
        ws = [_bound(f"w{r}", substitute(matrix, inner | columns.at(row))) for r, row in enumerate(rows)]
        start, terms, finish = [], list[Body]([tuple(ws)]), []
        for n, number in enumerate(numbers):
            x = _bound(f"x{n}", element(staged, number, k) if stages else vector(number))
            terms.append((x,))
            for r, w in enumerate(ws):
                total, declaration = variable(f"sum{n}_{r}", product.fold.neutral)
                start += declaration
                terms.append((update(total, "add", build.call("mul", x.var, w.var)),))
                finish.append(update(element(sums, number, rows[r]), "add", total))
        return (*start, *loop(k, depth.length if stages else axes[-1].extent, sum(terms, ())), *finish)

    body = loop(step, ceildiv(columns.length, at_once), _in_groups(vectors, group, registers))
    if stages:
        whole_groups = vectors.size or build.call("mul", ceildiv(vectors.extent, group), group)
        fill = loop(b, whole_groups, loop(k, depth.length, (store(element(staged, b, k), vector(b)),)))
        body = (Allocate(staged), *loop(depth.counter, depth.count, fresh_copy(fill) + body))
    values = {
        "block_rows": height,
        "rows_at_once": at_once,
        "vectors_at_once": group,
        "stages_vector": stages,
    }
    return _kernel(product, sums, loops(axes[:-1], body), columns, batch, values, machine)


def scaled_rows(product: Contraction, most_vectors: int, machine: Machine) -> Choice:
    """The matrix runs along the columns. A few of its rows are scaled and added to a strip of sums."""
    vectors, dtype, axes = Space(product.rows), product.dtype, product.depth
    count = vectors.size or most_vectors
    *outer, last = in_memory_order(product.columns, main_access(product.right, product.columns))
    width = _STRIP_BYTES // dtype.bytes // (1 if count <= 4 else 2)
    width = min(width, last.size or width)
    columns, batch = Tiles.of([last], width, "bx"), Tiles.of((*product.batch, *outer), 1, "bz")
    group = _group_size(count, 4 if count <= 4 else 3)
    at_once = _STEPS_AT_ONCE if group == 1 else _STEPS_AT_ONCE // 2
    # Rows of a power of two in length would compete for the same places in the cache.
    sums = tile("sums", (round_up(count, group), width + 16), dtype)
    j, step, rest = build.var("j"), build.var("ko"), build.var("k")

    def strip(ks: list[Expr]) -> Body:
        def registers(first: Expr, size: int) -> Body:
            points = [batch.at(0) | {axes[-1].var: k} for k in ks]
            matrix, vector = build.cast(product.right, dtype), build.cast(product.left, dtype)
            ws = [_bound(f"w{r}", substitute(matrix, at | columns.at(j))) for r, at in enumerate(points)]
            binds, updates = [], []
            for n in range(size):
                number = build.call("add", first, n)
                xs = [
                    _bound(f"x{n}_{r}", substitute(vector, at | vectors.at(number)))
                    for r, at in enumerate(points)
                ]
                terms = [build.call("mul", x.var, w.var) for x, w in zip(xs, ws, strict=True)]
                cell = element(sums, number, j)
                binds += xs
                updates.append(store(cell, reduce(lambda a, b: build.call("add", a, b), terms, cell)))  # type: ignore[arg-type]
            return (*binds, *loop(j, columns.length, (*ws, *updates)))

        return _in_groups(vectors, group, registers)

    steps = build.call("floordiv", axes[-1].extent, at_once)
    body = (
        *loop(step, steps, strip([scaled(step, at_once, each) for each in range(at_once)])),
        For(rest, scaled(steps, at_once), axes[-1].extent, strip([rest])),
    )
    values = {
        "block_columns": width,
        "rows_at_once": at_once,
        "vectors_at_once": group,
        "stages_vector": False,
    }
    return _kernel(product, sums, loops(axes[:-1], body), columns, batch, values, machine)


def _bound(name: str, value: Expr) -> Bind:
    return Bind(build.var(name, value.dtype), value)


def _group_size(count: int, most: int) -> int:
    return -(-count // -(-count // most))


def _in_groups(vectors: Space, size: int, make: Callable[[Expr, int], Body]) -> Body:
    """`make(first, count)` for each group of vectors. The last of a run-time number may be partly unused."""
    group = build.var("group")
    if vectors.size is None:
        return loop(group, ceildiv(vectors.extent, size), fresh_copy(make(scaled(group, size), size)))
    whole, rest = divmod(vectors.size, size)
    body = loop(group, whole, fresh_copy(make(scaled(group, size), size)))
    return body + (fresh_copy(make(index(whole * size), rest)) if rest else ())


def _kernel(
    product: Contraction,
    sums: Buffer,
    body: Body,
    columns: Tiles,
    batch: Tiles,
    values: dict[str, int],
    machine: Machine,
) -> Choice:
    vectors, i, j = Space(product.rows), build.var("i"), build.var("j")
    point = batch.at(0) | vectors.at(i) | columns.at(j) | {product.fold.var: element(sums, i, j)}
    clear = Fill(build.whole(sums), product.fold.neutral)
    epilogue = loop(i, vectors.extent, loop(j, columns.length, at_point(product.work, point)))
    return Choice(
        "gemv", values, (launch([columns, batch], (Allocate(sums), clear, *body, *epilogue), machine),)
    )
