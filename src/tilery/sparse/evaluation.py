"""`evaluate`: compile a line of index notation for the operands at hand, remember the kernel, and call it."""

from __future__ import annotations

import functools
import string
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery import settings
from tilery.abi import CompileOptions
from tilery.arrays.sparse import Tensor
from tilery.arrays.sparse.validation import value_dtype
from tilery.errors import ArgumentError
from tilery.kernel.notation.kernel import NotationKernel, compile_signature
from tilery.kernel.notation.operands import NUMBER_TYPES, bind, describe, in_order, number_dtype
from tilery.kernel.notation.signatures import Formats, stated_signature, with_operands
from tilery.notation import parse
from tilery.targets import Target, TargetLike

RESULT = "out"  # in an expression that the user did not write as text
_MAX_KERNELS = 512

# By text, target and formats. Each was compiled for its first operands, and keeps variants for others.
_kernels: dict[tuple[Any, ...], NotationKernel] = {}


def evaluate(
    expression: str,
    /,
    *,
    formats: Formats | None = None,
    out: Any = None,
    target: TargetLike = "auto",
    **operands: Any,
) -> Any:
    """Compute one line of index notation, such as "y(i) = A(i,j) * x(j)", on the operands named in it.

    The result is a dense array unless `formats` names it, and then it is a `sparse.Tensor`. An operand
    that `formats` names is converted to that format. `out` is a result to overwrite.
    """
    return kernel_for(expression, operands, formats, out, target).call_by_name(operands, out)


def kernel_for(
    text: str, operands: Mapping[str, Any], formats: Formats | None, out: Any, target: TargetLike
) -> NotationKernel:
    if target is None or target == "auto":
        target = Target.current() or settings.default_target()
    elif not isinstance(target, str):
        target = Target(target)
    try:
        key = (text, target, *formats.items()) if formats else (text, target)
        kernel = _kernels.get(key)
    except (TypeError, AttributeError):  # Compiling words the mistake.
        return _first_kernel(text, operands, formats, out, target)
    if kernel is None:
        if len(_kernels) >= _MAX_KERNELS:
            _kernels.clear()
        kernel = _kernels[key] = _first_kernel(text, operands, formats, out, target)
    return kernel


def _first_kernel(
    text: str, operands: Mapping[str, Any], formats: Formats | None, out: Any, target: TargetLike
) -> NotationKernel:
    stated = stated_signature(text, formats, None, None)
    values, _ = in_order(parse(text), (), operands, out)
    pairs = zip(stated.operands, bind(stated, values), strict=True)
    described = tuple(describe(operand, bound, stated) for operand, bound in pairs)
    signature = with_operands(stated, described, stated.result, stated.gives_tensor)
    return compile_signature(signature, CompileOptions(target=Target(target)))


def evaluate_into(tensor: Tensor, text: str, operands: Mapping[str, Any]) -> Tensor:
    """`tensor` itself, overwritten, or a result that was computed in another dtype and cast to its own."""
    kernel = kernel_for(text, operands, {RESULT: tensor.format}, tensor, "auto")
    types: dict[str, Any] = {
        name: type(each) if type(each) in NUMBER_TYPES else each.dtype for name, each in operands.items()
    }
    dtype = _result_dtype(text, tuple(types.items()))
    if tensor.dtype == dtype:
        kernel.call_by_name(operands, tensor)
        return tensor
    if not np.can_cast(dtype, tensor.dtype, "same_kind"):
        raise ArgumentError(
            f"cannot assign values of dtype {dtype} to {tensor!r}",
            hint=f"make the result with dtype={dtype!r}",
        )
    result: Tensor = kernel.call_by_name(operands, Tensor(tensor.shape, tensor.format, dtype))
    return result.astype(tensor.dtype)


@functools.lru_cache(maxsize=_MAX_KERNELS)
def _result_dtype(text: str, types: tuple[tuple[str, Any], ...]) -> str:
    """`types` has the dtype of each array, and the class of each Python number."""
    arrays = {name: value_dtype(kind) for name, kind in types if not isinstance(kind, type)}
    numbers = {name: number_dtype(kind(), [*arrays.values()]) for name, kind in types if name not in arrays}
    return stated_signature(text, None, arrays | numbers, None).result.dtype


def operand_name(position: int) -> str:
    return string.ascii_uppercase[position] if position < 26 else f"T{position}"
