"""Triton kernels to calibrate the simulator on, compiled for sm_80 with no GPU."""

import functools

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilery import ptxsim

TYPE_NAMES = {
    "float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64",
    "int8": "i8", "int32": "i32", "int64": "i64",
}  # fmt: skip


@functools.cache
def _compile(kernel, types, constants, warps):
    signature = dict(zip(kernel.arg_names, types, strict=False)) | {k: "constexpr" for k, _ in constants}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name.startswith("*")}
    compiled = triton.compile(
        ASTSource(kernel, signature, dict(constants), aligned),
        target=GPUTarget("cuda", 80, 32),
        options={"num_warps": warps, "num_stages": 3},
    )
    return compiled.asm["ptx"], compiled.metadata.shared


def ptx_of(kernel, args, warps=4, **constants):
    """The PTX, and the bytes of shared memory that it needs."""
    types = tuple("*" * isinstance(a, np.ndarray) + TYPE_NAMES[a.dtype.name] for a in args)
    return _compile(kernel, types, tuple(constants.items()), warps)


def launch(kernel, grid, args, warps=4, edit=str, **constants):
    ptx, shared_bytes = ptx_of(kernel, args, warps, **constants)
    return ptxsim.run(edit(ptx), kernel.__name__, grid, 32 * warps, [*args, None, None], shared_bytes)


@triton.jit
def matmul(
    A, B, C, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
    FLIP_A: tl.constexpr, FLIP_B: tl.constexpr,
):  # fmt: skip
    i = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    j = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), C.dtype.element_ty)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        a = tl.load(A + (k[None, :] * M + i if FLIP_A else i * K + k[None, :]), i < M, 0)
        b = tl.load(B + (j * K + k[:, None] if FLIP_B else k[:, None] * N + j), j < N, 0)
        total = tl.dot(a, b, total, out_dtype=C.dtype.element_ty)
    tl.store(C + i * N + j, total, (i < M) & (j < N))


@triton.jit
def attention(Q, K, V, O, length, D: tl.constexpr, TILE: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    d = tl.arange(0, D)
    q = tl.load(Q + rows[:, None] * D + d[None, :])
    peak = tl.full((TILE,), -float("inf"), tl.float32)
    mass = tl.zeros((TILE,), tl.float32)
    total = tl.zeros((TILE, D), tl.float32)
    for start in range(0, length, TILE):
        keys = start + tl.arange(0, TILE)
        scores = tl.dot(q, tl.load(K + keys[None, :] * D + d[:, None])) * D**-0.5
        scores = tl.where(keys[None, :] <= rows[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        v = tl.load(V + keys[:, None] * D + d[None, :])
        total = tl.dot(weights.to(v.dtype), v, total * decay[:, None])
        peak = new_peak
    tl.store(O + rows[:, None] * D + d[None, :], total / mass[:, None])


@triton.jit
def softmax(X, Y, n, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    x = tl.load(X + tl.program_id(0) * n + j, j < n, -float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, 0))
    tl.store(Y + tl.program_id(0) * n + j, weights / tl.sum(weights, 0), j < n)


@triton.jit
def scan(X, Y, n, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    tl.store(Y + j, tl.cumsum(tl.load(X + j, j < n, 0), 0), j < n)


@triton.jit
def histogram(Bins, Weights, Sums, Peaks, WIDTH: tl.constexpr):
    j = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    bins, weights = tl.load(Bins + j), tl.load(Weights + j)
    tl.atomic_add(Sums + bins, weights, sem="relaxed")
    tl.atomic_max(Peaks + bins, j)


@triton.jit
def locked_sum(X, Total, Lock, WIDTH: tl.constexpr, SEMANTICS: tl.constexpr):
    j = tl.arange(0, WIDTH)
    x = tl.load(X + tl.program_id(0) * WIDTH + j)
    while tl.atomic_cas(Lock, 0, 1, sem=SEMANTICS) == 1:
        pass
    tl.store(Total + j, tl.load(Total + j) + x)
    tl.debug_barrier()
    tl.atomic_xchg(Lock, 0, sem=SEMANTICS)


@triton.jit
def elementwise(X, Y, Z, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    x, y = tl.load(X + j), tl.load(Y + j)
    tl.store(Z + j, tl.where(x < y, x * y, tl.maximum(tl.abs(x - y), y)))


@triton.jit
def sort(X, Y, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    tl.store(Y + j, tl.sort(tl.load(X + j, eviction_policy="evict_last")))


@triton.jit
def gram(X, Y, WIDTH: tl.constexpr):
    places = tl.arange(0, WIDTH)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(X + places)
    tl.store(Y + places, tl.dot(x, tl.trans(x)))
