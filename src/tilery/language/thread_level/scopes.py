"""`T.device_entry()`, and the scope ids that declare the sizes of the grid, the cluster and the block.

Declarations come in any order, and each may complete the others. So an id is a placeholder until the
function ends, and then becomes arithmetic on the indices of the `Launch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

from tilery import dtypes, ir
from tilery.errors import CompileError, Span
from tilery.ir import Expr, PointerType, Scope, Var, build
from tilery.ir.clusters import block_rank
from tilery.ir.effects import accesses
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import children, defined_vars, rewrite, substitute, walk
from tilery.ir.verifier.clusters import check_cluster
from tilery.ir.warps import WARP_SIZE
from tilery.language import loops, promotion
from tilery.language.buffers import suggested_name
from tilery.language.diagnostics import builtin, here, mistake
from tilery.language.launch import MIXED_DIALECTS, dimensions
from tilery.language.roles import GROUP_SIZE, WARPS_PER_GROUP, linear_thread
from tilery.language.scalars import Alias, Scalar, plain
from tilery.language.tracer import Kind, Tracer, current

_ONE = promotion.typed(1)
# For each id within a block: the threads in one of it, and how many of it there must be.
_WITHIN_BLOCK = {
    "thread_id": (1, None),
    "warp_id": (WARP_SIZE, None),
    "warpgroup_id": (GROUP_SIZE, None),
    "lane_id": (1, WARP_SIZE),
    "warp_id_in_wg": (WARP_SIZE, WARPS_PER_GROUP),
    "thread_id_in_wg": (1, GROUP_SIZE),
}


class _Declaration(NamedTuple):
    kind: str
    extents: tuple[Expr, ...]  # empty if they were left out
    placeholders: tuple[Var, ...]
    span: Span | None

    def __str__(self) -> str:
        return f"T.{self.kind}({[plain(extent) for extent in self.extents] or ''})"


def _conflict(first: _Declaration, second: _Declaration, hint: str) -> CompileError:
    return mistake(f"{second} contradicts {first} (at {first.span})", hint, second.span)


class Scopes:
    """The declarations of the thread-level kernel that is being traced."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._declarations: list[_Declaration] = []
        # The thread's place in its block. Unlike an id, it declares nothing.
        self.thread = build.var("thread", dtypes.int32)
        self._block = tracer.open(Kind.KERNEL, (self.thread,))

    def declare(self, kind: str, given: object) -> Any:
        role = f"an extent of T.{kind}"
        listed = [] if given is None else list(given) if isinstance(given, tuple | list) else [given]
        if kind not in ("cta_id", "cluster_id") and listed:
            dimensions(listed, "extents", "block" if kind in _WITHIN_BLOCK else "cluster")
        extents = tuple(self._on_host(loops.index_bound(each, role).expr, role) for each in listed)
        if len(extents) > 3 or any((build.as_int(extent) or 0) < 0 for extent in extents):
            raise mistake(f"T.{kind} cannot have the extents {given}", "give one to three, none negative")
        names = loops.index_names(suggested_name(kind), len(extents) or 1, kind)
        placeholders = tuple(
            loops.index_var(self._tracer, *each) for each in zip(names, extents, strict=False)
        ) or (build.var(names[0], dtypes.int32),)
        for var in placeholders:
            self._tracer.define(var, self._block)
        self._declarations.append(_Declaration(kind, extents, placeholders, here()))
        ids = [Alias(var) for var in placeholders]
        self._tracer.kept += ids
        return ids if len(ids) > 1 else ids[0]

    def _on_host(self, extent: Expr, role: str) -> Expr:
        """`extent` without the names that the kernel has given to its parts."""

        def expand(node: ir.Node) -> ir.Node:
            if isinstance(node, Var) and any(node in block.defined for block in self._tracer.blocks[1:]):
                if node in self._tracer.definitions:
                    return rewrite(self._tracer.definitions[node], expand)
            elif not isinstance(node, ir.Buffer) or node.scope is Scope.GLOBAL:
                return node
            raise mistake(
                f"{role} is needed before the kernel starts, but depends on {node.name}",
                f"compute it ahead of T.device_entry(), or write `{node.name}: T.let = ...`",
            )

        return rewrite(extent, expand)

    def close(self) -> None:
        tracer = self._tracer
        assert tracer.launch is not None
        body = tracer.close(self._block)
        _check_per_thread(body)
        grid, cluster = self._grid()
        names = next((each.placeholders for each in self._sized("cta_id")), ())
        block_vars = tuple(
            Var(
                names[axis].name if axis < len(names) else f"b{'xyz'[axis]}",
                extent.ty,
                span=tracer.launch.span,
            )
            for axis, extent in enumerate(grid)
        )
        launch = replace(
            tracer.launch, block_vars=block_vars, grid=grid, threads=self._threads(), cluster=cluster
        )
        try:
            check_cluster(launch)
        except CompileError as error:
            error.locate((self._sized("cta_id_in_cluster") or self._sized("cluster_id"))[0].span)
            raise
        values = {
            var: build.cast(value, var.dtype)
            for each in self._declarations
            for var, value in zip(each.placeholders, _indices(each, launch), strict=True)
        } | {self.thread: linear_thread(launch).expr}
        tracer.emit_compound(replace(launch, body=_mark_read_only(substitute(body, values))))
        tracer.launch = tracer.scopes = None

    def _sized(self, kind: str) -> list[_Declaration]:
        return [each for each in self._declarations if each.kind == kind and each.extents]

    def _are_equal(self, a: Sequence[Expr], b: Sequence[Expr]) -> bool:
        return all(map(self._tracer.facts.are_equal, _padded(a), _padded(b)))

    def _only(self, kind: str) -> _Declaration | None:
        found = self._sized(kind)
        for other in found[1:]:
            if not self._are_equal(found[0].extents, other.extents):
                raise _conflict(found[0], other, "give both the same extents")
        return max(found, key=lambda each: len(each.extents), default=None)

    def _grid(self) -> tuple[tuple[Expr, ...], tuple[int, ...]]:
        blocks, clusters, members = found = [
            self._only(kind) for kind in ("cta_id", "cluster_id", "cta_id_in_cluster")
        ]
        rank = max((len(each.extents) for each in found if each), default=1)
        count, size = (_padded(each.extents if each else ()) for each in (clusters, members))
        if blocks and clusters and not members:
            size = tuple(map(self._quotient, _padded(blocks.extents), count))
        grid = tuple(
            b if a == _ONE else a if b == _ONE else promotion.operate("mul", a, b)
            for a, b in zip(count, size, strict=True)
        )
        if blocks and clusters and not self._are_equal(blocks.extents, grid):
            raise _conflict(
                clusters, blocks, "along each axis, the blocks are the clusters times the size of a cluster"
            )
        return _padded(blocks.extents if blocks else grid)[:rank], build.static_ints(size)

    def _quotient(self, blocks: Expr, clusters: Expr) -> Expr:
        """The size of a cluster along one axis, or 1 if there is none."""
        sizes = map(promotion.typed, range(1, 1025))
        return next(
            (n for n in sizes if self._are_equal([blocks], [promotion.operate("mul", clusters, n)])), _ONE
        )

    def _threads(self) -> tuple[int, ...]:
        total, source = 0, None
        within = [each for each in self._declarations if each.kind in _WITHIN_BLOCK]
        # Those that count the whole block come first, and then the largest of the parts.
        for each in sorted(within, key=lambda each: -(_unit(each.kind) or math.inf)):
            size, fixed = _WITHIN_BLOCK[each.kind]
            given = math.prod(build.static_ints(each.extents)) if each.extents else fixed
            if fixed and given != fixed:
                raise mistake(f"{each} must count {fixed}", f"write T.{each.kind}([{fixed}])", each.span)
            if given is None:
                continue
            if source is None:
                total, source = given * size, each
            elif (
                (total % (given * size) != 0)
                if fixed and each.extents
                else not fixed and total != given * size
            ):
                raise _conflict(source, each, f"a warp is {WARP_SIZE} threads, and a warp group {GROUP_SIZE}")
        if source is None and within:
            raise mistake(
                f"{within[0]} has no extents, and no other declaration gives the size of the block",
                f"write T.{within[0].kind}([n])",
                within[0].span,
            )
        threads = self._only("thread_id")
        return build.static_ints(_padded(threads.extents)) if threads else (total or 1, 1, 1)


