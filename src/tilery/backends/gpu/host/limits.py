"""A device's limits, checked by name, since drivers word them badly and some let a launch pass."""

from __future__ import annotations

import math

from tilery.abi.definition import Dim3
from tilery.backends.gpu.host.driver import Driver
from tilery.backends.gpu.host.program import Entry
from tilery.errors import Span, TargetError


def check_entry(entry: Entry, driver: Driver) -> None:
    limits = driver.limits
    threads, fewer_threads = math.prod(entry.block), "pass fewer threads= to T.Kernel"
    bindings = sum(parameter.kind in ("buffer", "extra") for parameter in entry.parameters)
    needs = [
        (threads, "threads in a block", "max_threads_per_block", limits.max_threads_per_block, fewer_threads),
        *(
            (size, f"threads along {axis}", f"max_block_dim.{axis}", limit, fewer_threads)
            for axis, size, limit in zip("xyz", entry.block, limits.max_block_dim, strict=True)
        ),
        (
            entry.shared_bytes,
            "bytes of shared memory",
            "max_shared_memory_per_block",
            limits.max_shared_memory_per_block,
            "use smaller tiles or fewer stages",
        ),
        (
            bindings,
            "buffer bindings",
            "max_bindings",
            limits.max_bindings,
            "pack tensors together, or split the kernel",
        ),
    ]
    for needed, what, name, limit, hint in needs:
        if needed > limit:
            raise _exceeded(entry, driver, f"{needed} {what}", name, limit, hint, None)


def check_grid(entry: Entry, grid: Dim3, driver: Driver, span: Span | None) -> None:
    clusters = entry.cluster or (1, 1, 1)
    for axis, blocks, limit, cluster in zip("xyz", grid, driver.limits.max_grid_dim, clusters, strict=True):
        if blocks > limit:
            hint = "give each block more work, or spread the grid over other axes"
            raise _exceeded(
                entry,
                driver,
                f"a grid of {blocks} blocks along {axis}",
                f"max_grid_dim.{axis}",
                limit,
                hint,
                span,
            )
        if blocks % cluster:
            raise TargetError(
                f"{entry.definition.options.kernel_name} has the grid {grid}, "
                f"which is not whole clusters of {clusters}",
                hint="round the grid up to a multiple of the cluster",
                span=span,
            )


def _exceeded(
    entry: Entry, driver: Driver, needed: str, name: str, limit: int, hint: str, span: Span | None
) -> TargetError:
    kernel = entry.definition.options.kernel_name
    return TargetError(
        f"{kernel} needs {needed}, but {name} of {driver.name} is {limit}", hint=hint, span=span
    )
