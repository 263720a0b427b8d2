"""The tiles of a matrix product, from a CPU's caches and registers or a GPU's limits."""

from __future__ import annotations

from typing import NamedTuple

from tilery.dtypes import DType
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import power_of_two, round_up
from tilery.settings import usable_cores

Extents = tuple[int | None, int | None, int | None]  # M, N and K; None where only the call tells

_CPU_HEIGHTS = (516, 384, 264, 132, 66)
_CPU_WIDTHS = (512, 384, 256, 192, 128, 64)
_DYNAMIC_CPU_HEIGHT, _DYNAMIC_CPU_WIDTH = 264, 256
# Copying an element of an operand takes about as long as this many products that use it.
_COPY_COST = 14
# Cores run at uneven speeds, so some wait for about this much of a block at the end.
_IDLE_BLOCKS = 0.1
# What lowering may add to each tile, to align it.
_ALIGNMENT_BYTES = 128


class GemmSizes(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    stages: int


def gemm_sizes(extents: Extents, batch: int, operands: DType, sums: DType, machine: Machine) -> GemmSizes:
    if machine.is_gpu:
        return _gpu_sizes(extents, operands, machine)
    return _cpu_sizes(extents, batch, sums, machine)


def _even(extent: int | None, most: int, step: int) -> int:
    """The size of the fewest tiles that cover `extent`, with little to spare."""
    if extent is None:
        return most
    return max(min(round_up(-(-extent // max(-(-extent // most), 1)), step), extent), 1)


def _cpu_sizes(extents: Extents, batch: int, dtype: DType, machine: Machine) -> GemmSizes:
    """Larger tiles copy their operands less often, and smaller ones share the cores more evenly."""
    m, n, k = extents
    panel = machine.cpu.vector_registers // 8 * machine.lanes(dtype)
    heights = [_DYNAMIC_CPU_HEIGHT] if m is None else [_even(m, most, 6) for most in _CPU_HEIGHTS]
    widths = [_DYNAMIC_CPU_WIDTH] if n is None else [_even(n, most, panel) for most in _CPU_WIDTHS]

    def time(tile: tuple[int, int]) -> float:
        height, width = tile
        blocks = batch * -(-(m or 1) // height) * -(-(n or 1) // width)
        rounds = -(-blocks // usable_cores()) + _IDLE_BLOCKS
        return rounds * (height * width + _COPY_COST * (height + width))

    # A tile of each operand fits in the cache.
    most_k = machine.cache_bytes // (2 * _CPU_WIDTHS[0] * max(dtype.bytes, 4))
    height, width = min(((height, width) for height in heights for width in widths), key=time)
    return GemmSizes(height, width, _even(k, most_k, 8), 2)


def _gpu_sizes(extents: Extents, dtype: DType, machine: Machine) -> GemmSizes:
    has_matrix_unit = machine.target.kind.startswith("cuda") and dtype.bits < 32
    # Each thread keeps 128 sums for a matrix unit, and 32 otherwise.
    edge = power_of_two(int(((128 if has_matrix_unit else 32) * machine.threads) ** 0.5))
    most = (edge, edge, max(64 // dtype.bytes, 8))
    least = (16, 16, max(32 // dtype.bytes, 8))
    m, n, k = (
        min(high, max(low, power_of_two(extent or high)))
        for extent, low, high in zip(extents, least, most, strict=True)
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
    return GemmSizes(m, n, k, stages)
