"""Recognise an update of one element as a sum, a maximum or the like."""

from __future__ import annotations

from dataclasses import replace

from tilery.ir import BufferLoad, Call, Cast, Expr, Select, build
from tilery.ir.effects import memory_read
from tilery.passes.tile_loops import accumulator_type
from tilery.schedules.normalize.forms import Axes, Fold, Stage, uses

_OPERATORS = ("add", "min", "max", "min_nan", "max_nan", "bit_and", "bit_or", "bit_xor")


def as_fold(stage: Stage, axes: Axes) -> Stage | None:
    """`stage`, which is repeated over `axes`, as one update by the fold of its terms."""
    store, conditions = stage.store, build.conjuncts(stage.guard)
    cell, value = BufferLoad(store.buffer, store.indices), store.value
    if isinstance(value, Select) and value.if_false == cell:
        conditions, value = conditions + build.conjuncts(value.condition), value.if_true
    best = next((each for each in conditions if _direction(each, value, cell)), None)
    found = _update(value, cell) if best is None else (_direction(best, value, cell), value)
    conditions = [each for each in conditions if each is not best]
    if found is None or store.buffer.data in memory_read((found[1], *conditions)):
        return None
    op, term = found
    dtype = accumulator_type(term.dtype)
    mask = build.all_of(each for each in conditions if uses(each, axes))
    fold = Fold(build.var(store.buffer.name + "_all", dtype), op, axes, build.cast(term, dtype), mask)
    held = build.cast(cell, dtype)
    if best is None:
        total = build.call(op, held, fold.var)
    else:  # Unlike T.max, this keeps a NaN that the element starts with.
        total = Select(build.call("gt" if op == "max" else "lt", fold.var, held), fold.var, held)
    guard = build.all_of(each for each in conditions if not uses(each, axes))
    return Stage(stage.axes, guard, replace(store, value=build.cast(total, cell.dtype)), fold)


def _direction(condition: Expr, value: Expr, cell: BufferLoad) -> str:
    """The fold that `if condition: cell = value` makes, or nothing."""
    if isinstance(condition, Call) and condition.op in ("lt", "le", "gt", "ge"):
        if condition.args in ((value, cell), (cell, value)) and cell.dtype.kind != "bool":
            return "max" if (condition.op[0] == "g") == (condition.args[0] == value) else "min"
    return ""


def _update(value: Expr, cell: BufferLoad) -> tuple[str, Expr] | None:
    """`op` and `term`, if `value` is `op(cell, term)`, perhaps computed in a wider type."""
    held: Expr = cell
    if isinstance(value, Cast):
        value = value.value
        held = build.cast(cell, value.dtype)
    if not isinstance(value, Call):
        return None
    op = "add" if value.op == "sub" else value.op
    if held is not cell:
        # Rounding is monotonic, and wrapping keeps the low bits of a sum.
        wraps = op == "add" and held.dtype.is_integer and cell.dtype.is_integer
        rounds = held.dtype.is_float and cell.dtype.is_float
        if not (wraps or rounds) or held.dtype.bits <= cell.dtype.bits:
            return None
    term = _other_terms(value, op, held) if op in _OPERATORS and cell.dtype.kind != "bool" else None
    return None if term is None else (op, term)


def _other_terms(value: Expr, op: str, held: Expr) -> Expr | None:
    if not isinstance(value, Call) or value.op not in ((op, "sub") if op == "add" else (op,)):
        return None
    a, b = value.args
    if a == held:
        return build.call("neg", b) if value.op == "sub" else b
    if b == held:
        return None if value.op == "sub" else a
    earlier = _other_terms(a, op, held)
    return None if earlier is None else build.call(value.op, earlier, b)
