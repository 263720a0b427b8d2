"""Copies of a box of a tensor, and the instructions that build tensor maps on the device."""

from __future__ import annotations

import numpy as np

from tilery.ptxsim.block import WARP, Active, Block, Instruction, Slot, Step
from tilery.ptxsim.decoding import Decoder, Form
from tilery.ptxsim.faults import SimulationError, unsupported
from tilery.ptxsim.instructions.bulk_copies import (
    CHUNK_BYTES,
    Chunks,
    Route,
    address,
    each_thread,
    scalar,
    whole,
)
from tilery.ptxsim.instructions.transfers import drop_policy
from tilery.ptxsim.memory import Piece, Pointer, locate, locate_addresses
from tilery.ptxsim.parser import Address
from tilery.ptxsim.scalars import S32, TYPES, U32, Array, Type, narrow
from tilery.ptxsim.tensor_maps import (
    ALIGNMENT,
    ELEMENT_TYPES,
    LAYOUT,
    MAX_BOX,
    MAX_ELEMENT_STRIDE,
    MAX_RANK,
    SWIZZLES,
    swizzle_addresses,
)

_TILE_ALIGNMENT, _MAP_ALIGNMENT = 128, 64


def _map_bytes(block: Block, instruction: Instruction, pointer: Pointer, thread: int) -> Piece:
    """A tensor map's memory, in chunks."""
    (whole_map,) = locate(block, instruction, pointer, np.array([thread]), LAYOUT.itemsize, _MAP_ALIGNMENT)
    addresses = whole_map.addresses + np.arange(0, LAYOUT.itemsize, CHUNK_BYTES)
    (piece,) = locate_addresses(
        block, instruction, None, np.full(len(addresses), thread), addresses, CHUNK_BYTES
    )
    return piece


class _Tensor:
    """A tensor map as one thread finds it. The axes go from the innermost."""

    def __init__(self, piece: Piece, rank: int) -> None:
        self.thread = piece.block.name_thread(piece.threads[0])
        record = np.frombuffer(piece.peek()[0].tobytes(), LAYOUT)[0]
        self.sizes, self.box = record["global_dim"][:rank].tolist(), record["box_dim"][:rank].tolist()
        # The hardware ignores the step along the innermost axis.
        self.steps = [1, *record["element_stride"][1:rank].tolist()]
        if not (
            record["rank"] == rank - 1
            and all(1 <= size <= MAX_BOX for size in self.box)
            and all(1 <= step <= MAX_ELEMENT_STRIDE for step in self.steps)
        ):
            raise SimulationError(
                f"{self.thread} takes {piece.region.name} for a tensor map of rank {rank}, which it is not",
                kind="out_of_bounds",
                hint="pass a ptxsim.TensorMap of that rank",
            )
        if (
            record["interleave_layout"]
            or record["elemtype"] >= len(ELEMENT_TYPES)
            or record["swizzle_mode"] > 3
        ):
            raise unsupported("a tensor map is interleaved, or has an unknown type or swizzle")
        self.type: Type = TYPES[ELEMENT_TYPES[record["elemtype"]]]
        self.base, self.strides = int(record["global_address"]), record["global_stride"][: rank - 1].tolist()
        self.swizzle, self.fills_nan = SWIZZLES[record["swizzle_mode"]], bool(record["fill_mode"])
        self.row_bytes = self.box[0] * self.type.bits // 8
        if self.row_bytes % ALIGNMENT or self.swizzle not in (0, self.row_bytes):
            raise unsupported(f"a box has rows of {self.row_bytes} bytes, and a swizzle of {self.swizzle}")

    def chunks(self, corner: list[int]) -> tuple[list[Chunks], int]:
        """The chunks of the box at `corner` that lie in the tensor, and how many the box has."""
        element_bytes = self.type.bits // 8
        if corner[0] * element_bytes % ALIGNMENT:
            raise SimulationError(
                f"{self.thread} starts a box at element {corner[0]} of a row, "
                f"which is not a multiple of {ALIGNMENT} bytes",
                kind="misaligned",
            )
        across = corner[0] * element_bytes + np.arange(0, self.row_bytes, CHUNK_BYTES)
        left = np.where(across < 0, 0, self.sizes[0] * element_bytes - across)
        offsets, lengths = across, left.clip(0, CHUNK_BYTES)
        outer = zip(corner[1:], self.box[1:], self.steps[1:], self.sizes[1:], self.strides, strict=True)
        for start, extent, step, size, stride in outer:
            indices = np.arange(start, start + extent, step)[:, None]
            offsets = (indices * stride + offsets).ravel()
            lengths = (((indices >= 0) & (indices < size)) * lengths).ravel()
        groups = [(lengths == length, length) for length in sorted(set(lengths.tolist()) - {0})]
        return [Chunks(which, self.base + offsets[which], length) for which, length in groups], len(offsets)

    def filling(self, count: int) -> Array:
        data = np.zeros((count, CHUNK_BYTES), np.uint8)
        if self.fills_nan:
            data.view(self.type.dtype)[:] = narrow(np.array([np.nan]), self.type)
        return data