def _unit(kind: str) -> int:
    """The threads of the part of a block that this id counts within; 0 for the block itself."""
    size, fixed = _WITHIN_BLOCK[kind]
    return size * (fixed or 0)


def _padded(extents: Sequence[Expr]) -> tuple[Expr, ...]:
    return (*extents, _ONE, _ONE, _ONE)[:3]


def _indices(declared: _Declaration, launch: ir.Launch) -> list[Expr]:
    """What the placeholders stand for. Without extents, that is one index over all axes, x fastest."""
    kind, count = declared.kind, len(declared.extents)
    if kind == "thread_id" and count:
        return list(launch.thread_vars[:count])
    if kind in _WITHIN_BLOCK:
        size, fixed = _WITHIN_BLOCK[kind]
        place = linear_thread(launch) // size if size > 1 else linear_thread(launch)
        place = place % fixed if fixed and math.prod(launch.threads) > fixed * size else place
        extents = build.static_ints(declared.extents)
        if count <= 1:
            return [place.expr]
        return [(place // math.prod(extents[:axis]) % extent).expr for axis, extent in enumerate(extents)]
    if kind == "cta_id_in_cluster" and not count:
        return [block_rank(launch)]
    axes = list(zip(launch.block_vars, launch.grid, launch.cluster, strict=False))
    if kind == "cta_id_in_cluster":
        return [build.call("floormod", var, size) for var, _, size in axes[:count]]
    places: list[tuple[Any, Any]] = [
        (Scalar(var) // size, Scalar(extent) // size)
        if kind == "cluster_id" and size > 1
        else (Scalar(var), Scalar(extent))
        for var, extent, size in axes
    ]
    if count:
        return [place.expr for place, _ in places[:count]]
    return [reduce(lambda outer, axis: outer * axis[1] + axis[0], places[-2::-1], places[-1][0]).expr]


def _check_per_thread(body: ir.Body) -> None:
    for node in walk(body):
        regions = [child for child in children(node) if isinstance(child, ir.Region)]
        if (
            isinstance(node, ir.Parallel)
            or (regions and not any(is_per_thread(region.buffer) for region in regions))
            or (isinstance(node, ir.Allocate) and node.buffer.scope is Scope.FRAGMENT)
        ):
            raise mistake(
                "the threads of a thread-level kernel share no loop, fragment or tile operation",
                "give each thread its part with T.thread_id and T.serial, or write a T.Kernel block",
                node.span,
            )


def _mark_read_only(body: ir.Body) -> ir.Body:
    """A pointer into a tensor may be written through, unless nothing stores through any such pointer."""
    pointers = {var for node in walk(body) for var in defined_vars(node) if isinstance(var.type, PointerType)}
    if any(
        use.writes and use.buffer.scope is Scope.GLOBAL and use.buffer.data in pointers
        for use in accesses(body)
        if not isinstance(use.node, ir.AddressOf)
    ):
        return body

    def rule(node: ir.Node) -> ir.Node:
        is_global = isinstance(node, ir.AddressOf) and node.buffer.scope is Scope.GLOBAL
        return replace(node, writes=False) if is_global and isinstance(node, ir.AddressOf) else node

    return rewrite(body, rule)


@builtin
def device_entry() -> None:
    """Make the rest of the function a kernel, which every thread runs with no barriers but its own."""
    tracer = current("T.device_entry")
    tracer.on_kernel()
    if tracer.scopes:
        raise mistake("T.device_entry() is called twice", "a function has one thread-level kernel")
    if tracer.launch is not None or any(
        isinstance(node, ir.Launch) for node in walk(tracer.blocks[0].body())
    ):
        raise mistake(*MIXED_DIALECTS)
    if len(tracer.blocks) > 1:
        raise mistake(
            "T.device_entry() cannot be inside a run-time loop or branch",
            "put it at the top level of the function",
        )
    threads = tuple(build.var(name, dtypes.int32) for name in ("tx", "ty", "tz"))
    tracer.launch = ir.Launch((), (), threads, (1, 1, 1), (), thread_level=True, span=here())
    tracer.scopes = Scopes(tracer)


def _scope_id(kind: str, doc: str) -> Callable[..., Any]:
    def scope_id(extents: object = None) -> Any:
        scopes = current(f"T.{kind}").scopes
        if scopes is None:
            raise mistake(
                f"T.{kind} belongs to a thread-level kernel",
                "call T.device_entry() first; in a T.Kernel block, use its indices and T.get_thread_binding",
            )
        return scopes.declare(kind, extents)

    scope_id.__name__ = scope_id.__qualname__ = kind
    scope_id.__doc__ = doc
    return builtin(scope_id)


cta_id = _scope_id("cta_id", "Declare the grid, in blocks, and give this block's index.")
cluster_id = _scope_id("cluster_id", "Declare the number of clusters, and give this cluster's index.")
cta_id_in_cluster = _scope_id(
    "cta_id_in_cluster", "Declare a cluster's size, and give this block's place in it."
)
thread_id = _scope_id("thread_id", "Declare a block's size, and give this thread's index.")
warp_id = _scope_id("warp_id", "Declare the warps of a block, and give this warp's index.")
warpgroup_id = _scope_id("warpgroup_id", "Declare the warp groups of a block, and give this group's index.")
lane_id = _scope_id("lane_id", "This thread's place in its warp.")
warp_id_in_wg = _scope_id("warp_id_in_wg", "This warp's place in its group.")
thread_id_in_wg = _scope_id("thread_id_in_wg", "This thread's place in its warp group.")
