"""What a compiled CUDA kernel is made of, and what it takes of a GPU."""

from __future__ import annotations

import re

from tilery.abi import Artifact
from tilery.backends.gpu.host.program import Program
from tilery.backends.gpu.host.resources import Resources
from tilery.drivers.nvrtc import disassemble
from tilery.errors import TargetError

_KINDS = ("cuda", "cuda-sim")


def _program(artifact: Artifact, wanted: str) -> Program:
    target = artifact.options.target
    if target.kind not in _KINDS:
        raise TargetError(
            f"{artifact.plan.name} was compiled for the {target.kind} target, which has no {wanted}",
            hint='compile it with target="cuda", which needs no GPU',
        )
    return Program.of(artifact)


def ptx_of(artifact: Artifact) -> str:
    return _program(artifact, "PTX").parts["ptx"].decode()


def sass_of(artifact: Artifact) -> str:
    return disassemble(_program(artifact, "SASS").parts["cubin"])


def resources_of(program: Program) -> Resources:
    log = program.parts["log"].decode()

    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    dynamic = max((entry.shared_bytes for entry in program.entries), default=0)
    return Resources(
        most(r"Used (\d+) registers"),
        most(r"(\d+) bytes spill stores"),
        dynamic + most(r"(\d+) bytes smem"),
        most(r"(\d+) bytes stack frame"),
    )
