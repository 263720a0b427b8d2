"""What the text of a launch says about how its threads can part and meet, found once for all blocks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilery.backends.interpreter.expressions import evaluate
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes
from tilery.ir import nodes
from tilery.ir.effects import accesses
from tilery.ir.evaluate import Array
from tilery.ir.intrinsics import has_effect
from tilery.ir.nodes import Body, Call, Expr, Launch, Scope, Stmt, Var
from tilery.ir.traversal import Tree, walk
from tilery.ir.waits import is_polling
from tilery.ir.warps import is_across_threads
from tilery.passes.variance import Variance

_COMMON = (Scope.SHARED, Scope.FRAGMENT)


def is_concurrent(launch: Launch) -> bool:
    return launch.thread_level or launch.cluster != (1, 1, 1) or any(map(_is_explicit, walk(launch)))


def _is_explicit(node: nodes.Node) -> bool:
    if isinstance(node, Call):
        return has_effect(node) and node.op != "sync_threads" and not is_across_threads(node)
    return (
        isinstance(node, nodes.AddressOf)
        or is_polling(node)
        or (isinstance(node, nodes.Copy) and not node.is_plain)
        or (isinstance(node, nodes.Gemm) and node.is_async)
    )


def _synchronizes(tree: Tree) -> bool:
    return any(
        isinstance(node, Call)
        and node.op.startswith(("mbarrier_arrive", "mbarrier_wait", "sync_named", "arrive_named"))
        for node in walk(tree)
    )


class Site(NamedTuple):
    """A statement of a tile-level launch, without its bodies."""

    threads: Array  # those that could reach it
    role: int  # names the outermost arm that parts the threads and has barriers of its own; else 0
    is_certain: bool  # all of `threads` reach it, if one does
    gathers: bool = False  # the threads run it in lockstep, since they could tell the difference
    is_divided: bool = False  # they share it, so it must not run twice


class Survey:
    def __init__(self, launch: Launch, host: Block, threads: Lanes) -> None:
        self.sites: dict[int, Site] = {}
        self._block, self._lanes = host.fork(), threads
        self._static = set(launch.thread_vars)
        if not launch.thread_level:
            self._variance = Variance(launch)
            self._body(launch.body, Site(np.ones(threads.shape, bool), 0, True))

    def _body(self, body: Body, site: Site) -> None:
        for node in body:
            is_divided = isinstance(node, nodes.Parallel | nodes.TileOp)
            gathers = is_divided or _gathers(_header(node))
            known = self.sites.get(id(node))  # One node may stand in several places.
            threads = site.threads if known is None else known.threads | site.threads
            self.sites[id(node)] = Site(
                threads, site.role, site.is_certain and not known, gathers, is_divided
            )
            for inner, inner_site in self._bodies(node, site):
                self._body(inner, inner_site)

    def _bodies(self, node: Stmt, site: Site) -> Iterator[tuple[Body, Site]]:
        match node:
            case nodes.Bind(var, value) if self._is_static(value):
                self._static.add(var)
                self._block.values[var] = evaluate(self._block, value, self._lanes)
            case nodes.If(condition, then_body, else_body):
                varies = self._variance.varies(condition)
                is_certain = site.is_certain and (not varies or self._is_static(condition))
                for body, holds in ((then_body, True), (else_body, False)):
                    threads = site.threads & self._possible(condition, holds)
                    yield (
                        body,
                        Site(threads, site.role or id(body) * (varies and _synchronizes(body)), is_certain),
                    )
            case nodes.For() | nodes.While():
                diverges = self._variance.loop_diverges(node)
                yield node.body, site._replace(is_certain=site.is_certain and not diverges)
            case nodes.Section():
                yield node.body, site

    def _is_static(self, value: Expr) -> bool:
        """Whether it depends on the thread indices alone."""
        return not any(
            isinstance(node, nodes.Buffer)
            or has_effect(node)
            or (type(node) is Var and node not in self._static)
            for node in walk(value)
        )

    def _possible(self, condition: Expr, holds: bool) -> Array | bool:
        """The threads in which `condition` could be `holds`."""
        if self._is_static(condition):
            return np.asarray(evaluate(self._block, condition, self._lanes).array == holds)
        match condition:
            case Call("not", (inner,)):
                return self._possible(inner, not holds)
            case Call("and" | "or" | "bit_and" | "bit_or" as op, (a, b)):
                left, right = self._possible(a, holds), self._possible(b, holds)
                return left & right if op.endswith("and") == holds else left | right
        return True


def _header(node: Stmt) -> Stmt:
    if isinstance(node, nodes.If):
        return replace(node, then_body=(), else_body=())
    return replace(node, body=()) if isinstance(node, nodes.For | nodes.While | nodes.Section) else node


def _gathers(header: Stmt) -> bool:
    if isinstance(header, nodes.Evaluate):
        return header.call.op in ("sync_threads", "sync_grid", "move", "move_async")
    if isinstance(header, nodes.Bind) and is_across_threads(header.value):
        return True
    uses = (use for use in accesses(header) if not isinstance(use.node, nodes.AddressOf))
    return isinstance(header, nodes.Print) or any(use.buffer.scope in _COMMON for use in uses)
