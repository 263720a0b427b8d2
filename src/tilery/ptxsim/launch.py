"""Binds a kernel's arguments and runs its blocks."""

from __future__ import annotations

import ctypes
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilery.errors import ArgumentError, remember_lines
from tilery.ptxsim.block import Block, Instruction, Launch, Shape, coordinates
from tilery.ptxsim.decoding import Program
from tilery.ptxsim.faults import unsupported
from tilery.ptxsim.instructions import DECODERS
from tilery.ptxsim.parser import Entry, Variable, parse
from tilery.ptxsim.regions import AddressSpace
from tilery.ptxsim.report import Counts, Report
from tilery.ptxsim.scalars import Array
from tilery.ptxsim.scheduler import Scheduler

MAX_THREADS = 1024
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
    cluster: Sequence[int] | None = None,
) -> Report:
    """Run the kernel `entry` of `ptx`, or raise `SimulationError` at its first fault.

    Arrays in `args` are passed as pointers and changed in place, NumPy scalars by value, and None as a
    null pointer. `shared_bytes` is the size of dynamic shared memory.
    """
    if cluster is not None and _shape(cluster, "cluster") != (1, 1, 1):
        raise unsupported("clusters of blocks are not supported")
    if not isinstance(ptx, str):
        raise ArgumentError(f"ptx must be a str, not {type(ptx).__name__}")
    remember_lines("<ptx>", ptx)
    return run_entry(find_entry(_parse_once(ptx), entry), grid, block, args, shared_bytes)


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
) -> Report:
    launch = Launch(_shape(grid, "grid"), _shape(block, "block"))
    _check_block(entry, launch.block)
    if not 0 <= shared_bytes <= MAX_SHARED_BYTES:
        raise ArgumentError(f"shared_bytes is {shared_bytes}, and must be from 0 to {MAX_SHARED_BYTES}")
    memory = AddressSpace()
    dynamic_shared = memory.allocate("dynamic shared memory", "shared", shared_bytes)
    program = Program(launch, memory, dynamic_shared, entry)
    _bind(program, entry, args)
    with np.errstate(all="ignore"):
        for statement in entry.statements:
            program.decode(statement, DECODERS)
        _run_blocks(program)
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


def _bind(program: Program, entry: Entry, args: Sequence[Any]) -> None:
    if len(args) != len(entry.parameters):
        raise ArgumentError(
            f"{entry.name} takes {len(entry.parameters)} arguments, but got {len(args)}",
            hint="Triton adds two pointers after the kernel's own parameters: pass None for them",
        )
    pointers = _map_arrays(program.memory, {i: a for i, a in enumerate(args) if isinstance(a, np.ndarray)})
    for i, (parameter, argument) in enumerate(zip(entry.parameters, args, strict=True)):
        value = np.uint64(pointers.get(i, 0)) if i in pointers or argument is None else argument
        data = np.frombuffer(_as_bytes(i, parameter, value), np.uint8)
        program.variables[parameter] = program.memory.allocate(parameter.name, "param", len(data), data)


def _as_bytes(position: int, parameter: Variable, value: object) -> bytes:
    described = f"argument {position} ({parameter.name}, a .{parameter.type.name})"
    if not isinstance(value, np.generic):
        raise ArgumentError(
            f"{described} cannot be a {type(value).__name__}",
            hint="pass a NumPy array, None, or a NumPy scalar such as np.int32(5)",
        )
    if value.nbytes != parameter.size_bytes:
        raise ArgumentError(f"{described} has {parameter.size_bytes} bytes, but got {value.nbytes}")
    if parameter.type.precision and value.dtype.kind in "iub":
        raise ArgumentError(f"{described} is a float, but got {value.dtype}")
    return value.tobytes()


def _map_arrays(memory: AddressSpace, arrays: dict[int, Array]) -> dict[int, int]:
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
        base = memory.allocate(name, "global", high - low, data, skew).base
        pointers |= {i: base + arrays[i].ctypes.data - low for i in group}
    return pointers


def _start_block(program: Program, index: int) -> Scheduler:
    launch, values = program.launch, list(program.values)
    for number, coordinate in zip(program.block_index_slots, coordinates(index, launch.grid), strict=True):
        values[number] = np.full(program.width, coordinate, np.uint32)
    live = np.arange(program.width) < math.prod(launch.block)
    block = Block(launch, index, values, dict(program.undefined), program.memory.regions, live)
    return Scheduler(block, program.instructions)


def _run_blocks(program: Program) -> None:
    """One block at a time, except that a block which waits lets the others run."""
    waiting: list[Scheduler] = []
    for index in range(math.prod(program.launch.grid)):
        scheduler = _start_block(program, index)
        scheduler.resume()
        if scheduler.block.live.any():
            if not (scheduler.resting.any() or scheduler.spinning.any()):
                raise scheduler.deadlock()
            waiting.append(scheduler)
    while waiting:
        progress = [scheduler.resume() for scheduler in waiting]
        if not any(progress):
            raise waiting[0].deadlock()
        waiting = [scheduler for scheduler in waiting if scheduler.block.live.any()]


def _report(instructions: Sequence[Instruction]) -> Report:
    report = Report()
    for instruction in sorted(instructions, key=lambda instruction: instruction.span):
        if instruction.executions:
            for counts in (report, report.by_line.setdefault(instruction.span, Counts())):
                counts.instructions[instruction.opcode] += instruction.executions
                counts.bank_conflicts += instruction.bank_conflicts
                counts.global_sectors += instruction.global_sectors
    return report
