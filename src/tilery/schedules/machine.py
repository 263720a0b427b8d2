"""What the rules know of a target."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.dtypes import DType
from tilery.targets import Target
from tilery.targets.cpu import CpuModel, host_cpu
from tilery.targets.limits import known_limit

WIDEST_LOAD_BYTES = 16  # of a GPU's thread
# Every GPU API promises this many, so no rule needs to warn about an unknown limit.
_USUAL_THREADS = 128
_USUAL_WARP_SIZE = 32
_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Machine:
    target: Target

    # The second-level cache of a small core. Tiles that fit this fit any recent processor's.
    cache_bytes = 512 << 10

    @property
    def is_gpu(self) -> bool:
        return self.target.is_gpu

    @property
    def cpu(self) -> CpuModel:
        return self.target.cpu if self.target.kind == "cpu" else host_cpu()

    def lanes(self, dtype: DType) -> int:
        """Of a vector of the CPU."""
        return max(self.cpu.vector_bytes // dtype.bytes, 1)

    @property
    def threads(self) -> int:
        """For each block: a power of two."""
        if not self.is_gpu:
            return 1
        limit = self._known_limit("max_threads_per_block", _USUAL_THREADS)
        return min(_USUAL_THREADS, 1 << limit.bit_length() - 1)

    @property
    def warp(self) -> int:
        """How many neighbouring threads should read neighbouring memory."""
        return min(max(self._known_limit("warp_size", 0), _USUAL_WARP_SIZE), self.threads)

    def _known_limit(self, name: str, otherwise: int) -> int:
        return known_limit(name, self.target.kind, self.target.options) or otherwise

    @property
    def shared_bytes(self) -> int:
        return self.target.max_shared_memory_per_block

    def reduction_bytes(self, threads: int, dtype: DType, results: int = 4) -> int:
        """The most shared memory that lowering takes for a `T.reduce`, of so many `results` a thread."""
        one = threads * dtype.bytes
        return max(one, min(results * one, self.shared_bytes // 4)) + _ALIGNMENT_BYTES
