"""Addresses as numbers, which a program may store, add to, and map to another block.

An address holds the number of its memory, a slot, and an offset in bytes. The slot is the rank of the
block for shared memory, and the thread for per-thread memory. One `Storage` holds all slots of a memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilery import dtypes
from tilery.backends.interpreter.memory import Origins, Storage, View
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, Shape, Taint, Value, merge_taints, pick, value_of
from tilery.drivers.host_memory import bytes_at
from tilery.errors import KernelError
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Buffer, Scope

_SLOT_SHIFT, _MEMORY_SHIFT = 38, 49
_LAST_SLOT = (1 << _MEMORY_SHIFT - _SLOT_SHIFT) - 1
# Lets an offset be negative.
_BIAS = 1 << _SLOT_SHIFT - 1


def address_of(block: Block, buffer: Buffer, indices: Sequence[Value], lanes: Lanes) -> Value:
    view = block.views[buffer]
    storage = view.storage
    taint: Taint = None
    if view.origins is not None:
        pointer = block.values[buffer.data]
        total, taint = pointer.array.astype(np.int64), pointer.taint
    else:
        slot: Array | int = block.rank if buffer.scope is Scope.SHARED else 0
        if storage.rows is not None:
            assert lanes.thread is not None
            slot = lanes.thread.array.astype(np.int64)
        origin = storage.origin * storage.cell_bytes if buffer.scope is Scope.GLOBAL else 0
        number = [each.data for each in block.run.memories].index(buffer.data) + 1
        total = np.asarray((number << _MEMORY_SHIFT) + (slot << _SLOT_SHIFT) + _BIAS + origin)
    for index, stride in zip(indices, view.strides[storage.rows is not None :], strict=True):
        total = total + index.array.astype(np.int64) * (stride * storage.cell_bytes)
        taint = merge_taints(taint, index.taint)
    return value_of(np.asarray(total).astype(np.uint64), dtypes.uint64, taint)


def map_to_rank(address: Value, rank: Value) -> Value:
    """A rank outside the cluster is reported when the address is used."""
    ranks = rank.array.astype(np.int64)
    slots = np.where((ranks < 0) | (ranks > _LAST_SLOT), _LAST_SLOT, ranks)
    mapped = address.array.astype(np.int64) & ~(_LAST_SLOT << _SLOT_SHIFT) | slots << _SLOT_SHIFT
    return value_of(
        np.asarray(mapped).astype(np.uint64), dtypes.uint64, merge_taints(address.taint, rank.taint)
    )


class Places(NamedTuple):
    """Where some addresses point. They are all in one memory, of which `storage` is the whole."""

    owner: Buffer
    storage: Storage
    slot_cells: int
    slots: Array
    offsets: Array  # in cells

    @property
    def cells(self) -> Array:
        return np.asarray(self.slots * self.slot_cells + self.offsets)


def fault(message: str, hint: str) -> KernelError:
    return KernelError(message, kind="out_of_bounds", hint=hint)


def resolve(block: Block, addresses: Array, role: str, align_bytes: int, size_bytes: int = 0) -> Places:
    """Check that `size_bytes` exist at each address. `role` names the operand."""
    addresses = addresses.astype(np.int64)
    numbers, memories = addresses >> _MEMORY_SHIFT, block.run.memories
    number = int(numbers[0])
    if not 1 <= number <= len(memories) or memories[number - 1].data not in block.storages:
        raise fault(f"{role} is not the address of any buffer", "take it from buffer.ptr_to([i])")
    owner = memories[number - 1]
    if (numbers != number).any():
        raise fault(
            f"{role} points into {owner.name} in some threads and elsewhere in others, "
            "which the interpreter cannot follow",
            "give each buffer a branch of its own",
        )
    storage = block.storages[owner.data]
    count = block.run.cluster_size if owner.scope is Scope.SHARED else storage.rows or 1
    slots, offsets = addresses >> _SLOT_SHIFT & _LAST_SLOT, (addresses & 2 * _BIAS - 1) - _BIAS
    if (rank := int(slots.max())) >= count:
        raise fault(
            f"{role} is in {'a block' if rank == _LAST_SLOT else f'block {rank}'} outside the cluster, "
            f"whose ranks are 0 to {count - 1}",
            "check the rank, and the cluster's size: T.cta_id_in_cluster or cluster_dims declares it",
        )
    if (misaligned := offsets % align_bytes != 0).any():
        raise fault(
            f"{role} is misaligned: it is at byte {offsets[misaligned][0]} of {owner.name}",
            f"make the offset a multiple of {align_bytes} bytes",
        )
    slot_bytes = storage.raw.nbytes // count
    if size_bytes and (outside := (offsets < 0) | (offsets + size_bytes > slot_bytes)).any():
        raise fault(
            f"{role} takes {size_bytes} bytes from byte {offsets[outside][0]} of {owner.name}, "
            f"which has {slot_bytes}",
            "check the index, and whether the size counts bytes or elements",
        )
    whole = replace(storage, origin=0, rows=None)
    return Places(owner, whole, storage.cell_count // count, slots, offsets // storage.cell_bytes)


def active(block: Block, value: Value, lanes: Lanes, role: str) -> Array:
    """The value of each active lane, along one axis. It must be defined."""
    block.require_defined(value.taint, lanes.mask, role)
    return pick(value.array, lanes.mask, lanes.shape)


def _declare_on_host(block: Block, buffer: Buffer, address: int, shape: Shape, strides: Shape) -> None:
    """An address that the caller passed is one of this process's own."""
    size = buffer.dtype.bytes
    reaches = [stride * (extent - 1) for stride, extent in zip(strides, shape, strict=True)]
    before, after = -sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches)
    raw = (
        np.zeros(0, np.uint8)
        if 0 in shape
        else bytes_at(address - before * size, (before + after + 1) * size)
    )
    if raw is None:
        raise fault(
            f"{buffer.name}, of shape {shape}, is at {address:#x}, where there is no such memory",
            "pass the address of a live array that is at least as large",
        )
    cell_bytes = block.run.cell_bytes[buffer.data]
    storage = block.storages[buffer.data] = Storage(raw, before * size // cell_bytes, cell_bytes, None)
    block.views[buffer] = View(buffer, storage, shape, tuple(n * size // cell_bytes for n in strides))


def declare(block: Block, buffer: Buffer, shape: Shape, element_strides: Shape, lanes: Lanes) -> None:
    """A view over a pointer, which may differ between threads."""
    role = f"the data of {buffer.name}"
    addresses = active(block, block.values[buffer.data], lanes, role)
    if (
        buffer.scope is Scope.GLOBAL
        and (addresses == addresses[0]).all()
        and not int(addresses[0]) >> _MEMORY_SHIFT
    ):
        return _declare_on_host(block, buffer, int(addresses[0]), shape, element_strides)
    places = resolve(block, addresses, role, buffer.dtype.bytes)
    if places.owner.scope is not buffer.scope:
        raise fault(
            f"{buffer.name} is declared {buffer.scope}, but points into {places.owner.name}",
            f'give its pointer the scope "{places.owner.scope}"',
        )
    width = buffer.dtype.bytes // places.storage.cell_bytes
    view = block.views[buffer] = View(
        buffer, places.storage, shape, tuple(n * width for n in element_strides)
    )
    starts, offsets = np.zeros((2, *lanes.shape), np.int64)
    chosen = np.broadcast_to(lanes.mask, lanes.shape)
    starts[chosen], offsets[chosen] = places.slots * places.slot_cells, places.offsets
    view.origins = Origins(starts, offsets, places.slot_cells, places.owner.name)
