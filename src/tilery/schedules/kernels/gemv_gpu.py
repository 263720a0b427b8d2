"""Gemv on a GPU. Neighbouring threads read neighbouring elements of the matrix, and keep partial sums."""

from __future__ import annotations

from tilery.ir import Allocate, Bind, Body, Expr, Fill, Reduce, Scope, build
from tilery.ir.traversal import substitute
from tilery.schedules.contraction import Contraction
from tilery.schedules.kernels.scratch import reduction_bytes
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import (
    Choice,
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
    scaled,
    store,
    tile,
    update,
    when,
)

_VECTORS_AT_ONCE = 4
_WIDEST_LOAD_BYTES = 16
_MOST_PARTIAL_SUMS = 32  # for each thread
# A block reads this much more of the matrix than of the vectors.
_REUSE = 16
_MOST_ROWS = 128


def kernel(product: Contraction, runs_along_depth: bool, machine: Machine) -> Choice:
    dtype, threads = product.dtype, machine.threads
    matrix = main_access(product.right, product.columns + product.fold.axes)
    depth_space = Space(in_memory_order(product.fold.axes, matrix))
    column_space = Space(in_memory_order(product.columns, matrix))
    count = min(Space(product.rows).size or _VECTORS_AT_ONCE, _VECTORS_AT_ONCE)
    matrix_bytes = matrix.buffer.dtype.bytes if matrix else dtype.bytes
    wide = max(min(_WIDEST_LOAD_BYTES // matrix_bytes, power_of_two(_MOST_PARTIAL_SUMS // count + 1) // 2), 1)
    reused = min(power_of_two(_REUSE * product.left.dtype.bytes // matrix_bytes), _MOST_ROWS)

    vector_bytes = count * depth_space.estimate * product.left.dtype.bytes
    spare = machine.shared_bytes - reduction_bytes(threads * wide, dtype)
    stages = depth_space.size is not None and vector_bytes + 16 <= spare
    if not runs_along_depth:
        across = min(machine.warp * (1 if stages else wide), power_of_two(column_space.estimate))
        across = height = max(across, min(reused, power_of_two(column_space.estimate)))
        deep = max(threads * wide // across, 1)
    elif stages:
        deep = min(machine.warp * wide, power_of_two(depth_space.estimate))
        across = max(threads * wide // deep, 1)
        height = max(min(reused, power_of_two(column_space.estimate)), across)
    else:  # Each thread uses its elements of the vectors for all the rows.
        across = height = min(
            power_of_two(_MOST_PARTIAL_SUMS // 2 // count), power_of_two(column_space.estimate)
        )
        deep = min(threads * min(wide, 2), power_of_two(depth_space.estimate))

    columns, batch = Tiles(column_space, height, build.var("bx")), Tiles.of(product.batch, 1, "bz")
    vectors, depth = Tiles.of(product.rows, count, "by"), Tiles(depth_space, deep, build.var("ko"))
    j, k, b, step = build.var("j"), build.var("k"), build.var("b"), build.var("rows")
    column = scaled(step, across, j)
    order = {j: across, k: deep} if runs_along_depth else {k: deep, j: across}

    before: Body = ()
    if stages:
        staged = tile("vectors", (count, depth_space.estimate), product.left.dtype)
        value = substitute(product.left, batch.at(0) | vectors.at(b) | depth_space.at(k))
        before = (
            Allocate(staged),
            *parallel({b: count, k: depth_space.estimate}, (store(element(staged, b, k), value),)),
        )

    def vector(number: int) -> Expr:
        if stages:
            return element(staged, number, scaled(depth.counter, deep, k))
        return substitute(product.left, batch.at(0) | vectors.at(number) | depth.at(k))

    suffixes = [""] if count == 1 else [f"_{number}" for number in range(count)]
    partials = [tile(f"partial{each}", list(order.values()), dtype, Scope.FRAGMENT) for each in suffixes]
    sums = [tile(f"sums{each}", (across,), dtype, Scope.FRAGMENT) for each in suffixes]
    w = build.var("w", dtype)
    terms: Body = (
        Bind(w, substitute(build.cast(product.right, dtype), batch.at(0) | columns.at(column) | depth.at(k))),
    )
    finish: Body = ()
    for number, (partial, total) in enumerate(zip(partials, sums, strict=True)):
        terms += (
            update(element(partial, *order), "add", build.call("mul", build.cast(vector(number), dtype), w)),
        )
        point = batch.at(0) | vectors.at(number) | columns.at(column) | {product.fold.var: element(total, j)}
        epilogue = when([vectors.holds(number), columns.holds(column)], at_point(product.work, point))
        finish += (
            Reduce("add", build.whole(partial), build.whole(total), list(order).index(k)),
            *parallel({j: across}, epilogue),
        )
    rows = (
        *(Fill(build.whole(partial), product.fold.neutral) for partial in partials),
        *loop(depth.counter, depth.count, parallel(order, when([depth.holds(k)], terms))),
        *finish,
    )
    body = (*before, *(Allocate(each) for each in partials + sums), *loop(step, height // across, rows))
    values = {
        "block_rows" if runs_along_depth else "block_columns": height,
        "block_k": deep,
        "vectors_at_once": count,
        "stages_vector": stages,
        "threads": threads,
    }
    # Blocks that read the same part of the matrix run together, so that the cache serves all but the first.
    return Choice("gemv", values, (launch([vectors, columns, batch], body, machine),))
