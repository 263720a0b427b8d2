"""A matrix times a vector, in either order. The matrix may be any expression, such as a dequantisation."""

from __future__ import annotations

from tilery.schedules.contraction import as_contraction
from tilery.schedules.kernels.gemv import gemv_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.tiling import Choice


def gemv(work: Fused, machine: Machine) -> Choice | None:
    product = as_contraction(work)
    return gemv_kernel(product, machine) if product and not product.rows else None
