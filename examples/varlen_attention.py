"""Flash attention over sequences of different lengths, packed end to end with no padding.

Sequence `b` is rows `offsets[b]` to `offsets[b + 1]` of tensors of shape (tokens, heads, dim). The
number of tokens and of sequences are dynamic, so one compilation serves every batch.

Try: tilery run examples/varlen_attention.py tokens=2000 sequences=5 --check --bench
"""

import math
from itertools import pairwise

import numpy as np

import tilery
import tilery.language as T


def default_block():
    """Tiles of 64 rows, or of 32 where shared memory is scarce."""
    target = tilery.Target()
    return 32 if target.is_gpu and target.max_shared_memory_per_block < 96 * 1024 else 64


@tilery.jit(out_idx=[-1])
def varlen_attention(heads=4, dim=64, causal=True, block_M=None, block_N=None, dtype="float32"):
    block_M, block_N = block_M or default_block(), block_N or default_block()
    tokens, sequences = T.dynamic("tokens, sequences")
    shape = (tokens, heads, dim)
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def varlen_kernel(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        offsets: T.Tensor((sequences + 1,), T.int32),
        O: T.Tensor(shape, dtype),
    ):
        with T.Kernel(heads, sequences, threads=128) as (head, b):
            Q_tile = T.alloc_shared((block_M, dim), dtype)
            K_tile = T.alloc_shared((block_N, dim), dtype)
            V_tile = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), T.float32)
            row_max = T.alloc_fragment((block_M,), T.float32)
            old_max = T.alloc_fragment((block_M,), T.float32)
            rescale = T.alloc_fragment((block_M,), T.float32)
            row_sum = T.alloc_fragment((block_M,), T.float32)

            start = offsets[b]
            length = offsets[b + 1] - start
            for q in T.serial(T.ceildiv(length, block_M)):
                T.copy(Q[start + q * block_M : start + (q + 1) * block_M, head, :], Q_tile)
                T.clear(acc)
                T.clear(row_sum)
                T.fill(row_max, -T.infinity(T.float32))

                keys = T.min((q + 1) * block_M, length) if causal else length
                for k in T.Pipelined(T.ceildiv(keys, block_N), num_stages=2):
                    first = start + k * block_N
                    T.copy(K[first : first + block_N, head, :], K_tile)
                    T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(block_M, block_N):
                        key = k * block_N + j
                        if key >= length or (causal and key > q * block_M + i):
                            scores[i, j] = -T.infinity(T.float32)

                    T.copy(row_max, old_max)
                    T.reduce_max(scores, row_max, dim=1, clear=False)
                    for i in T.Parallel(block_M):
                        rescale[i] = T.exp2((old_max[i] - row_max[i]) * scale)
                        row_sum[i] *= rescale[i]
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.exp2((scores[i, j] - row_max[i]) * scale)
                    T.reduce_sum(scores, row_sum, dim=1, clear=False)
                    T.copy(scores, weights)

                    for i, j in T.Parallel(block_M, dim):
                        acc[i, j] *= rescale[i]
                    T.copy(V[first : first + block_N, head, :], V_tile)
                    T.gemm(weights, V_tile, acc)

                # The rows past this sequence's end belong to the next one.
                for i, j in T.Parallel(block_M, dim):
                    if q * block_M + i < length:
                        O[start + q * block_M + i, head, j] = acc[i, j] / row_sum[i]

    return varlen_kernel


def reference(q, k, v, offsets, causal=True):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    out = np.empty_like(q)
    for start, stop in pairwise(offsets):
        scores = np.einsum("qhd,khd->hqk", q[start:stop], k[start:stop]) / math.sqrt(q.shape[-1])
        if causal:
            scores = np.where(np.tri(stop - start, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        out[start:stop] = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v[start:stop])
    return out


def main():
    offsets = np.array([0, 100, 101, 250], np.int32)
    q, k, v = np.random.default_rng(0).standard_normal((3, 250, 4, 64), np.float32)
    np.testing.assert_allclose(varlen_attention()(q, k, v, offsets), reference(q, k, v, offsets), atol=1e-5)
    print("varlen_attention matches NumPy")


if __name__ == "__main__":
    main()
