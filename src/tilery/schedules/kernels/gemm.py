"""A contraction as a pipelined loop of `T.gemm`."""

from __future__ import annotations

from functools import partial

from tilery.arith import Analyzer, Linear
from tilery.dtypes import DType
from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    BufferLoad,
    Copy,
    Expr,
    Fill,
    For,
    Gemm,
    LoopKind,
    Region,
    Scope,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.traversal import substitute
from tilery.schedules.contraction import Contraction
from tilery.schedules.cpu_gemm_sizes import strip_tiles
from tilery.schedules.gemm_sizes import GemmSizes, gemm_sizes
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import ZERO, Axes, uses
from tilery.schedules.tiling import (
    Choice,
    Point,
    Space,
    Tiles,
    at_point,
    element,
    fastest_axis,
    index,
    launch,
    loops,
    main_access,
    parallel,
    store,
    tile,
    when,
)

# A last axis this long is tiled alone, since its tiles are then plain copies.
_LONG_AXIS = 48


def gemm_kernel(product: Contraction, machine: Machine) -> Choice:
    (outer_rows, m_axes), (outer_columns, n_axes) = _tiled(product.rows), _tiled(product.columns)
    outer_depth, k_axes = _tiled(product.depth, keeps_dynamic=True)
    dtype = _operand_type(product)
    extents = Space(m_axes).size, Space(n_axes).size, Space(k_axes).size
    batch = Tiles.of(product.batch + outer_rows + outer_columns, 1, "bz")
    sizes = gemm_sizes(extents, batch.space.estimate, dtype, product.dtype, machine)
    if not machine.is_gpu and not outer_depth:
        strips = GemmSizes(*strip_tiles(*extents, batch.space.estimate, product.dtype, machine.cpu), 2)
        sizes = strips if _merges(product, (m_axes, n_axes, k_axes), strips) else sizes
    rows, columns = Tiles.of(m_axes, sizes.block_m, "by"), Tiles.of(n_axes, sizes.block_n, "bx")
    depth = Tiles.of(k_axes, sizes.block_k, "ko")

    a, a_is_deep, fill_a = _operand(product.left, "left", rows, depth, batch.at(0), dtype)
    b, b_is_deep, fill_b = _operand(product.right, "right", columns, depth, batch.at(0), dtype)
    sums = tile("sums", (sizes.block_m, sizes.block_n), product.dtype, Scope.FRAGMENT)
    gemm = Gemm(build.whole(a), build.whole(b), build.whole(sums), not a_is_deep, b_is_deep, build.FALSE)
    steps = For(depth.counter, ZERO, depth.count, (*fill_a, *fill_b, gemm), LoopKind.PIPELINED, sizes.stages)
    i, j = build.var("i"), build.var("j")
    point = batch.at(0) | rows.at(i) | columns.at(j) | {product.fold.var: element(sums, i, j)}
    epilogue = when([rows.holds(i), columns.holds(j)], at_point(product.work, point))
    body = (
        *(Allocate(each) for each in (a, b, sums)),
        Fill(build.whole(sums), product.fold.neutral),
        *loops(outer_depth, (steps,)),
        *parallel({i: sizes.block_m, j: sizes.block_n}, epilogue),
    )
    values = sizes._asdict() | {"threads": machine.threads}
    return Choice("matmul", values, (launch([columns, rows, batch], body, machine),))


def _merges(product: Contraction, axes: tuple[Axes, Axes, Axes], sizes: GemmSizes) -> bool:
    """Whether the CPU back end will merge such blocks, which needs plain copies of the rows of `left`."""
    rows, columns, depth = (Tiles.of(each, size, "tile") for each, size in zip(axes, sizes, strict=False))
    orders = (columns, depth), (depth, columns)
    return (
        min(sizes[:3]) > 1
        and product.dtype.bits >= 32
        and _as_region(product.left, (rows, depth), depth) is not None
        and (bool(depth.space.size) or any(_as_region(product.right, order, depth) for order in orders))
    )


def _tiled(axes: Axes, *, keeps_dynamic: bool = False) -> tuple[Axes, Axes]:
    """The axes that are taken one position at a time, and those that are tiled together."""
    for cut in reversed(range(len(axes))):
        size = Space(axes[cut:]).size
        if keeps_dynamic if size is None else size >= _LONG_AXIS:
            return axes[:cut], axes[cut:]
    return (), axes


def _operand_type(product: Contraction) -> DType:
    dtype = product.left.dtype
    is_native = (dtype.kind, product.dtype) in (("float", "float32"), ("int", "int32"))
    return dtype if dtype == product.right.dtype and is_native and dtype.bits <= 32 else product.dtype


def _operand(
    value: Expr, side: str, across: Tiles, depth: Tiles, fixed: Point, dtype: DType
) -> tuple[Buffer, bool, Body]:
    """Its tile, whether the depth is the tile's last axis, and the statements that fill it."""
    axes = across.space.axes + depth.space.axes
    access = main_access(value, axes)
    is_deep = fastest_axis(value, axes) not in across.space.axes
    order = (across, depth) if is_deep else (depth, across)
    buffer = tile(f"{access.buffer.name if access else side}_tile", [each.size for each in order], dtype)
    if region := _as_region(value, order, depth):
        return buffer, is_deep, (Copy(substitute(region, fixed), build.whole(buffer)),)
    i, k = build.var("i"), build.var("k")
    value = substitute(build.cast(value, dtype), fixed | across.at(i) | depth.at(k))
    counters = (i, k) if is_deep else (k, i)
    fill = store(element(buffer, *counters), build.select(depth.holds(k), value, build.const(0, dtype)))
    return (
        buffer,
        is_deep,
        parallel({var: each.size for var, each in zip(counters, order, strict=True)}, (fill,)),
    )


def _as_region(value: Expr, order: tuple[Tiles, Tiles], depth: Tiles) -> Region | None:
    """The box that a tile of `value` is, if that has zeros past the end of the depth."""
    if not isinstance(value, BufferLoad) or memory_read(value.indices):
        return None
    extents: list[Expr] = [index(1)] * len(value.indices)
    places = []
    for tiles in order:
        axes = tiles.space.axes
        holders = [at for at, each in enumerate(value.indices) if uses(each, axes)]
        if len(axes) != 1 or len(holders) != 1 or tiles.size == 1:
            return None
        (axis,), (at,) = axes, holders
        moving, rest = Analyzer().linear(value.indices[at]).partition(partial(uses, axes=axes))
        is_padded = rest == Linear() and value.buffer.shape[at] == axis.extent
        if moving.terms != {axis.var: 1} or not (
            tiles is not depth or is_padded or tiles.holds(0) == build.TRUE
        ):
            return None
        extents[at] = index(tiles.size)
        places.append(at)
    starts = substitute(value.indices, order[0].at(0) | order[1].at(0))
    return Region(value.buffer, starts, tuple(extents)) if places[0] < places[1] else None
