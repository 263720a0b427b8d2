"""An expression for all values of a lane counter at once.

What the counter does not reach stays scalar. A mask, where there is one, is the lanes that are really
evaluated: no other lane may touch memory that is not known to exist.
"""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes
from tilery.arith import Analyzer, Linear
from tilery.backends.cpu import vectors
from tilery.dtypes import int32, int64
from tilery.ir import Buffer, BufferLoad, Call, Cast, Const, Expr, Node, Select, Var, build
from tilery.ir.intrinsics import COMPARISONS
from tilery.ir.traversal import Tree, children, free_vars, rewrite, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.strides import exact_strides

# Loads this many elements apart are cheaper by shuffles than one at a time.
SMALL_STRIDES = (2, 4, 8)
# A loop that repeats more than this for each lane gains little, and is slow to compile.
_MOST_REPEATED_NODES = 100


class NotVectorizable(Exception):
    pass


class _GuardedGather(Exception):
    """Tells the outermost `Select` to test and load lane by lane, which needs no mask."""


class VectorExpressions:
    def __init__(self, lane: Var, lanes: int) -> None:
        self.lanes = lanes
        self.names: dict[Var, Var] = {}  # the vector that stands for each varying name
        self.private: dict[Buffer, Buffer] = {}  # the vector form of each iteration's own memory
        self._lane = lane
        self._varies: dict[Node, bool] = {}
        self._open_selects = 0
        self._nodes_left = _MOST_REPEATED_NODES

    def varies(self, node: Node) -> bool:
        if isinstance(node, Var | Buffer):
            return node is self._lane or node in self.names or node in self.private
        if node not in self._varies:
            self._varies[node] = any(map(self.varies, children(node)))
        return self._varies[node]

    def vector(self, node: Expr, mask: Expr | None, known: Analyzer) -> Expr:
        return vectors.broadcast(self.expr(node, mask, known), self.lanes)

    def expr(self, node: Expr, mask: Expr | None, known: Analyzer) -> Expr:
        if not self.varies(node):
            if mask is None or is_safe(node, known):
                return node
            return Select(vectors.any_lane(mask), node, build.const(0, node.dtype))
        if isinstance(node, Call | Cast | Var) and (table := self._table(node, known)):
            return vectors.from_lanes(table)
        dtype = node.dtype.with_lanes(self.lanes)
        match node:
            case Var():
                return self.names[node]
            case BufferLoad():
                return self._load(node, mask, known)
            case Select():
                return self._select(node, mask, known)
            case Call("and", (a, b)):
                return self._select(Select(a, b, build.FALSE), mask, known)
            case Call("or", (a, b)):
                return self._select(Select(a, build.TRUE, b), mask, known)
            case Cast(value) if value.dtype == int64 and (
                _fits_int32(value, known) or _is_short_integer(node)
            ):
                return build.cast(self._narrow(known.linear(value), mask, known), dtype)
            case Cast(value):
                return Cast(self.vector(value, mask, known), dtype)
            case Call(op, (a, b)) if op in COMPARISONS and a.dtype == int64:
                if (narrow := self._compare(op, a, b, mask, known)) is not None:
                    return narrow
        assert isinstance(node, Call)
        return Call(node.op, tuple(self.vector(arg, mask, known) for arg in node.args), dtype)

    def spend_on_lanes(self, tree: Tree) -> None:
        """Account for `tree` being written out once for each lane."""
        self._nodes_left -= sum(1 for _ in walk(tree))
        if self._nodes_left < 0:
            raise NotVectorizable

    def in_lane(self, node: Expr, position: int, known: Analyzer) -> Expr:
        """The scalar that `node` is in one lane."""

        def rule(part: Node) -> Node:
            if part is self._lane:
                return build.index(position)
            if isinstance(part, Var) and part in self.names:
                return vectors.lane(self.names[part], position)
            if isinstance(part, BufferLoad) and part.buffer in self.private:
                return vectors.lane(replace(part, buffer=self.private[part.buffer]), position)
            return part

        return known.simplify(rewrite(node, rule))

    def _table(self, node: Expr, known: Analyzer) -> list[Const] | None:
        """The value in each lane, of an expression of the lane counter alone."""
        if list(free_vars(node)) != [self._lane]:
            return None
        values = [self.in_lane(node, position, known) for position in range(self.lanes)]
        constants = [value for value in values if isinstance(value, Const)]
        return constants if len(constants) == self.lanes else None

    # Indices are int64, which takes twice the registers, but the part that differs between lanes is small.

    def _narrow(self, form: Linear, mask: Expr | None, known: Analyzer) -> Expr:
        """The low 32 bits of an int64 form."""
        moving, fixed = form.partition(self.varies)
        parts = (
            [self.vector(build.cast(fixed.to_expr(int64), int32), mask, known)] if fixed != Linear() else []
        )
        for term, coefficient in moving.terms.items():
            part = self._narrow_term(term, mask, known)
            parts.append(part if coefficient == 1 else build.call("mul", part, coefficient))
        total = parts.pop() if parts else build.const(0, int32.with_lanes(self.lanes))
        for part in parts:
            total = build.call("add", total, part)
        return total

    def _narrow_term(self, term: Expr, mask: Expr | None, known: Analyzer) -> Expr:
        dtype = int32.with_lanes(self.lanes)
        if table := self._table(term, known):
            return vectors.from_lanes(build.cast(value, int32) for value in table)
        match term:
            case Cast(value) if not value.dtype.is_float:
                return build.cast(self.vector(value, mask, known), dtype)
            case Call("mul" | "floordiv" | "floormod" | "min" | "max" as op, operands):
                if op == "mul" or all(_fits_int32(operand, known) for operand in operands):
                    return build.call(
                        op, *(self._narrow(known.linear(each), mask, known) for each in operands)
                    )
        return Cast(self.vector(term, mask, known), dtype)

    def _compare(self, op: str, a: Expr, b: Expr, mask: Expr | None, known: Analyzer) -> Expr | None:
        moving, fixed = (known.linear(a) - known.linear(b)).partition(self.varies)
        low, high = known.form_bounds(moving)
        threshold = (fixed * -1).to_expr(int64)
        if max(-low, high) < int32.max_value and all(map(known.is_exact, (a, b, threshold))):
            clamped = build.call("max", build.call("min", threshold, high + 1), low - 1)
            limit = self.vector(build.cast(clamped, int32), mask, known)
            return build.call(op, self._narrow(moving, mask, known), limit)
        if _fits_int32(a, known) and _fits_int32(b, known):
            return build.call(op, *(self._narrow(known.linear(side), mask, known) for side in (a, b)))
        return None

    # Laziness

    def _select(self, node: Select, mask: Expr | None, known: Analyzer) -> Expr:
        condition = self.expr(node.condition, mask, known)
        if condition.dtype.lanes == 1:
            if_true = self.vector(node.if_true, mask, known.assuming(node.condition))
            return Select(
                condition, if_true, self.vector(node.if_false, mask, known.assuming(node.condition, False))
            )
        try:
            self._open_selects += 1
            if_true = self.vector(node.if_true, within(mask, condition), known)
            if_false = self.vector(node.if_false, within(mask, build.call("not", condition)), known)
        except _GuardedGather:
            return self._lane_by_lane(node, mask, known, self._open_selects - 1)
        finally:
            self._open_selects -= 1
        match condition:
            case Call("gt" | "lt" as op, (a, b)) if node.dtype.is_float and {a, b} == {if_true, if_false}:
                is_larger = (op == "gt") == (a == if_true)
                return build.call("max_ordered" if is_larger else "min_ordered", if_true, if_false)
        match if_true, if_false:
            case Call("load_masked", (_, used)), Const() if used == condition and if_false == build.const(
                0, if_false.dtype
            ):
                return if_true
            case _, Const(False) if node.dtype == dtypes.bool_:
                return build.call("and", condition, if_true)
        return Select(condition, if_true, if_false)

    def _lane_by_lane(self, node: Expr, mask: Expr | None, known: Analyzer, selects_around: int) -> Expr:
        if mask is not None and selects_around:
            raise _GuardedGather
        self.spend_on_lanes(node)
        values = [self.in_lane(node, position, known) for position in range(self.lanes)]
        if mask is not None:
            zero = build.const(0, node.dtype)
            values = [
                Select(vectors.lane(mask, position), value, zero) for position, value in enumerate(values)
            ]
        return vectors.from_lanes(values)

    # Memory

    def private_indices(
        self, indices: tuple[Expr, ...], mask: Expr | None, known: Analyzer
    ) -> tuple[Expr, ...]:
        if any(map(self.varies, indices)) or (
            mask is not None and not all(is_safe(each, known) for each in indices)
        ):
            raise NotVectorizable
        return indices

    def lane_offsets(self, buffer: Buffer, indices: tuple[Expr, ...], known: Analyzer) -> list[int] | None:
        """How many elements from lane 0's each lane's lies, if that is constant."""
        offsets = [0] * self.lanes
        for index, stride in zip(indices, exact_strides(buffer), strict=True):
            for term, coefficient in known.linear(index).partition(self.varies)[0].terms.items():
                table = self._table(term, known)
                if table is None or stride is None:
                    return None
                for position, value in enumerate(table):
                    offsets[position] += int(value.value - table[0].value) * coefficient * stride
        return offsets

    def _load(self, node: BufferLoad, mask: Expr | None, known: Analyzer) -> Expr:
        buffer, indices = node.buffer, node.indices
        if buffer in self.private:
            return BufferLoad(self.private[buffer], self.private_indices(indices, mask, known))
        if mask is not None and is_safe(node, known):
            mask = None
        offsets = self.lane_offsets(buffer, indices, known)
        if offsets and (mask is None or all(is_safe(index, known) for index in indices)):
            lowest = min(offsets)
            first = tuple(self.in_lane(index, offsets.index(lowest), known) for index in indices)
            if offsets == list(range(self.lanes)):
                return vectors.load(buffer, first, self.lanes, mask)
            span = max(offsets) - lowest + 1
            if mask is None and span > 1 and span.bit_count() == 1 and len(set(offsets)) == span:
                loaded = vectors.load(buffer, first, span)
                return vectors.shuffle(loaded, loaded, (offset - lowest for offset in offsets))
            step = offsets[1]
            if mask is None and step in SMALL_STRIDES and offsets == list(range(0, step * self.lanes, step)):
                if (picked := self._deinterleaved(buffer, first, step, known)) is not None:
                    return picked
        return self._lane_by_lane(node, mask, known, self._open_selects)

    def _deinterleaved(
        self, buffer: Buffer, first: tuple[Expr, ...], step: int, known: Analyzer
    ) -> Expr | None:
        """Every `step`-th element from `first`, out of whole vectors that neighbouring loads also use."""
        form = known.linear(first[-1])
        phase = form.constant % step

        def at(offset: int) -> tuple[Expr, ...]:
            return (*first[:-1], (form + (offset - phase)).to_expr(int64))

        ends = (0, step * self.lanes - 1)
        if exact_strides(buffer)[-1] != 1 or any(unproved_bounds(buffer, at(end), known) for end in ends):
            return None
        parts = [vectors.load(buffer, at(part * self.lanes), self.lanes) for part in range(step)]
        for level in range(step.bit_length() - 1):
            picks = range(phase >> level & 1, 2 * self.lanes, 2)
            parts = [vectors.shuffle(a, b, picks) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]


def within(mask: Expr | None, condition: Expr) -> Expr:
    return condition if mask is None else build.call("and", mask, condition)


def is_safe(node: Expr, known: Analyzer) -> bool:
    """Whether `node` can be evaluated where the program would not have."""
    return not any(
        (isinstance(part, BufferLoad) and unproved_bounds(part.buffer, part.indices, known))
        or (isinstance(part, Call) and part.op == "check_index")
        for part in walk(node)
    )


def _fits_int32(value: Expr, known: Analyzer) -> bool:
    low, high = known.bounds(value)
    return max(-low, high) <= int32.max_value


def _is_short_integer(node: Expr) -> bool:
    return node.dtype.is_integer and node.dtype.bits <= 32
