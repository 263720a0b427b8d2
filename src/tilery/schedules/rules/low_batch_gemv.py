"""A matrix times a few vectors, or times a number of them that only the call tells."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import Body, If, build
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
    if Space(side.rows).size is None:
        choice = unless_few_rows(side, gemm_kernel(product, machine).body, machine)
    else:
        choice = gemv_kernel(side, machine)
    return replace(choice, rule="low_batch_gemv")


def low_batch_side(product: Contraction) -> Contraction | None:
    """`product` with the batch as its rows, if it has one."""
    sides = (product, product.swapped)
    for side in sides:
        rows = Space(side.rows).size
        if rows is not None and rows <= MOST_VECTORS < Space(side.columns).estimate:
            return side
    dynamic = [side for side in sides if Space(side.rows).size is None]
    return dynamic[0] if len(dynamic) == 1 else None


def unless_few_rows(product: Contraction, otherwise: Body, machine: Machine) -> Choice:
    """The host picks the gemv for each call that has few rows."""
    choice = gemv_kernel(product, machine)
    is_few = build.call("le", Space(product.rows).extent, MOST_VECTORS)
    return replace(choice, body=(If(is_few, choice.body, otherwise),))
