"""`evaluate`: compile a line of index notation for the operands at hand, remember the kernel, and call it."""

from __future__ import annotations

import functools
import string
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilery import settings
from tilery.abi import CompileOptions
from tilery.abi.signature import Signature
from tilery.arrays.sparse import Tensor
from tilery.errors import ArgumentError
from tilery.kernel.notation.kernel import NotationKernel, compile_signature
from tilery.kernel.notation.operands import bind, describe, in_order
from tilery.kernel.notation.signatures import Formats, stated_signature, with_operands
from tilery.notation import parse
from tilery.targets import Target, TargetLike

RESULT = "out"  # in an expression that the user did not write as text
_MAX_KERNELS = 512

# Any kernel of the right text, formats and target serves any operands, by compiling a variant. So the
# operands are in the key only to find the kernel that needs none, and a rough description will do.
_recent: dict[tuple[Any, ...], NotationKernel] = {}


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
    return kernel_for(expression, operands, formats, out, target)(out=out, **operands)


def kernel_for(
    text: str, operands: Mapping[str, Any], formats: Formats | None, out: Any, target: TargetLike
) -> NotationKernel:
    if target is None or target == "auto":
        target = Target.current() or settings.default_target()
    key: list[Any] = [text, target]
    for operand in operands.values():
        if type(operand) is Tensor:
            levels = operand.levels
            key += id(levels.format), levels.values.dtype
        else:
            key += type(operand), getattr(operand, "dtype", None)
    try:
        if formats:
            key += formats.items()
        return _recent[(*key, *operands)]
    except KeyError:
        if len(_recent) >= _MAX_KERNELS:
            _recent.clear()
        kernel = _recent[(*key, *operands)] = _first_kernel(text, operands, formats, out, target)
        return kernel
    except (TypeError, AttributeError):  # a target given as a dict, or a mistake
        return _first_kernel(text, operands, formats, out, target)


def _first_kernel(
    text: str, operands: Mapping[str, Any], formats: Formats | None, out: Any, target: TargetLike
) -> NotationKernel:
    stated = stated_signature(text, formats, None, None)
    values, _ = in_order(parse(text), (), operands, out)
    pairs = zip(stated.operands, bind(stated, values), strict=True)
    described = tuple(describe(operand, bound, stated) for operand, bound in pairs)
    return _compiled(with_operands(stated, described, stated.result, stated.gives_tensor), Target(target))


@functools.lru_cache(maxsize=_MAX_KERNELS)
def _compiled(signature: Signature, target: Target) -> NotationKernel:
    return compile_signature(signature, CompileOptions(target=target))


def evaluate_into(tensor: Tensor, text: str, operands: Mapping[str, Any]) -> Tensor:
    """`tensor` itself, overwritten, or a result that was computed in another dtype and cast to its own."""
    kernel = kernel_for(text, operands, {RESULT: tensor.format}, tensor, "auto")
    dtype = kernel.signature.result.dtype
    if tensor.dtype == dtype:
        kernel(out=tensor, **operands)
        return tensor
    if not np.can_cast(dtype, tensor.dtype, "same_kind"):
        raise ArgumentError(
            f"cannot assign values of dtype {dtype} to {tensor!r}",
            hint=f"make the result with dtype={dtype!r}",
        )
    result: Tensor = kernel(out=Tensor(tensor.shape, tensor.format, dtype), **operands)
    return result.astype(tensor.dtype)


def operand_name(position: int) -> str:
    return string.ascii_uppercase[position] if position < 26 else f"T{position}"
