"""Decide which fragments can live in registers, and in those of which threads."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilery.backends.gpu.groups import Group
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.places import Place, Places, counter_of
from tilery.ir import (
    Allocate,
    Assert,
    Atomic,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Copy,
    DeclBuffer,
    Fill,
    For,
    Gemm,
    If,
    Parallel,
    Print,
    Reduce,
    Region,
    Scan,
    Scope,
    Stmt,
    TileOp,
    Var,
)
from tilery.ir.effects import Access, accesses, memory_read
from tilery.ir.nodes import CopyMode
from tilery.ir.storage import is_per_thread, static_bytes
from tilery.ir.traversal import children, free_vars, walk
from tilery.layout.threads import ThreadLayout
from tilery.passes.remarks import remark

# A smaller fragment costs next to nothing in shared memory.
_REMARKABLE_BYTES = 256


def operand_budget(model: GpuModel) -> int:
    """The bytes of shared memory that a fragment may take as an operand of a product."""
    return model.max_shared_bytes // 4


def scratch_budget(model: GpuModel) -> int:
    """The bytes of shared memory that one exchange between threads may take, if it can go in pieces."""
    return min(16384, operand_budget(model))


def runs_per_thread(op: TileOp, place: Place) -> bool:
    regions = [child for child in children(op) if isinstance(child, Region)]
    return any(is_per_thread(region.buffer) for region in regions) or place.variance.varies(op)


def needs_instruction(op: Copy) -> bool:
    """Whether plain loads and stores cannot make this copy."""
    return not op.is_plain and not (op.mode is CopyMode.ASYNC and replace(op, mode=CopyMode.SYNC).is_plain)


def _can_narrow(node: Stmt) -> bool:
    """Whether `node` is as well run by just the threads that hold its one fragment."""
    if isinstance(node, Copy):
        return node.is_plain and node.src.buffer.scope is not node.dst.buffer.scope
    return isinstance(node, Fill)


class Placement(NamedTuple):
    """Where a fragment of the program ends up."""

    fragment: Buffer
    group: Group
    layout: ThreadLayout | None  # None in shared memory


@dataclass
class Homes:
    """Fragments go by their `data`."""

    fragments: list[Buffer]
    shared: set[Var] = field(default_factory=set)
    groups: dict[Var, Group] = field(default_factory=dict)
    whole_rows: set[Var] = field(default_factory=set)  # those whose rows are best kept within a warp

    def placements(self, layouts: Mapping[Buffer, ThreadLayout]) -> list[Placement]:
        return [
            Placement(each, self.groups[each.data], layouts.get(each))
            for each in self.fragments
            if each.data in self.groups and (each.data in self.shared or each in layouts)
        ]


def find_homes(body: Body, places: Places, has_matrix_unit: bool) -> Homes:
    survey = _Survey(places.start.site.model, has_matrix_unit)
    places.rewrite(body, survey.visit)
    return survey.homes()


def uses_outside_registers(body: Body, places: Places) -> dict[Var, list[Stmt]]:
    """The statements for whose sake alone each fragment would have to be in shared memory."""
    found: dict[Var, list[Stmt]] = defaultdict(list)

    def visit(node: Stmt, place: Place) -> Body:
        for access in (each for each in accesses(node) if each.buffer.scope is Scope.FRAGMENT):
            survey = _Survey(place.site.model, has_matrix_unit=True)
            survey._judge(access, node, place)
            for data in survey._must_share:
                found[data].append(node)
        return (node,)

    places.rewrite(body, visit)
    return dict(found)


class _Survey:
    def __init__(self, model: GpuModel, has_matrix_unit: bool) -> None:
        self._model, self._has_matrix_unit = model, has_matrix_unit
        self._fragments: dict[Var, Buffer] = {}
        self._must_share: dict[Var, str] = {}  # with the reason
        self._may_share: dict[Var, str] = {}  # if they are small, since each use would pass through there
        self._operands: set[Var] = set()
        self._accumulators: set[Var] = set()
        self._groups: dict[Var, dict[Group, bool]] = defaultdict(dict)  # and whether it needs all of each
        self._ties: list[set[Var]] = []
        self._whole_rows: set[Var] = set()

    def visit(self, node: Stmt, place: Place) -> Body:
        match node:
            case Allocate(buffer) if buffer.scope is Scope.FRAGMENT:
                self._fragments[buffer.data] = buffer
                if not static_bytes(buffer):
                    self._must_share[buffer.data] = "it is empty"
            case DeclBuffer(buffer) if buffer.data in self._fragments:
                if buffer.dtype != self._fragments[buffer.data].dtype:
                    self._must_share[buffer.data] = "it is viewed as another dtype"
            case Parallel():
                self._must_share.update(
                    (inner.buffer.data, "it is viewed inside T.Parallel")
                    for inner in walk(node)
                    if isinstance(inner, DeclBuffer) and inner.buffer.data in self._fragments
                )
            case Gemm(a, b, c):
                self._accumulators.add(c.buffer.data)
                self._operands.update([b.buffer.data] + [a.buffer.data] * (not self._has_matrix_unit))
                if a.buffer.scope is Scope.FRAGMENT:
                    self._whole_rows.add(a.buffer.data)
            case Reduce(_, src, _, axis) | Scan(_, src, _, axis) if axis == len(src.starts) - 1:
                self._whole_rows.add(src.buffer.data)
        found = [access for access in accesses(node) if access.buffer.data in self._fragments]
        self._ties.append({access.buffer.data for access in found})
        for access in found:
            groups = self._groups[access.buffer.data]
            needs_all = access.node is not node or not _can_narrow(node)
            groups[place.site.group] = groups.get(place.site.group, False) or needs_all
            self._judge(access, node, place)
        return (node,)

    def _judge(self, access: Access, node: Stmt, place: Place) -> None:
        data, is_element = access.buffer.data, isinstance(access.node, BufferLoad | BufferStore)
        if place.diverged:
            self._must_share[data] = "it is used under a condition that differs between threads"
        elif isinstance(node, Parallel):
            if not is_element and not isinstance(access.node, TileOp):
                self._must_share[data] = "it is updated atomically, or through its address"
            elif not _is_static(access, node, place):
                self._may_share[data] = "it is indexed by values that are known only at run time"
        elif isinstance(node, TileOp) and access.node is node:
            if isinstance(node, Copy) and not node.is_plain:
                self._must_share[data] = "it is copied asynchronously, or to another block"
            elif runs_per_thread(node, place):
                self._must_share[data] = "each thread uses a part of its own choice"
            elif any(
                isinstance(region, Region) and region.buffer.data is data and free_vars(region.starts)
                for region in children(node)
            ):
                self._may_share[data] = "it is sliced by values that are known only at run time"
        elif is_element and _can_pass_by_cell(access, node, place):
            self._may_share[data] = "it is indexed outside T.Parallel"
        else:
            self._must_share[data] = "it is indexed outside T.Parallel"

    def homes(self) -> Homes:
        homes = Homes(list(self._fragments.values()), whole_rows=self._spread(self._whole_rows))
        for data, buffer in self._fragments.items():
            size_bytes, reason = static_bytes(buffer) or 0, self._must_share.get(data)
            if data in self._groups:
                smallest = homes.groups[data] = min(self._groups[data], key=lambda group: group.count)
                for group, needs_all in self._groups[data].items():
                    if group != smallest and (needs_all or not group.covers(smallest)):
                        reason = reason or "different groups of threads use it"
            is_accumulator = data in self._accumulators
            if size_bytes <= scratch_budget(self._model) and not is_accumulator:
                reason = reason or self._may_share.get(data)
            if reason and size_bytes >= _REMARKABLE_BYTES:
                remark(f"the fragment {buffer.name} is kept in shared memory, because {reason}", buffer.span)
            is_operand = data in self._operands and size_bytes <= operand_budget(self._model)
            if reason or (is_operand and not is_accumulator):
                homes.shared.add(data)
        return homes

    def _spread(self, seeds: set[Var]) -> set[Var]:
        reached, count = set(seeds), -1
        while count != len(reached):
            count = len(reached)
            reached.update(*[tie for tie in self._ties if not tie.isdisjoint(reached)])
        return reached


def _is_static(access: Access, loop: Parallel, place: Place) -> bool:
    """Whether the element follows from the iteration, and from counters that can be unrolled."""
    counters = {*loop.vars, *(counter.var for counter in place.unrolled)}
    counters.update(node.var for node in walk(loop) if isinstance(node, For) and counter_of(node))
    return access.indices is not None and counters.issuperset(free_vars(access.indices))


def _can_pass_by_cell(access: Access, node: Stmt, place: Place) -> bool:
    """Whether all threads mean the same element, which its holder can then hand over or take."""
    if isinstance(access.node, BufferStore):
        return not place.variance.varies(node)
    assert access.indices is not None
    return (
        isinstance(node, Bind | BufferStore | Atomic | Assert | Print | If | For | TileOp)
        and not place.variance.varies(access.indices)
        and not memory_read(access.indices)
    )
