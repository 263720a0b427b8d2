"""All-dense index notation on arrays that are on a GPU, and stay there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilery.abi import CompileOptions
from tilery.abi.signature import Signature
from tilery.arrays import dense, dlpack, places
from tilery.compiler.editing import compile_with_edits
from tilery.errors import ArgumentError
from tilery.kernel.kernel import Kernel
from tilery.kernel.notation.operands import Shape
from tilery.notation import parse
from tilery.notation.dense import is_dense, loop_nest


class DeviceCalls:
    """The variants of one expression. Each is an ordinary kernel, which checks and allocates the arrays."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[Signature, str, int, bool], Kernel] = {}

    def run(
        self, signature: Signature, options: CompileOptions, arrays: Sequence[Any], out: Any, extents: Shape
    ) -> Any:
        _check_supported(signature)
        if out is not None:
            _check_overlap(signature, arrays, out)
        # A new result belongs with the first array, so that must be one on the device.
        first = next((at for at, each in enumerate(arrays) if places.kind_of(each)), 0)
        key = (signature, options.target.kind, first, out is None)
        if key not in self._kernels:
            func = loop_nest(signature)
            func = replace(func, params=_leading(first, func.params))
            options = replace(options, signature=None, out_idx=(len(arrays),) if out is None else ())
            artifact, from_cache = compile_with_edits(func, options)
            self._kernels[key] = Kernel(artifact, from_cache=from_cache)
        result = self._kernels[key](*_leading(first, [*arrays, *[out] * (out is not None), *extents]))
        return result if out is None else out


def _leading(first: int, items: Sequence[Any]) -> tuple[Any, ...]:
    return (items[first], *items[:first], *items[first + 1 :])


def _check_supported(signature: Signature) -> None:
    tensors = (*signature.operands, signature.result)
    is_plain = is_dense(signature) and all(each.format == "dense" for each in tensors)
    if not is_plain or signature.gives_tensor or any(each.dtype.startswith("complex") for each in tensors):
        raise ArgumentError(
            f"{signature.text} has an array on a device, so every tensor must be a dense, real array",
            hint="pass host arrays",
        )


def _check_overlap(signature: Signature, arrays: Sequence[Any], out: Any) -> None:
    assignment = parse(signature.text)
    by_name = {operand.name: array for operand, array in zip(signature.operands, arrays, strict=True)}
    for access in assignment.accesses:
        if access.indices != assignment.result.indices and _share_memory(by_name[access.name], out):
            raise ArgumentError(
                f"out is also the operand {access.name}, whose other elements {signature.text} reads",
                hint="leave out `out`, to get a new array",
            )


def _share_memory(a: Any, b: Any) -> bool:
    first, second = places.device_view(a), places.device_view(b)
    if first is None or second is None:
        return first is second and dense.overlap(dense.view(a), dense.view(b))
    return first.space == second.space and dense.overlap(dlpack.phantom(first), dlpack.phantom(second))
