"""A matrix times a few vectors, or times a number of them that only the call tells."""

from __future__ import annotations

from tilery.ir import If, build
from tilery.schedules.contraction import Contraction, as_contraction
from tilery.schedules.kernels.gemm import gemm_kernel
from tilery.schedules.kernels.gemv import MOST_VECTORS, gemv_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.tiling import Choice, Space


def low_batch_gemv(work: Fused, machine: Machine) -> Choice | None:
    product = as_contraction(work)
    side = low_batch_side(product) if product else None
    if product is None or side is None:
        return None
    choice, rows = gemv_kernel(side, machine), Space(side.rows)
    body = choice.body
    if rows.size is None:  # The host picks the kernel for each call.
        body = (If(build.call("le", rows.extent, MOST_VECTORS), body, gemm_kernel(product, machine).body),)
    return Choice("low_batch_gemv", choice.values, body)


def low_batch_side(product: Contraction) -> Contraction | None:
    """`product` with the batch as its rows, if it has one."""
    sides = (product, product.swapped)
    for side in sides:
        rows = Space(side.rows).size
        if rows is not None and rows <= MOST_VECTORS < Space(side.columns).estimate:
            return side
    dynamic = [side for side in sides if Space(side.rows).size is None]
    return dynamic[0] if len(dynamic) == 1 and Space(dynamic[0].columns).estimate > MOST_VECTORS else None
