"""What the shared lowering needs to know of a GPU target."""

from __future__ import annotations

from dataclasses import dataclass

# Of shared memory, on NVIDIA's, AMD's and Apple's GPUs, which serve as many lanes at once.
BANKS, BANK_BYTES = 32, 4


@dataclass(frozen=True, slots=True)
class GpuModel:
    name: str  # of the target, for messages
    max_shared_bytes: int
    max_threads: int
    warp_size: int = 1  # the lanes that a shuffle reaches; 1 where there are none
    vector_bytes: int = 0  # the widest `move`; 0 where there is none
    index_bits: int = 64
    casts_pointers: bool = True  # whether one piece of shared memory can hold tiles of any dtype
    has_named_barriers: bool = False
    unaligned: frozenset[int] = frozenset()  # positions of a launch's arrays that may start anywhere
