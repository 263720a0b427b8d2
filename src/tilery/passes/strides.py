"""How far an access moves in memory when a loop counter steps."""

from __future__ import annotations

from tilery.arith import Analyzer
from tilery.arith.analyzer import factors
from tilery.ir import Buffer, Expr, Var, build
from tilery.ir.effects import Access
from tilery.ir.traversal import free_vars

# Stands for a run-time size or stride.
_LARGE = 1 << 12


def exact_strides(buffer: Buffer) -> list[int | None]:
    """The buffer's strides in elements, with None for those known only at run time."""
    if buffer.strides is not None:
        return [build.as_int(each) for each in buffer.strides]
    strides: list[int | None] = [1]
    for size in map(build.as_int, reversed(buffer.shape[1:])):
        strides.insert(0, None if size is None or strides[0] is None else strides[0] * size)
    return strides[: len(buffer.shape)]


def stride(access: Access, var: Var, known: Analyzer) -> int:
    """An estimate, in elements. A counter under a division or a load counts as moving its axis by one."""
    return sum(
        abs((_LARGE if axis_stride is None else axis_stride) * _step(index, var, known))
        for index, axis_stride in zip(access.indices or (), exact_strides(access.buffer), strict=False)
        if var in free_vars(index)
    )


def _step(index: Expr, var: Var, known: Analyzer) -> int:
    terms = known.linear(index).terms
    products = (factors(term) for term in terms if term is not var)
    run_time_factors = max((len(each) - 1 for each in products if var in each), default=0)
    return int(_LARGE**run_time_factors) if run_time_factors else terms.get(var, 1)


def cheapest_last(counters: tuple[Var, ...], found: list[Access], known: Analyzer) -> tuple[Var, ...]:
    """Order independent loops so that the innermost moves the accesses `found` in the smallest steps."""
    if len(counters) < 2:
        return counters

    def jumps(var: Var) -> int:
        steps = [(stride(access, var, known), access.writes) for access in found]
        if known.bounds(var)[1] < 1 or not any(step for step, _ in steps):
            return _LARGE
        return sum((2 + writes) * min(step, _LARGE).bit_length() for step, writes in steps if step > 1)

    innermost = min(reversed(counters), key=jumps)
    return (*(var for var in counters if var is not innermost), innermost)
