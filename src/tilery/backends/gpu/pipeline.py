"""The passes that take one launch to per-thread code, on any GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tilery.backends.gpu.barriers import insert_barriers
from tilery.backends.gpu.block_order import order_blocks
from tilery.backends.gpu.groups import launch_of, whole_block
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.narrow_indices import narrow_indices
from tilery.backends.gpu.shared_memory import place_shared_memory
from tilery.backends.gpu.shorten_lives import shorten_lives
from tilery.backends.gpu.tiles import lower_tiles
from tilery.backends.gpu.tiles.lodging import lodge_fragments
from tilery.backends.gpu.tiles.unit import MatrixUnit
from tilery.errors import CompileError
from tilery.ir import PrimFunc
from tilery.ir.effects import accesses
from tilery.passes.check_races import check_races
from tilery.passes.guard_accesses import guard_accesses
from tilery.passes.limits import check_thread_memory, limit_unrolling
from tilery.passes.runner import Pass, bound
from tilery.passes.simplify import simplify


def pipeline(
    launch: PrimFunc,
    model: GpuModel,
    pass_configs: Mapping[str, Any] | None = None,
    *,
    tile_passes: Sequence[Pass] = (),
    matrix_unit: MatrixUnit | None = None,
    thread_passes: Sequence[Pass] = (),
    ordered_passes: Sequence[Pass] = (),
) -> list[Pass]:
    """A target adds passes over whole tiles, over per-thread code, and over that code with its barriers."""
    is_by_hand = (pass_configs or {}).get("tl.disable_thread_storage_sync")
    by_hand = {access.buffer for access in accesses(launch)} if is_by_hand else None
    guards = [] if launch_of(launch).thread_level else [guard_accesses]
    return [
        bound(check_threads, model=model),
        simplify,  # Writes out names in indices, which every analysis below reads.
        check_races,
        limit_unrolling,
        bound(lodge_fragments, model=model),
        *tile_passes,
        bound(shorten_lives, model=model),
        bound(lower_tiles, model=model, matrix_unit=matrix_unit),
        *guards,
        *thread_passes,
        bound(place_shared_memory, model=model),  # Tiles that share bytes need barriers too.
        bound(insert_barriers, model=model, by_hand=by_hand),
        *ordered_passes,
        order_blocks,  # Late, since it hides from the analyser which block is which.
        bound(narrow_indices, model=model),
    ]


def check_threads(func: PrimFunc, model: GpuModel) -> PrimFunc:
    launch = launch_of(func)
    if (count := whole_block(launch).count) > model.max_threads:
        raise CompileError(
            f"this kernel has {count} threads in a block, but max_threads_per_block is "
            f"{model.max_threads} on {model.name}",
            hint="pass fewer as threads= to T.Kernel; or, if the device has more, "
            f'say so with "{model.name} -max_threads_per_block=VALUE"',
            span=launch.span,
        )
    check_thread_memory(launch, model.name)
    return func
