"""Which threads reach each statement of a launch, and what they are known to agree on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilery.arith import Analyzer
from tilery.backends.gpu.groups import Group, Variances, linear_thread, membership, selected, whole_block
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.tiles.unit import Site
from tilery.ir import (
    Bind,
    Body,
    Expr,
    For,
    If,
    Launch,
    LoopKind,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.passes.scoped import inside
from tilery.passes.variance import Variance


class Counter(NamedTuple):
    """The variable of a loop that is unrolled, so that it may choose a register."""

    var: Var
    start: int
    trips: int


class Place(NamedTuple):
    site: Site
    variance: Variance  # among the threads of the group
    diverged: bool = False  # whether only some of those get here
    unrolled: tuple[Counter, ...] = ()

    def knowing(self, known: Analyzer) -> Place:
        return self._replace(site=self.site._replace(known=known))


# Gives what takes a statement's place. Of a branch or a serial loop it sees the head alone, with empty
# bodies, and that head must stay last.
PlacedRule = Callable[[Stmt, Place], Body]


def counter_of(loop: For) -> Counter | None:
    start, stop = build.as_int(loop.start), build.as_int(loop.stop)
    return None if start is None or stop is None or stop <= start else Counter(loop.var, start, stop - start)


class Places:
    def __init__(self, launch: Launch, known: Analyzer, model: GpuModel) -> None:
        self._launch = launch
        self._variances = Variances(launch)
        block = whole_block(launch)
        site = Site(block, linear_thread(launch), inside(launch, known), model)
        self.start = Place(site, self._variances[block])

    def rewrite(self, body: Body, rule: PlacedRule) -> Body:
        return self._body(body, self.start.knowing(self.start.site.known.fork()), rule)

    def narrowed(self, group: Group, place: Place) -> tuple[Expr, Place]:
        """The condition that selects `group`, and the place under it."""
        condition = membership(group, self._launch)
        return condition, self._within(group, place.knowing(place.site.known.assuming(condition)))

    def _within(self, group: Group, place: Place) -> Place:
        if group == place.site.group:
            return place
        # The remainder changes nothing. It stays where the bounds could not be proved without it.
        offset = build.call("sub", linear_thread(self._launch), group.first)
        thread = place.site.known.simplify(build.call("floormod", offset, group.count))
        return place._replace(
            site=place.site._replace(group=group, thread=thread), variance=self._variances[group]
        )

    def _body(self, body: Body, place: Place, rule: PlacedRule) -> Body:
        return tuple(part for node in body for part in self._statement(node, place, rule))

    def _statement(self, node: Stmt, place: Place, rule: PlacedRule) -> Body:
        known = place.site.known
        match node:
            case If():
                *before, head = rule(replace(node, then_body=(), else_body=()), place)
                assert isinstance(head, If)
                then_body = self._branch(node.then_body, node.condition, True, place, rule)
                else_body = self._branch(node.else_body, node.condition, False, place, rule)
                return (*before, replace(head, then_body=then_body, else_body=else_body))
            case For() | While() | Section():
                *before, head = rule(replace(node, body=()), place)
                assert isinstance(head, For | While | Section)
                inner = place.knowing(inside(node, known))
                if not isinstance(node, Section) and place.variance.loop_diverges(node):
                    inner = inner._replace(diverged=True)
                if isinstance(node, For) and node.kind is LoopKind.UNROLL and (counter := counter_of(node)):
                    inner = inner._replace(unrolled=(*place.unrolled, counter))
                return (*before, replace(head, body=self._body(node.body, inner, rule)))
            case Bind(var, value) if var.dtype.is_integer:
                known.set_range(var, known.bounds(value))
        return rule(node, place)

    def _branch(self, body: Body, condition: Expr, holds: bool, place: Place, rule: PlacedRule) -> Body:
        if not body:
            return ()
        inner = place.knowing(place.site.known.assuming(condition, holds))
        for part in build.conjuncts(condition) if holds else [condition]:
            if not inner.variance.varies(part):
                continue
            group = selected(part, inner.site.group, self._launch, holds)
            if group is not None and not group.count:
                return ()
            inner = inner._replace(diverged=True) if group is None else self._within(group, inner)
        return self._body(body, inner, rule)
