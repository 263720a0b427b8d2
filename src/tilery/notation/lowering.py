"""From a signature to the one function that computes it.

The function takes the arrays of each operand (`pos` and `crd` by level, then the values), then those of a
result that the caller provides, and last the extent of each index. It returns the arrays of a sparse
result that it assembles, in the same order. Complex values are pairs of floats along a last axis.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilery import ir
from tilery.abi.signature import Operand, Signature
from tilery.dtypes import DType, float64
from tilery.formats import Format
from tilery.ir import build
from tilery.notation import numbers
from tilery.notation.assembly import Appender, Refiller, assemble
from tilery.notation.chunks import count_chunks
from tilery.notation.code import ONE, Array, Code, Scalar, new_array
from tilery.notation.dense_results import allocate_dense, compute_dense
from tilery.notation.levels import Storage, Values, values_shape
from tilery.notation.nests import Context, launch_nest
from tilery.notation.parser import parse
from tilery.notation.planner import Method, Stage, plan
from tilery.notation.sorting import sort_entries
from tilery.notation.syntax import Assignment
from tilery.notation.terms import Read, Tensor, Term, ValueType, reads_of, term_of
from tilery.notation.workspace import Workspace, plan_capacity


class Lowered(NamedTuple):
    func: ir.PrimFunc
    remarks: tuple[str, ...]


def indices_of(assignment: Assignment) -> list[str]:
    """In the order in which the function takes their extents."""
    accesses = (assignment.result, *assignment.accesses)
    return list(dict.fromkeys(index for access in accesses for index in access.indices))


def value_type(text: str, operands: tuple[Operand, ...]) -> ValueType:
    """The dtype of the right side."""
    return value_of(parse(text), operands).dtype


def lower(signature: Signature) -> Lowered:
    assignment = parse(signature.text)
    value = value_of(assignment, signature.operands)
    result = Read(tensor_of(signature.result), assignment.result.indices)
    sizes = {index: Scalar(build.var(f"{index}_size")) for index in indices_of(assignment)}
    context = Context(Code(), {}, dict(sizes), DType(signature.result.index_dtype))

    reads = {read.tensor.name: read for read in reversed(reads_of(value))}
    given = [(reads[operand.name], operand) for operand in signature.operands]
    if result.tensor.format.is_dense or signature.refills:
        given.append((result, signature.result))
    arrays: list[Array] = []
    for read, operand in given:
        context.storages[read.tensor] = parameter(read, DType(operand.index_dtype), sizes, arrays)
    written = arrays[-1:] if result.tensor in context.storages else []

    stages = plan(result, value)
    for stage in stages:
        _compute(context, stage, is_result=stage is stages[-1])
    params = [*(array.buffer for array in arrays), *(size.expr for size in sizes.values())]
    func = ir.PrimFunc(
        f"compute_{result.tensor.name}",
        tuple(param for param in params if isinstance(param, ir.Buffer | ir.Var)),
        context.code.finish(written),
    )
    return Lowered(func, tuple(dict.fromkeys(filter(None, map(_remark, stages)))))


def tensor_of(operand: Operand) -> Tensor:
    return Tensor(operand.name, Format.parse(operand.format, operand.rank), np.dtype(operand.dtype))


def value_of(assignment: Assignment, operands: tuple[Operand, ...]) -> Term:
    return term_of(assignment, {operand.name: tensor_of(operand) for operand in operands})


def parameter(read: Read, index_dtype: DType, extents: dict[str, Scalar], arrays: list[Array]) -> Storage:
    tensor, format = read.tensor, read.tensor.format
    sizes = tuple(extents[index] for index in read.by_level)

    def add(name: str, dtype: DType, shape: tuple[Scalar, ...] | None = None) -> Array:
        shape = (Scalar(build.var(f"{name}_length")),) if shape is None else shape
        is_indices = not name.endswith("_values") and not format.is_dense
        full = shape if is_indices else values_shape(shape, tensor.dtype)
        arrays.append(new_array(name, full, dtype, holds_positions=is_indices))
        return arrays[-1]

    pos, crd = {}, {}
    for level in range(format.rank):
        if format.has_pos(level):
            pos[level] = add(f"{tensor.name}{level}_pos", index_dtype)
        if format.has_crd(level):
            crd[level] = add(f"{tensor.name}{level}_crd", index_dtype)
    part = numbers.part_type(tensor.dtype)
    values = add(tensor.name, part, sizes) if format.is_dense else add(f"{tensor.name}_values", part)
    return Storage(tensor.name, format, sizes, Values(values, tensor.dtype), pos, crd)


def _compute(context: Context, stage: Stage, *, is_result: bool) -> None:
    code, tensor = context.code, stage.target.tensor
    given = context.storages.get(tensor)
    if stage.method is Method.DENSE:
        context.storages[tensor] = given or allocate_dense(context, stage.target)
        return compute_dense(context, stage, context.storages[tensor])
    if stage.method is Method.SORT:
        stage = sort_entries(context, stage)
    target, work, extent = stage.target, context.work_of(stage), context.sizes[stage.loops[0]]
    capacity = plan_capacity(context, stage) if stage.method is Method.WORKSPACE else None
    if capacity is None:
        chunks = count_chunks(code, work, extent)
    elif len(target.indices) > 1:
        # Each chunk clears a workspace.
        chunks = count_chunks(code, work * 4, extent, work / (capacity.slots + 1).to(float64) + 2)
    else:
        chunks = ONE

    def run(appender: Appender) -> None:
        launch_nest(
            context, stage, chunks, Workspace(context, stage, capacity, appender) if capacity else appender
        )

    if given is None:
        context.storages[tensor] = assemble(context, target, chunks, run, is_output=is_result)
    else:
        sizes = tuple(context.sizes[index] for index in target.by_level)
        run(Refiller(code, target, replace(given, format=target.tensor.format, sizes=sizes), chunks))


def _remark(stage: Stage) -> str | None:
    target, order = stage.target, ", ".join(stage.target.by_level)
    if isinstance(stage.body, Read) and len(stage.loops) == len(target.indices):
        is_reordered = tuple(dict.fromkeys(stage.body.by_level)) != target.by_level
        if is_reordered and (stage.method is Method.SORT or stage.body.tensor.format.is_dense):
            return f"each call transposes {stage.body} to the order {order}, which a format could store"
    if stage.method is Method.SORT:
        return f"no loop order gives {target} in order, so each call sorts its entries, as a transpose does"
    return None
