"""Loads, stores, atomics and fences."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.ptxsim.block import Active, Block, Slot, Step, Undefined
from tilery.ptxsim.decoding import Decoder, Form, compute
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.floats import FLOATS, on_bits
from tilery.ptxsim.memory import Piece, locate
from tilery.ptxsim.ordering import PROXIES
from tilery.ptxsim.races import Places
from tilery.ptxsim.regions import WINDOWS
from tilery.ptxsim.scalars import F32, INTEGERS, U64, Array, Type

PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")
_RESTRICTIONS = ("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
_EVICTIONS = [f"L1::{name}" for name in ("evict_normal", "evict_first", "evict_last", "no_allocate")]
ATOMICS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda _, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def _scope(form: Form) -> str:
    return (form.take("cta", "cluster", "gpu", "sys") or "gpu").replace("sys", "gpu")


def _create_policy(form: Form) -> Step:
    """No cache is modelled, so a policy is checked and then means nothing."""
    form.need("fractional")
    form.need("L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")
    result = form.destination(form.type(["b64"]))
    if form.operands:
        form.source(F32)
    return compute(np.copy, [result], [form.constant(0, U64)])


def drop_policy(form: Form) -> None:
    if form.take("L2::cache_hint") and form.operands:
        form.operands.insert(0, form.operands.pop())
        form.source(U64)


def _access_form(form: Form, ordered: str, *hints: str) -> tuple[Type, int, str | None, bool]:
    """The type, the vector's length, the scope if the access is strong, and whether it is `ordered`."""
    semantics = form.take("weak", "volatile", "relaxed", ordered)
    drop_policy(form)
    for choices in (hints, _EVICTIONS, PREFETCHES):
        form.take(*choices)
    type, count = form.type([*INTEGERS, "f32", "f64"]), int((form.take("v2", "v4") or "v1")[1])
    if type.bits * count > 128:
        raise form.refuse("an access has at most 16 bytes")
    return type, count, None if semantics in (None, "weak") else _scope(form), semantics == ordered


def gather(
    block: Block, pieces: list[Piece], size_bytes: int, scope: str | None = None
) -> tuple[Array, Array | None]:
    """The bytes that each thread of the block reads, and their undefined bits if there are any."""
    if pieces and len(pieces[0].threads) == block.width:
        return pieces[0].read(scope)
    data, undefined = np.zeros((block.width, size_bytes), np.uint8), None
    for piece in pieces:
        data[piece.threads], bits = piece.read(scope)
        if bits is not None:
            undefined = np.zeros_like(data) if undefined is None else undefined
            undefined[piece.threads] = bits
    return data, undefined


def _load(form: Form) -> Step:
    space, instruction = form.space(*WINDOWS), form.instruction
    form.take("nc")
    type, count, scope, acquires = _access_form(form, "acquire", "ca", "cg", "cs", "lu", "cv")
    names = form.vector(count)
    results = [form.destination(type, name) for name in names]
    # A compare-and-swap loop starts from a plain read, even in CUDA's headers: a stale guess costs a turn.
    if scope is None and all(form.statement.scope.find(name) in form.program.guesses for name in names):
        scope = "gpu"
    pointer, size_bytes = form.pointer(space), count * type.bits // 8

    def step(block: Block, active: Active) -> None:
        pieces = list(locate(block, instruction, pointer, active.threads, size_bytes))
        if scope:
            block.polls += 1
            for piece in pieces:
                block.ordering.observe(piece.threads, _sync_keys(piece), scope, acquires)
        data, undefined = gather(block, pieces, size_bytes, scope)
        values = data.view(type.dtype).T.copy()
        for i, result in enumerate(results):
            bits = (
                None if undefined is None else Undefined(undefined.view(type.dtype)[:, i], instruction.span)
            )
            block.put(result, values[i], active, bits)

    return step


def _sync_keys(piece: Piece) -> Array:
    """Addresses, made distinct between the shared memories of different blocks."""
    return piece.addresses if piece.region.space == "global" else -piece.addresses - (piece.home.index << 32)


def _require_defined_if_global(piece: Piece, sources: list[Slot]) -> None:
    if piece.region.space == "global" and not piece.region.is_log:
        try:
            for source in sources:
                piece.block.require_defined(source, piece.threads, f"stores to {piece.region.name}")
        except SimulationError as error:
            piece.block.cluster.suspect(error, piece.instruction.span)


def _store(form: Form) -> Step:
    space, instruction = form.space("global", "shared", "local", "param"), form.instruction
    type, count, scope, releases = _access_form(form, "release", "wb", "cg", "cs", "wt")
    pointer, size_bytes = form.pointer(space), count * type.bits // 8
    sources = [form.source(type, name) for name in form.vector(count)]

    def step(block: Block, active: Active) -> None:
        def rows(read: Callable[[Slot], Array], piece: Piece) -> Array:
            return np.stack([read(source) for source in sources], axis=1).view(np.uint8)[piece.threads]

        for piece in locate(block, instruction, pointer, active.threads, size_bytes):
            _require_defined_if_global(piece, sources)
            undefined = rows(block.undefined_bits, piece) if block.any_undefined(sources) else None
            piece.write(rows(block.get, piece), undefined, scope)
            if scope:
                block.ordering.publish(piece.threads, _sync_keys(piece), scope, releases, continues=False)

    return step


