"""A contraction with few rows or none: `left` is the vectors, and `right`, the matrix, is read once."""

from __future__ import annotations

from tilery.schedules.contraction import Contraction
from tilery.schedules.kernels import gemv_cpu, gemv_gpu
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import Choice, fastest_axis

MOST_VECTORS = 16


def gemv_kernel(product: Contraction, machine: Machine) -> Choice:
    """It takes at most `MOST_VECTORS` rows."""
    runs_along_depth = fastest_axis(product.right, product.columns + product.fold.axes) not in product.columns
    if machine.is_gpu:
        return gemv_gpu.kernel(product, runs_along_depth, machine)
    kernel = gemv_cpu.dot_products if runs_along_depth else gemv_cpu.scaled_rows
    return kernel(product, MOST_VECTORS, machine)
