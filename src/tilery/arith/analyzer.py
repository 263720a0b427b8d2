"""Bounds, proofs and simplification for integer expressions.

Sums and products of one dtype are rearranged freely, which is right even where they wrap. Anything
that depends on order (bounds, division, comparisons) is concluded only where no wrap can occur.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product

from tilery.arith.linear import Linear
from tilery.dtypes import DType
from tilery.ir import BufferLoad, Call, Cast, Const, Expr, Select, Var, build
from tilery.ir.traversal import map_children, walk

Bounds = tuple[int, int]  # both ends included

_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_COMPUTED = frozenset({Var, Call, Cast, Select})
# How many known inequalities one proof may chain.
_PROOF_DEPTH = 3


def simplify(expr: Expr, definitions: Mapping[Var, Expr] | None = None) -> Expr:
    """Simplify an integer expression, with the variables of `definitions` written out."""
    return Analyzer(definitions).simplify(expr)


def reads_memory(expr: Expr) -> bool:
    return any(isinstance(node, BufferLoad) for node in walk(expr))


@cache
def _limits(dtype: DType) -> Bounds:
    return int(dtype.min_value), int(dtype.max_value)


def _contains(outer: Bounds, inner: Bounds) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Analyzer:
    """What is known about the integers at one point of a program. `assuming` gives a narrower one."""

    def __init__(self, definitions: Mapping[Var, Expr] | None = None) -> None:
        self._definitions = {} if definitions is None else definitions
        self._ranges: dict[Expr, Bounds] = {}
        self._facts: tuple[Linear, ...] = ()  # each is >= 0
        self._products: dict[frozenset[tuple[Expr, int]], Expr] = {}
        self._derived_ranges: dict[Expr, Bounds] = {}
        self._forms: dict[Expr, Linear] = {}
        self._simplified: dict[Expr, Expr] = {}

    # Learning

    def fork(self) -> Analyzer:
        other = Analyzer(self._definitions)
        other._ranges, other._facts, other._products = dict(self._ranges), self._facts, self._products
        return other

    def set_range(self, var: Var, bounds: Bounds) -> None:
        """Record the bounds of a variable that has not been asked about yet."""
        self._ranges[var] = bounds

    def in_loop(self, var: Var, start: Expr, stop: Expr) -> Analyzer:
        """What is known inside a loop of `var` over `range(start, stop)`."""
        inner = self.fork()
        inner._ranges[var] = (self.bounds(start)[0], self.bounds(stop)[1] - 1)
        for op, bound in (("ge", start), ("lt", stop)):
            if not isinstance(bound, Const):
                inner._learn(build.call(op, var, bound), True)
        return inner

    def assuming(self, condition: Expr, holds: bool = True) -> Analyzer:
        inner = self.fork()
        inner._learn(condition, holds)
        # Keeping this one keeps what it has worked out.
        return self if inner._facts is self._facts and inner._ranges == self._ranges else inner

    def _learn(self, condition: Expr, holds: bool) -> None:
        match condition:
            case Call("not", (operand,)):
                self._learn(operand, not holds)
            case Call(op, operands) if op in (("and", "bit_and") if holds else ("or", "bit_or")):
                for operand in operands:
                    self._learn(operand, holds)
            # A fact about a load would not outlive the next store.
            case Call(op, (a, b)) if op in _NEGATED and not reads_memory(condition):
                for fact in self._inequalities(op if holds else _NEGATED[op], a, b) or ():
                    self._learn_nonnegative(fact)
                for known in (self._derived_ranges, self._forms, self._simplified):
                    known.clear()

    def _learn_nonnegative(self, fact: Linear) -> None:
        if len(fact.terms) != 1:
            self._facts += (fact,)
            return
        ((term, coefficient),) = fact.terms.items()
        low, high = self._term_bounds(term)
        if coefficient > 0:
            self._ranges[term] = (max(low, -(fact.constant // coefficient)), high)
        else:
            self._ranges[term] = (low, min(high, fact.constant // -coefficient))

    def _inequalities(self, op: str, a: Expr, b: Expr) -> list[Linear] | None:
        """Forms that are all nonnegative exactly when the comparison holds."""
        if op == "ne" or not a.dtype.is_integer or a.dtype.lanes > 1:
            return None
        if not (self.is_exact(a) and self.is_exact(b)):
            return None
        excess = self.linear(a) - self.linear(b)
        if op == "eq":
            return [excess, excess * -1]
        if op in ("lt", "le"):
            excess *= -1
        return [excess - 1 if op in ("lt", "gt") else excess]

    # Proving

    def proves(self, condition: Expr, holds: bool = True) -> bool:
        """Whether `condition` is certain to equal `holds`."""
        match condition:
            case Const(value):
                return bool(value) == holds
            case Call("not", (operand,)):
                return self.proves(operand, not holds)
            case Call("and" | "bit_and" | "or" | "bit_or" as op, operands):
                combine = all if op.endswith("and") == holds else any
                return combine(self.proves(operand, holds) for operand in operands)
            case Call(op, (a, b)) if op in _NEGATED:
                op = op if holds else _NEGATED[op]
                choices = (self._inequalities(each, a, b) for each in (("lt", "gt") if op == "ne" else (op,)))
                return any(forms is not None and all(map(self.is_nonnegative, forms)) for forms in choices)
        return False

    def is_nonnegative(self, form: Linear, depth: int = _PROOF_DEPTH) -> bool:
        low, high = self.form_bounds(form)
        if low >= 0 or high < 0 or not depth:
            return low >= 0
        return any(self.is_nonnegative(weaker, depth - 1) for weaker in self._weakenings(form))

    def _weakenings(self, form: Linear) -> Iterator[Linear]:
        """Forms that are at most `form`, and lack one of its terms."""
        for term, coefficient in form.terms.items():
            for fact in (*self._facts, *self._facts_about(term)):
                known = fact.terms.get(term, 0)
                if known * coefficient > 0 and coefficient % known == 0:
                    yield form - fact * (coefficient // known)

    def _facts_about(self, term: Expr) -> list[Linear]:
        itself = Linear({term: 1})
        match term:
            case Call("min" | "max" as op, operands) if all(map(self.is_exact, operands)):
                return [(self.linear(each) - itself) * (1 if op == "min" else -1) for each in operands]
            case Call("floordiv", (a, Const(int(divisor)))) if divisor > 0 and self.is_exact(a):
                remainder = self.linear(a) - itself * divisor
                return [remainder, remainder * -1 + (divisor - 1)]
        return []

    # Bounds

    def bounds(self, expr: Expr) -> Bounds:
        limits = _limits(expr.dtype)
        if not expr.dtype.is_integer:
            return limits
        found = self.form_bounds(self.linear(expr))
        return found if _contains(limits, found) else limits

    def is_exact(self, expr: Expr) -> bool:
        """Whether the linear form of `expr` is its value, with no wrap."""
        return _contains(_limits(expr.dtype), self.form_bounds(self.linear(expr)))

    def form_bounds(self, form: Linear) -> Bounds:
        low = high = form.constant
        for term, coefficient in form.terms.items():
            ends = self._term_bounds(term)
            low += ends[coefficient < 0] * coefficient
            high += ends[coefficient > 0] * coefficient
        return low, high

    def _term_bounds(self, term: Expr) -> Bounds:
        found = self._ranges.get(term) or self._derived_ranges.get(term)
        if found is None:
            found = self._derived_ranges[term] = self._derive_bounds(term)
        return found

    def _derive_bounds(self, term: Expr) -> Bounds:
        limits = _limits(term.dtype)
        found = limits
        match term:
            case Cast(value) if not value.dtype.is_float:
                found = self.bounds(value)
            case Select(_, if_true, if_false):
                arms = self.bounds(if_true), self.bounds(if_false)
                found = min(arm[0] for arm in arms), max(arm[1] for arm in arms)
            case Call("min", operands) if self._facts and all(map(self.is_exact, operands)):
                # What is left of an axis, `min(n - bx * 64, 64)`, is not negative only by a fact about bx.
                ends = [self.bounds(each) for each in operands]
                found = self._derived_ranges[term] = min(end[0] for end in ends), min(end[1] for end in ends)
                if found[0] < 0 <= found[1] and all(
                    self.is_nonnegative(self.linear(each)) for each in operands
                ):
                    found = 0, found[1]
            case Call(op, (a,)) if a.dtype == term.dtype:
                found = _unary_bounds(op, self.bounds(a)) or limits
            case Call(op, (a, b)) if a.dtype == term.dtype:
                found = _binary_bounds(op, self.bounds(a), self.bounds(b)) or limits
        return found if _contains(limits, found) else limits

    # Simplifying

    def simplify(self, expr: Expr) -> Expr:
        """An equal expression, with its integer arithmetic simplified and known conditions decided."""
        if type(expr) in _COMPUTED and expr.dtype.is_integer and expr.dtype.lanes == 1:
            form = self.linear(expr)
            simple = form.to_expr(expr.dtype)
            self._forms.setdefault(simple, form)
            return simple
        if expr not in self._simplified:
            simple = self._simplified[expr] = self._simplify_operands(expr)
            self._simplified.setdefault(simple, simple)
        return self._simplified[expr]

    def _simplify_operands(self, expr: Expr) -> Expr:
        match expr:
            case Var() | Const():
                return expr
            case Select(condition, if_true, if_false):
                condition = self.simplify(condition)
                if isinstance(condition, Const):
                    return self.simplify(if_true if condition.value else if_false)
                if_true = self.assuming(condition).simplify(if_true)
                return Select(condition, if_true, self.assuming(condition, False).simplify(if_false))
            case Call(op, (a, b)) if op in ("and", "or"):
                a, b = self.simplify(a), self.simplify(b)
                for known, other in ((a, b), (b, a)):
                    if isinstance(known, Const):
                        return other if known.value == (op == "and") else known
                return Call(op, (a, b), expr.dtype)
        expr = map_children(expr, lambda node: self.simplify(node) if isinstance(node, Expr) else node)
        match expr:
            case Cast(Const() as value):
                return build.cast(value, expr.dtype)
            case Call(op) if op in _NEGATED and self.proves(expr):
                return build.TRUE
            case Call(op) if op in _NEGATED and self.proves(expr, False):
                return build.FALSE
            case Call():
                return build.fold(expr)
        return expr

    def linear(self, expr: Expr) -> Linear:
        """`expr`, an integer, as a sum of simplified terms; equal to it but for a wrap."""
        form = self._forms.get(expr)
        if form is None:
            # Simplifying it may consult a fact that mentions it.
            self._forms[expr] = Linear({expr: 1})
            form = self._forms[expr] = self._linear(expr)
        return form

    def _linear(self, expr: Expr) -> Linear:
        match expr:
            case Const(value):
                return Linear({}, int(value))
            case Var() if expr in self._definitions:
                return self.linear(self._definitions[expr])
            case Call("add", (a, b)):
                return self.linear(a) + self.linear(b)
            case Call("sub", (a, b)):
                return self.linear(a) - self.linear(b)
            case Call("neg", (a,)):
                return self.linear(a) * -1
            case Call("mul", (a, b)):
                return self._multiply(self.linear(a), self.linear(b), expr.dtype)
        term = self._simplify_operands(expr)
        if isinstance(term, Const) or (isinstance(expr, Select) and not isinstance(term, Select)):
            return self.linear(term)
        form = self._reduce(term) if isinstance(term, Call) and len(term.args) == 2 else None
        if form is not None:
            return form
        low, high = self._term_bounds(term)
        form = self._forms[term] = Linear({}, low) if low == high else Linear({term: 1})
        return form

    def _multiply(self, a: Linear, b: Linear, dtype: DType) -> Linear:
        if len(a.terms) * len(b.terms) > 4:  # Multiplying out would grow without limit.
            return Linear({self._product(a.to_expr(dtype), b.to_expr(dtype)): 1})
        total = a * b.constant + Linear(b.terms) * a.constant
        for (x, m), (y, n) in product(a.terms.items(), b.terms.items()):
            total += Linear({self._product(x, y): m * n})
        return total

    def _product(self, a: Expr, b: Expr) -> Expr:
        """One expression for all orders of the same factors."""
        candidate = Call("mul", (a, b), a.dtype)
        return self._products.setdefault(frozenset(Counter(factors(candidate)).items()), candidate)

    def _reduce(self, term: Call) -> Linear | None:
        a, b = term.args
        op, operand = term.op, build.as_int(b)
        if op in ("min", "max"):
            for smaller, larger in ((a, b), (b, a)):
                if self.proves(build.call("le", smaller, larger)):
                    return self.linear(smaller if op == "min" else larger)
        if operand == -1 and op in ("floordiv", "floormod"):
            return self.linear(a) * -1 if op == "floordiv" else Linear()
        if operand is None or operand < 0:
            return None
        if op in ("shl", "shr") and operand < term.dtype.bits - 1:
            op, operand = "mul" if op == "shl" else "floordiv", 1 << operand
        elif op == "bit_and" and operand & (operand + 1) == 0 and operand < term.dtype.max_value:
            op, operand = "floormod", operand + 1
        elif op in ("truncdiv", "truncmod") and self.bounds(a)[0] >= 0:
            op = op.replace("trunc", "floor")
        if op == "mul":
            return self.linear(a) * operand
        if op in ("floordiv", "floormod") and operand and self.is_exact(a):
            return self._divmod(self.linear(a), operand, term.dtype)[op == "floormod"]
        return None

    def _divmod(self, form: Linear, divisor: int, dtype: DType) -> tuple[Linear, Linear]:
        quotient, rest = form.divmod(divisor)
        low, high = self.form_bounds(rest)
        if low // divisor == high // divisor:
            return quotient + low // divisor, rest - low // divisor * divisor
        if not _contains(_limits(dtype), (low, high)):
            quotient, rest = Linear(), form
        # (32 * k + j) // 64 is k // 2 when j is below 32.
        for factor in sorted(
            {math.gcd(c, divisor) for c in rest.terms.values()} - {1, divisor}, reverse=True
        ):
            coarse, fine = rest.divmod(factor)
            if _contains((0, factor - 1), self.form_bounds(fine)):
                inner_quotient, inner_rest = self._divmod(coarse, divisor // factor, dtype)
                return quotient + inner_quotient, inner_rest * factor + fine
        match rest.to_expr(dtype):
            # x // 2 // 4 is x // 8, x % 32 // 8 is x // 8 % 4, and x % 32 % 8 is x % 8.
            case Call("floordiv", (value, Const(int(first)))) as term if first > 0 and self.is_exact(value):
                if first * divisor <= dtype.max_value:
                    whole = self._divmod(self.linear(value), first * divisor, dtype)[0]
                    return quotient + whole, Linear({build.call("floormod", term, divisor): 1})
            case Call("floormod", (value, Const(int(period)))) if period > 0 and period % divisor == 0:
                if self.is_exact(value):
                    high_digits, digit = self._divmod(self.linear(value), divisor, dtype)
                    return quotient + self._divmod(high_digits, period // divisor, dtype)[1], digit
        operands = (rest.to_expr(dtype), build.const(divisor, dtype))
        return (
            quotient + Linear({Call("floordiv", operands, dtype): 1}),
            Linear({Call("floormod", operands, dtype): 1}),
        )


def factors(expr: Expr) -> list[Expr]:
    if isinstance(expr, Call) and expr.op == "mul":
        return [factor for operand in expr.args for factor in factors(operand)]
    return [expr]


def without_factor(expr: Expr, factor: Expr) -> Expr:
    """The product of the other `factors` of `expr`."""
    others = factors(expr)
    others.remove(factor)
    rest: Expr = build.const(1, expr.dtype)
    for each in others:
        rest = build.call("mul", rest, each)
    return rest


def _unary_bounds(op: str, a: Bounds) -> Bounds | None:
    if op == "abs":
        return max(a[0], -a[1], 0), max(-a[0], a[1])
    return (~a[1], ~a[0]) if op == "bit_not" else None


def _binary_bounds(op: str, a: Bounds, b: Bounds) -> Bounds | None:
    if op == "mul":
        return _spanning([x * y for x, y in product(a, b)])
    if op in ("min", "max"):
        choose = min if op == "min" else max
        return choose(a[0], b[0]), choose(a[1], b[1])
    if op in ("floordiv", "truncdiv"):
        divisors = [*b, *(y for y in (-1, 0, 1) if b[0] < y < b[1])]
        low, high = _spanning([y and x // y for x, y in product(a, divisors)])
        return (low, high + (high < 0)) if op == "truncdiv" else (low, high)
    if op == "floormod":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if op == "truncmod":
        most = max(-b[0], b[1], 1) - 1
        return min(max(a[0], -most), 0), max(min(a[1], most), 0)
    if op == "bit_and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if op in ("bit_and", "bit_or", "bit_xor"):
        limit = 1 << max(max(end, ~end) for end in (*a, *b)).bit_length()
        return 0 if min(a[0], b[0]) >= 0 else -limit, limit - 1
    if op == "shl" and all(0 <= y < 64 for y in b):
        return _spanning([x << y for x, y in product(a, b)])
    if op == "shr":
        return min(a[0], 0), max(a[1], 0)
    return None


def _spanning(values: list[int]) -> Bounds:
    return min(values), max(values)
