"""A contraction as a pipelined loop of `T.gemm`."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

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
    power_of_two,
    round_up,
    store,
    tile,
    when,
)
from tilery.settings import usable_cores

# A last axis this long is tiled alone, since its tiles are then plain copies.
_LONG_AXIS = 48
_CPU_TILES = ((384, 512), (192, 512), (132, 512), (132, 256), (132, 128), (66, 128))
_DYNAMIC_CPU_EDGE = 256
_BLOCKS_PER_CORE = 4
# What lowering may add to each tile, to align it.
_ALIGNMENT_BYTES = 128


class _Sizes(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int


def gemm_kernel(product: Contraction, machine: Machine) -> Choice:
    (outer_rows, m_axes), (outer_columns, n_axes) = _tiled(product.rows), _tiled(product.columns)
    outer_depth, k_axes = _tiled(product.depth, keeps_dynamic=True)
    dtype = _operand_type(product)
    spaces = Space(m_axes), Space(n_axes), Space(k_axes)
    batch = Tiles.of(product.batch + outer_rows + outer_columns, 1, "bz")
    if machine.is_gpu:
        sizes = _gpu_sizes(spaces, dtype, machine)
    else:
        sizes = _cpu_sizes(spaces, batch.space.estimate, product.dtype, machine)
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


def _even(extent: int | None, most: int, step: int) -> int:
    """The size of the fewest tiles that cover `extent`, with little to spare."""
    if extent is None:
        return most
    return max(min(round_up(-(-extent // max(-(-extent // most), 1)), step), extent), 1)


def _cpu_sizes(spaces: tuple[Space, Space, Space], batch: int, dtype: DType, machine: Machine) -> _Sizes:
    m, n, k = spaces
    panel = machine.cpu.vector_registers // 8 * machine.lanes(dtype)
    # Larger tiles copy their operands less often, until a tile of each no longer fits in the cache.
    most_k = machine.cache_bytes // (sum(_CPU_TILES[0]) * max(dtype.bytes, 4)) // 64 * 64
    for most_m, most_n in _CPU_TILES:
        most_m, most_n = (
            _DYNAMIC_CPU_EDGE if each.size is None else most for each, most in ((m, most_m), (n, most_n))
        )
        if batch * -(-m.estimate // most_m) * -(-n.estimate // most_n) >= _BLOCKS_PER_CORE * usable_cores():
            break
    return _Sizes(_even(m.size, most_m, 6), _even(n.size, most_n, panel), _even(k.size, most_k, 8), 2)


def _gpu_sizes(spaces: tuple[Space, Space, Space], dtype: DType, machine: Machine) -> _Sizes:
    has_matrix_unit = machine.target.kind.startswith("cuda") and dtype.bits < 32
    # Each thread keeps 128 sums for a matrix unit, and 32 otherwise.
    edge = power_of_two(int(((128 if has_matrix_unit else 32) * machine.threads) ** 0.5))
    most = (edge, edge, max(64 // dtype.bytes, 8))
    least = (16, 16, max(32 // dtype.bytes, 8))
    m, n, k = (
        min(high, max(low, power_of_two(space.estimate)))
        for space, low, high in zip(spaces, least, most, strict=True)
    )
    stages = 3 if machine.target.kind.startswith("cuda") else 1
    while (
        stages * ((m + n) * k * dtype.bytes + 2 * _ALIGNMENT_BYTES) > machine.shared_bytes and m * n * k > 1
    ):
        if stages > 2 or (stages > 1 and max(m, n) <= 64):
            stages -= 1
        elif k > 1 and (k > max(m, n) or (k > least[2] and max(m, n) <= 64)):
            k //= 2
        else:
            m, n = (m // 2, n) if m >= n else (m, n // 2)
    return _Sizes(m, n, k, stages)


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
