"""Binds a kernel's arguments and runs its blocks."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery.errors import ArgumentError, Span, remember_lines
from tilery.ptxsim.batching import batch_arithmetic
from tilery.ptxsim.block import Block, Cluster, Instruction, Launch, Shape, coordinates
from tilery.ptxsim.decoding import Program
from tilery.ptxsim.instructions import DECODERS
from tilery.ptxsim.ordering import Timeline
from tilery.ptxsim.parser import Entry, Variable, parse
from tilery.ptxsim.regions import DYNAMIC_SHARED, AddressSpace
from tilery.ptxsim.register_hazards import watch_registers
from tilery.ptxsim.report import Counts, Report
from tilery.ptxsim.scalars import Array
from tilery.ptxsim.scheduler import ClusterScheduler, Scheduler
from tilery.ptxsim.tensor_maps import TensorMap

MAX_THREADS = 1024
MAX_CLUSTER = 16
"""Only 8 blocks are portable: an H100 takes more on request."""
MAX_SHARED_BYTES = 227 * 1024
"""The most that any architecture gives a block."""
_ALLOCATION_ALIGNMENT = 256
_parse_once = functools.lru_cache(maxsize=16)(parse)


def run(
    ptx: str,
    entry: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int = 0,
    cluster: int | Sequence[int] | None = None,
    *,
    names: Sequence[str] | None = None,
    name_shared: Callable[[int, Span], str | None] | None = None,
    logs: Collection[str] = (),
    host_memory: Callable[[int, int], Array | None] | None = None,
) -> Report:
    """Run the kernel `entry` of `ptx`, or raise `SimulationError` at its first fault.

    Arrays in `args` are passed as pointers and changed in place, NumPy scalars by value, None as a null
    pointer, and a `TensorMap` as its 128 bytes. `shared_bytes` is the size of dynamic shared memory. `grid`
    counts blocks, which `cluster` groups; by default, as the kernel declares.

    Findings call the arguments by their `names`, and ask `name_shared` what a line keeps at an offset of
    dynamic shared memory. The arrays named in `logs` take what a kernel prints, so they may be given
    undefined values, and have no races.
    """
    if not isinstance(ptx, str):
        raise ArgumentError(f"ptx must be a str, not {type(ptx).__name__}")
    remember_lines("<ptx>", ptx)
    kernel = find_entry(_parse_once(ptx), entry)
    return run_entry(
        kernel,
        grid,
        block,
        args,
        shared_bytes,
        cluster,
        names=names,
        name_shared=name_shared,
        logs=logs,
        host_memory=host_memory,
    )


def find_entry(entries: Mapping[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise ArgumentError(f"the PTX has no kernel {name!r}", hint=f"it has {', '.join(entries) or 'none'}")
    return entries[name]


def run_entry(
    entry: Entry,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    args: Sequence[Any],
    shared_bytes: int,
    cluster: int | Sequence[int] | None = None,
    *,
    names: Sequence[str] | None = None,
    name_shared: Callable[[int, Span], str | None] | None = None,
    logs: Collection[str] = (),
    host_memory: Callable[[int, int], Array | None] | None = None,
) -> Report:
    blocks = _shape(grid, "grid")
    launch = Launch(
        blocks, _shape(block, "block"), _cluster_shape(entry, cluster, blocks), name_shared, host_memory
    )
    _check_block(entry, launch.block)
    if not 0 <= shared_bytes <= MAX_SHARED_BYTES:
        raise ArgumentError(f"shared_bytes is {shared_bytes}, and must be from 0 to {MAX_SHARED_BYTES}")
    memory = AddressSpace(is_tight=any(line.spelling.startswith("wgmma") for line in entry.statements))
    dynamic_shared = memory.allocate(DYNAMIC_SHARED, "shared", shared_bytes)
    program = Program(launch, memory, dynamic_shared, entry)
    _bind(program, entry, args, names)
    for region in memory.regions:
        if region.name in logs:
            region.is_log, region.shadow = True, None
    with np.errstate(all="ignore"):
        for statement in entry.statements:
            program.decode(statement, DECODERS)
        watch_registers(program)
        batch_arithmetic(program.instructions)
        _run_clusters(program)
    return _report(program.instructions)


def _shape(given: Any, name: str) -> Shape:
    try:
        sizes = [operator.index(size) for size in (given if np.ndim(given) else [given])]
    except (TypeError, ValueError):
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ArgumentError(f"{name} must be one to three positive integers, not {given!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _check_block(entry: Entry, block: Shape) -> None:
    if entry.required_block and _shape(entry.required_block, ".reqntid") != block:
        raise ArgumentError(f"{entry.name} needs a block of {entry.required_block}, not {block}")
    limit = min(MAX_THREADS, math.prod(entry.largest_block or [MAX_THREADS]))
    if math.prod(block) > limit:
        raise ArgumentError(f"a block of {entry.name} has at most {limit} threads, not {math.prod(block)}")


def _cluster_shape(entry: Entry, given: int | Sequence[int] | None, grid: Shape) -> Shape:
    if given is None and entry.needs_cluster and not entry.required_cluster:
        raise ArgumentError(f"{entry.name} must be launched with the size of its clusters")
    shape = _shape((entry.required_cluster or 1) if given is None else given, "cluster")
    if entry.required_cluster and _shape(entry.required_cluster, ".reqnctapercluster") != shape:
        raise ArgumentError(f"{entry.name} needs a cluster of {entry.required_cluster}, not {shape}")
    limit = min(MAX_CLUSTER, entry.largest_cluster or MAX_CLUSTER)
    if math.prod(shape) > limit:
        raise ArgumentError(f"a cluster of {entry.name} has at most {limit} blocks, not {math.prod(shape)}")
    if any(map(operator.mod, grid, shape)):
        raise ArgumentError(f"the grid {grid} is not made of whole clusters of {shape} blocks")
    return shape


def _bind(program: Program, entry: Entry, args: Sequence[Any], names: Sequence[str] | None) -> None:
    if len(args) != len(entry.parameters):
        raise ArgumentError(
            f"{entry.name} takes {len(entry.parameters)} arguments, but got {len(args)}",
            hint="Triton adds two pointers after the kernel's own parameters: pass None for them",
        )
    if names is not None and len(names) != len(args):
        raise ArgumentError(f"there are {len(names)} names for {len(args)} arguments")
    unwrapped = (argument.array if isinstance(argument, TensorMap) else argument for argument in args)
    arrays = {i: array for i, array in enumerate(unwrapped) if isinstance(array, np.ndarray)}
    pointers = _map_arrays(program.memory, arrays, names)
    for i, (parameter, argument) in enumerate(zip(entry.parameters, args, strict=True)):
        value = np.uint64(pointers.get(i, 0)) if i in pointers or argument is None else argument
        value = argument.encode(pointers[i]) if isinstance(argument, TensorMap) else value
        data = np.frombuffer(_as_bytes(i, parameter, value), np.uint8)
        program.variables[parameter] = program.memory.allocate(parameter.name, "param", len(data), data)


def _as_bytes(position: int, parameter: Variable, value: object) -> bytes:
    described = f"argument {position} ({parameter.name}, a .{parameter.type.name})"
    if not isinstance(value, np.generic):
        raise ArgumentError(
            f"{described} cannot be a {type(value).__name__}",
            hint="pass a NumPy array, None, a TensorMap, or a NumPy scalar such as np.int32(5)",
        )
    if value.nbytes != parameter.size_bytes:
        raise ArgumentError(f"{described} has {parameter.size_bytes} bytes, but got {value.nbytes}")
    if parameter.type.precision and value.dtype.kind in "iub":
        raise ArgumentError(f"{described} is a float, but got {value.dtype}")
    return value.tobytes()


def _map_arrays(
    memory: AddressSpace, arrays: dict[int, Array], names: Sequence[str] | None
) -> dict[int, int]:
    """Give each array an address. Arrays that overlap share a region, so that their races are seen."""
    groups: list[list[int]] = []
    bounds = {i: byte_bounds(array) for i, array in arrays.items()}
    for i in sorted(arrays, key=bounds.__getitem__):
        if arrays[i].dtype.hasobject or not arrays[i].dtype.isnative:
            raise ArgumentError(f"argument {i} has the dtype {arrays[i].dtype}, which a kernel cannot read")
        if groups and bounds[i][0] < max(bounds[j][1] for j in groups[-1]):
            groups[-1].append(i)
        else:
            groups.append([i])
    pointers: dict[int, int] = {}
    for group in groups:
        low, high = bounds[group[0]][0], max(bounds[i][1] for i in group)
        data = np.frombuffer(memoryview((ctypes.c_ubyte * (high - low)).from_address(low)), np.uint8)
        data.flags.writeable = any(arrays[i].flags.writeable for i in group)
        # A whole array is aligned as a device allocation is; a view keeps its offset from that.
        owner = arrays[group[0]].base
        skew = (low - byte_bounds(owner)[0]) % _ALLOCATION_ALIGNMENT if isinstance(owner, np.ndarray) else 0
        name = "argument " + " and ".join(map(str, sorted(group)))
        name = " and ".join(dict.fromkeys(names[i] for i in sorted(group))) if names else name
        base = memory.allocate(name, "global", high - low, data, skew).base
        pointers |= {i: base + arrays[i].ctypes.data - low for i in group}
    return pointers


def _start_cluster(program: Program, index: int) -> ClusterScheduler:
    launch, size = program.launch, math.prod(program.launch.cluster)
    cluster = Cluster(Timeline(index, size * program.width, launch.releases))
    x, y, z = map(operator.floordiv, launch.grid, launch.cluster)
    corner = np.multiply(coordinates(index, (x, y, z)), launch.cluster)
    live = np.arange(program.width) < math.prod(launch.block)
    for rank in range(size):
        x, y, z = (corner + coordinates(rank, launch.cluster)).tolist()
        number = x + launch.grid[0] * (y + launch.grid[1] * z)
        values, undefined = program.initial_values((x, y, z)), dict(program.undefined)
        cluster.blocks.append(Block(launch, cluster, number, values, undefined, program.memory.regions, live))
    return ClusterScheduler([Scheduler(block, program.instructions) for block in cluster.blocks])


def _run_clusters(program: Program) -> None:
    """One cluster at a time, except that one which polls lets the others run."""
    waiting: list[ClusterScheduler] = []
    for index in range(math.prod(program.launch.grid) // math.prod(program.launch.cluster)):
        scheduler = _start_cluster(program, index)
        scheduler.resume()
        if not scheduler.is_done:
            if not scheduler.is_polling:
                raise scheduler.deadlock()
            waiting.append(scheduler)
    while waiting:
        progress = [scheduler.resume() for scheduler in waiting]
        if not any(progress):
            raise waiting[0].deadlock()
        waiting = [scheduler for scheduler in waiting if not scheduler.is_done]


def _report(instructions: Sequence[Instruction]) -> Report:
    report = Report()
    for instruction in sorted(instructions, key=lambda instruction: instruction.span):
        if instruction.executions:
            if instruction.span not in report.by_line:
                report.by_line[instruction.span] = Counts()
            for counts in (report, report.by_line[instruction.span]):
                counts.instructions[instruction.opcode] += instruction.executions
                counts.bank_conflicts += instruction.bank_conflicts
                counts.global_sectors += instruction.global_sectors
    return report
