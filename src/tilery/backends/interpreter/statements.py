"""Statements and control flow. Lanes run in lockstep, and diverge by masks."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from tilery import dtypes
from tilery.backends.interpreter import access, operators, pointers, tiles
from tilery.backends.interpreter.expressions import bound, branch, evaluate
from tilery.backends.interpreter.independence import Sharing
from tilery.backends.interpreter.printing import print_lines
from tilery.backends.interpreter.races import IterationLog
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import (
    Lanes,
    Mask,
    Ramp,
    Shape,
    Value,
    Vector,
    both,
    collapse,
    either,
    invert,
    is_uniform,
    largest,
    mask_of,
    numbering,
    pick,
    position,
    row_major_strides,
)
from tilery.backends.interpreter.warps import across_threads
from tilery.errors import CompileError, KernelError
from tilery.ir import nodes
from tilery.ir.evaluate import Array
from tilery.ir.warps import is_across_threads


def execute(block: Block, body: nodes.Body, lanes: Lanes) -> Mask:
    """Run `body`, and give the lanes that reach its end rather than a `break` or a `continue`."""
    outer_span = block.span
    for statement in body:
        if lanes.mask is False:
            break
        block.span = statement.span or outer_span
        remaining = _RULES[type(statement)](block, statement, lanes)
        if remaining is not None:
            lanes = lanes.only(remaining)
    block.span = outer_span
    return lanes.mask


def _bind(block: Block, node: nodes.Bind, lanes: Lanes) -> None:
    if isinstance(node.value, nodes.Call) and is_across_threads(node.value):
        block.values[node.var] = across_threads(block, node.value, lanes)
    else:
        block.values[node.var] = evaluate(block, node.value, lanes)


def _allocate(block: Block, node: nodes.Allocate, lanes: Lanes) -> None:
    shape = tuple(int(bound(block, size, lanes).array) for size in node.buffer.shape)
    access.allocate(block, node.buffer, shape, lanes)


def _declare(block: Block, node: nodes.DeclBuffer, lanes: Lanes) -> None:
    def sizes(expressions: Sequence[nodes.Expr]) -> Shape:
        values = [bound(block, expression, lanes) for expression in expressions]
        if not all(map(is_uniform, values)):
            raise CompileError(
                f"the shape or strides of the view {node.buffer.name} differ between threads",
                hint="declare one view for the whole block, and index it per thread",
            )
        return tuple(int(value.array) for value in values)

    shape = tuple(max(extent, 0) for extent in sizes(node.buffer.shape))
    strides = row_major_strides(shape) if node.buffer.strides is None else sizes(node.buffer.strides)
    if node.buffer.data in block.storages and node.buffer.data not in block.values:
        access.declare(block, node.buffer, shape, strides)
    else:
        pointers.declare(block, node.buffer, shape, strides, lanes)


def _store(block: Block, node: nodes.BufferStore, lanes: Lanes) -> None:
    value = evaluate(block, node.value, lanes)
    access.store(block, node.buffer, [evaluate(block, index, lanes) for index in node.indices], value, lanes)


def _atomic(block: Block, node: nodes.Atomic, lanes: Lanes) -> None:
    value = evaluate(block, node.value, lanes)
    indices = [evaluate(block, index, lanes) for index in node.indices]
    if node.buffer.scope is nodes.Scope.GLOBAL:
        block.run.grid.synchronize(node.order)
    previous = access.update(block, node.op, node.buffer, indices, value, lanes)
    if node.previous is not None:
        block.values[node.previous] = previous


def _evaluate(block: Block, node: nodes.Evaluate, lanes: Lanes) -> None:
    """Threads in lockstep are always synchronised. In a `Parallel`, no other instruction waits."""
    if block.run.instruction is not None:
        block.run.instruction(block, node.call, lanes)


def _assert(block: Block, node: nodes.Assert, lanes: Lanes) -> None:
    if both(lanes.mask, invert(branch(block, node.condition, lanes))) is not False:
        raise KernelError(f"assertion failed: {node.message}".removesuffix(": "), kind="assertion")


def _if(block: Block, node: nodes.If, lanes: Lanes) -> Mask:
    taken = branch(block, node.condition, lanes)
    return either(
        execute(block, node.then_body, lanes.only(taken)),
        execute(block, node.else_body, lanes.only(both(lanes.mask, invert(taken)))),
    )


def _step(block: Block, body: nodes.Body, lanes: Lanes) -> Lanes:
    """Run a loop's body once, and give the lanes that stay in the loop."""
    outer, block.continued = block.continued, False
    finished = execute(block, body, lanes)
    remaining, block.continued = either(finished, block.continued), outer
    return lanes.only(remaining)


def _for(block: Block, node: nodes.For, lanes: Lanes) -> None:
    dtype = node.var.dtype
    counter, stop = bound(block, node.start, lanes), bound(block, node.stop, lanes)
    if is_uniform(counter) and is_uniform(stop):
        for number in range(int(counter.array), int(stop.array)):
            block.values[node.var] = Ramp(number, dtype)
            lanes = _step(block, node.body, lanes)
            if lanes.mask is False:
                break
        return
    while (active := both(lanes.mask, mask_of(np.asarray(counter.array < stop.array)))) is not False:
        block.values[node.var] = counter
        lanes = _step(block, node.body, lanes.only(active))
        counter = operators.apply("add", (counter, Ramp(1, dtype)), dtype, dtype)


