"""The barrier of a cluster, and addresses in its other blocks."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilery.errors import Span
from tilery.ptxsim.block import Active, Block, Step, Wait, name_threads
from tilery.ptxsim.decoding import Decoder, Form, compute
from tilery.ptxsim.exits import ClusterBarrier
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.memory import map_to_rank
from tilery.ptxsim.regions import RANK_SHIFT
from tilery.ptxsim.scalars import U32, Array


@dataclass(eq=False)
class _ClusterWait(Wait):
    span: Span
    threads: Array

    def settle(self, block: Block) -> bool:
        barrier = ClusterBarrier.of(block)
        if barrier.arrived_at[block.rank][self.threads].max() == barrier.turn:
            return False
        block.ordering.learn(self.threads, barrier.news)
        barrier.arrived_at[block.rank][self.threads], block.asleep[self.threads] = -1, False
        return True

    def describe(self, block: Block) -> list[tuple[Span, str]]:
        barrier = ClusterBarrier.of(block)
        missing = "; ".join(
            f"{name_threads(threads)} of block {other.index}"
            for other in barrier.blocks
            if len(threads := barrier.missing(other))
        )
        return [(self.span, f"{name_threads(self.threads)}: waiting at the cluster's barrier for {missing}")]


def cluster_barrier(form: Form) -> Step:
    form.need_hopper()
    if form.take("aligned"):
        form.instruction.members = form.constant(-1, U32)
    arrives, span = form.need("arrive", "wait") == "arrive", form.instruction.span
    releases = form.take(*(["release", "relaxed"] if arrives else ["acquire"])) != "relaxed"

    def step(block: Block, active: Active) -> None:
        barrier, threads = ClusterBarrier.of(block), active.threads
        turns = barrier.arrived_at[block.rank]
        if (wrong := (turns[threads] >= 0) == arrives).any():
            deed = "arrives twice at" if arrives else "has not arrived, but waits at"
            raise SimulationError(
                f"deadlock: {block.name_thread(threads[wrong.argmax()])} {deed} the cluster's barrier",
                kind="deadlock",
                hint="let each thread arrive once, and then wait once",
            )
        if arrives:
            turns[threads] = barrier.turn
            barrier.gather(block.ordering.announce(threads, releases))
        else:
            wait = _ClusterWait(span, threads)
            block.waits[wait], block.asleep[threads] = wait, True

    return step


def _map_address(form: Form) -> Step:
    form.need_hopper()
    form.take("shared::cluster")
    type = form.type(["u32", "u64"])
    results, sources = [form.destination(type)], form.sources(type, U32)
    return compute(map_to_rank, results, [*sources, form.source(U32, "%cluster_ctarank")])


def _get_rank(form: Form) -> Step:
    form.need_hopper()
    form.take("shared::cluster")

    def rank(address: Array, own_rank: Array) -> Array:
        mark = address >> RANK_SHIFT & 0xFF
        return np.where(mark == 0, own_rank, mark - 1)

    results, sources = [form.destination(U32)], form.sources(form.type(["u32", "u64"]))
    return compute(rank, results, [*sources, form.source(U32, "%cluster_ctarank")])


DECODERS: dict[str, Decoder] = {"mapa": _map_address, "getctarank": _get_rank}
