"""Bulk copies, and the stores that report to an mbarrier as they do.

A copy moves its bytes at once, as chunks of 16, but its accesses end only when it is waited for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tilery.ptxsim import mbarrier
from tilery.ptxsim.block import Active, Block, Slot, Step
from tilery.ptxsim.decoding import Form
from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.instructions.floats import on_bits
from tilery.ptxsim.instructions.transfers import ATOMICS, drop_policy
from tilery.ptxsim.memory import Piece, Pointer, locate, locate_addresses, map_to_rank
from tilery.ptxsim.races import Access, Engine
from tilery.ptxsim.scalars import INTEGERS, TYPES, U32, Array, Type

CHUNK_BYTES = 16
_SIGNAL = "mbarrier::complete_tx::bytes"
_SPACES = ("global", "shared::cta", "shared::cluster")
_REDUCTIONS = [name for name in ATOMICS if name not in ("exch", "cas")]
_IN_GROUP = Engine(
    "a bulk copy", "commit the copy's group and wait for it, before any barrier that others pass"
)


class Chunks(NamedTuple):
    """Some of a copy's chunks, at one of its ends: the first `size_bytes` at each address."""

    which: Array | slice
    addresses: Array
    size_bytes: int = CHUNK_BYTES


def whole(addresses: Array) -> list[Chunks]:
    return [Chunks(slice(None), addresses)]


def scalar(block: Block, slot: Slot, thread: int) -> int:
    block.require_defined(slot, np.array([thread]), "gives a copy")
    return int(block.get(slot)[thread])


def address(block: Block, pointer: Pointer, thread: int) -> int:
    return int(pointer.addresses(block, np.array([thread]))[0])


def _reduce(piece: Piece, data: Array, operation: str, type: Type) -> Array:
    combine = ATOMICS[operation]
    if type.precision:
        combine = on_bits({"min": np.fmin, "max": np.fmax}.get(operation, combine), type)
    old = piece.peek()[0].view(type.dtype)
    return np.asarray(combine(old, data.view(type.dtype))).astype(type.dtype).view(np.uint8)


def _write(
    piece: Piece, data: Array, undefined: Array | None, operation: str | None, type: Type
) -> Access | None:
    if undefined is not None and piece.region.space == "global" and undefined.any():
        error = SimulationError(
            f"{piece.block.name_thread(piece.threads[0])} copies an uninitialized value "
            f"to {piece.region.name}",
            kind="uninitialized",
            hint="write the shared memory before copying it",
        )
        piece.block.cluster.suspect(error, piece.instruction.span)
    if operation is None:
        return piece.write(data, undefined)
    if (spoilt := piece.peek()[1]) is not None:
        undefined = spoilt if undefined is None else spoilt | undefined
    return piece.write(_reduce(piece, data, operation, type), undefined, "gpu")


def _elsewhere(block: Block, thread: int) -> SimulationError:
    return SimulationError(
        f"{block.name_thread(thread)} copies to one block, and reports to an mbarrier in another",
        kind="out_of_bounds",
        hint="map the barrier's address to the same rank as the destination's",
    )


class Route:
    """What plain and tensor copies share: their state spaces, and how they complete."""

    def __init__(self, form: Form) -> None:
        self.form, self.instruction = form, form.instruction
        self.target_space, self.source_space = (form.need(*_SPACES).removesuffix("::cta") for _ in range(2))
        self.operation = form.need(*_REDUCTIONS) if form.take("reduce") else None
        self.signals = self.target_space != "global"
        if self.source_space == "shared::cluster" or self.source_space == self.target_space:
            raise form.refuse("no copy goes between these state spaces")
        form.need(_SIGNAL if self.signals else "bulk_group")
        drop_policy(form)
        self.barrier: Pointer | None = None
        self.mask: Slot | None = None

    def take_last_operands(self) -> None:
        if self.signals:
            self.barrier = self.form.pointer(self.target_space)
            if self.form.take("multicast::cluster"):
                self.mask = self.form.source(TYPES["b16"])

    def _pieces(self, block: Block, thread: int, space: str, chunks: Chunks) -> Iterator[Piece]:
        threads = np.full(len(chunks.addresses), thread)
        where = (space, threads, chunks.addresses, chunks.size_bytes, CHUNK_BYTES)
        return locate_addresses(block, self.instruction, *where)

    def move(
        self,
        block: Block,
        thread: int,
        targets: Sequence[Chunks],
        sources: Sequence[Chunks],
        data: Array,
        type: Type,
    ) -> None:
        """`data` has a row for each chunk, with what those get that have no source."""
        undefined, reads, rows = np.zeros_like(data), [], np.arange(len(data))
        for chunks in sources:
            for piece in self._pieces(block, thread, self.source_space, chunks):
                place = rows[chunks.which][piece.chosen], slice(chunks.size_bytes)
                data[place], bits = piece.peek()
                if bits is not None:
                    undefined[place] = bits
                reads.append(piece)
        for engine, home, relocate in self._destinations(block, thread, data.size):
            accesses = [piece.through(engine).record(None, None) for piece in reads]
            reads = []
            for chunks in targets:
                moved = chunks._replace(addresses=relocate(chunks.addresses))
                for piece in self._pieces(block, thread, self.target_space, moved):
                    if piece.home is not home:
                        raise _elsewhere(block, thread)
                    place = rows[chunks.which][piece.chosen], slice(chunks.size_bytes)
                    accesses.append(
                        _write(piece.through(engine), data[place], undefined[place], self.operation, type)
                    )
            if not self.signals:
                for access in accesses:
                    block.bulk_copies.begin(access)

    def _destinations(
        self, block: Block, thread: int, size_bytes: int
    ) -> Iterator[tuple[Engine, Block, Callable[[Array], Array]]]:
        """For each block that is written: the engine, the block, and how an address there is made."""
        if self.barrier is None:
            yield _IN_GROUP, block, np.asarray
            return
        relocations: list[Callable[[Array], Array]] = [np.asarray]
        if self.mask:
            mask = scalar(block, self.mask, thread)
            ranks = [np.array(rank) for rank in range(mask.bit_length()) if mask >> rank & 1]
            relocations = [partial(map_to_rank, ranks=rank, own_rank=block.rank) for rank in ranks]
        threads = np.array([thread])
        for relocate in relocations:
            addresses = relocate(self.barrier.addresses(block, threads))
            ((barrier, _),) = mbarrier.find(
                block, self.instruction, self.target_space, threads, addresses, False
            )
            yield barrier.begin_copy(block, self.instruction.span, size_bytes), barrier.home, relocate


