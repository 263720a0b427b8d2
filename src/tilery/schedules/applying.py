"""The pass that gives a function without any `T.Kernel` its launches."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import (
    Allocate,
    Body,
    Buffer,
    Expr,
    If,
    PrimFunc,
    Stmt,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.traversal import children, free_vars, fresh_copy
from tilery.passes.remarks import remark
from tilery.passes.scoped import counters_of
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.prepare import (
    split_off_tensors,
    with_sizes_written_out,
)
from tilery.schedules.rules.fallback import in_one_thread
from tilery.schedules.scheduler import ANY_GPU, schedule
from tilery.targets import Target

_MOST_INTERPRETED_TRIPS = 1 << 15


def apply_default_schedule(func: PrimFunc, target: Target) -> PrimFunc:
    """Before:  for i in T.serial(4096): B[i] = A[i] * 2
    After:   with T.Kernel(4) as bx: for j in T.Parallel(1024): B[bx * 1024 + j] = A[bx * 1024 + j] * 2
    """
    if target.kind == "interpreter":
        return _for_interpreter(func)
    scheduled = schedule(func, target)
    for note in scheduled.notes:
        remark(note)
    return scheduled.func


def _for_interpreter(func: PrimFunc) -> PrimFunc:
    """The loops as they are, since they are the meaning, unless one element at a time would take minutes."""
    func = with_sizes_written_out(func)
    tensors, rest = split_off_tensors(func.body)
    plain = (*tensors, *in_one_thread(rest, Machine(ANY_GPU)).body)
    is_short = build.call("le", _known_trips(func.body, func), _MOST_INTERPRETED_TRIPS)
    if is_short == build.TRUE or any(isinstance(node, Allocate) and node.is_output for node in tensors):
        return replace(func, body=plain)
    remark(
        f"loops of more than {_MOST_INTERPRETED_TRIPS} iterations are interpreted under a default schedule"
    )
    tiled = fresh_copy(schedule(func, ANY_GPU).func.body)
    return replace(func, body=tiled if is_short == build.FALSE else (If(is_short, plain, tiled),))


def _known_trips(body: Body, func: PrimFunc) -> Expr:
    """Of the longest nest, counting only the loops whose extents follow from the shapes."""
    most: Expr = build.index(1)
    shapes = free_vars(tuple(param for param in func.params if isinstance(param, Buffer)))
    for node in body:
        count = _known_trips(tuple(each for each in children(node) if isinstance(each, Stmt)), func)
        for _, start, stop in counters_of(node):
            if not memory_read((start, stop)) and shapes.keys() >= free_vars((start, stop)).keys():
                count = build.call("mul", count, build.call("sub", stop, start))
        most = most if count == build.index(1) else build.call("max", most, count)
    return most
