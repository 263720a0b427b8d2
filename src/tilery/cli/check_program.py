"""`tilery check` of a tile program: compile it for CUDA, and run that code in the simulator."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import asdict, replace

from tilery import ptxsim
from tilery.cli.arguments import make_inputs
from tilery.cli.findings import simulated
from tilery.cli.programs import prepare
from tilery.cli.reporting import Report, UsageError
from tilery.cli.run import compile_edited
from tilery.errors import TargetError
from tilery.profiler.supply import copy_of
from tilery.targets import Target

_CUDA_KINDS = ("cuda", "cuda-sim")


def simulator_for(spec: Target | str | None) -> Target:
    """The simulator of a CUDA target, or of a bare architecture."""
    if isinstance(spec, str) and re.fullmatch(r"sm_\w+", spec):
        spec = f"cuda -arch={spec}"
    try:
        target = Target(spec or "cuda-sim")
    except TargetError as error:
        raise UsageError(error.message, hint=error.hint) from None
    if target.kind not in _CUDA_KINDS:
        raise UsageError(
            f"the simulator runs CUDA, and not {target.kind}", hint='pass one such as -t "cuda -arch=sm_90a"'
        )
    return Target({"kind": "cuda-sim", **target.options})


def check_program(
    reference: str,
    assignments: Sequence[str],
    input_files: Sequence[str],
    target: str | None,
    source: str | None,
    seed: int,
) -> Report:
    with simulator_for(target) as simulator:
        program = prepare(reference, assignments, input_files, target and str(simulator))
    # The architecture that the kernel itself names stands, unless the command names one.
    program = replace(
        program, target=simulator_for(program.target if program.target.kind in _CUDA_KINDS else None)
    )
    kernel = compile_edited(program, source)
    positions = [position for position in range(len(kernel.params)) if position not in kernel.out_idx]
    inputs = make_inputs(program.func, positions, program.values, program.files, seed)

    def run() -> list[ptxsim.Report]:
        kernel(*(copy_of(value) if name in program.files else value for name, value in inputs.items()))
        return kernel.last_reports

    resources = kernel.resources
    assert resources is not None
    lines = [
        program.heading(kernel),
        f"{resources.registers} registers, {resources.spill_bytes} bytes spilled, "
        f"{resources.shared_bytes} bytes of shared memory",
        *(f"remark: {remark}" for remark in kernel.remarks),
    ]
    data = {
        "kernel": program.name,
        "target": str(kernel.target),
        "assumed": program.assumed,
        "resources": asdict(resources),
        "remarks": kernel.remarks,
    }
    return simulated("\n".join(lines), data, run)
