"""Compute temporaries where they are read, and drop the stages that nothing needs."""

from __future__ import annotations

from collections.abc import Iterable, Set
from functools import partial

from tilery.arith import Analyzer
from tilery.ir import Buffer, BufferLoad, Expr, Node, Var, build
from tilery.ir.effects import commute, memory_read, memory_written
from tilery.ir.traversal import rewrite, substitute
from tilery.passes.guard_accesses import unproved_bounds
from tilery.schedules.normalize.forms import Stage, count_nodes, is_costly, within
from tilery.schedules.normalize.scratch import covering

_LARGEST_INLINED_NODES = 80


def inline_temporaries(stages: Iterable[Stage], needed_after: Set[Var], known: Analyzer) -> list[Stage]:
    """Before:  W[n, k] = Q[n, k] * s[n];  y[n] += sum(W[n, k] * x[k] for k)
    After:   y[n] += sum(Q[n, k] * s[n] * x[k] for k)
    """
    definitions: dict[Buffer, Stage] = {}
    done = []
    for stage in stages:
        target = stage.store.buffer
        definitions = {
            name: each for name, each in definitions.items() if target.data not in memory_read(each)
        }
        if stage.fold:
            definitions.pop(target, None)
        axes = stage.axes + (stage.fold.axes if stage.fold else ())
        stage = rewrite(stage, partial(_inlined, definitions, len(axes), within(axes, known)))
        done.append(stage)
        definitions = {name: each for name, each in definitions.items() if name.data is not target.data}
        is_temporary = target.data not in needed_after and target.data not in memory_read(stage)
        if is_temporary and _fills(stage) and count_nodes(stage.store.value) <= _LARGEST_INLINED_NODES:
            definitions[target] = stage
    kept, needed = [], set(needed_after)
    for stage in reversed(done):
        if stage.store.buffer.data in needed:
            kept.append(stage)
            needed = needed_before_stages([stage], needed)
    return kept[::-1]


def sink_initialisations(stages: list[Stage]) -> list[Stage]:
    """Move each store that needs no earlier stage down to the first that needs it, to fuse with that."""
    done: list[Stage] = []
    for at in reversed(range(len(stages))):
        stage = stages[at]
        is_free = stage.fold is None and memory_read(stage).isdisjoint(memory_written(tuple(stages[:at])))
        user = next((place for place, later in enumerate(done) if not commute(stage, later)), 0)
        done.insert(user if is_free else 0, stage)
    return done


def needed_before_stages(stages: list[Stage], needed_after: Set[Var]) -> set[Var]:
    needed = set(needed_after)
    for stage in reversed(stages):
        needed = needed - ({stage.store.buffer.data} if _fills(stage) else set()) | memory_read(stage)
    return needed


def _fills(stage: Stage) -> bool:
    extents = covering(stage.store.buffer, stage.store.indices)
    is_whole = extents == {axis.var: axis.extent for axis in stage.axes}
    return is_whole and stage.guard == build.TRUE and stage.fold is None


def _inlined(definitions: dict[Buffer, Stage], loops: int, known: Analyzer, node: Node) -> Node:
    if not isinstance(node, BufferLoad) or (definition := definitions.get(node.buffer)) is None:
        return node
    store = definition.store
    if (is_costly(store.value) and len(definition.axes) < loops) or memory_read(node.indices):
        return node
    pairs = zip(store.indices, node.indices, strict=True)
    value = substitute(store.value, {var: index for var, index in pairs if isinstance(var, Var)})
    return or_zero_outside(node, value, known)


def or_zero_outside(load: BufferLoad, value: Expr, known: Analyzer) -> Expr:
    """What `load` gives once `value` was stored there."""
    is_inside = build.all_of(unproved_bounds(load.buffer, load.indices, known))
    return build.select(is_inside, value, build.const(0, value.dtype))
