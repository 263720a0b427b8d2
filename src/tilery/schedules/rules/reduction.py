"""Folds over each row, and whatever is computed from them: softmax and norms are one kernel."""

from __future__ import annotations

from dataclasses import replace

from tilery.schedules.chunks import in_chunks
from tilery.schedules.contraction import contraction_of, only_fold
from tilery.schedules.kernels.rows import rows_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.tiling import Choice, Space, in_memory_order, main_access

# With so few rows, and so long ones, blocks share each row.
_FEW_ROWS = 32
_CHUNK_ELEMENTS = 1 << 15


def reduction(work: Fused, machine: Machine) -> Choice | None:
    products = [contraction_of(work, fold) for fold in work.folds]
    if not products or any(product and product.rows for product in products):
        return None  # A matrix product is better off as a kernel of its own.
    fold, rows = only_fold(work), Space(work.axes).size
    if fold is None or rows is None or rows > _FEW_ROWS:
        return rows_kernel(work, machine)
    length = Space(fold.axes).size
    if rows > 1 if length is None else length < 4 * _CHUNK_ELEMENTS:
        return rows_kernel(work, machine)
    first, *rest = in_memory_order(fold.axes, main_access(fold.term, fold.axes))
    size = max(_CHUNK_ELEMENTS // max(Space(tuple(rest)).estimate, 1), 1)
    chunks = in_chunks(work, first, size, is_masked=True)
    choice = rows_kernel(chunks.first, machine)
    return replace(choice, body=(chunks.partial, *choice.body, *rows_kernel(chunks.second, machine).body))
