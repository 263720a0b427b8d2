"""Triton's counterparts of examples/matmul.py and examples/attention.py, for shapes that tiles divide.

Sizes are compile-time constants and nothing is masked, which is Triton's best case.
"""

import math
import os
from typing import NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilery import ptxsim

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as Tilery does


@triton.jit
def _matmul(
    A, B, C, N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    j = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    a, b = A + i * K + k[None, :], B + k[:, None] * N + j
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for _ in range(K // BLOCK_K):
        total = tl.dot(tl.load(a), tl.load(b), total)
        a += BLOCK_K
        b += BLOCK_K * N
    tl.store(C + i * N + j, total.to(C.dtype.element_ty))


@triton.jit
def _attention(
    Q, K, V, O, LENGTH: tl.constexpr, DIM: tl.constexpr, SCALE: tl.constexpr, CAUSAL: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    head, d = tl.program_id(1) * LENGTH * DIM, tl.arange(0, DIM)
    q = tl.load(Q + head + rows[:, None] * DIM + d[None, :])
    peak = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK_M,), tl.float32)
    total = tl.zeros((BLOCK_M, DIM), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK_M if CAUSAL else LENGTH, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        scores = tl.dot(q, tl.load(K + head + keys[None, :] * DIM + d[:, None]))
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * SCALE)
        weights, decay = tl.exp2(scores * SCALE - new_peak[:, None]), tl.exp2(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        v = tl.load(V + head + keys[:, None] * DIM + d[None, :])
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        peak = new_peak
    tl.store(O + head + rows[:, None] * DIM + d[None, :], (total / mass[:, None]).to(O.dtype.element_ty))


class Peer(NamedTuple):
    """A kernel on float16 arrays, the last of which is its result."""

    kernel: object
    grid: tuple
    threads: int
    stages: int
    constants: dict

    def run(self, *tensors):
        self.kernel[self.grid](
            *tensors, **self.constants, num_warps=self.threads // 32, num_stages=self.stages
        )
        return tensors[-1]

    def simulate(self, arch, *arrays):
        """Compile it with no GPU, and give the simulator's report."""
        types = {name: "constexpr" if name in self.constants else "*fp16" for name in self.kernel.arg_names}
        aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(arrays))}
        compiled = triton.compile(
            ASTSource(self.kernel, types, self.constants, aligned),
            target=GPUTarget("cuda", int(arch.removeprefix("sm_").rstrip("a")), 32),
            options={"num_warps": self.threads // 32, "num_stages": self.stages},
        )
        ptx, shared_bytes = compiled.asm["ptx"], compiled.metadata.shared
        return ptxsim.run(
            ptx, self.kernel.__name__, self.grid, self.threads, [*arrays, None, None], shared_bytes
        )


def matmul(M, N, K, block_M, block_N, block_K, threads=128, stages=3):
    constants = {"N": N, "K": K, "BLOCK_M": block_M, "BLOCK_N": block_N, "BLOCK_K": block_K}
    return Peer(_matmul, (N // block_N, M // block_M, 1), threads, stages, constants)


def attention(batch, heads, seq_len, dim, causal, block_M, block_N, threads=128, stages=2):
    scale = math.log2(math.e) / math.sqrt(dim)
    constants = {"LENGTH": seq_len, "DIM": dim, "SCALE": scale, "CAUSAL": causal}
    tile = {"BLOCK_M": block_M, "BLOCK_N": block_N}
    return Peer(_attention, (seq_len // block_M, batch * heads, 1), threads, stages, constants | tile)
