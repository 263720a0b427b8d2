"""Signatures: from what the user states, and from the operands of a call."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilery.abi.signature import Operand, Signature
from tilery.arrays.sparse.validation import value_dtype
from tilery.errors import ArgumentError, CompileError, FormatError, did_you_mean
from tilery.formats import Format, FormatLike
from tilery.kernel.notation.operands import operand_dtype
from tilery.notation import parse
from tilery.notation.lowering import value_type

Formats = Mapping[str, FormatLike | None]


def stated_signature(text: str, formats: Formats | None, dtype: Any, index_dtype: Any) -> Signature:
    """What is left unstated is dense, float64 and int32. Each dtype is one for all operands, or a dict."""
    assignment = parse(text)
    result, operands = assignment.result, assignment.operands
    ranks = {result.name: len(result.indices), **operands}
    if formats is not None and not isinstance(formats, Mapping):
        raise CompileError(
            f"formats must be a dict, but is {formats!r}", hint='pass one such as {"A": "csr"}'
        )
    named = _by_name("formats", formats, ranks)
    dtypes, widths = _by_name("dtype", dtype, operands), _by_name("index_dtype", index_dtype, ranks)

    def describe(name: str) -> Operand:
        try:
            format = Format.parse(named.get(name, "dense"), ranks[name])
        except FormatError as error:
            raise FormatError(f"{name}: {error.message}", hint=error.hint) from None
        width = value_dtype(widths.get(name, "int32")).name
        if width not in ("int32", "int64"):
            raise ArgumentError(f"index_dtype must be int32 or int64, but is {width}")
        return Operand(name, ranks[name], str(format), operand_dtype(dtypes.get(name, "float64")).name, width)

    described = tuple(map(describe, operands))
    if assignment.accumulates and result.name not in dtypes:
        total = value_type(text, described).name  # which may be complex, and so not fit float64
        described = tuple(
            replace(each, dtype=total) if each.name == result.name else each for each in described
        )
    signature = Signature(
        str(assignment),
        described,
        describe(result.name),
        gives_tensor=result.name in named and bool(result.indices),
        stated_formats=tuple(sorted(named)),
        stated_dtypes=tuple(sorted(dtypes)),
        stated_index_dtypes=tuple(sorted(widths)),
    )
    return with_operands(signature, signature.operands, signature.result, signature.gives_tensor)


def _by_name(what: str, given: Any, names: Collection[str]) -> dict[str, Any]:
    choices = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    for name in choices:
        if name not in names:
            hint = did_you_mean(str(name), names) or f"name some of {', '.join(names)}"
            raise CompileError(f"{what} names {name!r}, which the expression does not have", hint=hint)
    return {name: choice for name, choice in choices.items() if choice is not None}


@functools.lru_cache(maxsize=1024)
def with_operands(
    signature: Signature, operands: tuple[Operand, ...], result: Operand, gives_tensor: bool
) -> Signature:
    """For other operands, from which the types of `result` follow."""
    dtype = value_type(signature.text, operands)
    if parse(signature.text).accumulates:
        held = next(operand.dtype for operand in operands if operand.name == result.name)
        if not np.can_cast(dtype, held, "same_kind"):
            raise ArgumentError(
                f"{result.name} has dtype {held}, so values of dtype {dtype} cannot be added to it"
            )
        dtype = np.dtype(held)
    # Temporaries take the result's index dtype.
    is_free = result.name not in signature.stated_index_dtypes
    width = max(each.index_dtype for each in (result, *operands)) if is_free else result.index_dtype
    result = replace(result, dtype=dtype.name, index_dtype=width)
    return replace(
        signature, operands=operands, result=result, gives_tensor=gives_tensor, refills=False, remarks=()
    )
