"""The tiles of a matrix product, from a CPU's caches and registers or a GPU's limits."""

from __future__ import annotations

from typing import NamedTuple

from tilery.dtypes import DType
from tilery.schedules.cpu_gemm_sizes import whole_tiles
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import power_of_two

Extents = tuple[int | None, int | None, int | None]  # M, N and K; None where only the call tells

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
    return GemmSizes(*whole_tiles(*extents, batch, sums, machine.cpu), 2)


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
