"""Gemv on a GPU. Neighbouring threads read neighbouring elements of the matrix, and keep partial sums."""

from __future__ import annotations

from typing import NamedTuple

from tilery.ir import (
    Allocate,
    Bind,
    Body,
    BufferLoad,
    Call,
    Const,
    Expr,
    Fill,
    Node,
    Reduce,
    Scope,
    Var,
    build,
)
from tilery.ir.traversal import free_vars, rewrite, substitute, walk
from tilery.schedules.contraction import Contraction
from tilery.schedules.machine import WIDEST_LOAD_BYTES, Machine
from tilery.schedules.tiling import (
    Choice,
    Point,
    Space,
    Tiles,
    at_point,
    element,
    in_memory_order,
    launch,
    loop,
    main_access,
    parallel,
    power_of_two,
    round_up,
    scaled,
    store,
    tile,
    update,
    when,
)

_VECTORS_AT_ONCE = 4
_MOST_PARTIAL_SUMS = 64  # for each thread
# A block reads at least this many times as much of the matrix as of a vector.
_REUSE = 16
_MOST_COLUMNS = 128
_SMALLEST_GROUP = 16


class _Sizes(NamedTuple):
    columns: int  # of a block
    across: int  # of those, at once
    deep: int
    threads: int


def kernel(product: Contraction, runs_along_depth: bool, machine: Machine) -> Choice:
    dtype, matrix = product.dtype, product.right
    access = main_access(matrix, product.columns + product.fold.axes)
    depth_space, column_space = (
        Space(in_memory_order(each, access)) for each in (product.fold.axes, product.columns)
    )
    count = min(Space(product.rows).size or _VECTORS_AT_ONCE, _VECTORS_AT_ONCE)
    wide = WIDEST_LOAD_BYTES // (access.buffer.dtype if access else dtype).bytes
    spare = machine.shared_bytes - machine.reduction_bytes(machine.threads, dtype, wide)
    vector_bytes = round_up(count * depth_space.estimate * product.left.dtype.bytes, WIDEST_LOAD_BYTES)
    stages = depth_space.size is not None and vector_bytes <= spare
    reused = _REUSE * product.left.dtype.bytes * wide // WIDEST_LOAD_BYTES * _packing(access and access.node)
    sizes = _sizes(column_space, depth_space, runs_along_depth, stages, count, wide, reused, machine)

    while machine.reduction_bytes(sizes.threads, dtype) > machine.shared_bytes and sizes.threads > 1:
        sizes = sizes._replace(threads=sizes.threads // 2, deep=max(sizes.deep // 2, 1))

    columns, batch = Tiles(column_space, sizes.columns, build.var("bx")), Tiles.of(product.batch, 1, "bz")
    vectors, depth = Tiles.of(product.rows, count, "by"), Tiles(depth_space, sizes.deep, build.var("ko"))
    j, k, b, step = build.var("j"), build.var("k"), build.var("b"), build.var("rows")
    column = scaled(step, sizes.across, j)
    order = {j: sizes.across, k: sizes.deep} if runs_along_depth else {k: sizes.deep, j: sizes.across}

    before: Body = ()
    if stages:
        staged = tile("vectors", (count, depth_space.estimate), product.left.dtype)
        value = substitute(product.left, batch.at(0) | vectors.at(b) | depth_space.at(k))
        fill = parallel({b: count, k: depth_space.estimate}, (store(element(staged, b, k), value),))
        scales, matrix = _staged_scales(
            matrix, columns, column, depth_space, batch.at(0), spare - vector_bytes
        )
        before = (Allocate(staged), *fill, *scales)

    def vector(number: int) -> Expr:
        if stages:
            return element(staged, number, scaled(depth.counter, sizes.deep, k))
        return substitute(product.left, batch.at(0) | vectors.at(number) | depth.at(k))

    suffixes = [""] if count == 1 else [f"_{number}" for number in range(count)]
    partials = [tile(f"partial{each}", list(order.values()), dtype, Scope.FRAGMENT) for each in suffixes]
    sums = [tile(f"sums{each}", (sizes.across,), dtype, Scope.FRAGMENT) for each in suffixes]
    w = build.var("w", dtype)
    terms: Body = (
        Bind(w, substitute(build.cast(matrix, dtype), batch.at(0) | columns.at(column) | depth.at(k))),
    )
    finish: Body = ()
    for number, (partial, total) in enumerate(zip(partials, sums, strict=True)):
        term = build.call("mul", build.cast(vector(number), dtype), w)
        terms += (update(element(partial, *order), "add", term),)
        point = batch.at(0) | vectors.at(number) | columns.at(column) | {product.fold.var: element(total, j)}
        epilogue = when([vectors.holds(number), columns.holds(column)], at_point(product.work, point))
        finish += (
            Reduce("add", build.whole(partial), build.whole(total), list(order).index(k)),
            *parallel({j: sizes.across}, epilogue),
        )
    rows = (
        *(Fill(build.whole(partial), product.fold.neutral) for partial in partials),
        *loop(depth.counter, depth.count, parallel(order, when([depth.holds(k)], terms))),
        *finish,
    )
    body = (*before, *map(Allocate, partials + sums), *loop(step, sizes.columns // sizes.across, rows))
    values = {
        "block_rows" if runs_along_depth else "block_columns": sizes.columns,
        "block_k": sizes.deep,
        "vectors_at_once": count,
        "stages_vector": stages,
        "threads": sizes.threads,
    }
    # Blocks that read the same part of the matrix run together, so that the cache serves all but the first.
    return Choice("gemv", values, (launch([vectors, columns, batch], body, machine, sizes.threads),))


def _sizes(
    column_space: Space,
    depth_space: Space,
    runs_along_depth: bool,
    stages: bool,
    count: int,
    wide: int,
    reused: int,
    machine: Machine,
) -> _Sizes:
    """`wide` elements of the matrix fill a load, and `reused` columns repay the reading of a vector."""
    most_columns, most_deep = power_of_two(column_space.estimate), power_of_two(depth_space.estimate)
    each = _MOST_PARTIAL_SUMS // power_of_two(count)
    threads, wide, columns = machine.threads, min(wide, each // 2), min(reused, _MOST_COLUMNS, most_columns)
    if not runs_along_depth:
        columns = max(columns, min(machine.warp * (1 if stages else wide), most_columns))
        return _Sizes(columns, columns, max(threads * wide // columns, 1), threads)
    if stages:
        deep = min(machine.warp * wide, most_deep)
        across = max(threads * wide // deep, 1)
        return _Sizes(max(columns, across), across, deep, threads)
    # One warp, whose threads each use their elements of the vectors for all of its columns.
    wide = min(wide, 4)
    columns = min(each // wide, most_columns)
    return _Sizes(columns, columns, min(machine.warp * wide, most_deep), machine.warp)


def _divisors(node: Node) -> list[tuple[Var, int]]:
    return [
        (part.args[0], int(part.args[1].value))
        for part in walk(node)
        if isinstance(part, Call) and part.op == "floordiv"
        if isinstance(part.args[0], Var) and isinstance(part.args[1], Const) and part.args[1].value > 0
    ]


def _packing(load: Node | None) -> int:
    """How many elements of the matrix share one of `load`."""
    return power_of_two(max((divisor for _, divisor in _divisors(load)), default=1)) if load else 1


def _staged_scales(
    matrix: Expr, columns: Tiles, column: Expr, depth: Space, fixed: Point, spare_bytes: int
) -> tuple[Body, Expr]:
    """Copy to shared memory what `matrix` reads once for each group along the depth, while it fits."""
    body: Body = ()
    counter, j, group = depth.axes[-1].var, build.var("j"), build.var("group")
    loads = [node for node in walk(matrix) if isinstance(node, BufferLoad)] if len(depth.axes) == 1 else []
    for load in dict.fromkeys(loads):
        size = max((divisor for var, divisor in _divisors(load) if var is counter), default=0)
        if size < _SMALLEST_GROUP:
            continue
        quotient = build.call("floordiv", counter, size)
        by_group = _replaced(load, quotient, group)
        extents = {j: columns.size, group: -(-depth.estimate // size)}
        size_bytes = round_up(extents[j] * extents[group] * load.dtype.bytes, WIDEST_LOAD_BYTES)
        if counter in free_vars(by_group) or size_bytes > spare_bytes:
            continue
        spare_bytes -= size_bytes
        if counter not in free_vars(load.indices[-1]):
            extents = dict(reversed(extents.items()))
        cell = element(tile(f"{load.buffer.name}_tile", list(extents.values()), load.dtype), *extents)
        body += (
            Allocate(cell.buffer),
            *parallel(extents, (store(cell, substitute(by_group, fixed | columns.at(j))),)),
        )
        matrix = _replaced(matrix, load, substitute(cell, {j: column, group: quotient}))
    return body, matrix


def _replaced(value: Expr, old: Expr, new: Expr) -> Expr:
    return rewrite(value, lambda node: new if node == old else node)
