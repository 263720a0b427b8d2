"""`tilery.tvm.tirx`: builds scalar expressions, as the `T` functions of the same names do."""

from tilery.language import Cast, Select, reinterpret
from tilery.language.scalars import Scalar as PrimExpr
from tilery.language.scalars import expression

__all__ = ["Cast", "PrimExpr", "Select", "const", "reinterpret"]


def const(value: object, dtype: object = None) -> PrimExpr:
    """`value` as a `dtype`; without one, as the literal that it would be in a kernel."""
    return PrimExpr(expression(value)) if dtype is None else Cast(dtype, value)
