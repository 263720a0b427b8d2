"""Trade words between neighbouring lanes, so that each stores a whole vector to global memory.

A matrix unit leaves two halves of a row in each of four lanes. Stored from there, they fill half of a
sector at a time.
"""

from __future__ import annotations

from dataclasses import replace

from tilery.backends.gpu.tiles.code import for_each, only_if, section
from tilery.backends.gpu.tiles.loops import emit_loop
from tilery.backends.gpu.tiles.runs import widest
from tilery.backends.gpu.tiles.work import Fragments, Loop
from tilery.dtypes import int32, uint32
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    DeclBuffer,
    Expr,
    If,
    Scope,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.traversal import free_vars
from tilery.layout.threads import Digit, ThreadLayout, finest

_WORD_BYTES, _LANES = 4, 4


def regrouped(loop: Loop, fragments: Fragments) -> Body | None:
    """The code of a loop that ends in its only store, if trading widens that store.

    Before:  lane n stores word n of each of four vectors
    After:   lane n stores vector n
    """
    site, found = loop.place.site, _only_store(loop.body)
    if not (found and loop.layout and loop.uses and site.model.warp_size >= _LANES):
        return None
    if loop.team or loop.is_pinned or not site.group.is_whole_warps(site.model.warp_size):
        return None
    conditions, binds, store = found
    dtype, per_word = store.buffer.dtype, _WORD_BYTES // store.buffer.dtype.bytes
    layouts = _layouts(loop.layout, per_word)
    if not layouts or loop.layout.register_count * site.group.count != loop.size:
        return None
    spread, gathered = layouts
    computed, traded = (
        build.buffer(f"{store.buffer.name}_{stage}", spread.shape, dtype, Scope.FRAGMENT)
        for stage in ("values", "vectors")
    )
    storing = replace(
        loop,
        body=only_if(conditions, (replace(store, value=BufferLoad(traded, loop.vars)),)),
        layout=gathered,
    )
    run = gathered.registers[0]
    if run.axis is None or widest(storing, run.axis, fragments.memory) < _LANES * per_word:
        return None

    fragments.layouts |= {computed: spread, traded: gathered}
    body: Body = (*binds, BufferStore(computed, loop.vars, store.value))
    if conditions:
        unused = BufferStore(computed, loop.vars, build.const(0, dtype))
        body = (If(build.all_of(conditions), body, (unused,)),)
    arrays = [fragments.registers(each).buffer for each in (computed, traded)]
    words = [
        replace(each, dtype=uint32, shape=(build.index(spread.register_count // per_word),))
        for each in arrays
    ]
    return section(
        loop.name,
        (
            *map(Allocate, arrays),
            *map(DeclBuffer, words),
            *emit_loop(replace(loop, body=body, layout=spread), fragments),
            *_trade(site.thread, *words),
            *emit_loop(storing, fragments),
        ),
    )


def _only_store(body: Body) -> tuple[list[Expr], Body, BufferStore] | None:
    """Its conditions, and the names that its value needs. Its place must be one that any lane can tell."""
    conditions: list[Expr] = []
    while len(body) == 1 and isinstance(body[0], If) and not body[0].else_body:
        conditions, body = [*conditions, body[0].condition], body[0].then_body
    match body:
        case (*binds, BufferStore(buffer, indices, value) as store) if buffer.scope is Scope.GLOBAL:
            names = {node.var for node in binds if isinstance(node, Bind)}
            place = (*conditions, *indices)
            is_known = not memory_read(place) and names.isdisjoint(free_vars(place))
            is_apart = buffer.data not in memory_read((*binds, value))
            if len(names) == len(binds) and is_known and is_apart and buffer.dtype.bits == 16:
                return conditions, tuple(binds), store
    return None


def _layouts(layout: ThreadLayout, per_word: int) -> tuple[ThreadLayout, ThreadLayout] | None:
    """`layout` with the words that are traded next to each other, and what trading makes of it."""
    lanes, *others = layout.threads or (Digit(1),)
    word = Digit(per_word, lanes.axis, 1)
    vectors = Digit(_LANES, lanes.axis, _LANES * per_word)
    moved, digits = finest((word, vectors)), finest(layout.registers)
    if lanes != Digit(_LANES, lanes.axis, per_word) or not set(moved) <= set(digits):
        return None
    rest = [digit for digit in digits if digit not in moved]
    return (
        replace(layout, registers=(word, vectors, *rest)),
        ThreadLayout(layout.shape, (vectors, *others), (word, lanes, *rest)),
    )


def _trade(thread: Expr, source: Buffer, target: Buffer) -> Body:
    """Transpose each four words with those of three other lanes, by one bit of the lane at a time."""

    def transpose(vector: Expr) -> Body:
        places = [(build.call("add", build.call("mul", vector, _LANES), n),) for n in range(_LANES)]
        words: list[Expr] = [BufferLoad(source, place) for place in places]
        body: Body = ()
        for bit in (1, 2):
            is_upper = build.call("eq", build.call("floormod", build.call("floordiv", thread, bit), 2), 1)
            for low in (n for n in range(_LANES) if not n & bit):
                given = build.select(is_upper, words[low], words[low + bit])
                taken, first, second = (build.var(name, uint32) for name in ("taken", "word", "word"))
                body += (
                    Bind(taken, Call("shfl_xor", (given, build.const(bit, int32)), uint32)),
                    Bind(first, build.select(is_upper, taken, words[low])),
                    Bind(second, build.select(is_upper, words[low + bit], taken)),
                )
                words[low], words[low + bit] = first, second
        return body + tuple(BufferStore(target, *pair) for pair in zip(places, words, strict=True))

    return for_each("r", build.static_ints(source.shape)[0] // _LANES, transpose)
