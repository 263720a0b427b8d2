"""What must be over before a block gives up its shared memory, and the barrier that lets it make sure."""

from __future__ import annotations

import numpy as np

from tilery.ptxsim.block import Block, Cluster
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.memory import EXIT_HINT
from tilery.ptxsim.ordering import PASSED, News
from tilery.ptxsim.scalars import Array


class ClusterBarrier:
    """It completes when each thread of the cluster has arrived or exited."""

    def __init__(self, cluster: Cluster) -> None:
        self.blocks = cluster.blocks
        self.turn = 0
        self.arrived_at = [np.full(block.width, -1) for block in cluster.blocks]
        """The turn that each thread has arrived at and not yet waited for, or -1."""
        self.gathered = self.news = News(cluster.timeline.blank())

    @staticmethod
    def of(block: Block) -> ClusterBarrier:
        return block.cluster.part(ClusterBarrier, lambda: ClusterBarrier(block.cluster))

    def missing(self, block: Block) -> Array:
        return np.flatnonzero(block.live & (self.arrived_at[block.rank] != self.turn))

    def gather(self, news: News) -> None:
        self.gathered = self.gathered.join(news)
        if not any(len(self.missing(block)) for block in self.blocks):
            self.turn, self.news = self.turn + 1, self.gathered


def leave(block: Block, mask: Array) -> None:
    """The threads of `mask` exit."""
    block.live = block.live & ~mask
    block.live_count = int(np.count_nonzero(block.live))
    if len(block.cluster.blocks) > 1 or ClusterBarrier in block.cluster.parts:
        ClusterBarrier.of(block).gather(block.ordering.announce(np.flatnonzero(mask)))
    if not block.live_count:
        _check_copies(block)
        _check_visits(block)


def _check_copies(block: Block) -> None:
    for access, _ in block.bulk_copies.in_flight:
        if not access.writes:
            raise SimulationError(
                f"race: block {block.index} exits while a bulk copy by thread {access.threads[0]} "
                "may still be reading its shared memory",
                kind="race",
                hint="commit the copy's group, and wait for it before the end of the kernel",
                span=access.span,
            )


def _check_visits(block: Block) -> None:
    """Each access from outside must be known to some thread of the block, for it could have come later."""
    if not block.visits:
        return
    clock, history = block.ordering.announce(np.arange(block.width))
    heard = history.clocks.get(block.cluster.timeline.cluster, ()) if history else ()
    for actor, visit in block.visits.items():
        if visit.time >= max(clock[PASSED, actor], heard[actor] if actor < len(heard) else 0):
            raise SimulationError(
                f"out of bounds: {block.launch.name_thread(visit.block, visit.thread)} accesses the shared "
                f"memory of block {block.index}, which may have exited: nothing makes it wait for this",
                kind="out_of_bounds",
                hint=EXIT_HINT,
                span=visit.span,
            )
