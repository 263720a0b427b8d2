"""A matmul that finds its own tile sizes, for each shape on each kind of machine.

The first run searches and prints a table. Later runs read the record.
Try: tilery tune examples/tuned_matmul.py M=1024 N=1024 K=1024
"""

import itertools

import numpy as np

import tilery
import tilery.language as T

CONFIGS = [
    {"block_M": block_M, "block_N": block_N, "block_K": block_K}
    for block_M, block_N, block_K in itertools.product((64, 256), (64, 256), (32, 128))
]


def reference(a, b):
    return a @ b


@tilery.autotune(configs=CONFIGS, ref_prog=reference, rtol=1e-3, atol=1e-3, max_mismatched_ratio=0)
@tilery.jit
def tuned_matmul(A, B, block_M=128, block_N=128, block_K=32):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float32)
    B: T.Tensor((K, N), T.float32)
    C = T.empty((M, N), T.float32)

    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M)) as (bx, by):
        A_tile = T.alloc_shared((block_M, block_K), T.float32)
        B_tile = T.alloc_shared((block_K, block_N), T.float32)
        acc = T.alloc_fragment((block_M, block_N), T.float32)
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
            T.copy(A[by * block_M, k * block_K], A_tile)
            T.copy(B[k * block_K, bx * block_N], B_tile)
            T.gemm(A_tile, B_tile, acc)
        T.copy(acc, C[by * block_M, bx * block_N])
    return C


def main():
    rng = np.random.default_rng(0)
    a = rng.standard_normal((512, 384), np.float32)
    b = rng.standard_normal((384, 768), np.float32)

    np.testing.assert_allclose(tuned_matmul(a, b), a @ b, atol=1e-3)
    kernel = tuned_matmul.compile(a, b)
    print(f"tuned_matmul matches NumPy, and takes {kernel.latency:.3g} ms with {kernel.config}")


if __name__ == "__main__":
    main()
