"""The passes that take one launch to what the CUDA printer prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery.backends.cuda.hopper.producers import add_producer_warp
from tilery.backends.cuda.hopper.transfers import lower_transfers
from tilery.backends.cuda.legalize import select_instructions
from tilery.backends.cuda.pairs import pair_conversions
from tilery.backends.cuda.printer import capability_of
from tilery.backends.cuda.tiles.addresses import hoist_addresses
from tilery.backends.cuda.tiles.fences import commit_products, fence_proxies, pin_accumulators
from tilery.backends.cuda.tiles.panels import copy_by_panels
from tilery.backends.cuda.tiles.pipelining import pipeline_copies
from tilery.backends.cuda.tiles.tensor_cores import TensorCores
from tilery.backends.cuda.warps import track_lanes
from tilery.backends.gpu import pipeline as shared
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.legalize import legalize_scalars, refuse_vector_types, wrap_data_arithmetic
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.reports import record_prints
from tilery.backends.gpu.swizzle import undescribable_memory
from tilery.backends.gpu.swizzling import swizzle_tiles
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass, bound

_WITHOUT_PRODUCER = ("tl.disable_warp_specialized", "tl.disable_tma_lower")


def pipeline(launch: PrimFunc, model: GpuModel, arch: str, pass_configs: Mapping[str, Any]) -> list[Pass]:
    generation = capability_of(arch)
    tensor_cores = TensorCores(
        arch,
        allows_tf32=bool(pass_configs.get("tl.enable_fast_math")),
        has_wgmma=arch == "sm_90a" and not pass_configs.get("tl.disable_wgmma"),
        undescribable=undescribable_memory(launch),
    )
    # Stages need barriers that the program does not have.
    has_barriers = not launch_of(launch).thread_level and not pass_configs.get(
        "tl.disable_thread_storage_sync"
    )
    has_producer = arch == "sm_90a" and not any(map(pass_configs.get, _WITHOUT_PRODUCER))
    tile_passes = [
        *[bound(add_producer_warp, model=model)] * (has_producer and has_barriers),
        track_lanes,  # A producer warp must not be counted at the block's barrier.
        *[bound(pipeline_copies, model=model)] * (generation >= 80 and has_barriers),
        *[bound(lower_transfers, model=model)] * (generation >= 90),
        *[copy_by_panels] * tensor_cores.has_wgmma,
        commit_products,
    ]
    return [
        bound(refuse_vector_types, model=model),
        *shared.pipeline(
            launch,
            model,
            pass_configs,
            tile_passes=tile_passes,
            matrix_unit=tensor_cores if generation >= 80 else None,
            thread_passes=[swizzle_tiles, pin_accumulators],
            ordered_passes=[fence_proxies, wrap_data_arithmetic],
        ),
        record_prints,
        legalize_scalars,
        *[pair_conversions] * (generation >= 80),
        select_instructions,
        hoist_addresses,
    ]
