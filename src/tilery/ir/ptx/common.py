"""The instructions that any per-thread program may come to use."""

from __future__ import annotations

from tilery.ir.ptx.row import Instruction

ROWS = {
    # Only a copy of 16 bytes can bypass the L1 cache. Bytes past `size` are zeros.
    "cp_async": Instruction(
        "to: shared, from: global, bytes: const, cache: ca|cg",
        "cp.async.$cache.shared.global [$to], [$from], $bytes;",
        since=80,
    ),
    "cp_async_padded": Instruction(
        "to: shared, from: global, size: b32, bytes: const, cache: ca|cg",
        "cp.async.$cache.shared.global [$to], [$from], $bytes, $size;",
        since=80,
    ),
    "cp_async_commit": Instruction("", "cp.async.commit_group;", since=80),
    "cp_async_wait": Instruction("pending: const", "cp.async.wait_group $pending;", since=80),
    "bar_sync": Instruction("barrier: b32, threads: b32", "bar.sync $barrier, $threads;"),
    # Two conversions in one.
    "cvt_pair": Instruction(
        "low: f32, high: f32, type: f16|bf16 -> b32",
        "cvt.rn.${type}x2.f32 $result, $high, $low;",
        since=80,
        has_effect=False,
    ),
}
