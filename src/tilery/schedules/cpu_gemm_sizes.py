"""The tiles of a matrix product on a CPU, from its caches, registers and cores."""

from __future__ import annotations

import functools
import itertools

from tilery.dtypes import DType
from tilery.schedules.tiling import round_up
from tilery.settings import usable_cores
from tilery.targets.cpu import CpuModel

# Of a micro-kernel, with 16 registers or with 32.
STRIP_ROWS = 6
_TALLEST = 528
# Of a tile of B that stays in the second-level cache while strips of A pass by.
_WIDEST_KEPT = 256
# Where whole tiles of both operands stay there.
_WIDEST, _DEEPEST = 512, 128
_TALLEST_DYNAMIC, _WIDEST_DYNAMIC = 264, 256
# An extent that only the call tells is taken to be each of these equally often.
_TYPICAL_EXTENTS = (128, 256, 512, 2048)
_USUAL_EXTENT = 512
# Copying an element of an operand takes about as long as this many products that use it.
_COPY_COST = 10
# Cores run at uneven speeds, so some wait for about this much of a block at the end.
_IDLE_BLOCKS = 0.1
_BUSY_SHARE = 0.85


def whole_tiles(
    m: int | None, n: int | None, k: int | None, batch: int, dtype: DType, cpu: CpuModel
) -> tuple[int, int, int]:
    """For a block that fills a tile of each operand at each step."""
    most = _TALLEST if m else _TALLEST_DYNAMIC, _WIDEST if n else _WIDEST_DYNAMIC
    height, width = _fastest(m, n, batch, (STRIP_ROWS, cpu.panel_lanes(dtype)), most)
    return height, width, _even(k, _DEEPEST * 4 // max(dtype.bytes, 4))


def strip_tiles(
    m: int | None, n: int | None, k: int | None, batch: int, dtype: DType, cpu: CpuModel
) -> tuple[int, int, int]:
    """For a block of one strip of rows, which the back end merges with those below it."""
    _, width = merged_tile(m, n, batch, STRIP_ROWS, cpu.panel_lanes(dtype))
    return min(STRIP_ROWS, m or STRIP_ROWS), width, _even(k, deepest_step(k, width, dtype, cpu))


def merged_tile(m: int | None, n: int | None, batch: int, height: int, width: int) -> tuple[int, int]:
    """What blocks of `height` by `width` should be merged to. A call may cut its rows into `fewest_cuts`."""
    return _fastest(m, n, batch, (height, width), (_TALLEST, _WIDEST_KEPT), is_elastic=m is None)


def panel_tile(n: int, width: int) -> tuple[int, int]:
    """For any number of rows, which pass panels of `width` columns in strips."""
    return _fastest(None, n, 1, (STRIP_ROWS, width), (_TALLEST, _WIDEST_KEPT))


@functools.cache
def fewest_cuts(blocks: int, cores: int) -> int:
    """Into how many parts to cut each of so many `blocks`, for the cores to be evenly busy."""
    return next(
        cuts for cuts in itertools.count(1) if blocks * cuts >= _BUSY_SHARE * round_up(blocks * cuts, cores)
    )


def deepest_step(k: int | None, width: int, dtype: DType, cpu: CpuModel) -> int:
    """B takes half the cache. Narrower tiles are no deeper, so that no sum depends on the number of cores."""
    depth = cpu.cache_bytes // (2 * max(width, _WIDEST_KEPT) * max(dtype.bytes, 4))
    # Where only the call tells, much of a deep tile might be padding, which is copied all the same.
    return min(depth, _DEEPEST) if k is None else depth


def _even(extent: int | None, most: int, step: int = 16) -> int:
    """The size of the fewest tiles that cover `extent`, with little to spare."""
    if extent is None:
        return most
    return max(min(round_up(-(-extent // max(-(-extent // most), 1)), step), extent), 1)


def _sizes(extent: int | None, unit: int, most: int) -> list[int]:
    """Those worth trying, from the largest: each cuts `extent`, or else a usual one, into equal tiles."""
    limits = range(max(most // unit, 1) * unit, 0, -unit)
    sizes = (_even(_USUAL_EXTENT if extent is None else extent, limit, unit) for limit in limits)
    return [*dict.fromkeys(round_up(size, unit) if extent is None else size for size in sizes)]


def _fastest(
    m: int | None,
    n: int | None,
    batch: int,
    units: tuple[int, int],
    most: tuple[int, int],
    *,
    is_elastic: bool = False,
) -> tuple[int, int]:
    """Larger tiles copy their operands less often, and smaller ones share the cores more evenly."""
    cores = usable_cores()
    likely = [_TYPICAL_EXTENTS if extent is None else (max(extent, 1),) for extent in (m, n)]
    heights, widths = map(_sizes, (m, n), units, most)

    def time_per_sum(tile: tuple[int, int], rows: int, columns: int) -> float:
        height, width = min(tile[0], rows), min(tile[1], columns)
        across = batch * -(-columns // width)
        if is_elastic:
            height = min(height, round_up(-(-rows // fewest_cuts(across, cores)), units[0]))
        blocks = across * -(-rows // height)
        rounds = -(-blocks // cores) + _IDLE_BLOCKS
        return rounds * (height * width + _COPY_COST * (height + width)) / (rows * columns)

    return min(
        itertools.product(heights, widths),
        key=lambda tile: sum(time_per_sum(tile, *shape) for shape in itertools.product(*likely)),
    )
