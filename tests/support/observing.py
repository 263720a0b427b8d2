"""All that can be seen of a kernel, as plain values that compare across processes."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence

import numpy as np

import tilery
import tilery.language as T
from support import programs
from tilery.abi import KernelSettings
from tilery.autotuner import AutoTuner, set_autotune_inputs
from tilery.ir import Node, PrimFunc
from tilery.kernel.kernel import Adapter

OPTIONS = {
    "target": "cpu",
    "pass_configs": {"tl.enable_fast_math": False},
    "compile_flags": ["--use_fast_math"],
    "settings": KernelSettings(kernel_name="product"),
}
A = np.arange(5 * 33, dtype=np.float32).reshape(5, 33) % 3
B = np.arange(33 * 40, dtype=np.float32).reshape(33, 40) % 5


def matmul(block):
    return programs.matmul(T.dynamic("m"), 40, 33, block=block)


def _options(kind):
    return OPTIONS | {"target": "cuda-sim"} if kind == "cuda-sim" else OPTIONS


def compiled(kind):
    if kind != "notation":
        return tilery.compile(matmul(16), [2], **_options(kind))
    formats = {"A": "csr", "B": "csr", "C": "csr"}
    return tilery.compile("C(i,j) = A(i,k) * B(k,j)", formats=formats, dtype="float32", **OPTIONS)


def tuned(kind):
    tuner = AutoTuner.from_kernel(matmul, [{"block": 16}]).set_compile_args(out_idx=[2], **_options(kind))
    with set_autotune_inputs(A, B):
        return tuner.set_profile_args(ref_prog=np.matmul).run(warmup=1, rep=1).kernel


def observe(kernel):
    """Each public attribute, what the kernel computes, and how it words wrong calls."""
    result = kernel(A, B)  # First, since a tuner has run its kernel, and that leaves a report.
    seen = _attributes(kernel) | {"repr": repr(kernel), "type": type(kernel).__name__}
    seen["sources"] = kernel.get_kernel_source(), kernel.get_host_source()
    # Its own business is how it was obtained: its binary may be an export's.
    seen["artifact"] = _plain(dataclasses.replace(kernel.artifact, binary=b"", is_exported=False))
    if kernel.resources:
        seen["ptx"] = kernel.get_ptx()
    seen["result"] = type(result).__name__, getattr(result, "to_dense", lambda: result)().tolist()
    for label, arguments in {"count": (A,), "shape": (A, B[1:]), "rank": (A[0], B)}.items():
        try:
            kernel(*arguments)
        except tilery.ArgumentError as error:
            seen[f"wrong {label}"] = str(error)
    return seen


def _attributes(thing):
    seen = {}
    for name in dir(thing):
        if not name.startswith("_"):
            try:
                seen[name] = _plain(getattr(thing, name))
            except tilery.TileryError as error:
                seen[name] = str(error)
    return seen


def _plain(value):
    if value is None or isinstance(value, str | bytes | int | float | frozenset):
        return value
    if isinstance(value, PrimFunc):
        return value.script()
    if isinstance(value, Node | tilery.Target | tilery.Kernel):
        return repr(value)
    if isinstance(value, Adapter):
        return _attributes(value)
    if inspect.ismethod(value):
        return value.__qualname__
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item) for item in value]
    return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
