"""Races within a cluster: with work that is still in flight, and with accesses that no barrier orders.

Asynchronous work moves its data at once, and then holds its cells until it is waited for. Since any use
of them until then is reported, no program can tell that from data which arrives late.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilery.backends.interpreter.cells import Cells, Shadow, addresses, shadow, spread
from tilery.backends.interpreter.concurrent.clocks import AGREED, Clocks, Event, actors_of
from tilery.backends.interpreter.concurrent.team import Cluster, Member
from tilery.backends.interpreter.memory import View
from tilery.backends.interpreter.races import BlockHistory, Use
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, bits, pick
from tilery.errors import KernelError, Span, quote
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Scope, Var

_WAITS = {
    "async_wait": "T.ptx_wait_group",
    "bulk_wait": "T.tma_store_wait (with read=False, for the tensor)",
    "gemm_wait": "T.wait_wgmma",
    "mbarrier_wait": "a wait on its barrier, for the right parity",
}


class _Hold(NamedTuple):
    watch: Watch
    use: Use
    cells: Array
    actors: Array


@dataclass(eq=False)
class Transfer:
    """A copy or a product that has begun. `threads` have yet to wait for their `group`."""

    member: Member
    wait: str
    span: Span | None
    threads: Array
    group: Array
    accumulator: Var | None = None
    holds: list[_Hold] = field(default_factory=list)

    def land(self, event: Event, actor: int | None = None, only_reads: bool = False) -> None:
        """Its accesses count as made now: by `actor`, or else by those who began them."""
        cluster = self.member.cluster
        holds, self.holds = self.holds, []
        for hold in holds:
            if only_reads and hold.use is not Use.READ:
                self.holds.append(hold)
                continue
            hold.watch.count(hold.use, hold.cells, -1)
            stamps = cluster.clocks.stamp(hold.actors if actor is None else actor, event)
            hold.watch.record(cluster.clocks, hold.use, hold.cells, stamps, hold.actors)
        if not self.holds and self in cluster.transfers:
            cluster.transfers.remove(self)


class Watch:
    """The history of one memory. `view` is of its first slot, and names the elements.

    A cell keeps its last store. Of the reads that are not behind a later one it keeps two, by the lowest
    actor and by the highest, and so for atomics. Barriers are among ranges of threads, so one that orders
    both of those seldom misses a thread between them.
    """

    def __init__(self, view: View, slots: int = 1, between_clusters: BlockHistory | None = None) -> None:
        self.view = view
        self.between_clusters = between_clusters
        self._slot_cells = max(view.storage.cell_count // slots, 1)
        self._stamps: dict[tuple[Use, int], Shadow] = {}
        # How many transfers read each cell, and how many write it.
        self._held: dict[bool, Shadow] = {}

    def observe(
        self, block: Block, use: Use, view: View, cells: Cells, lanes: Lanes, stored: Array | None
    ) -> None:
        """Check a use by the active lanes, and remember it. A store has not happened yet."""
        member = block.member
        assert member is not None
        clocks = member.cluster.clocks
        firsts = pick(addresses(cells), lanes.mask, lanes.shape)
        parts = addresses(spread(firsts, view.width)).reshape(-1)
        actors = member.actor_of_lanes(lanes)
        if actors.ndim:
            actors = np.tile(pick(actors, lanes.mask, lanes.shape), view.width)
        self._check_held(member, use, parts)
        new = None if stored is None else bits(pick(stored, lanes.mask, lanes.shape))

        agreed: Array | bool = False
        for (earlier, _), record in sorted(
            self._stamps.items(), key=lambda item: item[0][0] is not Use.STORE
        ):
            if earlier is use and use is not Use.STORE:
                continue
            stamps = record.get(parts)
            clashes = ~clocks.is_behind(stamps, actors)
            if earlier is Use.STORE and use is Use.READ:
                clashes &= stamps & AGREED == 0
            elif earlier is Use.STORE and new is not None:
                may_agree = clashes | ((stamps & AGREED != 0) & (clocks.times_of(stamps) >= 0))
                if may_agree.any():
                    agreed = may_agree & np.tile(bits(view.data.get(firsts)) == new, view.width)
            if (clashes := clashes & np.logical_not(agreed)).any():
                self._report(
                    member, block.span, earlier, use, parts[clashes], stamps[clashes], _at(actors, clashes)
                )

        stamps = clocks.stamp(actors, member.event(block.span))
        if member.cluster.is_thread_level and self.view.buffer.scope is Scope.SHARED:
            self._note_visits(member, parts, stamps)
        if member.transfer is not None:
            member.transfer.holds.append(_Hold(self, use, parts, actors))
            return
        if new is not None and actors.ndim:
            agreed = agreed | self._check_within(member, block.span, parts, actors, np.tile(new, view.width))
        self.record(clocks, use, parts, stamps | np.asarray(agreed) * AGREED, actors)

    def record(self, clocks: Clocks, use: Use, cells: Array, stamps: Array, actors: Array) -> None:
        stamps = np.broadcast_to(stamps, cells.shape)
        for direction in (1,) if use is Use.STORE else (-1, 1):
            if (use, direction) not in self._stamps:
                self._stamps[use, direction] = shadow(self.view.storage.cell_count, np.int64)
            record = self._stamps[use, direction]
            if use is Use.STORE:
                record.set(cells, stamps)
                continue
            old = record.get(cells)
            replaces = clocks.is_behind(old, actors) | ((actors_of(stamps) - actors_of(old)) * direction >= 0)
            record.set(cells[replaces][::direction], stamps[replaces][::direction])

    def count(self, use: Use, cells: Array, change: int) -> None:
        writes = use is not Use.READ
        if writes not in self._held:
            self._held[writes] = shadow(self.view.storage.cell_count, np.int16)
        self._held[writes].set(cells, self._held[writes].get(cells) + change)

    def _check_held(self, member: Member, use: Use, cells: Array) -> None:
        if not any(
            (writes or use is not Use.READ) and held.get(cells).any() for writes, held in self._held.items()
        ):
            return
        data, mine = self.view.buffer.data, member.transfer
        for transfer in member.cluster.transfers:
            if mine is not None and transfer.accumulator is mine.accumulator is data:
                continue  # Products into one accumulator run in order.
            for hold in transfer.holds:
                if hold.watch is not self or (hold.use is use and use is not Use.STORE):
                    continue
                if (common := cells[np.isin(cells, hold.cells)]).size:
                    work = "product" if transfer.accumulator else "copy"
                    doing = "reading" if hold.use is Use.READ else "writing"
                    by = (
                        ""
                        if transfer.member is member
                        else transfer.member.suffix.replace(" of ", " that began in ")
                    )
                    raise KernelError(
                        f"race on {self._element(member.cluster, common[0])}: the asynchronous {work}{by}"
                        f"{quote(transfer.span)} may still be {doing} it, and this line {use.value}",
                        kind="race",
                        hint=f"put {_WAITS[transfer.wait]} between the two",
                    )

    def _check_within(
        self, member: Member, span: Span | None, cells: Array, actors: Array, new: Array
    ) -> Array | bool:
        """The lanes of one store that share their cell with another thread, which must store the same."""
        if (np.diff(cells) > 0).all():
            return False
        _, firsts, inverse = np.unique(cells, return_index=True, return_inverse=True)
        rivals = firsts[inverse]
        is_shared: Array = actors != actors[rivals]
        if (clashes := is_shared & (new != new[rivals])).any():
            stamps = member.cluster.clocks.stamp(actors[rivals][clashes], member.event(span))
            self._report(member, span, Use.STORE, Use.STORE, cells[clashes], stamps, actors[clashes])
        return is_shared

    def _report(
        self,
        member: Member,
        span: Span | None,
        earlier: Use,
        use: Use,
        cells: Array,
        stamps: Array,
        actors: Array,
    ) -> None:
        """Raise for the first of these clashes that lockstep does not order."""
        cluster = member.cluster
        for at in np.unique(stamps, return_index=True)[1]:
            event, other = (
                cluster.clocks.event_of(stamps[at]),
                int(actors_of(stamps[at])),
            )
            is_remote = other // cluster.actors_per_block != member.rank
            if event.barrier:
                first = f"a copy that completes on {event.barrier}"
                hint = f"wait on {event.barrier} first, or on a barrier that comes after such a wait"
            elif is_remote:
                first = cluster.actor_name(other)
                hint = "order the blocks with the cluster's barrier, or with an mbarrier"
            elif cluster.is_thread_level:
                first = cluster.actor_name(other)
                hint = "a thread-level kernel has only the barriers that you write: add T.cuda.cta_sync()"
            elif event.in_role and member.in_role:
                first = cluster.actor_name(other)
                hint = "roles run concurrently: have the first arrive at a barrier, and the second wait on it"
            else:
                continue
            action = "stores a different value" if earlier is use else use.value
            raise KernelError(
                f"race on {self._element(cluster, cells[at])}: {first} {earlier.value}{quote(event.span)}, "
                f"and {cluster.actor_name(int(_at(actors, at)))} {action} here, "
                "with no barrier between",
                kind="race",
                hint=hint,
                span=span,
            )

    def _note_visits(self, member: Member, cells: Array, stamps: Array) -> None:
        ranks = cells // self._slot_cells
        if (ranks != member.rank).any():
            for rank in np.unique(ranks[ranks != member.rank]):
                visit(member.cluster.members[rank], _at(stamps, ranks == rank), self.view.buffer.name)

    def _element(self, cluster: Cluster, cell: int) -> str:
        rank, place = divmod(int(cell), self._slot_cells)
        name = self.view.element_name(place)
        return name + cluster.members[rank].suffix if self.view.buffer.scope is Scope.SHARED else name


def _at(array: Array, where: Array) -> Array:
    return np.asarray(array[where]) if array.ndim else array


_KEEP_ALIVE = "a block's shared memory ends with it: finish the kernel with T.cuda.cluster_sync()"


def visit(owner: Member, stamps: Array, name: str) -> None:
    """Note accesses to the memory of `owner` from another block of a thread-level launch."""
    if owner.exited.all():
        raise KernelError(
            f"this uses {name}{owner.suffix}, which has exited", kind="out_of_bounds", hint=_KEEP_ALIVE
        )
    owner.visits[actors_of(stamps)] = stamps


def check_exit(member: Member) -> None:
    """The last thread of a block has ended, so every visit to its memory must be behind one of them."""
    cluster = member.cluster
    known = member.release(member.exited)[: len(member.visits)]
    if (late := cluster.clocks.times_of(member.visits) >= known).any():
        actor = int(late.argmax())
        raise KernelError(
            f"{cluster.actor_name(actor)} uses the shared memory{member.suffix}, "
            "which may have exited by then",
            kind="out_of_bounds",
            hint=_KEEP_ALIVE,
            span=cluster.clocks.event_of(member.visits[actor]).span,
        )
