"""Copies and products that are asynchronous, or that cross between blocks."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from tilery.backends.interpreter import access, pointers, tiles
from tilery.backends.interpreter.concurrent import mbarriers
from tilery.backends.interpreter.concurrent.mbarriers import Incoming, Mbarrier
from tilery.backends.interpreter.concurrent.team import Member, Wait
from tilery.backends.interpreter.concurrent.watch import Transfer
from tilery.backends.interpreter.expressions import bound, evaluate
from tilery.backends.interpreter.memory import View
from tilery.backends.interpreter.pointers import Places
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, Value, Vector, mask_of, pick
from tilery.dtypes import DType
from tilery.ir import build
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, Copy, CopyMode, Expr, Gemm, Scope, Var


@contextmanager
def _begin(block: Block, member: Member, wait: str, accumulator: Var | None = None) -> Iterator[Transfer]:
    """What the running threads access within this stays in use until `wait`."""
    transfer = Transfer(member, wait, block.span, member.running, member.groups[wait].copy(), accumulator)
    member.transfer = transfer
    yield transfer
    member.transfer = None
    for hold in transfer.holds:
        hold.watch.count(hold.use, hold.cells, 1)
    member.cluster.transfers.append(transfer)


def pending(member: Member, wait: str) -> list[Transfer]:
    return [each for each in member.cluster.transfers if each.member is member and each.wait == wait]


def commit(member: Member, wait: str) -> None:
    member.groups[wait] += member.running


def wait_for_groups(member: Member, wait: str, allowed: int, only_reads: bool = False) -> None:
    for transfer in pending(member, wait):
        rest = transfer.threads & ~(member.running & (member.groups[wait] - transfer.group > allowed))
        if not rest.any():
            transfer.land(member.event(transfer.span), only_reads=only_reads)
        if not only_reads:
            transfer.threads = rest
    if not member.cluster.is_thread_level:
        member.meet(member.running)


def gemm(block: Block, member: Member, node: Gemm, lanes: Lanes) -> None:
    with _begin(block, member, "gemm_wait", node.c.buffer.data):
        tiles.gemm(block, node, lanes)
    commit(member, "gemm_wait")


def copy(block: Block, member: Member, node: Copy, lanes: Lanes) -> Wait | None:
    if node.mode is CopyMode.ASYNC:
        with _begin(block, member, "async_wait"):
            tiles.copy(block, node, lanes)
        return None
    receivers = [rank for rank in range(len(member.cluster.members)) if node.multicast >> rank & 1]
    if member.rank not in receivers:
        receivers = []
    if receivers and node.mode is CopyMode.SYNC:
        return _share_source(block, member, node, lanes, receivers)
    running = member.running
    for issuer in _issuers(block, member, node, lanes):
        if node.mode is CopyMode.BULK:
            member.running = issuer
        _issue(block, member, node, lanes.only(mask_of(issuer)), receivers)
    member.running = running
    return None


def _issuers(block: Block, member: Member, node: Copy, lanes: Lanes) -> list[Array]:
    """The first of the running threads; or each, if they differ on the operands."""
    operands = [*node.src.starts, *node.src.extents, *node.dst.starts, node.barrier, node.dst_block]
    is_one = all(bound(block, each, lanes).array.ndim == 0 for each in operands if each is not None)
    numbers = np.flatnonzero(member.running)
    return [np.arange(len(member.running)) == thread for thread in (numbers[:1] if is_one else numbers)]


def _numbers(block: Block, values: tuple[Expr, ...], lanes: Lanes) -> list[int]:
    return [int(pick(bound(block, value, lanes).array, lanes.mask, lanes.shape)[0]) for value in values]


def _issue(block: Block, member: Member, node: Copy, lanes: Lanes, receivers: list[int]) -> None:
    ranks = receivers or [member.rank]
    if node.dst_block is not None:
        ranks = _numbers(block, (node.dst_block,), lanes)
        if not 0 <= ranks[0] < len(member.cluster.members):
            raise pointers.fault(
                f"there is no block {ranks[0]} in a cluster of {len(member.cluster.members)}",
                "check dst_block, and cluster_dims of T.ClusterKernel",
            )
    if node.mode is CopyMode.SYNC:
        return _copy_to(block, node, lanes, ranks[0])
    if node.barrier is None:
        with _begin(block, member, "bulk_wait"):
            return tiles.copy(block, node, lanes)
    address = evaluate(block, node.barrier, lanes)

    def barrier_of(rank: int) -> Mbarrier:
        mapped = pointers.map_to_rank(address, Vector(np.asarray(rank)))
        return next(
            mbarriers.find(block, member, pointers.active(block, mapped, lanes, "the barrier"), True)
        )[0]

    size_bytes = (
        math.prod(max(n, 0) for n in _numbers(block, node.dst.extents, lanes)) * node.dst.buffer.dtype.bytes
    )
    barrier = barrier_of(member.rank if node.dst_block is None else ranks[0])
    barrier.expect(size_bytes)
    if node.dst_block is not None:
        barrier.arrive(1, member.release(member.running))
    for rank in ranks if not receivers or member.rank == receivers[0] else ():
        with _begin(block, member, "mbarrier_wait") as transfer:
            _copy_to(block, node, lanes, rank)
        barrier_of(rank).incoming.append(
            Incoming([transfer], member.running, member.release(member.running), size_bytes)
        )
    return None


def _copy_to(block: Block, node: Copy, lanes: Lanes, rank: int) -> None:
    """Copy into the shared memory of the block of that rank."""
    view = block.views[node.dst.buffer]
    slot_cells = view.storage.cell_count // block.run.cluster_size
    # Under another name, since the source may be the same buffer of this block.
    remote = (
        replace(view.buffer, name=f"{view.buffer.name} of block {rank}")
        if rank != block.rank
        else view.buffer
    )
    inner = replace(block, views=dict(block.views))
    inner.views[remote] = View(
        remote, replace(view.storage, origin=rank * slot_cells), view.shape, view.strides
    )
    tiles.copy(inner, replace(node, dst=replace(node.dst, buffer=remote)), lanes)


def _share_source(block: Block, member: Member, node: Copy, lanes: Lanes, receivers: list[int]) -> Wait:
    """Each block copies for itself, once it knows which region the lowest rank reads."""
    if member.rank == receivers[0]:
        starts = tuple(map(build.index, _numbers(block, node.src.starts, lanes)))
        for rank in receivers:
            member.cluster.members[rank].multicasts[node.multicast].append(replace(node.src, starts=starts))
    sources = member.multicasts[node.multicast]

    def poll(waiting: Array) -> Array:
        if not sources:
            return np.zeros_like(waiting)
        tiles.copy(block, replace(node, src=replace(node.src, starts=sources.popleft().starts)), lanes)
        member.meet(waiting)
        return waiting

    return Wait(poll, lambda _: f"block {receivers[0]} to reach this multicast")


def _cells_of(block: Block, places: Places, size_bytes: int) -> tuple[Buffer, list[Value]]:
    """A view of the whole memory as cells, and the indices of the bytes at each place."""
    storage = places.storage
    flat = Buffer(places.owner.name, places.owner.data, DType(f"uint{8 * storage.cell_bytes}"), ())
    block.views[flat] = View(flat, storage, (storage.cell_count,), (1,))
    return flat, [Vector(np.add.outer(places.cells, np.arange(size_bytes // storage.cell_bytes)))]


def _move(block: Block, dst: Places, src: Places | None, size_bytes: int, threads: Array) -> None:
    """Without a source, zeros arrive. `threads` has the thread of each place."""
    block = replace(block, views={}, logs={})
    target, indices = _cells_of(block, dst, size_bytes)
    lanes = Lanes(indices[0].array.shape, True, Vector(threads[:, None]))
    value: Value = Vector(np.zeros((), target.dtype.numpy))
    if src is not None:
        value = access.load(block, *_cells_of(block, src, size_bytes), lanes, block.span)
    access.store(block, target, indices, value, lanes)


def move(block: Block, member: Member, to: Array, source: Array, size_bytes: int, valid: Array) -> None:
    """`move_async`, with one element of each array for each lane."""
    threads = np.resize(np.flatnonzero(member.running), len(to))
    with _begin(block, member, "async_wait"):
        for chosen, has_source in ((valid, True), (~valid, False)):
            if chosen.any():
                dst = pointers.resolve(block, to[chosen], "the destination", size_bytes, size_bytes)
                src = (
                    pointers.resolve(block, source[chosen], "the source", size_bytes, size_bytes)
                    if has_source
                    else None
                )
                _move(block, dst, src, size_bytes, threads[chosen])


def bulk_copy(block: Block, member: Member, *operands: Array) -> None:
    """`bulk_copy_to_cluster`, which each running thread begins for itself."""
    running = member.running
    for thread, to, source, size, address in zip(np.flatnonzero(running), *operands, strict=True):
        member.running, size_bytes = np.arange(len(running)) == thread, int(size)
        if size_bytes < 0 or size_bytes % 16:
            raise pointers.fault(f"a bulk copy cannot have {size_bytes} bytes", "give it a multiple of 16")
        dst = pointers.resolve(block, to[None], "the destination", 16, size_bytes)
        src = pointers.resolve(block, source[None], "the source", 16, size_bytes)
        ((barrier, _),) = mbarriers.find(block, member, address[None], may_be_remote=True)
        if src.slots[0] != member.rank or not src.owner.scope is dst.owner.scope is Scope.SHARED:
            raise pointers.fault(
                "this copy must go from this block's shared memory to that of the cluster",
                "map the destination and the barrier with T.ptx.map_shared_rank, and not the source",
            )
        if barrier.owner.rank != dst.slots[0]:
            raise pointers.fault(
                f"this copies to block {dst.slots[0]}, but its barrier is {barrier.name}",
                "map the destination and the barrier to the same rank",
            )
        with _begin(block, member, "mbarrier_wait") as transfer:
            if size_bytes:
                _move(block, dst, src, size_bytes, thread[None])
        barrier.incoming.append(
            Incoming([transfer], member.running, member.release(member.running), size_bytes)
        )
    member.running = running
