"""Loads, stores, atomics, fences and asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.ptxsim.block import Active, Block, Copy, Slot, Step, Undefined
from tilery.ptxsim.decoding import Decoder, Form, compute
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.floats import FLOATS, on_bits
from tilery.ptxsim.memory import Piece, Pointer, locate
from tilery.ptxsim.ordering import IN_FLIGHT
from tilery.ptxsim.races import Access
from tilery.ptxsim.regions import WINDOWS
from tilery.ptxsim.scalars import F32, INTEGERS, U32, U64, Array, Type

_PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")
_EVICTIONS = [f"L1::{name}" for name in ("evict_normal", "evict_first", "evict_last", "no_allocate")]
_ATOMICS: dict[str, Callable[..., Any]] = {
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
    return "cta" if form.take("cta", "gpu", "sys") == "cta" else "gpu"


def _create_policy(form: Form) -> Step:
    """No cache is modelled, so a policy is checked and then means nothing."""
    form.need("fractional")
    form.need("L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")
    result = form.destination(form.type(["b64"]))
    if form.operands:
        form.source(F32)
    return compute(np.copy, [result], [form.constant(0, U64)])


def _drop_policy(form: Form) -> None:
    if form.take("L2::cache_hint") and form.operands:
        form.operands.insert(0, form.operands.pop())
        form.source(U64)


def _access_form(form: Form, ordered: str, *hints: str) -> tuple[Type, int, str | None, bool]:
    """The type, the vector's length, the scope if the access is strong, and whether it is `ordered`."""
    semantics = form.take("weak", "volatile", "relaxed", ordered)
    _drop_policy(form)
    for choices in (hints, _EVICTIONS, _PREFETCHES):
        form.take(*choices)
    type, count = form.type([*INTEGERS, "f32", "f64"]), int((form.take("v2", "v4") or "v1")[1])
    if type.bits * count > 128:
        raise form.refuse("an access has at most 16 bytes")
    return type, count, None if semantics in (None, "weak") else _scope(form), semantics == ordered


def gather(
    block: Block, pieces: list[Piece], size_bytes: int, scope: str | None = None
) -> tuple[Array, Array | None]:
    """The bytes that each thread of the block reads, and their undefined bits if there are any."""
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
    if scope is None and all(form.statement.scope.get(name) in form.program.guesses for name in names):
        scope = "gpu"
    pointer, size_bytes = form.pointer(space), count * type.bits // 8

    def step(block: Block, active: Active) -> None:
        pieces = list(locate(block, instruction, pointer, active.threads, size_bytes))
        if scope:
            block.polls += 1
            for piece in pieces:
                block.ordering.observe(piece.threads, _sync_keys(piece), scope, acquires)
        data, undefined = gather(block, pieces, size_bytes, scope)
        for i, result in enumerate(results):
            bits = (
                None if undefined is None else Undefined(undefined.view(type.dtype)[:, i], instruction.span)
            )
            block.put(result, data.view(type.dtype)[:, i].copy(), active, bits)

    return step


def _sync_keys(piece: Piece) -> Array:
    """Addresses, made distinct between the shared memories of different blocks."""
    return piece.addresses if piece.region.space == "global" else -piece.addresses - (piece.block.index << 32)


def _require_defined_if_global(piece: Piece, sources: list[Slot]) -> None:
    if piece.region.space == "global":
        for source in sources:
            piece.block.require_defined(source, piece.threads, f"stores to {piece.region.name}")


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


