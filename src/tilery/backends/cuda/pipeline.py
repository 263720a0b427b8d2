"""The passes that take one launch to what the CUDA printer prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery.backends.cuda.legalize import select_instructions
from tilery.backends.gpu import pipeline as shared
from tilery.backends.gpu.legalize import legalize_scalars, refuse_vector_types, wrap_data_arithmetic
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.reports import record_prints
from tilery.ir import PrimFunc
from tilery.passes.runner import Pass


def pipeline(launch: PrimFunc, model: GpuModel, arch: str, pass_configs: Mapping[str, Any]) -> list[Pass]:
    return [
        shared.bound(refuse_vector_types, model=model),
        *shared.pipeline(launch, model, pass_configs, ordered_passes=[wrap_data_arithmetic]),
        record_prints,
        legalize_scalars,
        select_instructions,
    ]
