"""Matrix products, batched or transposed in any way, with whatever elementwise work precedes and follows."""

from __future__ import annotations

from dataclasses import replace

from tilery.schedules.contraction import as_contraction
from tilery.schedules.kernels.gemm import gemm_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.rules.low_batch_gemv import low_batch_side, unless_few_rows
from tilery.schedules.tiling import Choice, Space


def matmul(work: Fused, machine: Machine) -> Choice | None:
    product = as_contraction(work)
    if product is None or not product.rows or low_batch_side(product):
        return None
    choice = gemm_kernel(product, machine)
    for side in (product.swapped, product):
        if Space(side.rows).size is None:
            choice = replace(choice, body=unless_few_rows(side, choice.body, machine).body)
    return choice
