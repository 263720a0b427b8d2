"""A contraction with few rows or none: `left` is the vectors, and `right`, the matrix, is read once."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import If, build
from tilery.ir.traversal import fresh_copy, substitute
from tilery.schedules.chunks import in_chunks
from tilery.schedules.contraction import Contraction
from tilery.schedules.kernels import gemv_cpu, gemv_gpu
from tilery.schedules.kernels.rows import rows_kernel
from tilery.schedules.machine import Machine
from tilery.schedules.tiling import Choice, Space, fastest_axis, power_of_two, round_up

MOST_VECTORS = 16
_FEW_VECTORS = 4
_STEP_ROWS = 24  # whole steps of the kernel
_CHUNK_ROWS = 11 * _STEP_ROWS
_LARGE_MATRIX_ELEMENTS = 1 << 18


def gemv_kernel(product: Contraction, machine: Machine) -> Choice:
    """It takes at most `MOST_VECTORS` rows."""
    runs_along_depth = fastest_axis(product.right, product.columns + product.fold.axes) not in product.columns
    if machine.is_gpu:
        return gemv_gpu.kernel(product, runs_along_depth, machine)
    if runs_along_depth:
        return gemv_cpu.dot_products(product, MOST_VECTORS, machine)
    rows, choice = Space(product.rows), _along_columns(product, machine, MOST_VECTORS)
    # Sums for vectors that are not there would push the others out of the first-level cache.
    for most in (_FEW_VECTORS, 1) if rows.size is None else ():
        fewer = fresh_copy(_along_columns(product, machine, most).body)
        choice = replace(choice, body=(If(build.call("le", rows.extent, most), fewer, choice.body),))
    return choice


def _along_columns(product: Contraction, machine: Machine, most: int) -> Choice:
    axis, *others = product.depth
    size = _CHUNK_ROWS * (1 if (Space(product.rows).size or most) <= _FEW_VECTORS else 2)
    is_large = Space(product.columns).estimate * Space((axis,)).estimate >= _LARGE_MATRIX_ELEMENTS
    if others or product.batch or not is_large or Space((axis,)).estimate <= size:
        return gemv_cpu.scaled_rows(product, most, machine)
    # Memory delivers whole rows fastest, so blocks share out the rows rather than the columns.
    if axis.size is not None:  # A power of two of equal chunks keeps most numbers of cores evenly busy.
        size = round_up(-(-axis.size // power_of_two(-(-axis.size // size))), _STEP_ROWS)
    chunks = in_chunks(product.work, axis, size, is_masked=False)
    left, right = substitute((product.left, product.right), chunks.point)
    first = replace(product, work=chunks.first, fold=chunks.first.folds[0], left=left, right=right)
    choice = gemv_cpu.scaled_rows(replace(first, batch=chunks.first.axes[:1]), most, machine)
    body = (chunks.partial, *choice.body, *rows_kernel(chunks.second, machine).body)
    return Choice(choice.rule, choice.values | {"block_k": size}, body)
