"""Join neighbouring stages into the work of one kernel, with values in place of their memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.ir import Bind, BufferLoad, Call, Const, Expr, Node, Var, build
from tilery.ir.effects import accesses, memory_read, memory_written
from tilery.ir.traversal import free_vars, rewrite, substitute, walk
from tilery.schedules.normalize.forms import Axes, Fold, Fused, Stage, count_nodes, vars_of, within
from tilery.schedules.normalize.inline import or_zero_outside

# The most that one element's value may grow to by being written out wherever it is read.
_LARGEST_VALUE_NODES = 600


def fuse(stages: Sequence[Stage], needed_after: Set[Var], known: Analyzer) -> Fused | None:
    """All of `stages` as one, if they share independent axes. One stage always fuses.

    Before:  m[i] = 0;  m[i] += sum(X[i, k] for k);  Y[r, j] = X[r, j] - m[r]
    After:   for each i: m = sum(X[i, k] for k); for each k: Y[i, k] = X[i, k] - m
    """
    stages = _with_shared_counters(stages)
    folding = [stage for stage in stages if stage.fold]
    common = (folding or stages)[0].axes
    spaces: list[Axes] = []
    aligned = []
    for stage in stages:
        loops = stage.axes + (stage.fold.axes if stage.fold else ())
        own = tuple(axis for axis in stage.axes if axis not in common)
        if len(set(loops)) < len(loops) or len(stage.axes) - len(own) < len(common):
            return None
        if own and (stage.fold or not folding):
            return None
        aligned.append(_in_known_space(replace(stage, axes=own), spaces))
    if not _keeps_to_own_elements(aligned):
        return None
    fuser = _Fuser(memory_written(tuple(aligned)), within(common, known))
    for stage in aligned:
        if not fuser.add(stage) and len(stages) > 1:
            return None
    stores = tuple(each for data, each in fuser.stores.items() if data in needed_after)
    return _tidied(Fused(common, tuple(fuser.steps), stores, span=stages[-1].store.span))


def _with_shared_counters(stages: Sequence[Stage]) -> list[Stage]:
    """Counters of equal extent that index the same axis of a written buffer become one."""
    written = memory_written(tuple(stages))
    classes: dict[Var, set[Var]] = {}
    places: dict[Any, Var] = {}
    for stage in stages:
        extents = {axis.var: axis.extent for axis in stage.axes + (stage.fold.axes if stage.fold else ())}
        for access in accesses(stage):
            for position, index in enumerate(access.indices or ()):
                if access.buffer.data in written and isinstance(index, Var) and index in extents:
                    first = places.setdefault((access.buffer, position, extents[index]), index)
                    joined = classes.get(first, {first}) | classes.get(index, {index})
                    classes |= dict.fromkeys(joined, joined)
    names = {var: next(each for each in classes if each in joined) for var, joined in classes.items()}
    return [substitute(stage, names) for stage in stages]


def _inner_axes(stage: Stage) -> Axes:
    return stage.fold.axes if stage.fold else stage.axes


def _in_known_space(stage: Stage, spaces: list[Axes]) -> Stage:
    """`stage` with the inner axes of an earlier one that has the same extents."""
    own = _inner_axes(stage)
    space = next((each for each in spaces if set(each) == set(own)), None)
    if space is None:
        extents = [axis.extent for axis in own]
        space = next((each for each in spaces if [axis.extent for axis in each] == extents), own)
        stage = substitute(stage, {old.var: new.var for old, new in zip(own, space, strict=True)})
    spaces.append(space)
    return replace(stage, fold=replace(stage.fold, axes=space)) if stage.fold else replace(stage, axes=space)


def _keeps_to_own_elements(stages: Sequence[Stage]) -> bool:
    writers = {stage.store.buffer.data: stage for stage in stages}
    return all(
        (access.buffer, access.indices) == (writer.store.buffer, writer.store.indices)
        and writer.axes in ((), _inner_axes(stage))
        for stage in stages
        for access in accesses(stage)
        if (writer := writers.get(access.buffer.data))
    )


class _Fuser:
    def __init__(self, written: Set[Var], known: Analyzer) -> None:
        self.steps: list[Bind | Fold] = []
        self.stores: dict[Var, Stage] = {}  # what would have been stored so far
        self._written = written
        self._known = known
        self._names: dict[Expr, Var] = {}

    def add(self, stage: Stage) -> bool:
        """False if a value has grown too large."""
        store, inner = stage.store, _inner_axes(stage)
        cell, known = BufferLoad(store.buffer, store.indices), within(inner, self._known)

        def current(node: Node) -> Node:
            return self._read(node, inner, known) if isinstance(node, BufferLoad) else node

        guard, value = rewrite(stage.guard, current), rewrite(store.value, current)
        if stage.fold:
            value = self._folded(rewrite(stage.fold, current), value, self._read(cell, inner, known))
        earlier = self.stores.get(store.buffer.data)
        if earlier and guard != build.TRUE:
            value = build.select(guard, value, earlier.store.value)
            is_certain = earlier.guard == build.TRUE or guard == build.call("not", earlier.guard)
            guard = build.TRUE if is_certain else build.call("or", earlier.guard, guard)
        if not stage.axes:
            guard, value = self._named("stores", guard), self._named(f"{store.buffer.name}_value", value)
        self.stores[store.buffer.data] = Stage(stage.axes, guard, replace(store, value=value))
        return count_nodes((guard, value, *self.steps[-2:])) <= _LARGEST_VALUE_NODES

    def _named(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Const | Var):
            return value
        if value not in self._names:
            self._names[value] = build.var(name, value.dtype)
            self.steps.append(Bind(self._names[value], value))
        return self._names[value]

    def _read(self, load: BufferLoad, inner: Axes, known: Analyzer) -> Expr:
        if load.buffer.data not in self._written:
            return load
        value: Expr = load
        if earlier := self.stores.get(load.buffer.data):
            value = build.select(earlier.guard, or_zero_outside(load, earlier.store.value, known), load)
        # One thread reads and writes the element of a row, whichever others use its value.
        is_per_row = vars_of(inner).isdisjoint(free_vars(load))
        return self._named(f"{load.buffer.name}_before", value) if is_per_row else value

    def _folded(self, fold: Fold, value: Expr, start: Expr) -> Expr:
        """`value`, which combines `start` with the result of `fold`."""
        self.steps.append(fold)
        if build.cast(start, fold.var.dtype) == fold.neutral:
            return build.cast(fold.var, value.dtype)
        skips_nan = any(
            isinstance(node, Call) and node.op in ("min", "max") and fold.var in node.args
            for node in walk(value)
        )
        if not (skips_nan and value.dtype.is_float) or (
            isinstance(start, Const) and not math.isnan(start.value)
        ):
            return value
        # A fold starts from an infinity, which must not replace a NaN that no number has replaced.
        is_number = build.cast(build.call("eq", fold.term, fold.term), dtypes.int32)
        found = Fold(build.var("has_number", dtypes.int32), "max", fold.axes, is_number, fold.mask)
        self.steps.append(found)
        return build.select(build.call("gt", found.var, 0), value, start)


def _tidied(fused: Fused) -> Fused:
    """Without the steps that nothing uses, and without the names that are used once, by the only store."""
    used = set(free_vars(fused.stores))
    steps: list[Bind | Fold] = []
    for step in reversed(fused.steps):
        if step.var in used:
            steps.insert(0, step)
            used.update(free_vars(step))
    fused = replace(fused, steps=tuple(steps))
    counts = Counter(node for node in walk(fused) if isinstance(node, Var))
    for step in reversed(steps):
        at_rows = tuple(each for each in fused.stores if not each.axes)
        is_safe = len(fused.stores) == 1 or memory_read(step).isdisjoint(memory_written(fused.stores))
        if isinstance(step, Bind) and counts[step.var] == 2 and step.var in free_vars(at_rows) and is_safe:
            others = tuple(each for each in fused.steps if each is not step)
            fused = replace(fused, steps=others, stores=substitute(fused.stores, {step.var: step.value}))
    return fused