def _atomic(form: Form) -> Step:
    space, instruction, scope = form.space("global", "shared"), form.instruction, _scope(form)
    semantics = form.take("relaxed", "acquire", "release", "acq_rel")
    acquires, releases = semantics in ("acquire", "acq_rel"), semantics in ("release", "acq_rel")
    operation = form.need(*_ATOMICS)
    type = form.type([*INTEGERS, *FLOATS] if operation == "add" else INTEGERS)
    if type.element.bits == 16 and type.precision:
        form.need("noftz")
    result = form.destination(type) if form.opcode == "atom" else None
    pointer, sources = form.pointer(space), form.sources(*[type] * (2 if operation == "cas" else 1))

    def update(piece: Piece, olds: Array, spoilt: Array) -> None:
        block, region, combine = piece.block, piece.region, _ATOMICS[operation]
        if type.precision:
            combine = on_bits(combine, type, flushes=type is F32 and region.space == "global")
        _require_defined_if_global(piece, sources)
        keys = _sync_keys(piece)
        if result:
            block.ordering.observe(piece.threads, keys, scope, acquires)
        piece.record(np.ones(piece.places.shape, bool), scope)
        for turn, chosen in enumerate(_turns(piece.addresses)):
            threads, places = piece.threads[chosen], piece.places[chosen]
            olds[threads] = old = region.data[places].view(type.dtype).ravel()
            new = combine(old, *(block.get(source)[threads] for source in sources)).astype(type.dtype)
            region.data[places] = new.view(np.uint8).reshape(places.shape)
            block.launch.changes += bool((new != old).any())
            if region.undefined is not None:
                spoilt[threads] = before = region.undefined[places].any(axis=1)
                fresh = np.any([block.undefined_bits(source)[threads] != 0 for source in sources], axis=0)
                region.undefined[places] = 0xFF * (fresh | before & (operation != "exch"))[:, None]
            if result and turn:
                block.ordering.observe(threads, keys[chosen], scope, acquires)
            block.ordering.publish(threads, keys[chosen], scope, releases, continues=True)

    def step(block: Block, active: Active) -> None:
        olds, spoilt = np.zeros(block.width, type.dtype), np.zeros(block.width, bool)
        for piece in locate(block, instruction, pointer, active.threads, type.bits // 8):
            update(piece, olds, spoilt)
        if result:
            block.polls += 1
            block.put(result, olds, active, Undefined(-spoilt.astype(np.int64), instruction.span))

    return step


def _fence(form: Form) -> Step:
    form.take("sc", "acq_rel")
    scope = "cta" if form.need("cta", "sys", "gl" if form.opcode == "membar" else "gpu") == "cta" else "gpu"
    return lambda block, active: block.ordering.fence(active.threads, scope)


def _commit(block: Block, active: Active) -> None:
    block.committed[active.threads] += 1


def _wait(block: Block, active: Active, pending_groups: int) -> None:
    for copy in block.copies:
        lands = active.mask & (copy.groups < block.committed - pending_groups)
        if lands.any():
            for access in copy.accesses:
                access.times[lands[access.threads] & (access.times == IN_FLIGHT)] = block.ordering.now
                access.latest = int(access.times.max())
    block.copies = [copy for copy in block.copies if any(a.latest == IN_FLIGHT for a in copy.accesses)]


def _wait_all(block: Block, active: Active) -> None:
    _commit(block, active)
    _wait(block, active, 0)


def _copy(form: Form) -> Step:
    """Both ends of a copy stay in flight until its wait, so no access can see its bytes any earlier."""
    form.need("async")
    if form.has(["bulk", "mbarrier"]):
        raise form.refuse("bulk copies and mbarriers are unknown")
    match form.need("ca", "cg", "commit_group", "wait_group", "wait_all"):
        case "commit_group":
            return _commit
        case "wait_all":
            return _wait_all
        case "wait_group":
            pending_groups = form.immediate()
            return lambda block, active: _wait(block, active, pending_groups)
        case level:
            sizes = (16,) if level == "cg" else (4, 8, 16)
    form.take(*_PREFETCHES)
    _drop_policy(form)
    form.need("shared", "shared::cta")
    target, source, size_bytes = form.pointer("shared"), form.pointer(form.need("global")), form.immediate()
    if size_bytes not in sizes:
        raise form.refuse(f"it cannot copy {size_bytes} bytes")
    length = form.source(U32) if form.operands else form.constant(size_bytes, U32)
    return _copy_step(form, target, source, size_bytes, length)


def _copy_step(form: Form, target: Pointer, source: Pointer, size_bytes: int, length: Slot) -> Step:
    instruction = form.instruction

    def step(block: Block, active: Active) -> None:
        block.require_defined(length, active.threads, "takes the size of a copy from")
        lengths = block.get(length)[active.threads]
        data = np.zeros((block.width, size_bytes), np.uint8)
        accesses: list[Access | None] = []
        for count in sorted(set(lengths.tolist()) - {0}):
            threads = active.threads[lengths == count]
            if count > size_bytes:
                message = f"{block.name_thread(threads[0])} reads {count} bytes for a copy of {size_bytes}"
                raise SimulationError(message, kind="out_of_bounds")
            for piece in locate(block, instruction, source, threads, count, alignment=size_bytes):
                data[piece.threads, :count] = piece.region.data[piece.places]
                accesses.append(piece.record(None, None))
        for piece in locate(block, instruction, target, active.threads, size_bytes):
            accesses.append(piece.write(data[piece.threads], None))
        block.copies.append(Copy(list(filter(None, accesses)), block.committed.copy()))
        for access in block.copies[-1].accesses:
            access.times[:] = access.latest = IN_FLIGHT

    return step


DECODERS: dict[str, Decoder] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
    "cp": _copy,
    "createpolicy": _create_policy,
}
