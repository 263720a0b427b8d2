"""Barriers in shared memory (mbarriers), and the barrier of a cluster."""

from __future__ import annotations

import math
from dataclasses import replace

from tilery import dtypes, ir
from tilery.ir import Expr, Scope, build
from tilery.ir.clusters import block_rank
from tilery.language import promotion
from tilery.language.allocation import new_buffer
from tilery.language.buffers import Array, suggested_name
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.instructions import call, in_kernel, in_range, issue
from tilery.language.launch import enclosing_launch
from tilery.language.roles import linear_thread
from tilery.language.scalars import Scalar, integer, static_int
from tilery.language.tracer import Kind

# The most arrivals, and the most bytes, that a phase can expect.
MAX_COUNT = (1 << 20) - 1


@builtin
def alloc_barrier(arrive_count: object) -> Array:
    """An array of mbarriers, one for each count, which are initialised when the block starts."""
    what = "T.alloc_barrier"
    tracer, launch = in_kernel(what)
    if tracer.scopes:
        raise mistake(
            f"{what} belongs to T.Kernel: a thread-level kernel sets up its own barriers",
            'allocate T.alloc_shared([n], "uint64"), and call T.ptx.mbarrier.init in one thread',
        )
    tracer.check_unconditional(what)
    given = list(arrive_count) if isinstance(arrive_count, tuple | list) else [arrive_count]
    counts = [in_range(static_int(each, "arrive_count"), "arrive_count", 1, MAX_COUNT) for each in given]
    if not counts:
        raise mistake(f"{what} is given no counts", "pass an int, or a list with a count for each barrier")
    buffer = new_buffer(
        suggested_name("barrier"), (promotion.typed(len(counts)),), dtypes.uint64, Scope.SHARED
    )
    kernel = tracer.innermost(Kind.KERNEL)
    assert kernel is not None
    tracer.define(buffer.data, kernel)
    tracer.define(buffer, kernel)
    inits = [
        _effect("mbarrier_init", ir.AddressOf(buffer, (promotion.typed(index),), True), count)
        for index, count in enumerate(counts)
    ]
    # All barriers share one branch, and one wait for it.
    prologue = list(tracer.prologue or _empty_setup(launch))
    position, setup = next((n, each) for n, each in enumerate(prologue) if isinstance(each, ir.If))
    setup = replace(setup, then_body=(*setup.then_body[:-1], *inits, setup.then_body[-1]))
    prologue[position : position + 1] = ir.Allocate(buffer, span=here()), setup
    tracer.prologue = tuple(prologue)
    return Array(buffer)


def _effect(op: str, *args: object) -> ir.Stmt:
    return ir.Evaluate(call("T.alloc_barrier", op, *args), span=here())


def _empty_setup(launch: ir.Launch) -> ir.Body:
    setup = ir.If((linear_thread(launch) == 0).expr, (_effect("fence_mbarrier_init"),), span=here())
    if math.prod(launch.cluster) > 1:
        return setup, _effect("cluster_arrive", ".release", ""), _effect("cluster_wait", "")
    return setup, ir.Evaluate(ir.Call("sync_threads", (), dtypes.int32), span=here())


def barrier_address(value: object, what: str) -> ir.AddressOf:
    """Of `bar[i]`, or of the first of `bar`."""
    buffer: ir.Buffer | None = None
    indices: tuple[Expr, ...] = ()
    if isinstance(value, Array):
        buffer, indices = value.buffer, build.whole(value.buffer).starts
    elif isinstance(value, Scalar) and value.origin is not None:
        buffer, indices = value.origin.buffer, value.origin.index_exprs()
    if buffer is None or buffer.scope is not Scope.SHARED or buffer.dtype != dtypes.uint64:
        raise mistake(
            f"{what} needs an mbarrier, but got {describe(value)}",
            "pass `bar` or `bar[i]`, after `bar = T.alloc_barrier(arrive_count)`",
        )
    return ir.AddressOf(buffer, indices, True, span=here())


def byte_count(value: object, what: str) -> Expr:
    return in_range(value, f"the byte count of {what}", 0, MAX_COUNT)


def parity_of(value: object, what: str) -> Expr:
    """The hardware looks at the lowest bit alone."""
    parity = build.cast(integer(value, f"the parity of {what}"), dtypes.int32)
    low, high = in_kernel(what)[0].facts.bounds(parity)
    return parity if low >= 0 and high <= 1 else build.call("bit_and", parity, 1)


@builtin
def mbarrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    """One arrival for each thread that runs this; with `cta_id`, at the barrier of that block."""
    what = "T.mbarrier_arrive"
    address = barrier_address(mbarrier, what)
    if cta_id is None:
        issue(what, "mbarrier_arrive", address, "cta")
    else:
        rank = in_range(cta_id, "cta_id", 0, math.prod(enclosing_launch(what).cluster) - 1)
        issue(what, "mbarrier_arrive", call(what, "map_shared_rank", address, rank), "cluster")


@builtin
def mbarrier_wait_parity(mbarrier: object, parity: object) -> None:
    """Wait while the barrier's phase has this parity: on a fresh one, 1 passes and 0 waits."""
    what = "T.mbarrier_wait_parity"
    issue(what, "mbarrier_wait", barrier_address(mbarrier, what), parity_of(parity, what))


@builtin
def mbarrier_expect_tx(mbarrier: object, tx: object) -> None:
    """Have the present phase wait for `tx` more bytes, for each thread that runs this."""
    what = "T.mbarrier_expect_tx"
    issue(what, "mbarrier_expect", barrier_address(mbarrier, what), byte_count(tx, what))


@builtin
def mbarrier_arrive_expect_tx(mbarrier: object, tx: object) -> None:
    what = "T.mbarrier_arrive_expect_tx"
    issue(what, "mbarrier_arrive_expect", barrier_address(mbarrier, what), byte_count(tx, what), "cta")


@builtin
def cp_async_barrier_noinc(barrier: object) -> None:
    """One arrival for each thread, once the `cp.async` copies that it has begun are done."""
    what = "T.cp_async_barrier_noinc"
    issue(what, "mbarrier_arrive_async", barrier_address(barrier, what))


@builtin
def block_rank_in_cluster() -> Scalar:
    return Scalar(block_rank(enclosing_launch("T.block_rank_in_cluster")))


@builtin
def cluster_arrive() -> None:
    issue("T.cluster_arrive", "cluster_arrive", ".release", "")


@builtin
def cluster_arrive_relaxed() -> None:
    """An arrival that does not make this thread's writes visible."""
    issue("T.cluster_arrive_relaxed", "cluster_arrive", ".relaxed", "")


@builtin
def cluster_wait() -> None:
    issue("T.cluster_wait", "cluster_wait", "")


@builtin
def cluster_sync() -> None:
    """A barrier for every thread of the cluster."""
    issue("T.cluster_sync", "cluster_arrive", ".release", "")
    issue("T.cluster_sync", "cluster_wait", "")


@builtin
def fence_proxy_async() -> None:
    """Order this thread's ordinary accesses with later bulk copies and asynchronous products."""
    issue("T.fence_proxy_async", "fence_proxy_async", "")
