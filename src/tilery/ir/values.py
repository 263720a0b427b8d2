"""The value of an expression for whole arrays of its variables, which broadcast together."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilery.ir import build, evaluate
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Call, Cast, Const, Expr, Select


def compute(expr: Expr, look_up: Callable[[Expr], Array]) -> Array:
    """`look_up` is asked for each variable, load or intrinsic. Both arms of a select are computed."""
    match expr:
        case Const():
            return build.as_array(expr)
        case Cast(value):
            return evaluate.convert(compute(value, look_up), expr.dtype)
        case Select(condition, if_true, if_false):
            return np.where(
                compute(condition, look_up), compute(if_true, look_up), compute(if_false, look_up)
            )
        case Call(op, args) if evaluate.can_apply(op):
            return evaluate.apply(op, [compute(arg, look_up) for arg in args], expr.dtype)
    return look_up(expr)
