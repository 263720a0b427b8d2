"""`tilery show`: print one stage of a kernel's compilation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from typing import Any

from tilery.abi import KernelDefinition
from tilery.cli.programs import prepare
from tilery.cli.reporting import Report, UsageError
from tilery.targets import Target


class Stage(StrEnum):
    IR = "ir"
    SCHEDULE = "schedule"
    LAYOUT = "layout"
    LOWERED = "lowered"
    SOURCE = "source"
    HOST = "host"
    DEFINITION = "definition"
    PTX = "ptx"
    SASS = "sass"


def show(reference: str, assignments: Sequence[str], stage: Stage, target: str | None) -> Report:
    program = prepare(reference, assignments, (), target)
    data: dict[str, Any] = {"kernel": program.name, "stage": stage}
    if stage is Stage.IR:
        text = program.func.script()
        return Report(text, {**data, "text": text})
    chosen = program.target
    if stage is Stage.SCHEDULE:
        from tilery.schedules import explain

        schedule = explain(program.func, chosen)
        text, data["rule"], data["values"] = str(schedule), schedule.rule, dict(schedule.values)
        return Report(text, {**data, "target": str(chosen), "text": text})
    if stage in (Stage.PTX, Stage.SASS) and chosen.kind not in ("cuda", "cuda-sim"):
        if target is not None:
            raise UsageError(f"only CUDA targets have {stage.upper()}", hint="use --target cuda")
        chosen = Target("cuda -arch=sm_80")
    if stage is Stage.LAYOUT and chosen.kind in ("cpu", "interpreter"):
        if target is not None:
            raise UsageError("only GPU targets spread a fragment over threads", hint="use --target cuda")
        chosen = Target("cuda -arch=sm_80")
    kernel = program.compile(chosen)
    match stage:
        case Stage.LAYOUT:
            from tilery.cli.layouts import describe_layouts

            text, data["fragments"] = describe_layouts(kernel.artifact)
        case Stage.LOWERED:
            text = "\n".join(definition.body.script() for definition in kernel.definitions)
        case Stage.SOURCE:
            text = kernel.kernel_source
        case Stage.HOST:
            text = kernel.host_source
        case Stage.DEFINITION:
            text = "\n".join(map(_describe, kernel.definitions))
            data["definitions"] = [_as_data(definition) for definition in kernel.definitions]
        case Stage.PTX:
            text = kernel.get_ptx()
        case Stage.SASS:
            text = kernel.get_sass()
    return Report(text, {**data, "target": str(kernel.target), "text": text})


def _as_data(definition: KernelDefinition) -> dict[str, Any]:
    return {
        "options": asdict(definition.options),
        "block_dim": definition.block_dim,
        "buffers": [asdict(binding) for binding in definition.buffers],
        "tensor_maps": [asdict(binding) for binding in definition.tensor_maps],
        "scalars": [asdict(binding) for binding in definition.scalars],
    }


def _describe(definition: KernelDefinition) -> str:
    lines = [f"{definition.options.kernel_name}: block_dim {definition.block_dim}"]
    for binding in definition.buffers:
        size = "dynamic size" if binding.size is None else f"{binding.size} elements"
        meta = ", extended meta" if binding.has_extended_meta else ""
        lines.append(
            f"  buffer {binding.id} {binding.name}: {binding.dtype}, {binding.visibility}, {size}{meta}"
        )
    lines += [f"  scalars: {binding.count} of {binding.dtype}" for binding in definition.scalars]
    return "\n".join(lines)
