"""Parts of a block: warps, roles, and the barriers among some of its threads."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any

from tilery import dtypes, ir
from tilery.ir import build
from tilery.ir.warps import NAMED_BARRIERS, WARP_SIZE
from tilery.language import functions
from tilery.language.diagnostics import Traced, builtin, here, mistake
from tilery.language.instructions import emit, in_kernel, in_range, issue
from tilery.language.launch import enclosing_launch
from tilery.language.scalars import Scalar, as_int, expression, static_flag, static_int
from tilery.language.tracer import Kind, current

WARPS_PER_GROUP = 4
GROUP_SIZE = WARP_SIZE * WARPS_PER_GROUP


def linear_thread(launch: ir.Launch) -> Scalar:
    """A thread's place in its block, with x fastest."""
    place: Any = Scalar(launch.thread_vars[0])
    for axis in (1, 2):
        if launch.threads[axis] > 1:
            place += Scalar(launch.thread_vars[axis]) * math.prod(launch.threads[:axis])
    return place  # type: ignore[no-any-return]


def _positive(value: object, role: str, default: int) -> int:
    number = default if value is None else static_int(value, role)
    in_range(number, role, 1, 1024)
    return number


@builtin
def get_lane_idx(warp_size: object = None) -> Scalar:
    return linear_thread(enclosing_launch("T.get_lane_idx")) % _positive(warp_size, "warp_size", WARP_SIZE)


@builtin
def get_warp_idx(warp_size: object = None) -> Scalar:
    return linear_thread(enclosing_launch("T.get_warp_idx")) // _positive(warp_size, "warp_size", WARP_SIZE)


@builtin
def get_warp_group_idx(warp_size: object = None, warps_per_group: object = None) -> Scalar:
    warps = _positive(warps_per_group, "warps_per_group", WARPS_PER_GROUP)
    size = _positive(warp_size, "warp_size", WARP_SIZE) * warps
    return linear_thread(enclosing_launch("T.get_warp_group_idx")) // size


@builtin
def shuffle_elect(thread_extent: object) -> Any:
    """True for the first thread in each group of that size; 0 stands for the whole block."""
    thread = linear_thread(enclosing_launch("T.shuffle_elect"))
    in_range(thread_extent, "thread_extent", 0, 1024)
    size = static_int(thread_extent, "thread_extent")
    return (thread % size if size else thread) == 0


class Branch(Traced):
    """A `with` block that runs where a condition holds."""

    def __init__(self, condition: object) -> None:
        self._condition = expression(condition)

    def describe(self) -> str:
        return "a T.ws block"

    def __enter__(self) -> None:
        tracer = current("T.ws")
        tracer.check_live(self._condition)
        self._block = tracer.open(Kind.BRANCH)

    def __exit__(self, exception_type: object, *others: object) -> None:
        if exception_type is None:
            tracer = current("T.ws")
            tracer.emit_compound(ir.If(self._condition, tracer.close(self._block), span=self._block.span))


@builtin
def ws(*warp_group_idx: object) -> Branch:
    """Run the body on those groups of 128 threads only."""
    launch = enclosing_launch("T.ws")
    groups, size = (
        sorted({static_int(each, "a warp group") for each in warp_group_idx}),
        math.prod(launch.threads),
    )
    if not groups or groups[0] < 0 or groups[-1] * GROUP_SIZE >= size:
        raise mistake(
            f"T.ws names the warp groups {groups}, but a block of {size} threads has "
            f"{list(range(-(-size // GROUP_SIZE)))}",
            f"a group is {GROUP_SIZE} threads: name those that exist, or raise threads= of T.Kernel",
        )
    thread = linear_thread(launch)
    firsts = [group for group in groups if group - 1 not in groups]
    stops = [group + 1 for group in groups if group + 1 not in groups]
    ranges = [
        functions.And(thread >= first * GROUP_SIZE, thread < stop * GROUP_SIZE)
        if first
        else thread < stop * GROUP_SIZE
        for first, stop in zip(firsts, stops, strict=True)
    ]
    return Branch(reduce(functions.Or, ranges))


def _named_barrier(what: str, op: str, barrier_id: object, thread_count: object) -> None:
    _, launch = in_kernel(what)
    most = 1024 if current(what).scopes else -(-math.prod(launch.threads) // WARP_SIZE) * WARP_SIZE
    barrier = in_range(barrier_id, f"the barrier of {what}", 0, NAMED_BARRIERS - 1)
    threads = in_range(thread_count, f"the thread count of {what}", WARP_SIZE, most, WARP_SIZE)
    emit(what, ir.Call(op, (barrier, threads), dtypes.int32, span=here()))


@builtin
def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """A barrier for the block; with arguments, a named one that waits for `arrive_count` threads."""
    tracer, _ = in_kernel("T.sync_threads")
    if arrive_count is not None:
        _named_barrier("T.sync_threads", "sync_named", 0 if barrier_id is None else barrier_id, arrive_count)
        return
    if barrier_id is not None:
        in_range(barrier_id, "the barrier of T.sync_threads", 0, NAMED_BARRIERS - 1)
    tracer.emit(ir.Evaluate(ir.Call("sync_threads", (), dtypes.int32), span=here()))


@builtin
def named_barrier_arrive(barrier_id: object, thread_count: object) -> None:
    """Count towards `T.sync_threads(barrier_id, thread_count)`, without waiting."""
    _named_barrier("T.named_barrier_arrive", "arrive_named", barrier_id, thread_count)


@builtin
def sync_warp(mask: object = None) -> None:
    """A barrier for the lanes of the warp, or for those in `mask`."""
    known = 0xFFFFFFFF if mask is None else as_int(mask)
    issue("T.sync_warp", "sync_warp", mask if known is None else build.const(known, dtypes.uint32))


def _set_registers(what: str, reg_count: object, change: str) -> None:
    in_range(reg_count, f"the count of {what}", 24, 256, 8)
    issue(what, "set_registers", reg_count, change)


@builtin
def set_max_nreg(reg_count: object, is_inc: object) -> None:
    """Suggest raising or lowering the registers of each thread of this warp group to `reg_count`."""
    _set_registers("T.set_max_nreg", reg_count, "inc" if static_flag(is_inc, "is_inc") else "dec")


@builtin
def inc_max_nreg(reg_count: object) -> None:
    _set_registers("T.inc_max_nreg", reg_count, "inc")


@builtin
def dec_max_nreg(reg_count: object) -> None:
    _set_registers("T.dec_max_nreg", reg_count, "dec")
