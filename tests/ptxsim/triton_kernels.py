"""Triton kernels to calibrate the simulator on, compiled with no GPU."""

import functools
from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tilery import ptxsim

TYPE_NAMES = {
    "float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64",
    "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "int8": "i8", "int32": "i32", "int64": "i64",
}  # fmt: skip


class Tiles(NamedTuple):
    """An argument that becomes a tensor descriptor."""

    array: np.ndarray
    box: tuple[int, ...]


def _type_name(argument):
    if isinstance(argument, Tiles):
        return f"tensordesc<{TYPE_NAMES[argument.array.dtype.name]}{list(argument.box)}>"
    return "*" * isinstance(argument, np.ndarray) + TYPE_NAMES[argument.dtype.name]


@functools.cache
def _compile(kernel, types, constants, warps, arch=80, blocks=1):
    signature = dict(zip(kernel.arg_names, types, strict=False)) | {k: "constexpr" for k, _ in constants}
    aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(types) if name.startswith("*")}
    return triton.compile(
        ASTSource(kernel, signature, dict(constants), aligned),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": 3, "num_ctas": blocks},
    )


def ptx_of(kernel, args, warps=4, **constants):
    """The PTX for sm_80, and the bytes of shared memory that it needs."""
    compiled = _compile(kernel, tuple(map(_type_name, args)), tuple(constants.items()), warps)
    return compiled.asm["ptx"], compiled.metadata.shared


def _passed(args, descriptors):
    """Triton follows each tensor map with the sizes and the strides of its array."""
    for argument in args:
        if isinstance(argument, Tiles):
            array, descriptor = argument.array, next(descriptors)
            yield ptxsim.TensorMap(array, descriptor["block_size"], descriptor["swizzle"])
            yield from map(np.int32, array.shape)
            yield from (np.int64(stride // array.itemsize) for stride in array.strides)
        else:
            yield argument


def launch(kernel, grid, args, warps=4, edit=str, arch=80, blocks=1, **constants):
    """`blocks` is how many blocks, a cluster, run each program of the grid."""
    compiled = _compile(kernel, tuple(map(_type_name, args)), tuple(constants.items()), warps, arch, blocks)
    facts, (x, *others) = compiled.metadata, np.atleast_1d(grid)
    scratch = np.zeros(facts.global_scratch_size * np.prod(grid) * blocks, np.uint8)
    passed = [*_passed(args, iter(facts.tensordesc_meta or ())), scratch if scratch.size else None, None]
    ptx, threads = edit(compiled.asm["ptx"]), 32 * facts.num_warps
    return ptxsim.run(ptx, kernel.__name__, (x * blocks, *others), threads, passed, facts.shared)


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
        a = tl.load(A + (k[None, :] * M + i if FLIP_A else i * K + k[None, :]), i < M, 0.0)
        b = tl.load(B + (j * K + k[:, None] if FLIP_B else k[:, None] * N + j), j < N, 0.0)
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


@triton.jit
def tiled_matmul(A, B, C, K, FLIP_A: tl.constexpr, FLIP_B: tl.constexpr):
    i, j = tl.program_id(0) * C.block_shape[0], tl.program_id(1) * C.block_shape[1]
    total = tl.zeros(C.block_shape, C.dtype)
    for k in range(0, K, A.block_shape[0 if FLIP_A else 1]):
        a = A.load([k, i]).T if FLIP_A else A.load([i, k])
        b = B.load([j, k]).T if FLIP_B else B.load([k, j])
        total = tl.dot(a, b, total, out_dtype=C.dtype)
    C.store([i, j], total)


@triton.jit
def matmul_in_roles(A, B, C, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    a = tl.make_tensor_descriptor(A, [M, K], [K, 1], [128, 64])
    b = tl.make_tensor_descriptor(B, [N, K], [K, 1], [128, 64])
    c = tl.make_tensor_descriptor(C, [M, N], [N, 1], [128, 128])
    i, total = tl.program_id(0) * 128, tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=True):
        total = tl.dot(a.load([i, k]), b.load([0, k]).T, total)
    c.store([i, 0], total.to(tl.float16))


@triton.jit
def add_box(X, Y, Z, CORNER: tl.constexpr):
    box = X.load(CORNER) + 1
    Y.store(CORNER, box)
    Z.atomic_add(CORNER, box)


@triton.jit
def convert(X, Y, WIDTH: tl.constexpr):
    j = tl.arange(0, WIDTH)
    tl.store(Y + j, tl.load(X + j).to(Y.dtype.element_ty))


@triton.jit
def centre(X, Y, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    places = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    x = tl.load(X + places)
    tl.store(Y + places, x - tl.sum(tl.sum(x, 1), 0))
