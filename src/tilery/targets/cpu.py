"""What the CPU back end needs to know of a processor."""

from __future__ import annotations

from dataclasses import dataclass

from tilery.drivers.processor import host_arch, host_features
from tilery.dtypes import DType


@dataclass(frozen=True, slots=True)
class CpuModel:
    arch: str
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int

    @property
    def cache_bytes(self) -> int:
        """The second-level cache that one core of such a processor can count on."""
        return 1 << 20 if "avx512f" in self.features else 512 << 10

    def panel_lanes(self, dtype: DType) -> int:
        """How many columns a product's micro-kernel takes: 2 vectors with 16 registers, and 4 with 32."""
        return self.vector_registers // 8 * max(self.vector_bytes // dtype.bytes, 1)

    @property
    def runs_here(self) -> bool:
        return self.arch == host_arch() and self.features <= host_features()


_AVX2 = frozenset({"sse4.1", "avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

# The best first. A processor takes the first that it can run, so like machines get the same code.
INSTRUCTION_SETS = {
    "avx512vnni": CpuModel("x86_64", _AVX512 | {"avx512vnni"}, vector_bytes=64, vector_registers=32),
    "avx512": CpuModel("x86_64", _AVX512, vector_bytes=64, vector_registers=32),
    "avx2": CpuModel("x86_64", _AVX2, vector_bytes=32, vector_registers=16),
    "sse4.1": CpuModel("x86_64", frozenset({"sse4.1"}), vector_bytes=16, vector_registers=16),
    "sse2": CpuModel("x86_64", frozenset(), vector_bytes=16, vector_registers=16),
    "neon": CpuModel("aarch64", frozenset({"neon"}), vector_bytes=16, vector_registers=32),
}


def host_cpu() -> CpuModel:
    portable = CpuModel(host_arch(), frozenset(), vector_bytes=16, vector_registers=16)
    return next((model for model in INSTRUCTION_SETS.values() if model.runs_here), portable)
