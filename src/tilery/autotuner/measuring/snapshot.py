"""A frozen copy of a call's arguments that keeps their strides and which of them share memory."""

from __future__ import annotations

import ctypes
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

# A copy lies as its original does within a cache line, since that decides how fast it is read.
_ALIGNMENT_BYTES = 64


class _Block(NamedTuple):
    misalignment_bytes: int
    contents: bytes


class _View(NamedTuple):
    block: int
    offset_bytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool


@dataclass(frozen=True, slots=True)
class Snapshot:
    blocks: tuple[_Block, ...] = field(repr=False)
    arguments: tuple[Any, ...]  # views and scalars
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @staticmethod
    def of(arguments: Sequence[Any]) -> Snapshot:
        """`arguments` are NumPy arrays and Python scalars."""
        spans: list[list[int]] = []
        for low, high in sorted(_bounds(each) for each in arguments if isinstance(each, np.ndarray)):
            if spans and low < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], high)
            else:
                spans.append([low, high])

        def view(array: np.ndarray[Any, Any]) -> _View:
            start, end = _bounds(array)
            block = next(index for index, (low, high) in enumerate(spans) if low <= start and end <= high)
            offset = array.ctypes.data - spans[block][0]
            return _View(block, offset, array.dtype, array.shape, array.strides, array.flags.writeable)

        return Snapshot(
            tuple(_Block(low % _ALIGNMENT_BYTES, _read(low, high)) for low, high in spans),
            tuple(view(each) if isinstance(each, np.ndarray) else each for each in arguments),
        )

    def thaw(self) -> list[Any]:
        """New arguments, laid out as the originals were."""
        memory = list(map(_allocate, self.blocks))

        def array(view: _View) -> Any:
            made = np.ndarray(view.shape, view.dtype, memory[view.block], view.offset_bytes, view.strides)
            made.flags.writeable = view.is_writable
            return made

        return [array(each) if isinstance(each, _View) else each for each in self.arguments]


def _bounds(array: np.ndarray[Any, Any]) -> tuple[int, int]:
    return byte_bounds(array) if array.size else (array.ctypes.data, array.ctypes.data)


def _read(low: int, high: int) -> bytes:
    return bytes((ctypes.c_char * (high - low)).from_address(low))


def _allocate(block: _Block) -> Any:
    room = np.empty(len(block.contents) + _ALIGNMENT_BYTES, np.uint8)
    start = (block.misalignment_bytes - room.ctypes.data) % _ALIGNMENT_BYTES
    room[start : start + len(block.contents)] = np.frombuffer(block.contents, np.uint8)
    return room[start:]
