"""What waiting costs on the CPU: a matmul with roles, or with `sync_grid`, against the same without."""

from functools import partial

import numpy as np

import tilery
import tilery.language as T
from benchmarks.workloads import label

SIZE, BLOCK, DEPTH, STAGES = 1024, 128, 64, 2
TILES, STEPS = SIZE // BLOCK, SIZE // DEPTH
Operand, Product = T.Tensor((SIZE, SIZE), T.float16), T.Tensor((SIZE, SIZE), T.float32)


def plain(meets):
    @T.prim_func
    def matmul(A: Operand, B: Operand, C: Product):
        with T.Kernel(TILES, TILES) as (bx, by):
            a, b = T.alloc_shared((BLOCK, DEPTH), T.float16), T.alloc_shared((DEPTH, BLOCK), T.float16)
            acc = T.alloc_fragment((BLOCK, BLOCK), T.float32)
            for k in T.Pipelined(STEPS, num_stages=STAGES):
                T.copy(A[by * BLOCK, k * DEPTH], a)
                T.copy(B[k * DEPTH, bx * BLOCK], b)
                T.gemm(a, b, acc, clear_accum=k == 0)
            if meets:
                T.sync_grid()
            T.copy(acc, C[by * BLOCK, bx * BLOCK])

    return matmul


@T.prim_func
def specialised(A: Operand, B: Operand, C: Product):
    with T.Kernel(TILES, TILES, threads=256) as (bx, by):
        a = T.alloc_shared((STAGES, BLOCK, DEPTH), T.float16)
        b = T.alloc_shared((STAGES, DEPTH, BLOCK), T.float16)
        acc = T.alloc_fragment((BLOCK, BLOCK), T.float32)
        full, empty = T.alloc_barrier([128] * STAGES), T.alloc_barrier([128] * STAGES)
        for k in T.serial(STEPS):
            phase, stage = divmod(k, STAGES)
            with T.ws(0):
                T.barrier_wait(full[stage], phase)
                T.gemm(a[stage, :, :], b[stage, :, :], acc, clear_accum=k == 0)
                T.barrier_arrive(empty[stage])
            with T.ws(1):
                T.barrier_wait(empty[stage], phase ^ 1)
                T.tma_copy(A[by * BLOCK, k * DEPTH], a[stage, :, :], barrier=full[stage])
                T.tma_copy(B[k * DEPTH, bx * BLOCK], b[stage, :, :], barrier=full[stage])
                T.barrier_arrive(full[stage])
        with T.ws(0):
            T.copy(acc, C[by * BLOCK, bx * BLOCK])


def matmul(bench):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, SIZE, SIZE)).astype(np.float16)

    def call(func):
        return partial(tilery.compile(func, [2]), a, b)

    bench.race(
        f"float16 matmul {label((SIZE,) * 3)}",
        {"roles": call(specialised), "`sync_grid`": call(plain(True))},
        {"the same without waits": call(plain(False))},
        expected=a.astype(np.float32) @ b.astype(np.float32),
        tolerance=0,
        flops=2 * SIZE**3,
    )


SECTIONS = (matmul,)
