"""Refuse the instructions that a program names and its target lacks."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any, NamedTuple

from tilery.errors import CompileError, Span
from tilery.ir import AddressOf, Call, Copy, CopyMode, Evaluate, Gemm, Launch, Node, PrimFunc
from tilery.ir.ptx import INSTRUCTIONS, Instruction
from tilery.ir.traversal import children, rewrite, walk
from tilery.ir.waits import is_grid_barrier
from tilery.ir.warps import is_across_threads
from tilery.passes.variance import Variance

# What the forms that are not rows themselves become. Only the opcodes and the architectures count.
_CP_ASYNC = Instruction("", "cp.async", since=80)
_LOWERED = {
    "move_async": _CP_ASYNC,
    "async_commit": INSTRUCTIONS["cp_async_commit"],
    "async_wait": INSTRUCTIONS["cp_async_wait"],
    "sync_named": INSTRUCTIONS["bar_sync"],
}
_OF_TILE_PROGRAMS = (
    *("mbarrier_", "cluster_", "fence_", "bulk_commit", "bulk_wait"),
    *("gemm_wait", "arrive_named", "map_shared_rank"),
)
_TENSOR_COPY = Instruction("", "cp.async.bulk.tensor", since=90)
_WGMMA = Instruction("", "wgmma.mma_async", since=90, specific=True)


class _Need(NamedTuple):
    what: str
    row: Instruction
    span: Span | None


def check_instructions(func: PrimFunc, kind: str, arch: str | None) -> PrimFunc:
    """Drop the hints that a target cannot follow, and name whatever else it lacks. `arch` is CUDA's.

    Before:  T.set_max_nreg(240, 1); B[i] = A[i]
    After:   B[i] = A[i]
    """
    for launch in walk(func):
        if isinstance(launch, Launch) and not launch.trusted:
            _check_grid_barriers(launch)
    if kind == "interpreter":
        return func

    def lacks(row: Instruction) -> bool:
        return arch is None or not row.exists_on(arch)

    def check(node: Any) -> Any:
        if not isinstance(node, Launch):
            return node
        # Without CUDA's warps, lanes meet by running in lockstep, which needs no barrier.
        in_lockstep = arch is None and any(map(_meets_lanes, walk(node)))
        hints = ["set_registers"] + ["sync_warp"] * (in_lockstep or not node.thread_level)
        dropped = [op for op in hints if lacks(INSTRUCTIONS[op])]
        node = rewrite(
            node, lambda part: () if isinstance(part, Evaluate) and part.call.op in dropped else part
        )
        if kind == "cpu" and not node.thread_level and all(map(_runs_as_fibers, walk(node))):
            return node
        missing: dict[str, _Need] = {}
        for need in _needs(node):
            if lacks(need.row):
                missing.setdefault(need.what, need)
        if missing:
            raise _refusal(list(missing.values()), kind if arch is None else f"{kind} -arch={arch}")
        return replace(node, thread_level=False) if in_lockstep else node

    return rewrite(func, check)


def _meets_lanes(node: Node) -> bool:
    return isinstance(node, Call) and (node.op == "sync_warp" or is_across_threads(node))


def _runs_as_fibers(node: Node) -> bool:
    """The CPU has all that a tile program can name. A script may hold other instructions."""
    return not isinstance(node, Call) or node.op not in INSTRUCTIONS or node.op.startswith(_OF_TILE_PROGRAMS)


def _check_grid_barriers(launch: Launch) -> None:
    if not any(map(is_grid_barrier, walk(launch))):
        return
    variance = Variance(launch)
    for node in walk(launch):
        if variance.parts_ways(node) and (barrier := next(filter(is_grid_barrier, walk(node)), None)):
            raise CompileError(
                "T.sync_grid is under a condition that differs between threads",
                hint="move it to where every thread of every block reaches it",
                span=barrier.span,
            )


def _needs(launch: Launch) -> list[_Need]:
    needs = []
    pending: list[tuple[Node, Span | None]] = [(launch, launch.span)]
    while pending:
        node, span = pending.pop()
        span = span if isinstance(node, Call) else node.span or span
        if (row := _row_of(node)) is not None:
            needs.append(_Need(f"the instruction {_opcode(row)}", row, span))
        pending += [(child, span) for child in reversed(children(node))]
    if launch.cluster != (1, 1, 1):
        needs.append(_Need("clusters", INSTRUCTIONS["cluster_wait"], launch.span))
    if launch.thread_level and not needs:
        pointers = (node for node in walk(launch) if isinstance(node, AddressOf))
        needs += [_Need("pointers into buffers", Instruction("", ""), node.span) for node in pointers]
    return needs


def _row_of(node: Node) -> Instruction | None:
    match node:
        case Call(op):
            return _LOWERED.get(op) or INSTRUCTIONS.get(op)
        case Copy(mode=CopyMode.ASYNC):
            return _CP_ASYNC
        case Copy(dst_block=None) if not node.is_plain:
            return _TENSOR_COPY
        case Copy() if not node.is_plain:
            return INSTRUCTIONS["map_shared_rank" if node.barrier is None else "bulk_copy_to_cluster"]
        case Gemm(is_async=True):
            return _WGMMA
    return None


def _opcode(row: Instruction) -> str:
    """Its text, up to the first operand. Declarations, labels and predicated branches are skipped."""
    found = re.search(r"^[a-z][\w.:]*", row.ptx, re.MULTILINE)
    return found[0].rstrip(".:") if found else row.ptx


def _refusal(missing: list[_Need], target: str) -> CompileError:
    first, *others = missing
    message = f"the target {target} lacks {first.what}, which CUDA has on {first.row.needs}"
    if others:
        listed = (
            need.what.removeprefix("the instruction ") + (f" (line {need.span.line})" if need.span else "")
            for need in others
        )
        message += f"; it also lacks {', '.join(listed)}"
    arch = max((need.row for need in missing), key=lambda row: (row.since, row.specific)).needs.split()[0]
    return CompileError(
        message,
        hint=f'compile for "cuda -arch={arch}", or run it on "cuda-sim -arch={arch}" or "interpreter"',
        span=first.span,
    )
