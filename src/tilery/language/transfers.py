"""Copies that do not wait or that cross between blocks, and the waits for them and for products."""

from __future__ import annotations

import math
from contextlib import nullcontext

from tilery import dtypes, ir
from tilery.ir import CopyMode, Scope, build
from tilery.ir.verifier.clusters import check_transfer
from tilery.ir.warps import WARP_SIZE
from tilery.language import promotion
from tilery.language.barriers import barrier_address
from tilery.language.buffers import Point
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.instructions import count, emit, in_range, issue
from tilery.language.launch import enclosing_launch
from tilery.language.pointers import Pointer
from tilery.language.regions import paired
from tilery.language.roles import Branch, shuffle_elect
from tilery.language.scalars import Scalar, integer, operand, static_flag, static_int
from tilery.language.tile_ops import check_shareable
from tilery.language.tracer import current


def _transfer(
    what: str,
    src: object,
    dst: object,
    mode: CopyMode,
    barrier: object = None,
    cluster_mask: object = None,
    dst_block: object = None,
) -> ir.Copy:
    tracer, launch = current(what), enclosing_launch(what)
    source, target = paired(tracer, what, src, dst)
    check_shareable(tracer, what, source, target)
    copy = ir.Copy(
        source,
        target,
        mode=mode,
        barrier=None if barrier is None else barrier_address(barrier, what),
        multicast=0 if cluster_mask is None else static_int(cluster_mask, "cluster_mask"),
        dst_block=None if dst_block is None else build.cast(integer(dst_block, "dst_block"), dtypes.int32),
        span=here(),
    )
    check_transfer(copy, math.prod(launch.cluster))
    tracer.emit(copy)
    return copy


@builtin
def tma_copy(
    src: object,
    dst: object,
    *,
    barrier: object = None,
    cluster_mask: object = None,
    leader_scope_threads: object = None,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """Begin a `T.copy` between global and shared memory, which one thread issues.

    A load has `barrier` expect its bytes, and does not arrive. A store is a group for `T.tma_store_wait`.
    """
    what = "T.tma_copy"
    if leader_scope_threads is not None:
        in_range(leader_scope_threads, "leader_scope_threads", WARP_SIZE, 1024, WARP_SIZE)
    with nullcontext() if leader_scope_threads is None else Branch(shuffle_elect(leader_scope_threads)):
        if _transfer(what, src, dst, CopyMode.BULK, barrier, cluster_mask).barrier is None:
            issue(what, "bulk_commit")


@builtin
def tma_store_arrive() -> None:
    issue("T.tma_store_arrive", "bulk_commit")


@builtin
def tma_store_wait(count: object = 0, read: object = True) -> None:
    """Wait until at most `count` groups of stores are pending; with `read`, only for their sources."""
    _wait("T.tma_store_wait", "bulk_wait", count, ".read" if static_flag(read, "read") else "")


@builtin
def wait_wgmma(id: object) -> None:
    """Wait until at most `id` products of `T.wgmma_gemm` are pending."""
    _wait("T.wait_wgmma", "gemm_wait", id)


def _wait(what: str, op: str, pending: object, *others: object) -> None:
    issue(what, op, count(pending, f"the count of {what}"), *others)


@builtin
def copy_cluster(
    src: object,
    dst: object,
    *,
    dst_block: object = None,
    cluster_mask: object = None,
    remote_barrier: object = None,
    eviction_policy: object = None,
    coalesced_width: object = None,
    loop_layout: object = None,
    annotations: object = None,
) -> None:
    """Copy to the shared memory of block `dst_block`, or from a tensor to all blocks in `cluster_mask`.

    With `remote_barrier` it does not wait. It then arrives at that barrier of `dst_block`, once.
    """
    mode = CopyMode.SYNC if remote_barrier is None else CopyMode.BULK
    _transfer("T.copy_cluster", src, dst, mode, remote_barrier, cluster_mask, dst_block)


@builtin
def async_copy(
    src: object,
    dst: object,
    *,
    coalesced_width: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Begin a `T.copy` from global to shared memory, as a group for `T.ptx_wait_group`."""
    _transfer("T.async_copy", src, dst, CopyMode.ASYNC)
    ptx_commit_group()


@builtin
def ptx_commit_group() -> None:
    emit("T.ptx_commit_group", ir.Call("async_commit", (), dtypes.int32, span=here()))


@builtin
def ptx_wait_group(num: object) -> None:
    """Wait until at most `num` of this thread's groups are pending."""
    pending = promotion.typed(count(num, "the count of T.ptx_wait_group"))
    emit("T.ptx_wait_group", ir.Call("async_wait", (pending,), dtypes.int32, span=here()))


def _pointed_at(value: object, scope: Scope, role: str) -> Point:
    if not isinstance(value, Pointer) or value.target is None or value.target.buffer.scope is not scope:
        raise mistake(
            f"the {role} of T.ptx_cp_async must point at a {scope} element, but is {describe(value)}",
            'pass T.access_ptr(A[i, j], "r"), or "w" for the destination',
        )
    return value.target


@builtin
def ptx_cp_async(
    dst_access_ptr: object, src_access_ptr: object, num_elems: object, predicate: object = None
) -> None:
    """This thread begins to copy 4, 8 or 16 aligned bytes. Where `predicate` fails, zeros arrive."""
    what = "T.ptx_cp_async"
    dst = _pointed_at(dst_access_ptr, Scope.SHARED, "destination")
    src = _pointed_at(src_access_ptr, Scope.GLOBAL, "source")
    elements = static_int(num_elems, "num_elems")
    size_bytes = elements * dst.buffer.dtype.bytes
    if size_bytes not in (4, 8, 16) or src.buffer.dtype.bits != dst.buffer.dtype.bits:
        raise mistake(
            f"{what} cannot copy {elements} {src.buffer.dtype} elements to {dst.buffer.dtype} ones",
            "it counts elements, of one width, and they must make 4, 8 or 16 bytes",
        )
    conditions = [] if predicate is None else [promotion.truth(operand(predicate, "predicate"))]
    if not current(what).scopes:
        conditions += _bounds(src)
    addresses = [ir.AddressOf(each.buffer, each.index_exprs(), each is dst) for each in (dst, src)]
    args = (*addresses, promotion.typed(size_bytes), build.all_of(conditions))
    emit(what, ir.Call("move_async", args, dtypes.int32, span=here()))


def _bounds(point: Point) -> list[ir.Expr]:
    """What must hold for an element to lie in its tensor, beyond what is known."""
    facts = current("T.ptx_cp_async").facts
    conditions: list[Scalar] = []
    for index, size in zip(point.indices, point.buffer.shape, strict=True):
        conditions += [index >= 0] * (facts.bounds(index.expr)[0] < 0)
        conditions += [index < Scalar(size)] * (facts.difference(index.expr, size)[1] >= 0)
    return [each.expr for each in conditions]
