"""`tilery.tvm.tirx`: classes of the IR, and the `T` functions that build scalar expressions."""

from tilery.ir import Bind, Buffer, BufferLoad, BufferStore, Call, DeclBuffer, Evaluate, For, PrimFunc, Var
from tilery.language import Cast, Select, reinterpret
from tilery.language.scalars import Scalar as PrimExpr
from tilery.language.scalars import expression

from . import stmt_functor

__all__ = [
    "Bind",
    "Buffer",
    "BufferLoad",
    "BufferStore",
    "Call",
    "Cast",
    "DeclBuffer",
    "Evaluate",
    "For",
    "PrimExpr",
    "PrimFunc",
    "Select",
    "Var",
    "const",
    "reinterpret",
    "stmt_functor",
]


def const(value: object, dtype: object = None) -> PrimExpr:
    """`value` as a `dtype`; without one, as the literal that it would be in a kernel."""
    return PrimExpr(expression(value)) if dtype is None else Cast(dtype, value)
