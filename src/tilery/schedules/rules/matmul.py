"""Matrix products, batched or transposed in any way, with whatever elementwise work precedes and follows."""

from __future__ import annotations

from tilery.schedules.contraction import as_contraction
from tilery.schedules.kernels.gemm import gemm_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.rules.low_batch_gemv import low_batch_side
from tilery.schedules.tiling import Choice


def matmul(work: Fused, machine: Machine) -> Choice | None:
    product = as_contraction(work)
    if product is None or not product.rows or low_batch_side(product):
        return None
    return gemm_kernel(product, machine)
