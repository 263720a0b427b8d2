"""A comment above each generated function that says what its pointers cannot: shapes, grid and scratch.

An edit carries the comment along, so one that was made for another kernel can be refused.
"""

from __future__ import annotations

import re

from tilery.abi import KernelDefinition
from tilery.backends.cfamily.text import comment
from tilery.backends.plan_text import expression_text, sizes_text
from tilery.errors import CompileError, Span
from tilery.ir import Buffer, Expr, Launch, Var

_STAMP = re.compile(r"/\*\s*Made for (\(.*?\sbytes\s+of\s+scratch)\s*\*/", re.DOTALL)


def stamp(definition: KernelDefinition, scratch_bytes: Expr, *, has_threads: bool = False) -> str:
    func = definition.body
    (launch,) = (node for node in func.body if isinstance(node, Launch))
    params = ", ".join(map(_param_text, func.params))
    threads = f" by {definition.block_dim} threads" * has_threads
    return comment(
        f"Made for ({params}), a grid of {sizes_text(launch.grid)}{threads} "
        f"and {expression_text(scratch_bytes)} bytes of scratch"
    )


def _param_text(param: Buffer | Var) -> str:
    if isinstance(param, Var):
        return f"{param.name}: {param.dtype}"
    strides = "" if param.strides is None else f" by {sizes_text(param.strides)}"
    return f"{param.name}: {param.dtype} {sizes_text(param.shape)}{strides}"


def check_stamps(edited: str, file: str, generated: str, kernel_name: str) -> None:
    """Source with no stamp was written by hand, and only its compiler can check it."""
    expected = [_words(found[1]) for found in _STAMP.finditer(generated)]
    stamps = list(_STAMP.finditer(edited))
    for position, found in enumerate(stamps):
        allowed = [expected[position]] if len(stamps) == len(expected) else expected
        if _words(found[1]) not in allowed:
            raise CompileError(
                f"this source was made for another signature: {_words(found[1])}, "
                f"but {kernel_name} has {' or '.join(allowed)}",
                hint="make the edit again in this kernel's own source; "
                "or, if the code suits this signature too, delete the comment",
                span=Span(file, edited.count("\n", 0, found.start()) + 1),
            )


def _words(text: str) -> str:
    """Undoes the wrapping of a code formatter."""
    return " ".join(re.sub(r"\n\s*\* ", " ", text).split())