def _tensor_operand(form: Form, rank: int) -> tuple[Pointer, list[Slot]]:
    operand = form.operand()
    if not isinstance(operand, Address) or len(operand.coordinates) != rank:
        raise form.refuse(f"it needs a tensor map and {rank} coordinates")
    form.operands.insert(0, operand._replace(coordinates=()))
    return form.pointer(None), [form.source(S32, name) for name in operand.coordinates]


def copy(form: Form) -> Step | None:
    rank = int(form.need(*(f"{rank + 1}d" for rank in range(MAX_RANK)))[0])
    form.take("tile")
    if form.take("prefetch"):
        form.need("L2")
        form.need("global")
        drop_policy(form)
        _tensor_operand(form, rank)
        return None
    route, instruction = Route(form), form.instruction
    if "global" not in (route.source_space, route.target_space):
        raise form.refuse("a tensor lies in global memory")
    if loads := route.signals:
        tile, (pointer, corner) = form.pointer(route.target_space), _tensor_operand(form, rank)
    else:
        (pointer, corner), tile = _tensor_operand(form, rank), form.pointer(route.source_space)
    route.take_last_operands()

    def run(block: Block, thread: int) -> None:
        tensor, start = (
            _Tensor(_map_bytes(block, instruction, pointer, thread), rank),
            address(block, tile, thread),
        )
        if start % _TILE_ALIGNMENT:
            message = f"{tensor.thread} copies a tile that is not aligned to {_TILE_ALIGNMENT} bytes"
            raise SimulationError(message, kind="misaligned", hint="align the tile")
        place = [scalar(block, slot, thread) for slot in corner]
        if not loads and min(place) < 0:
            message = f"{tensor.thread} stores a box at {place}: only a load may start before its tensor"
            raise SimulationError(message, kind="out_of_bounds")
        inside, count = tensor.chunks(place)
        shared = whole(swizzle_addresses(start + CHUNK_BYTES * np.arange(count), tensor.swizzle))
        targets, sources = (shared, inside) if loads else (inside, shared)
        route.move(block, thread, targets, sources, tensor.filling(count), tensor.type)

    return each_thread(run)


def _replace_field(form: Form) -> Step:
    for modifier in ("tile", "b1024"):
        form.need(modifier)
    name, type = form.need(*(LAYOUT.names or ())[:-1]), form.type(["b32", "b64"])
    pointer, instruction = form.pointer(form.space("global", "shared")), form.instruction
    assert LAYOUT.fields
    field, offset = LAYOUT.fields[name][:2]
    if field.shape:
        if not 0 <= (axis := form.immediate()) < field.shape[0]:
            raise form.refuse(f"there is no axis {axis}")
        offset += axis * field.base.itemsize
    if type.bits != 8 * field.base.itemsize:
        raise form.refuse(f"the field has {8 * field.base.itemsize} bits")
    pointer, source = pointer._replace(offset=pointer.offset + offset), form.source(type)

    def step(block: Block, active: Active) -> None:
        block.require_defined(source, active.threads, "gives a tensor map")
        for piece in locate(block, instruction, pointer, active.threads, type.bits // 8):
            piece.write(block.get(source)[piece.threads, None].view(np.uint8), None)

    return step


def _publish_map(form: Form) -> Step:
    """`cp_fenceproxy`: a warp copies a tensor map to global memory."""
    for modifier in ("global", "shared::cta", "tensormap::generic", "release", "sync", "aligned"):
        form.need(modifier)
    form.need("cta", "cluster", "gpu", "sys")
    target, source, instruction = form.pointer("global"), form.pointer("shared"), form.instruction
    if form.immediate() != LAYOUT.itemsize:
        raise form.refuse(f"a tensor map has {LAYOUT.itemsize} bytes")
    instruction.members = form.constant(-1, U32)

    def step(block: Block, active: Active) -> None:
        for thread in active.threads[active.threads % WARP == 0].tolist():
            data, _ = _map_bytes(block, instruction, source, thread).read()
            _map_bytes(block, instruction, target, thread).write(data, None)

    return step


def _edit_map(form: Form) -> Step:
    form.need_hopper()
    return (_replace_field if form.need("replace", "cp_fenceproxy") == "replace" else _publish_map)(form)


DECODERS: dict[str, Decoder] = {"tensormap": _edit_map}
