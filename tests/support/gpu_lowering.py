"""Runs the shared GPU passes for a made-up target."""

from dataclasses import replace

from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.pipeline import pipeline
from tilery.compiler.driver import SHARED_PIPELINE
from tilery.compiler.split import split_host
from tilery.ir import Call
from tilery.ir.traversal import walk
from tilery.passes.runner import run_passes

MODEL = GpuModel("a test", 48 * 1024, 1024, warp_size=32, vector_bytes=16, has_named_barriers=True)


def lowered(func, pass_configs=None, **changes):
    _, (launch,) = split_host(run_passes(func, SHARED_PIPELINE), ())
    return run_passes(launch, pipeline(launch, replace(MODEL, **changes), pass_configs))


def calls(func, op):
    return [node for node in walk(func) if isinstance(node, Call) and node.op == op]
