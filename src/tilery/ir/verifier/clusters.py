"""The rules for clusters, and for the copies that are asynchronous or that cross between blocks."""

from __future__ import annotations

import math

from tilery.errors import CompileError
from tilery.ir import build
from tilery.ir.nodes import AddressOf, Copy, CopyMode, Launch, Scope

MAX_CLUSTER_SIZE = 16  # Hopper's; only 8 are sure to fit on every GPU that has clusters


def check_cluster(launch: Launch) -> None:
    cluster = launch.cluster
    if len(cluster) != 3 or min(cluster) < 1 or math.prod(cluster) > MAX_CLUSTER_SIZE:
        raise CompileError(
            f"a cluster cannot have the extents {cluster}",
            hint=f"give it positive extents, and at most {MAX_CLUSTER_SIZE} blocks in all",
        )
    for axis, blocks, extent in zip("xyz", (*map(build.as_int, launch.grid), 1, 1), cluster, strict=False):
        if blocks is not None and blocks % extent:
            raise CompileError(
                f"the grid has {blocks} blocks along {axis}, which clusters of {extent} do not divide",
                hint="the grid counts blocks: round it up to a multiple of the cluster, with T.align_up",
            )


def check_transfer(copy: Copy, cluster_size: int) -> None:
    src, dst = copy.src.buffer, copy.dst.buffer
    loads, stores = [
        (src.scope, dst.scope) == way for way in ((Scope.GLOBAL, Scope.SHARED), (Scope.SHARED, Scope.GLOBAL))
    ]
    route = f"this one is from {src.scope} {src.name} to {dst.scope} {dst.name}"

    def require(holds: bool, message: str, hint: str) -> None:
        if not holds:
            raise CompileError(message, hint=hint)

    if copy.dst_block is not None:
        require(
            src.scope is dst.scope is Scope.SHARED and not copy.multicast,
            f"a copy to another block goes from shared memory to shared memory, with no mask, but {route}",
            "copy into a T.alloc_shared tile first, and give either dst_block or cluster_mask",
        )
        rank = build.as_int(copy.dst_block) or 0
        require(
            0 <= rank < cluster_size,
            f"there is no block {rank} in a cluster of {cluster_size}",
            "check dst_block, and cluster_dims of T.ClusterKernel",
        )
    if copy.multicast or copy.mode is CopyMode.ASYNC:
        what = "a multicast" if copy.multicast else "an asynchronous copy"
        require(loads, f"{what} goes from global to shared memory, but {route}", "use T.copy")
        require(
            0 <= copy.multicast < 1 << cluster_size and not (copy.multicast and copy.mode is CopyMode.ASYNC),
            f"the mask {copy.multicast:#b} does not name blocks of a cluster of {cluster_size}",
            "set one bit for each receiving rank, and check cluster_dims of T.ClusterKernel",
        )
    if copy.mode is CopyMode.BULK:
        require(
            loads or stores or copy.dst_block is not None,
            f"a bulk copy goes between global and shared memory, but {route}",
            "use T.copy",
        )
    if copy.mode is not CopyMode.SYNC:
        require(
            src.dtype == dst.dtype,
            f"an asynchronous copy cannot convert {src.dtype} to {dst.dtype}",
            f"give {dst.name} the dtype of {src.name}, or use T.copy",
        )
    require(
        copy.is_plain or copy.atomic is None or stores,
        f"an asynchronous copy can combine elements only in global memory, but {route}",
        "use T.atomic_add",
    )
    needs_barrier = copy.mode is CopyMode.BULK and not stores
    require(
        needs_barrier == (copy.barrier is not None),
        f"a bulk copy into shared memory, and no other, completes on a barrier; {route}",
        "pass barrier= an element of T.alloc_barrier" if needs_barrier else "leave the barrier out",
    )
    if copy.barrier is not None:
        require(
            isinstance(copy.barrier, AddressOf) and copy.barrier.buffer.scope is Scope.SHARED,
            "a barrier must be an element of shared memory",
            "take it from T.alloc_barrier",
        )
