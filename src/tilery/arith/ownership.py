"""Proving that the iterations of a loop touch different elements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilery.arith.analyzer import Analyzer, factors, reads_memory, without_factor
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

    def changes(term: Expr) -> bool:
        return reads_memory(term) or any(each is var or each in changing for each in free_vars(term))

    def separates(forms: Sequence[Linear]) -> bool:
        if _is_digit(var, [form.partition(changes) for form in forms], analyzer):
            return True
        products = (factors(term) for term in forms[0].terms if changes(term))
        sizes = dict.fromkeys(each for product in products for each in product if not changes(each))
        return any(separates(part) for size in sizes for part in _divided(forms, size, analyzer))

    axes = zip(*indices, strict=True)
    return any(separates([analyzer.linear(index) for index in dict.fromkeys(axis)]) for axis in axes)


def _is_digit(var: Var, forms: Sequence[tuple[Linear, Linear]], analyzer: Analyzer) -> bool:
    """Whether `var` is one digit of a mixed-radix number, in the same place in all of `forms`."""
    step = forms[0][0].terms.get(var, 0)
    if not step or any(
        moving.terms.get(var) != step or fixed.terms != forms[0][1].terms for moving, fixed in forms
    ):
        return False
    first, last = analyzer.bounds(var)
    period = abs(step) * max(last - first + 1, 1)
    lower_digits = []
    for moving, fixed in forms:
        lower = {term: c for term, c in (moving - Linear({var: step})).terms.items() if c % period}
        offset = fixed.constant - forms[0][1].constant
        offset -= period * (abs(offset) // period) * (1 if offset > 0 else -1)
        lower_digits.append(analyzer.form_bounds(Linear(lower, offset)))
    return max(high for _, high in lower_digits) - min(low for low, _ in lower_digits) < abs(step)


def _divided(forms: Sequence[Linear], size: Expr, analyzer: Analyzer) -> list[list[Linear]]:
    """The quotients and remainders by a run-time `size`, if provable: `i` and `j`, of `i * n + j`."""
    quotients, remainders = [], []
    for form in forms:
        multiples, remainder = form.partition(lambda term: size in factors(term))
        room = analyzer.linear(size) - remainder - 1
        if not (analyzer.is_nonnegative(remainder) and analyzer.is_nonnegative(room)):
            return []
        quotient = Linear()
        for term, coefficient in multiples.terms.items():
            quotient += analyzer.linear(without_factor(term, size)) * coefficient
        quotients.append(quotient)
        remainders.append(remainder)
    return [quotients, remainders]
