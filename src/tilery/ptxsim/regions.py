"""The address space: one region for each array and variable, with unmapped gaps between them."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from tilery.ptxsim.races import Shadow
from tilery.ptxsim.scalars import Array

WINDOW_BYTES = 1 << 40
WINDOWS = {space: i * WINDOW_BYTES for i, space in enumerate(["global", "shared", "local", "const", "param"])}
"""Where each state space starts among generic addresses."""
RANK_SHIFT = 24
"""Above these bits, a shared address has 0 for the thread's own block, or else one more than a rank."""
DYNAMIC_SHARED = "dynamic shared memory"

_GLOBAL_SPACING = 1 << 44
# A multiple of every alignment and of the span of the banks.
_SPACING = 4096
# A matrix descriptor reaches only the first 256 KiB, so its kernel has less room for gaps.
_TIGHT_SPACING = 1024


@dataclass(eq=False)
class Region:
    name: str
    space: str
    base: int
    size_bytes: int
    data: Array = field(default_factory=lambda: np.zeros(0, np.uint8))
    """Local memory holds one copy for each thread, end to end."""
    undefined: Array | None = None
    shadow: Shadow | None = None
    is_log: bool = False

    def holds(self, low: int, high: int) -> bool:
        return self.base <= low and high <= self.base + self.size_bytes

    def instantiate(self, width: int) -> Region:
        """The region as a new block of `width` threads sees it."""
        if self.space not in ("shared", "local"):
            return self
        size = self.size_bytes * (width if self.space == "local" else 1)
        shadow = Shadow(size, is_shared=True) if self.space == "shared" else None
        data, undefined = np.zeros(size, np.uint8), np.full(size, 0xFF, np.uint8)
        return Region(self.name, self.space, self.base, self.size_bytes, data, undefined, shadow)


class AddressSpace:
    def __init__(self, is_tight: bool) -> None:
        self.spacing = _TIGHT_SPACING if is_tight else _SPACING
        self.regions: list[Region] = []

    def allocate(
        self, name: str, space: str, size_bytes: int, data: Array | None = None, skew: int = 0
    ) -> Region:
        """A new region that starts `skew` bytes past a well-aligned address."""
        spacing = _GLOBAL_SPACING if space == "global" else self.spacing
        ends = [region.base + region.size_bytes for region in self.regions if region.space == space]
        base = (max(ends, default=WINDOWS[space]) // spacing + 2) * spacing + skew
        region = Region(name, space, base, size_bytes)
        if data is not None:
            region.data = data
        if space == "global" and region.data.flags.writeable:
            region.shadow = Shadow(size_bytes, is_shared=False)
        self.regions.append(region)
        return region
