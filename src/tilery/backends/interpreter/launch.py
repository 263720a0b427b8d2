"""Runs one launch on NumPy arrays, block after block, or cluster after cluster."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tilery.backends.interpreter.concurrent.instructions import KNOWN
from tilery.backends.interpreter.concurrent.scheduler import Scheduler
from tilery.backends.interpreter.concurrent.survey import is_concurrent
from tilery.backends.interpreter.memory import Memory, View
from tilery.backends.interpreter.races import BlockHistory, Grid, coordinates
from tilery.backends.interpreter.state import Block, Run
from tilery.backends.interpreter.statements import enter_threads, execute
from tilery.backends.interpreter.values import Lanes, Ramp, value_of
from tilery.errors import CompileError, KernelError, TileryError
from tilery.ir import evaluate
from tilery.ir.effects import memory_written
from tilery.ir.evaluate import Array
from tilery.ir.nodes import AddressOf, Bind, Buffer, Call, Expr, Launch, PointerType, PrimFunc, Var
from tilery.ir.traversal import walk


def run_launch(
    func: PrimFunc, arguments: Sequence[Array | np.generic], grid: tuple[int, ...], memory: Memory
) -> None:
    """Run a function whose body ends in its only `Launch`, with one argument for each parameter."""
    launch = func.body[-1]
    assert isinstance(launch, Launch)
    shape = tuple(int(extent) for extent in grid[: len(launch.block_vars)])
    if min(grid) <= 0:
        return
    if any(blocks % size for blocks, size in zip((*shape, 1, 1), launch.cluster, strict=False)):
        raise KernelError(
            f"clusters of {launch.cluster} do not divide the grid of {shape} blocks",
            kind="assertion",
            hint="round the grid up to a multiple of the cluster, with T.align_up",
            span=launch.span,
        )
    shape = tuple(blocks // size for blocks, size in zip(shape, launch.cluster, strict=False))
    run = _prepare(func, launch, shape)
    block = host = Block(run, span=launch.span or func.span)
    try:
        with np.errstate(all="ignore"):
            _bind_arguments(host, func, arguments, memory)
            execute(host, func.body[:-1], Lanes(()))
            threads = enter_threads(host, launch)
            scheduler = Scheduler(launch, host, threads) if is_concurrent(launch) else None
            for number, indices in enumerate(itertools.product(*map(range, shape))):
                run.grid.enter(number)
                if scheduler is not None:
                    scheduler.run(number, indices)
                    continue
                block = host.fork()
                for var, index in zip(launch.block_vars, indices, strict=True):
                    block.values[var] = Ramp(index, var.dtype)
                execute(block, launch.body, threads)
            if scheduler is not None:
                scheduler.finish()
    except TileryError as error:
        error.locate(block.span)
        if isinstance(error, KernelError) and error.kind != "race" and run.grid.count > 1:
            # An assertion's message is the user's, and stays whole.
            first, *others = error.message.split("\n", 0 if error.kind == "assertion" else -1)
            where = f"(in {run.grid.unit} {coordinates(run.grid.block, shape)})"
            error.message = "\n".join([f"{first} {where}", *others])
        # The interpreter's own frames say nothing about the kernel.
        raise error.with_traceback(None) from None


def _prepare(func: PrimFunc, launch: Launch, shape: tuple[int, ...]) -> Run:
    cell_bytes: dict[Var, int] = {}
    spans = {None: None, func.span: None}
    owners: dict[Var, Buffer] = {}
    addressed: set[Var] = set()
    for node in walk(func):
        spans[node.span] = None
        if isinstance(node, Buffer):
            cell_bytes[node.data] = math.gcd(cell_bytes.get(node.data, 0), node.dtype.bytes)
            owners.setdefault(node.data, node)
        elif isinstance(node, AddressOf) or (
            isinstance(node, Bind) and isinstance(node.var.type, PointerType)
        ):
            addressed.add(node.buffer.data if isinstance(node, AddressOf) else node.var)
        if isinstance(node, Buffer | Expr) and (what := _unsupported(node)):
            raise CompileError(
                f"the interpreter cannot run {what}, which belongs to a back end's lowered code",
                hint="interpret the program as it was before lowering",
                span=node.span or func.span,
            )
    size = math.prod(launch.cluster)
    run = Run(Grid(shape, list(spans), "block" if size == 1 else "cluster"), cell_bytes)
    run.cluster_size, run.is_thread_level = size, launch.thread_level
    # Any pointer may reach any of these memories, so they have cells of one size.
    run.memories = [owner for data, owner in owners.items() if data in addressed]
    common = math.gcd(4, *(cell_bytes[owner.data] for owner in run.memories))
    cell_bytes.update({owner.data: common for owner in run.memories})
    return run


def _unsupported(node: Buffer | Expr) -> str | None:
    if node.dtype.lanes > 1:
        return f"the vector type {node.dtype}"
    if isinstance(node, Call) and not evaluate.can_apply(node.op) and node.op not in KNOWN:
        return f"the intrinsic {node.op}"
    return None


def _bind_arguments(
    host: Block, func: PrimFunc, arguments: Sequence[Array | np.generic], memory: Memory
) -> None:
    written = memory_written(func.body)
    for param, argument in zip(func.params, arguments, strict=True):
        if isinstance(param, Var):
            host.values[param] = value_of(np.asarray(argument, param.dtype.numpy), param.dtype)
            continue
        array = np.asarray(argument)
        storage = host.storages[param.data] = memory.storage(array, host.run.cell_bytes[param.data])
        if param.data in written and host.run.grid.count > 1:
            storage.history = BlockHistory(host.run.grid, storage.cell_count)
        strides = tuple(stride // storage.cell_bytes for stride in array.strides)
        host.views[param] = View(param, storage, array.shape, strides)
        sizes = array.shape + tuple(stride // array.itemsize for stride in array.strides)
        for size, number in zip(param.shape + (param.strides or ()), sizes, strict=False):
            if isinstance(size, Var) and size not in func.params:
                host.values.setdefault(size, Ramp(number, size.dtype))
