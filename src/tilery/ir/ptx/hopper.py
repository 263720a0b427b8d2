"""Barriers in memory, clusters and bulk copies."""

from __future__ import annotations

from tilery.ir.ptx.row import Instruction

_WAIT = """.reg .pred done;
WAIT:
mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity;
@!done bra WAIT;"""

ROWS = {
    # An mbarrier is a shared uint64. A phase completes once `count` threads have arrived and the expected
    # bytes have landed. With the space "cluster", `barrier` may be what `map_shared_rank` gave.
    "mbarrier_init": Instruction(
        "barrier: shared, count: b32", "mbarrier.init.shared::cta.b64 [$barrier], $count;", since=90
    ),
    "mbarrier_arrive": Instruction(
        "barrier: shared, space: cta|cluster", "mbarrier.arrive.shared::$space.b64 _, [$barrier];", since=90
    ),
    "mbarrier_expect": Instruction(
        "barrier: shared, bytes: b32", "mbarrier.expect_tx.shared::cta.b64 [$barrier], $bytes;", since=90
    ),
    "mbarrier_arrive_expect": Instruction(
        "barrier: shared, bytes: b32, space: cta|cluster",
        "mbarrier.arrive.expect_tx.shared::$space.b64 _, [$barrier], $bytes;",
        since=90,
    ),
    # Arrives once the copies that this thread began with `move_async` are done.
    "mbarrier_arrive_async": Instruction(
        "barrier: shared", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$barrier];", since=90
    ),
    # Blocks while the present phase has this parity.
    "mbarrier_wait": Instruction("barrier: shared, parity: b32", _WAIT, since=90),
    # The same place in another block of the cluster.
    "map_shared_rank": Instruction(
        "address: generic, rank: b32 -> b64",
        "mapa.u64 $result, $address, $rank;",
        since=90,
        has_effect=False,
        orders_memory=False,
    ),
    "bulk_copy_to_cluster": Instruction(
        "to: shared, from: shared, bytes: b32, barrier: shared",
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        " [$to], [$from], $bytes, [$barrier];",
        since=90,
    ),
    # Groups of bulk copies to global memory. With ".read", only their sources are free again.
    "bulk_commit": Instruction("", "cp.async.bulk.commit_group;", since=90),
    "bulk_wait": Instruction(
        "pending: const, until: |.read", "cp.async.bulk.wait_group$until $pending;", since=90
    ),
    # Each asynchronous `Gemm` is a group of its own.
    "gemm_wait": Instruction(
        "pending: const", "wgmma.wait_group.sync.aligned $pending;", since=90, specific=True
    ),
    "arrive_named": Instruction("barrier: b32, threads: b32", "bar.arrive $barrier, $threads;"),
    "sync_warp": Instruction("mask: b32", "bar.warp.sync $mask;"),
    "cluster_arrive": Instruction(
        "order: .release|.relaxed, lanes: |.aligned", "barrier.cluster.arrive$order$lanes;", since=90
    ),
    "cluster_wait": Instruction("lanes: |.aligned", "barrier.cluster.wait.acquire$lanes;", since=90),
    "fence_mbarrier_init": Instruction("", "fence.mbarrier_init.release.cluster;", since=90),
    "fence_proxy_async": Instruction(
        "space: |.global|.shared::cta|.shared::cluster", "fence.proxy.async$space;", since=90
    ),
    # True in one lane of the warp. Every lane takes part.
    "elect": Instruction("-> pred", "elect.sync _|$result, 0xffffffff;", since=90, orders_memory=False),
    # A hint, so it is dropped where it does not exist.
    "set_registers": Instruction(
        "count: const, change: dec|inc",
        "setmaxnreg.$change.sync.aligned.u32 $count;",
        since=90,
        specific=True,
    ),
}
