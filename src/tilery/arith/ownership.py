"""Proving that the iterations of a loop touch different elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilery.arith.analyzer import Analyzer, reads_memory
from tilery.arith.linear import Linear
from tilery.ir import Expr, Var
from tilery.ir.traversal import free_vars


def is_owned_by(
    var: Var, indices: Sequence[tuple[Expr, ...]], changing: Collection[Var], analyzer: Analyzer
) -> bool:
    """Whether no element that `indices` name for one value of `var` is named for another.

    `changing` are the other variables that may differ between two accesses; `analyzer` knows their
    bounds and those of `var`.
    """
    return any(_separates(var, axis, changing, analyzer) for axis in zip(*indices, strict=True))


def _separates(var: Var, indices: Sequence[Expr], changing: Collection[Var], analyzer: Analyzer) -> bool:
    """Whether `var` is one digit of a mixed-radix number, in the same place in all of `indices`."""

    def changes(term: Expr) -> bool:
        return reads_memory(term) or any(each is var or each in changing for each in free_vars(term))

    forms = [analyzer.linear(index).partition(changes) for index in dict.fromkeys(indices)]
    step = forms[0][0].terms.get(var, 0)
    if not step or any(
        moving.terms.get(var) != step or fixed.terms != forms[0][1].terms for moving, fixed in forms
    ):
        return False
    first, last = analyzer.bounds(var)
    period = abs(step) * max(last - first + 1, 1)
    lower_digits = []
    for moving, fixed in forms:
        rest = moving - Linear({var: step}) + (fixed.constant - forms[0][1].constant)
        lower = {term: c for term, c in rest.terms.items() if c % period}
        lower_digits.append(analyzer.form_bounds(Linear(lower, rest.constant)))
    return max(high for _, high in lower_digits) - min(low for low, _ in lower_digits) < abs(step)
