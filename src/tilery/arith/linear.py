"""Integer expressions as sums of opaque terms with constant coefficients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from tilery.dtypes import DType
from tilery.ir import Call, Expr, build

# Passes recurse over expressions, so a longer sum is written as a sum of sums.
_LONGEST_CHAIN = 24


@dataclass(slots=True)  # Never changed, but a frozen one takes three times as long to make.
class Linear:
    """`sum(coefficient * term) + constant`. No coefficient is zero; terms keep their order."""

    terms: dict[Expr, int] = field(default_factory=dict)
    constant: int = 0

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other)
        terms = dict(self.terms)
        for term, coefficient in other.terms.items():
            terms[term] = terms.get(term, 0) + coefficient
            if not terms[term]:
                del terms[term]
        return Linear(terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Linear:
        if not factor:
            return Linear()
        return Linear({term: c * factor for term, c in self.terms.items()}, self.constant * factor)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def partition(self, belongs: Callable[[Expr], bool]) -> tuple[Linear, Linear]:
        """The terms that `belongs` accepts, and the others with the constant."""
        chosen = {term: c for term, c in self.terms.items() if belongs(term)}
        others = {term: c for term, c in self.terms.items() if term not in chosen}
        return Linear(chosen), Linear(others, self.constant)

    def divmod(self, divisor: int) -> tuple[Linear, Linear]:
        """`quotient` and `rest` with `self == quotient * divisor + rest`, taking whole terms only."""
        multiples, rest = self.partition(lambda term: self.terms[term] % divisor == 0)
        quotient = {term: c // divisor for term, c in multiples.terms.items()}
        return Linear(quotient, self.constant // divisor), Linear(rest.terms, self.constant % divisor)

    def to_expr(self, dtype: DType) -> Expr:
        def scaled(term: Expr, factor: int) -> Expr:
            return term if factor == 1 else Call("mul", (term, build.const(factor, dtype)), dtype)

        if len(self.terms) > _LONGEST_CHAIN:
            items = list(self.terms.items())
            middle = len(items) // 2
            halves = Linear(dict(items[:middle])), Linear(dict(items[middle:]), self.constant)
            return Call("add", tuple(half.to_expr(dtype) for half in halves), dtype)
        # Added parts come first, so that the result reads `n - i` and not `i * -1 + n`.
        parts = [(c > 0, scaled(term, abs(c))) for term, c in self.terms.items()]
        parts.sort(key=lambda part: not part[0])
        total: Expr
        if parts and parts[0][0]:
            total = parts.pop(0)[1]
            if self.constant:
                parts.append((self.constant > 0, build.const(abs(self.constant), dtype)))
        else:
            total = build.const(self.constant, dtype)
        for added, part in parts:
            total = Call("add" if added else "sub", (total, part), dtype)
        return total
