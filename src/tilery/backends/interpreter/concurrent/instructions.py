"""What each instruction does, for the threads that are running."""

from __future__ import annotations

import numpy as np

from tilery.backends.interpreter import pointers
from tilery.backends.interpreter.concurrent import gates, mbarriers, transfers
from tilery.backends.interpreter.concurrent.team import Member, Wait
from tilery.backends.interpreter.expressions import evaluate
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, Vector
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Call
from tilery.ir.warps import WARP_SIZE

_COMMITS = {"async_commit": "async_wait", "bulk_commit": "bulk_wait"}
# With those of expressions. Fences between proxies are for the PTX simulator to check.
KNOWN = frozenset(
    """sync_threads sync_warp sync_named arrive_named cluster_arrive cluster_wait
    mbarrier_init mbarrier_arrive mbarrier_expect mbarrier_arrive_expect mbarrier_arrive_async mbarrier_wait
    move_async bulk_copy_to_cluster async_commit bulk_commit async_wait bulk_wait gemm_wait
    sync_grid block_count warp_index warp_xor warp_up warp_down warp_ballot warp_match
    fence_mbarrier_init fence_proxy_async set_registers elect map_shared_rank""".split()  # noqa: SIM905
)


def run(block: Block, call: Call, lanes: Lanes) -> Wait | None:
    member = block.member
    assert member is not None
    op = call.op
    args = [pointers.active(block, evaluate(block, arg, lanes), lanes, "an operand") for arg in call.args]
    if op.startswith("mbarrier_"):
        return _mbarrier(block, member, op, *args)
    match op:
        case "sync_threads" if member.cluster.is_thread_level:
            return gates.sync_block(member)
        case "sync_warp" if member.cluster.is_thread_level:
            return gates.sync_warps(member, args[0])
        case "sync_named" | "arrive_named":
            return _named(member, args[0], args[1], waits=op == "sync_named")
        case "sync_grid":
            return gates.sync_grid(member, block.run.grid)
        case "cluster_arrive":
            gates.arrive_in_cluster(member, is_relaxed=bool(args[0][0]))
        case "cluster_wait":
            return gates.wait_in_cluster(member)
        case "fence_mbarrier_init":
            member.fenced[member.running] = member.cluster.clocks.now
        case "move_async":
            transfers.move(block, member, args[0], args[1], int(args[2][0]), args[3].astype(bool))
        case "bulk_copy_to_cluster":
            transfers.bulk_copy(block, member, *args)
        case "async_commit" | "bulk_commit":
            transfers.commit(member, _COMMITS[op])
        case "async_wait" | "bulk_wait" | "gemm_wait":
            transfers.wait_for_groups(member, op, int(args[0][0]), op == "bulk_wait" and bool(args[1][0]))
    return None


def _named(member: Member, barriers: Array, counts: Array, waits: bool) -> Wait | None:
    """Each warp may name a barrier of its own."""
    running, found = member.running, []
    for barrier, count in dict.fromkeys(zip(barriers.tolist(), counts.tolist(), strict=True)):
        member.running = running.copy()
        member.running[running] = (barriers == barrier) & (counts == count)
        if wait := gates.arrive_named(member, barrier, count, waits):
            found.append((wait, member.running))
    member.running = running

    def poll(waiting: Array) -> Array:
        return np.asarray(np.any([wait.poll(waiting & threads) for wait, threads in found], axis=0))

    def describe(waiting: Array) -> str:
        return next(wait.describe(waiting) for wait, threads in found if (waiting & threads).any())

    return Wait(poll, describe, is_likely_cause=True) if found else None


def _mbarrier(block: Block, member: Member, op: str, addresses: Array, *args: Array) -> Wait | None:
    if op == "mbarrier_init":
        mbarriers.initialise(block, member, addresses, args[0])
        return None
    if op == "mbarrier_wait":
        return mbarriers.wait(block, member, addresses, args[0])
    may_be_remote = op in ("mbarrier_arrive", "mbarrier_arrive_expect") and bool(args[-1][0])
    for barrier, threads in mbarriers.find(block, member, addresses, may_be_remote):
        count, clock = int(threads.sum()), member.release(threads)
        if op.endswith("expect"):
            barrier.expect(int(args[0][threads[member.running]].sum()))
        if op == "mbarrier_arrive_async":
            copies = transfers.pending(member, "async_wait")
            barrier.incoming.append(mbarriers.Incoming(copies, threads, clock, arrivals=count))
        elif op != "mbarrier_expect":
            barrier.arrive(count, clock)
    return None


def elect(member: Member) -> tuple[Vector, Wait]:
    """The lowest lane of each warp, once all of its lanes are here."""
    alive = np.flatnonzero(~member.exited)
    elected = np.zeros_like(member.running)
    elected[alive[np.unique(alive // WARP_SIZE, return_index=True)[1]]] = True
    every_lane = np.full(int(member.running.sum()), (1 << WARP_SIZE) - 1)
    return Vector(elected), gates.sync_warps(member, every_lane, orders_memory=False)