def each_thread(run: Callable[[Block, int], None]) -> Step:
    def step(block: Block, active: Active) -> None:
        for thread in active.threads.tolist():
            run(block, thread)

    return step


def copy(form: Form) -> Step | None:
    match form.take("commit_group", "wait_group", "prefetch"):
        case "commit_group":
            return lambda block, active: block.bulk_copies.commit(active)
        case "wait_group":
            only_reads, groups = bool(form.take("read")), form.immediate()
            return lambda block, active: block.bulk_copies.wait(
                active, groups, block.cluster.timeline.now, only_reads
            )
        case "prefetch":
            form.need("L2")
            drop_policy(form)
            form.pointer(form.need("global"))
            form.source(U32)
            return None
    route = Route(form)
    form.take("noftz")
    type = form.type([*INTEGERS, "f16", "bf16", "f32", "f64"]) if route.operation else U32
    target, source, size = (
        form.pointer(route.target_space),
        form.pointer(route.source_space),
        form.source(U32),
    )
    route.take_last_operands()

    def run(block: Block, thread: int) -> None:
        size_bytes = scalar(block, size, thread)
        if size_bytes % CHUNK_BYTES:
            message = (
                f"{block.name_thread(thread)} copies {size_bytes} bytes, not a multiple of {CHUNK_BYTES}"
            )
            raise SimulationError(message, kind="misaligned", hint="the size of a bulk copy is in bytes")
        # One end is in shared memory, so the start of a longer copy is already out of bounds.
        offsets = np.arange(0, min(size_bytes, 1 << 18), CHUNK_BYTES)
        if size_bytes:
            targets, sources = (whole(address(block, end, thread) + offsets) for end in (target, source))
            route.move(block, thread, targets, sources, np.zeros((len(offsets), CHUNK_BYTES), np.uint8), type)

    return each_thread(run)


def store(form: Form) -> Step:
    """`st.async` and `red.async`."""
    form.need_hopper()
    form.need(_SIGNAL)
    form.take("weak", "relaxed")
    form.take("cluster")
    operation = form.need(*_REDUCTIONS) if form.opcode == "red" else None
    space, instruction = form.take("shared::cluster"), form.instruction
    type, count = form.type([*INTEGERS, "f32", "f64"]), int((form.take("v2", "v4") or "v1")[1])
    target, size_bytes = form.pointer(space), count * type.bits // 8
    sources = [form.source(type, name) for name in form.vector(count)]
    signal = form.pointer(space)

    def step(block: Block, active: Active) -> None:
        data, undefined = (
            np.stack([read(source) for source in sources], axis=1).view(np.uint8)
            for read in (block.get, block.undefined_bits)
        )
        addresses = signal.addresses(block, active.threads)
        for barrier, threads in mbarrier.find(block, instruction, space, active.threads, addresses, False):
            engine = barrier.begin_copy(
                block, instruction.span, size_bytes * len(threads), f"an asynchronous {form.opcode}"
            )
            engine = engine._replace(has_own_proxy=False)
            # Reductions to one address take turns.
            for group in np.split(threads, len(threads) if operation else 1):
                for piece in locate(block, instruction, target, group, size_bytes):
                    if piece.home is not barrier.home:
                        raise _elsewhere(block, group[0])
                    _write(
                        piece.through(engine), data[piece.threads], undefined[piece.threads], operation, type
                    )

    return step
