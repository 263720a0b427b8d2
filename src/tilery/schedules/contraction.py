"""A sum of products of two operands, which is what the matmul and gemv rules match."""

from __future__ import annotations

from dataclasses import dataclass, replace

from tilery.dtypes import DType
from tilery.ir import Bind, Call, Cast, Expr, build
from tilery.ir.effects import accesses
from tilery.ir.traversal import free_vars
from tilery.schedules.normalize.forms import Axes, Axis, Fold, Fused, uses
from tilery.schedules.tiling import in_memory_order, main_access


@dataclass(frozen=True)
class Contraction:
    """`work`, whose one fold is the sum of `left * right` over `depth`. The rest is its epilogue."""

    work: Fused
    fold: Fold
    left: Expr
    right: Expr
    rows: Axes  # which only `left` has
    columns: Axes  # which only `right` has
    batch: Axes

    @property
    def dtype(self) -> DType:
        return self.fold.var.dtype

    @property
    def depth(self) -> Axes:
        return in_memory_order(self.fold.axes, main_access((self.left, self.right), self.fold.axes))

    @property
    def swapped(self) -> Contraction:
        return replace(self, left=self.right, right=self.left, rows=self.columns, columns=self.rows)


def only_fold(work: Fused) -> Fold | None:
    """The fold, if all else can be an elementwise epilogue of it."""
    names = {step.var for step in work.steps if isinstance(step, Bind)}
    if len(work.folds) != 1 or any(store.axes for store in work.stores):
        return None
    return work.folds[0] if names.isdisjoint(free_vars(work.folds[0])) else None


def as_contraction(work: Fused) -> Contraction | None:
    fold = only_fold(work)
    return contraction_of(work, fold) if fold else None


def contraction_of(work: Fused, fold: Fold) -> Contraction | None:
    """The way to split the term in two that has rows, and the output's fastest axis among its columns."""
    if fold.op != "add":
        return None
    written = [access for access in accesses(work.stores) if access.writes]
    axes = in_memory_order(work.axes, written[-1] if written else None)
    found = []
    for pivot in reversed(axes):
        left, right = _split(fold.term, pivot, axes + fold.axes, fold.var.dtype)
        if left is None or right is None or not (uses(left, fold.axes) and uses(right, fold.axes)):
            continue
        rows = tuple(axis for axis in axes if uses(left, [axis]) and not uses(right, [axis]))
        columns = tuple(axis for axis in axes if uses(right, [axis]) and not uses(left, [axis]))
        # Both operands are masked, since zero times an infinity is not zero.
        if columns and not uses(fold.mask, rows + columns):
            left, right = (
                build.select(fold.mask, each, build.const(0, each.dtype))
                for each in (_unwidened(left), _unwidened(right))
            )
            batch = tuple(axis for axis in axes if axis not in rows + columns)
            found.append(Contraction(work, fold, left, right, rows, columns, batch))
    return max(found, key=lambda each: bool(each.rows), default=None)


def _split(term: Expr, pivot: Axis, axes: Axes, dtype: DType) -> tuple[Expr | None, Expr | None]:
    """The factors of `term` that vary but not along `pivot`, and the others."""
    if not uses(term, [pivot]):
        return (term, None) if uses(term, axes) else (None, term)
    # A product of integers that wraps sooner than the sum must be computed as it is written.
    if term.dtype.is_float != dtype.is_float or (not dtype.is_float and term.dtype.bits < dtype.bits):
        return None, term
    match term:
        case Call("mul", operands):
            lefts, rights = zip(*(_split(each, pivot, axes, dtype) for each in operands), strict=True)
            left, right = _product(lefts, dtype), _product(rights, dtype)
        case Call("div", (dividend, divisor)) if dtype.is_float and uses(dividend, [pivot]):
            left, right = _split(dividend, pivot, axes, dtype)
            if left and not uses(divisor, [pivot]) and uses(divisor, axes):
                left = build.call("div", build.cast(left, dtype), build.cast(divisor, dtype))
            elif right:
                right = build.call("div", build.cast(right, dtype), build.cast(divisor, dtype))
        case Call("neg", (operand,)):
            left, right = _split(operand, pivot, axes, dtype)
            left = left and build.call("neg", left if dtype.is_float else build.cast(left, dtype))
        case Cast(value) if value.dtype.bits < term.dtype.bits:
            left, right = _split(value, pivot, axes, dtype)
        case _:
            return None, term
    return (None, term) if left is None else (left, right)


def _product(factors: tuple[Expr | None, ...], dtype: DType) -> Expr | None:
    present = [each for each in factors if each is not None]
    if len(present) < 2:
        return present[0] if present else None
    return build.call("mul", *(build.cast(each, dtype) for each in present))


def _unwidened(operand: Expr) -> Expr:
    """`operand` without the conversions that keep its value."""
    while isinstance(operand, Cast):
        narrow, wide = operand.value.dtype, operand.dtype
        if narrow.bits >= wide.bits or (narrow.kind, wide.kind) not in _VALUE_KEEPING:
            break
        operand = operand.value
    return operand


_VALUE_KEEPING = {("float", "float"), ("int", "int"), ("uint", "int"), ("uint", "uint")}
