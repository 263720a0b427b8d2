"""Bring a fragment's elements to the iterations that need them, where other threads hold them.

The box that a loop touches goes to shared memory before it, and back after it. A large box goes in
pieces instead, into the registers of a second fragment that has the layout which the loop needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilery.arith import Linear
from tilery.backends.gpu.tiles.banks import padded_shape
from tilery.backends.gpu.tiles.code import counters, only_if, section, unrolled
from tilery.backends.gpu.tiles.homes import scratch_budget
from tilery.backends.gpu.tiles.inference import fitting_layout, misfits
from tilery.backends.gpu.tiles.loops import can_replicate, emit_loop
from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.regrouping import regrouped
from tilery.backends.gpu.tiles.uses import pushed
from tilery.backends.gpu.tiles.work import Fragments, Loop
from tilery.dtypes import int64
from tilery.ir import Allocate, Body, Buffer, BufferLoad, BufferStore, Expr, Node, Scope, build
from tilery.ir.effects import memory_read
from tilery.ir.traversal import defined_vars, free_vars, rewrite, substitute, walk
from tilery.passes.remarks import remark
from tilery.passes.scoped import throughout
from tilery.passes.simplify import escaping_jumps, simplify_body

_ZERO = build.index(0)
# Unrolled, a piece costs nothing in the registers that lie outside it.
_UNROLLED_PIECES = 8


class _Box(NamedTuple):
    fragment: Buffer
    starts: tuple[Expr, ...]
    shape: tuple[int, ...]


def emit_staged(loop: Loop, fragments: Fragments) -> Body:
    stray = misfits(loop, loop.layout, fragments)
    site = loop.place.site
    is_replicated = loop.layout is not None and bool(loop.layout.leads(site.thread, site.group.count))
    is_single = is_replicated and not can_replicate(loop.body)
    if is_single:  # One thread runs each iteration, so it cannot keep replicas up to date.
        stray += [each for each, uses in loop.uses.items() if any(use.writes for use in uses)]
    if not stray and (code := regrouped(loop, fragments)):
        return code
    before: Body = ()
    after: Body = ()
    for fragment in dict.fromkeys(stray):
        remark(
            f"{fragment.name} passes through shared memory, since other threads hold what this uses",
            loop.span,
        )
        fetch, loop, give_back = _stage(loop, _touched(loop, fragment), fragments, not is_single)
        before, after = before + fetch, after + give_back
    return before + section(loop.name, emit_loop(loop, fragments)) + after


def _touched(loop: Loop, fragment: Buffer) -> _Box:
    """A box around all the elements that `loop` may touch."""
    known = throughout(loop.body, loop.known)
    inner = {*loop.vars, *(var for node in walk(loop.body) for var in defined_vars(node))}

    def moves(term: Expr) -> bool:
        return (
            bool(memory_read(term))
            or not inner.isdisjoint(free_vars(term))
            or loop.place.variance.varies(term)
        )

    starts, shape = [], []
    for axis, size in enumerate(build.static_ints(fragment.shape)):
        forms = [
            known.linear(build.cast(use.indices[axis], int64)).partition(moves) for use in loop.uses[fragment]
        ]
        ends = [end + fixed.constant for moving, fixed in forms for end in known.form_bounds(moving)]
        terms, low, high = forms[0][1].terms, min(ends), max(ends)
        if not terms:
            low, high = min(max(low, 0), size - 1), max(min(high, size - 1), 0)
        is_part = high - low + 1 < size and all(fixed.terms == terms for _, fixed in forms)
        starts.append(Linear(terms, low).to_expr(int64) if is_part else _ZERO)
        shape.append(high - low + 1 if is_part else size)
    return _Box(fragment, tuple(starts), tuple(shape))


def _stage(loop: Loop, box: _Box, fragments: Fragments, may_convert: bool) -> tuple[Body, Loop, Body]:
    fragment, place = box.fragment, loop.place
    moved = build.buffer(f"{fragment.name}_moved", box.shape, fragment.dtype, Scope.FRAGMENT)

    def rebased(node: Node) -> Any:
        if not isinstance(node, BufferLoad | BufferStore) or node.buffer != fragment:
            return node
        pairs = zip(node.indices, box.starts, strict=True)
        return replace(
            node, buffer=moved, indices=tuple(build.call("sub", build.cast(i, int64), s) for i, s in pairs)
        )

    loop = replace(loop, body=simplify_body(rewrite(loop.body, rebased), loop.known.fork()))
    uses = loop.uses.get(moved)
    if not uses:
        return (), loop, ()
    needs_old, writes = not _overwrites(loop, moved), any(use.writes for use in uses)
    is_large = math.prod(box.shape) * fragment.dtype.bytes > scratch_budget(place.site.model)
    if (
        is_large
        and may_convert
        and loop.layout
        and (layout := fitting_layout(uses, loop.layout, place.site.group.count))
    ):
        fragments.layouts[moved] = layout
        whole = _Box(moved, (_ZERO,) * len(box.shape), box.shape)
        fetch = _in_pieces(box, whole, place, fragments) if needs_old else ()
        give_back = _in_pieces(whole, box, place, fragments) if writes else ()
        return (Allocate(fragments.registers(moved).buffer), *fetch), loop, give_back

    layouts = [fragments.layouts[fragment], *(pushed(use, loop.layout) for use in uses if loop.layout)]
    tile = _scratch(fragment, padded_shape(box.shape, fragment.dtype, layouts, place.site), fragments)
    fetch = _window(box, tile, True, place, fragments) if needs_old else ()
    give_back = _window(box, tile, False, place, fragments) if writes else ()
    return (Allocate(tile), *fetch), replace(loop, body=substitute(loop.body, {moved: tile})), give_back


def _overwrites(loop: Loop, fragment: Buffer) -> bool:
    """Whether `loop` stores to every element, and reads none."""
    certain = {
        node.indices for node in loop.body if isinstance(node, BufferStore) and node.buffer == fragment
    }
    uses, size = loop.uses[fragment], math.prod(build.static_ints(fragment.shape))
    if escaping_jumps(loop.body) or any(use.reads for use in uses):
        return False
    return any(
        use.indices in certain
        and not use.counters
        and use.elements is not None
        and len(set(use.elements.flat)) == size
        for use in uses
    )


def _scratch(fragment: Buffer, shape: Sequence[int], fragments: Fragments) -> Buffer:
    tile = build.buffer(
        f"{fragment.name.removesuffix('_moved')}_exchange", shape, fragment.dtype, Scope.SHARED
    )
    fragments.memory.aligned.add(tile.data)
    return tile


def _in_pieces(src: _Box, dst: _Box, place: Place, fragments: Fragments) -> Body:
    shape, dtype, budget = src.shape, src.fragment.dtype, scratch_budget(place.site.model)
    size_bytes = math.prod(shape) * dtype.bytes
    longest = shape.index(max(shape))
    axis = next((axis for axis, extent in enumerate(shape) if size_bytes // extent <= budget), longest)
    length = 1 << max(budget * shape[axis] // size_bytes, 1).bit_length() - 1
    layouts = [fragments.layouts[box.fragment] for box in (src, dst)]
    piece_shape = (*shape[:axis], length, *shape[axis + 1 :])
    tile = _scratch(src.fragment, padded_shape(piece_shape, dtype, layouts, place.site), fragments)
    piece, count = build.var("piece"), -(-shape[axis] // length)
    place = place.knowing(place.site.known.in_loop(piece, _ZERO, build.index(count)))
    part = axis, build.call("mul", piece, length), length
    body = _window(src, tile, True, place, fragments, part) + _window(
        dst, tile, False, place, fragments, part
    )
    return (Allocate(tile), *unrolled(piece, count, body, _UNROLLED_PIECES))


def _window(
    box: _Box,
    tile: Buffer,
    outward: bool,
    place: Place,
    fragments: Fragments,
    part: tuple[int, Expr, int] | None = None,
) -> Body:
    """Copy `box`, or a `part` (axis, start, length) of it, to `tile` or from there."""
    fragment = box.fragment
    at = counters(len(box.shape))
    offsets = [build.call("sub", var, start) for var, start in zip(at, box.starts, strict=True)]
    ranges = list(zip(offsets, box.shape, strict=True))
    if part is not None:
        axis, start, length = part
        offsets[axis] = build.call("sub", offsets[axis], start)
        ranges.append((offsets[axis], length))
    inside = [
        each for offset, n in ranges for each in (build.call("ge", offset, 0), build.call("lt", offset, n))
    ]
    own, there = BufferLoad(fragment, at), BufferLoad(tile, tuple(offsets))
    store = BufferStore(tile, there.indices, own) if outward else BufferStore(fragment, at, there)
    name = f"{'share' if outward else 'fetch'}_{fragment.name}"
    loop = Loop(
        name, at, fragment.shape, only_if(inside, (store,)), place, None, layout=fragments.layouts[fragment]
    )
    return section(name, emit_loop(loop, fragments))
