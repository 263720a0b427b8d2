"""The passes that take one launch to what the WGSL printer prints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilery import dtypes
from tilery.backends.gpu import pipeline as shared
from tilery.backends.gpu.groups import launch_of
from tilery.backends.gpu.legalize import legalize_scalars, refuse_vector_types
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.refusals import RefusalError, refuse_dtypes, refuse_grid_waits
from tilery.backends.gpu.reports import record_reports
from tilery.backends.gpu.swizzling import swizzle_tiles
from tilery.backends.wgsl.arithmetic import expand_remainders, hide_from_fast_math, legalize_operators
from tilery.backends.wgsl.barriers import fence_global_memory, prove_uniformity
from tilery.backends.wgsl.branches import order_evaluation
from tilery.backends.wgsl.memory import pack_memory
from tilery.backends.wgsl.printer import can_print
from tilery.backends.wgsl.unroll import unroll_loops
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import AddressOf, Call, Cast, Expr, Node, PointerType, PrimFunc, Scope
from tilery.ir.traversal import children
from tilery.passes.legalize import legalize_arithmetic, lower_private_atomics
from tilery.passes.runner import Pass, bound

_DTYPES_HINT = "use a dtype of up to 32 bits"


def pipeline(launch: PrimFunc, model: GpuModel, pass_configs: Mapping[str, Any]) -> list[Pass]:
    return [
        bound(refuse_vector_types, model=model),
        bound(refuse_dtypes, target=model.name, is_refused=_is_missing, hint=_DTYPES_HINT),
        bound(refuse_grid_waits, target=model.name),
        *shared.pipeline(launch, model, pass_configs, thread_passes=[swizzle_tiles]),
        fence_global_memory,  # Before the buffer of reports, which needs no order.
        record_reports,
        prove_uniformity,
        bound(lower_private_atomics, scopes=(Scope.LOCAL, Scope.VAR)),
        expand_remainders,
        legalize_scalars,
        unroll_loops,  # Constant offsets make constant shifts below.
        pack_memory,
        legalize_arithmetic,
        legalize_operators,
        bound(refuse_the_rest, model=model),
        hide_from_fast_math,  # After all folding.
        order_evaluation,
    ]


def _is_missing(dtype: DType) -> bool:
    return dtype.bits == 64


def refuse_the_rest(func: PrimFunc, model: GpuModel) -> PrimFunc:
    """Name the first operation that is left and that WGSL lacks. The host checks that int64 sizes fit."""
    pending: list[tuple[Node, Span | None]] = [(node, func.span) for node in reversed(launch_of(func).body)]
    while pending:
        node, span = pending.pop()
        span = node.span or span
        if isinstance(node, Call) and not can_print(node):
            raise RefusalError(node.op, model.name, hint='compile it for "cpu" or "cuda"', span=span)
        if isinstance(node, Call) and node.op == "origin":
            continue
        if isinstance(node, Cast) and node.dtype == dtypes.int32 and not children(node.value):
            continue
        if isinstance(node, Expr) and not isinstance(node, AddressOf) and _is_missing(node.dtype):
            feature = "pointers" if isinstance(node.ty, PointerType) else f"{node.dtype} arithmetic"
            raise RefusalError(feature, model.name, hint=_DTYPES_HINT, span=span)
        pending += [(child, span) for child in reversed(children(node))]
    return func
