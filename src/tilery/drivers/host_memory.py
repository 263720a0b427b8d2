"""This process's memory by address, for the targets that run a kernel's raw pointers in Python."""

from __future__ import annotations

import ctypes
import os

import numpy as np
from numpy.typing import NDArray

_ADDRESS_BITS = 48


def bytes_at(address: int, size_bytes: int) -> NDArray[np.uint8] | None:
    """A view, or None unless both of its ends can be read."""
    if not 0 < address <= (1 << _ADDRESS_BITS) - size_bytes:
        return None
    view = np.frombuffer(memoryview((ctypes.c_uint8 * size_bytes).from_address(address)), np.uint8)
    reader, writer = os.pipe()
    try:
        # The system refuses a bad address, where reading it here would end the process.
        os.writev(writer, [view[:1].data])
        os.writev(writer, [view[-1:].data])
    except OSError:
        return None
    finally:
        os.close(reader)
        os.close(writer)
    return view
