"""The value of an expression in every active lane."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery import dtypes
from tilery.backends.interpreter import access, operators, pointers
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import (
    Lanes,
    Mask,
    Ramp,
    Value,
    Vector,
    both,
    collapse,
    either,
    invert,
    mask_of,
    merge_taints,
    value_of,
)
from tilery.ir.build import as_array
from tilery.ir.nodes import AddressOf, BufferLoad, Call, Cast, Const, Expr, Select, Var


def evaluate(block: Block, node: Expr, lanes: Lanes) -> Value:
    """At least one lane must be active."""
    return _RULES[type(node)](block, node, lanes)


def branch(block: Block, condition: Expr, lanes: Lanes) -> Mask:
    """The active lanes in which `condition` holds."""
    value = evaluate(block, condition, lanes)
    block.require_defined(value.taint, lanes.mask, "the condition")
    return both(lanes.mask, mask_of(value.array))


def bound(block: Block, node: Expr, lanes: Lanes) -> Value:
    """A loop bound, a start or an extent. It is a `Ramp` without steps if all active lanes agree."""
    value = evaluate(block, node, lanes)
    if isinstance(value, Ramp) and not value.steps:
        return value
    if value.taint is not None:
        block.require_defined(value.taint, lanes.mask, "a bound")
        value = value_of(value.array, node.dtype)
    return collapse(value, node.dtype, lanes)


def _var(block: Block, node: Var, lanes: Lanes) -> Value:
    return block.values[node]


def _const(block: Block, node: Const, lanes: Lanes) -> Value:
    value = block.run.constants.get(id(node))
    if value is None:
        value = block.run.constants[id(node)] = value_of(as_array(node), node.type)
    return value


def _cast(block: Block, node: Cast, lanes: Lanes) -> Value:
    return operators.convert(evaluate(block, node.value, lanes), node.type)


def _load(block: Block, node: BufferLoad, lanes: Lanes) -> Value:
    indices = [evaluate(block, index, lanes) for index in node.indices]
    # A load happens where it is evaluated, whichever line built it.
    return access.load(block, node.buffer, indices, lanes, block.span)


def _call(block: Block, node: Call, lanes: Lanes) -> Value:
    op = node.op
    if op in ("and", "or"):
        return _short_circuit(block, node, lanes)
    args = [evaluate(block, arg, lanes) for arg in node.args]
    if op == "map_shared_rank":
        return pointers.map_to_rank(*args)
    return operators.apply(op, args, node.args[0].dtype, node.dtype)


def _address(block: Block, node: AddressOf, lanes: Lanes) -> Value:
    indices = [evaluate(block, index, lanes) for index in node.indices]
    return pointers.address_of(block, node.buffer, indices, lanes)


def _undefined(value: Value) -> Mask:
    return value.taint is not None and mask_of(np.asarray(value.taint != 0))


def _short_circuit(block: Block, node: Call, lanes: Lanes) -> Value:
    left = evaluate(block, node.args[0], lanes)
    is_true = mask_of(left.array)
    unsettled = both(lanes.mask, either(is_true if node.op == "and" else invert(is_true), _undefined(left)))
    if unsettled is False:
        return left
    right = evaluate(block, node.args[1], lanes.only(unsettled))
    return operators.apply(node.op, (left, right), dtypes.bool_, dtypes.bool_)


def _select(block: Block, node: Select, lanes: Lanes) -> Value:
    condition = evaluate(block, node.condition, lanes)
    # Where the condition is undefined so is the result, and neither arm is evaluated.
    decided = both(lanes.mask, invert(_undefined(condition)))
    is_true = mask_of(condition.array)
    arms = [
        evaluate(block, arm, lanes.only(mask))
        for arm, chosen in ((node.if_true, is_true), (node.if_false, invert(is_true)))
        if (mask := both(decided, chosen)) is not False
    ]
    if len(arms) == 2:
        result: Value = Vector(np.where(is_true, arms[0].array, arms[1].array))
        if arms[0].taint is not None or arms[1].taint is not None:
            taints = [np.int32(0) if arm.taint is None else arm.taint for arm in arms]
            result = Vector(result.array, np.where(is_true, taints[0], taints[1]))
    else:
        result = arms[0] if arms else Vector(np.zeros((), node.dtype.numpy))
    if condition.taint is None:
        return result
    return Vector(result.array, merge_taints(result.taint, condition.taint))


_RULES: dict[type[Expr], Callable[[Block, Any, Lanes], Value]] = {
    Var: _var,
    Const: _const,
    Cast: _cast,
    BufferLoad: _load,
    AddressOf: _address,
    Call: _call,
    Select: _select,
}
