"""Moves between a shared tile and registers: by 8 x 8 matrices where the layout is made of them."""

from __future__ import annotations

import numpy as np

from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import WORD_BYTES, instruction, register, repeated, total
from tilery.backends.gpu.tiles.unit import Registers, Site
from tilery.ir import AddressOf, Bind, Body, BufferLoad, BufferStore, Call, Expr, Region, build
from tilery.ir.warps import WARP_SIZE
from tilery.layout.threads import ThreadLayout

ROW_BYTES = 16  # of one matrix


def is_multiple(index: Expr, factor: int, known: Analyzer) -> bool:
    rest = known.linear(index).divmod(factor)[1]
    return not rest.terms and not rest.constant


def bounds_checks(region: Region, known: Analyzer) -> Body:
    """What faults if `region` leaves its tile, since nothing checks an address."""
    checks = []
    for start, extent, size in zip(region.starts, region.extents, region.buffer.shape, strict=True):
        places = build.call("add", build.call("sub", size, extent), 1)
        if not known.proves(build.all_of([build.call("ge", start, 0), build.call("lt", start, places)])):
            checks.append(Bind(build.var("checked"), Call("check_index", (start, places), start.dtype)))
    return tuple(checks)


def move_matrices(op: str, tile: Region, fragment: Registers, site: Site) -> Body | None:
    """`ldmatrix` or `stmatrix` on the last two axes of `tile`, if they can do it.

    A load fills padding with copies of the last rows and columns.
    """
    layout, size = fragment.layout, tile.buffer.dtype.bytes
    if size > WORD_BYTES or len(layout.shape) != 2 or not site.group.is_whole_warps(WARP_SIZE):
        return None
    width, per_word = ROW_BYTES // size, WORD_BYTES // size
    edges = (tile.starts[-1], tile.extents[-1], tile.buffer.shape[-1])
    is_transposed = _orientation(layout, per_word, site.group.count)
    if is_transposed is None or not all(is_multiple(edge, width, site.known) for edge in edges):
        return None
    lane = build.call("floormod", site.thread, WARP_SIZE)
    warp, row = build.call("floordiv", site.thread, WARP_SIZE), build.call("floormod", lane, 8)

    def move(first: Expr, count: int, known: Analyzer) -> Body:
        # The first lane's word is at the corner of its matrix.
        word = total(first, build.call("floormod", build.call("floordiv", lane, 8), count))
        top, left = layout.index(total((warp, WARP_SIZE)), total((word, per_word)), site.group.count)
        index = total(top, row), left
        address = AddressOf(tile.buffer, _within(tile, layout, index, (1, width), known), op == "stmatrix")
        words = register(fragment.buffer, total((first, per_word)), known, writes=op == "ldmatrix")
        return (instruction(op, words, address, count, is_transposed),)

    fours, rest = divmod(layout.register_count // per_word, 4)
    body = repeated("part", fours, site.known, lambda part, known: move(total((part, 4)), 4, known))
    if rest & 2:
        body += move(build.index(4 * fours), 2, site.known)
    if rest & 1:
        body += move(build.index(4 * fours + rest - 1), 1, site.known)
    return body


def load_elements(tile: Region, fragment: Registers, site: Site, axis: int, room: int) -> Body:
    """Any layout over the last two axes of `tile`. Along `axis`, elements from `room` on are zeros."""
    layout, dtype = fragment.layout, tile.buffer.dtype

    def load(place: Expr, known: Analyzer) -> Body:
        index = layout.index(site.thread, place, site.group.count)
        is_inside = known.simplify(build.call("lt", index[axis], room))
        value = BufferLoad(tile.buffer, _within(tile, layout, index, (1, 1), known))
        return (
            BufferStore(fragment.buffer, (place,), build.select(is_inside, value, build.const(0, dtype))),
        )

    return repeated("element", layout.register_count, site.known, load)


def _within(
    tile: Region, layout: ThreadLayout, index: tuple[Expr, ...], box: tuple[int, int], known: Analyzer
) -> tuple[Expr, ...]:
    """The place in the buffer of a `box` at `index`, which is held back from the padding."""
    places = list(tile.starts)
    for axis, extent in enumerate(layout.shape):
        offset = index[axis]
        if layout.reach(axis) > extent:
            last = build.call("min", build.call("floordiv", offset, box[axis]), extent // box[axis] - 1)
            offset = total((last, box[axis]))
        places[axis - 2] = known.simplify(total(places[axis - 2], offset))
    return tuple(places)


def _orientation(layout: ThreadLayout, per_word: int, threads: int) -> bool | None:
    """Whether each word of a warp's registers is a transposed matrix or a plain one; None if neither."""
    if layout.register_count % per_word:
        return None
    table = layout.table(threads).reshape(2, -1, WARP_SIZE, layout.register_count // per_word, per_word)
    origins = table[:, :, :1, :, :1]
    if (origins[1] % (4 * per_word)).any():
        return None
    lanes, elements = np.arange(WARP_SIZE)[:, None, None], np.arange(per_word)
    plain = np.stack(np.broadcast_arrays(lanes // 4, lanes % 4 * per_word + elements))[:, None]
    if (table - origins == plain).all():
        return False
    return True if per_word == 2 and (table - origins == plain[::-1]).all() else None