def _turns(addresses: Array) -> list[Array]:
    """Indices in rounds, such that no address occurs twice in a round and lower indices go first."""
    order = np.argsort(addresses, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(addresses[order], addresses[order])
    return [order[ranks == rank] for rank in range(ranks.max() + 1)]


def _swapped_parts(piece: Piece, operands: list[Slot]) -> list[Piece]:
    """A byte is updated by swapping its word. That does not disturb the others, so it races with none."""
    expected, new = (piece.block.get(each)[piece.threads].astype(np.uint32) for each in operands)
    differs = (expected ^ new).view(np.uint8).reshape(-1, 4) != 0
    counts, parts = differs.sum(axis=1), []
    for chosen, size_bytes in ((counts == 1, 1), (counts > 1, 4)):
        if chosen.any():
            shift = differs[chosen].argmax(axis=1) * (size_bytes == 1)
            addresses = piece.addresses[chosen] + shift.astype(piece.addresses.dtype)
            places = Places(piece.places.offsets[chosen] + shift, size_bytes)
            parts.append(piece._replace(threads=piece.threads[chosen], addresses=addresses, places=places))
    return parts


def _atomic(form: Form) -> Step:
    space, instruction, scope = form.space("global", "shared"), form.instruction, _scope(form)
    semantics = form.take("relaxed", "acquire", "release", "acq_rel")
    acquires, releases = semantics in ("acquire", "acq_rel"), semantics in ("release", "acq_rel")
    operation = form.need(*ATOMICS)
    type = form.type([*INTEGERS, *FLOATS] if operation == "add" else INTEGERS)
    if type.element.bits == 16 and type.precision:
        form.need("noftz")
    drop_policy(form)
    count = int((form.take("v2", "v4", "v8") or "v1")[1])
    results = [form.destination(type, name) for name in form.vector(count)] if form.opcode == "atom" else []
    pointer, size_bytes = form.pointer(space), type.bits // 8
    operands = [
        [form.source(type, name) for name in form.vector(count)] for _ in range(1 + (operation == "cas"))
    ]

    def update(piece: Piece, sources: list[Slot], olds: Array, spoilt: Array) -> None:
        block, region, combine = piece.block, piece.region, ATOMICS[operation]
        if type.precision:
            combine = on_bits(combine, type, flushes=type is F32 and region.space == "global")
        _require_defined_if_global(piece, sources)
        keys = _sync_keys(piece)
        if results:
            block.ordering.observe(piece.threads, keys, scope, acquires)
        is_swap = operation == "cas" and size_bytes == 4
        for part in _swapped_parts(piece, sources) if is_swap else [piece]:
            part.record(np.ones((len(part.threads), part.places.size_bytes), bool), scope)
        for turn, chosen in enumerate(_turns(piece.addresses)):
            threads, places = (
                piece.threads[chosen],
                piece.places.offsets[chosen, None] + np.arange(size_bytes),
            )
            olds[threads] = old = region.data[places].view(type.dtype).ravel()
            new = combine(old, *(block.get(source)[threads] for source in sources)).astype(type.dtype)
            region.data[places] = new.view(np.uint8).reshape(places.shape)
            block.launch.changes += bool((new != old).any())
            if region.undefined is not None:
                # Swapping a word is how one of its bytes is updated, and the others then do not matter.
                unwritten = region.undefined[places]
                before = unwritten.all(axis=1) if operation == "cas" else unwritten.any(axis=1)
                spoilt[threads] = before
                fresh = np.any([block.undefined_bits(source)[threads] != 0 for source in sources], axis=0)
                region.undefined[places] = 0xFF * (fresh | before & (operation != "exch"))[:, None]
            if results and turn:
                block.ordering.observe(threads, keys[chosen], scope, acquires)
            block.ordering.publish(threads, keys[chosen], scope, releases, continues=True)

    def step(block: Block, active: Active) -> None:
        # Each element of a vector is an atomic of its own, though the whole must be aligned.
        for i in range(count):
            olds, spoilt = np.zeros(block.width, type.dtype), np.zeros(block.width, bool)
            element = pointer._replace(offset=pointer.offset + i * size_bytes)
            alignment = size_bytes * (1 if i else count)
            for piece in locate(block, instruction, element, active.threads, size_bytes, alignment):
                update(piece, [operand[i] for operand in operands], olds, spoilt)
            if results:
                block.polls += 1
                block.put(results[i], olds, active, Undefined(-spoilt.astype(np.int64), instruction.span))

    return step


def _fence(form: Form) -> Step | None:
    if form.take("proxy"):
        return _proxy_fence(form)
    if form.take("mbarrier_init"):
        # Any barrier is taken to show an mbarrier's initialisation, even a relaxed one.
        form.need_hopper()
        form.need("release")
        form.need("cluster")
        return None
    form.take("sc", "acq_rel", "acquire", "release")
    form.take(*_RESTRICTIONS)
    named = form.need("cta", "sys", *(["gl"] if form.opcode == "membar" else ["cluster", "gpu"]))
    scope = named if named in ("cta", "cluster") else "gpu"
    return lambda block, active: block.ordering.fence(active.threads, scope)


def _proxy_fence(form: Form) -> Step | None:
    form.need_hopper()
    proxy = form.need("async", "async::generic", "tensormap::generic")
    if proxy != "async":
        form.need("acquire", "release")
        form.need("cta", "cluster", "gpu", "sys")
    if proxy == "tensormap::generic":
        # A tensor map is never cached here.
        if form.operands:
            form.pointer(None)
            form.immediate()
        return None
    space = "shared" if form.take(*_RESTRICTIONS) else form.space("global", "shared")
    rows = [row for name, row in PROXIES.items() if (space or name).startswith(name)]
    return lambda block, active: block.ordering.fence_proxy(active.threads, rows)


def _prefetch(form: Form) -> None:
    """No cache is modelled, and a prefetch cannot fault."""
    form.need("tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    form.pointer(form.space("global", "local", "const", "param"))


DECODERS: dict[str, Decoder] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
    "prefetch": _prefetch,
    "createpolicy": _create_policy,
}