def _while(block: Block, node: nodes.While, lanes: Lanes) -> None:
    while lanes.mask is not False:
        lanes = _step(block, node.body, lanes.only(branch(block, node.condition, lanes)))


def _break(block: Block, node: nodes.Break, lanes: Lanes) -> Mask:
    return False


def _continue(block: Block, node: nodes.Continue, lanes: Lanes) -> Mask:
    block.continued = either(block.continued, lanes.mask)
    return False


def _section(block: Block, node: nodes.Section, lanes: Lanes) -> Mask:
    return execute(block, node.body, lanes)


def _parallel(block: Block, node: nodes.Parallel, threads: Lanes) -> None:
    sharing = block.run.sharing.get(id(node))
    if sharing is None:
        sharing = block.run.sharing[id(node)] = Sharing(node)
    extents = [bound(block, extent, threads) for extent in node.extents]
    varying = {
        var: value
        for var in sharing.outer_vars
        if (value := block.values.get(var)) is not None and not is_uniform(value)
    }
    settled = {var: collapse(value, var.dtype, threads) for var, value in varying.items()}
    threads_agree = all(map(is_uniform, settled.values()))
    block.logs = {data: IterationLog() for data in (sharing.unproven if threads_agree else sharing.contested)}

    shape = tuple([largest(extent, threads) for extent in extents])
    if sharing.writes_thread_memory or not all(map(is_uniform, extents)):
        for lanes in _waves(block, node, extents, shape, threads):
            _step(block, node.body, lanes)
    elif 0 not in shape:
        numbers = numbering(shape)
        thread = None
        if sharing.uses_thread_memory or not threads_agree:
            present = pick(np.arange(threads.shape[0]), threads.mask, threads.shape)
            thread = Vector(np.resize(present, shape))
            settled = {var: _gather(value, threads, thread.array) for var, value in settled.items()}
        block.values.update(settled)
        for axis, var in enumerate(node.vars):
            block.values[var] = operators.convert(position(axis, shape), var.dtype)
        _step(block, node.body, Lanes(shape, True, thread, numbers, numbers))
        block.values.update(varying)

    logs, block.logs = block.logs, {}
    for log in logs.values():
        log.check(shape)


def _gather(value: Value, threads: Lanes, thread: Array) -> Value:
    """A per-thread value, as the iterations that run on `thread` see it."""
    if is_uniform(value):
        return value
    taint = None if value.taint is None else np.broadcast_to(value.taint, threads.shape)[thread]
    return Vector(np.broadcast_to(value.array, threads.shape)[thread], taint)


def _waves(
    block: Block, node: nodes.Parallel, extents: list[Value], shape: Shape, threads: Lanes
) -> Iterator[Lanes]:
    """Give each thread its next iteration, in turns, so that it sees what its earlier ones left behind."""
    present = np.broadcast_to(threads.mask, threads.shape)
    ranks, count = np.cumsum(present) - 1, int(np.count_nonzero(present))
    sizes = [np.maximum(extent.array.astype(np.int64), 0) for extent in extents]
    for first in range(0, math.prod(shape), count):
        rest = ranks + first
        iteration = np.zeros_like(rest)
        for var, size, stride in reversed(list(zip(node.vars, sizes, row_major_strides(shape), strict=True))):
            rest, index = np.where(size > 0, rest // size, 1), rest % size
            block.values[var] = operators.convert(Vector(index), var.dtype)
            iteration += index * stride
        active = both(threads.mask, mask_of(rest == 0))
        yield Lanes(threads.shape, active, threads.thread, threads.thread, Vector(iteration))


def enter_threads(block: Block, launch: nodes.Launch) -> Lanes:
    """Bind the thread variables, and give the block's threads: one axis of lanes, with x fastest."""
    shape = (math.prod(launch.threads),)
    numbers = numbering(shape)
    stride = 1
    for var, extent in zip(launch.thread_vars, launch.threads, strict=True):
        index: Value = numbers if extent > 1 else Ramp(0, dtypes.int64)
        if 1 < extent < shape[0]:
            index = Vector(numbers.array // stride % extent)
        block.values[var] = operators.convert(index, var.dtype)
        stride *= extent
    return Lanes(shape, True, numbers, numbers)


_RULES: dict[type[nodes.Stmt], Callable[[Block, Any, Lanes], Mask | None]] = {
    nodes.Bind: _bind,
    nodes.Allocate: _allocate,
    nodes.DeclBuffer: _declare,
    nodes.BufferStore: _store,
    nodes.Atomic: _atomic,
    nodes.Evaluate: _evaluate,
    nodes.Assert: _assert,
    nodes.Print: print_lines,
    nodes.If: _if,
    nodes.For: _for,
    nodes.While: _while,
    nodes.Break: _break,
    nodes.Continue: _continue,
    nodes.Section: _section,
    nodes.Parallel: _parallel,
    nodes.Copy: tiles.copy,
    nodes.Fill: tiles.fill,
    nodes.Gemm: tiles.gemm,
    nodes.Reduce: tiles.reduce,
    nodes.Scan: tiles.scan,
}
