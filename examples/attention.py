"""Flash attention, causal or not, with grouped queries.

A block owns `block_M` queries of one head and streams over the keys, keeping a running maximum and sum
for the softmax, so the score matrix is never stored (Dao, "FlashAttention-2", 2023).

Try: tilery run examples/attention.py heads=12 causal=true --check --bench
"""

import math

import numpy as np

import tilery
import tilery.language as T


def default_block():
    """Tiles of 64 rows, or of 32 where shared memory is scarce."""
    target = tilery.Target()
    return 32 if target.is_gpu and target.max_shared_memory_per_block < 96 * 1024 else 64


@tilery.jit(out_idx=[-1])
def attention(
    batch=1,
    heads=4,
    seq_len=1024,
    dim=64,
    causal=False,
    block_M=None,
    block_N=None,
    dtype="float32",
    groups=1,
    threads=128,
    stages=2,
):
    """softmax(Q K^T / sqrt(dim)) V on (batch, heads, seq_len, dim). `groups` heads share one of K and V."""
    assert heads % groups == 0, "groups must divide heads"
    block_M, block_N = block_M or default_block(), block_N or default_block()
    q_shape = (batch, heads, seq_len, dim)
    kv_shape = (batch, heads // groups, seq_len, dim)
    scale = math.log2(math.e) / math.sqrt(dim)  # exp(x) is exp2(x * log2(e))
    accum_dtype = T.float32

    @T.prim_func
    def attention_kernel(
        Q: T.Tensor(q_shape, dtype),
        K: T.Tensor(kv_shape, dtype),
        V: T.Tensor(kv_shape, dtype),
        O: T.Tensor(q_shape, dtype),
    ):
        with T.Kernel(T.ceildiv(seq_len, block_M), heads, batch, threads=threads) as (bx, head, b):
            Q_tile = T.alloc_shared((block_M, dim), dtype)
            K_tile = T.alloc_shared((block_N, dim), dtype)
            V_tile = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((block_M, block_N), accum_dtype)
            weights = T.alloc_fragment((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, dim), accum_dtype)
            row_max = T.alloc_fragment((block_M,), accum_dtype)
            old_max = T.alloc_fragment((block_M,), accum_dtype)
            rescale = T.alloc_fragment((block_M,), accum_dtype)
            step_sum = T.alloc_fragment((block_M,), accum_dtype)
            row_sum = T.alloc_fragment((block_M,), accum_dtype)

            T.copy(Q[b, head, bx * block_M : (bx + 1) * block_M, :], Q_tile)
            T.clear(acc)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity(accum_dtype))

            keys = T.min((bx + 1) * block_M, seq_len) if causal else seq_len
            for k in T.Pipelined(T.ceildiv(keys, block_N), num_stages=stages):
                T.copy(K[b, head // groups, k * block_N : (k + 1) * block_N, :], K_tile)
                for i, j in T.Parallel(block_M, block_N):
                    key = k * block_N + j
                    visible = key <= bx * block_M + i if causal else key < seq_len
                    scores[i, j] = T.if_then_else(visible, 0, -T.infinity(accum_dtype))
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

                T.copy(row_max, old_max)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(block_M):
                    rescale[i] = T.exp2((old_max[i] - row_max[i]) * scale)
                for i, j in T.Parallel(block_M, block_N):
                    scores[i, j] = T.exp2((scores[i, j] - row_max[i]) * scale)
                T.reduce_sum(scores, step_sum, dim=1)
                for i in T.Parallel(block_M):
                    row_sum[i] = row_sum[i] * rescale[i] + step_sum[i]
                T.copy(scores, weights)

                for i, j in T.Parallel(block_M, dim):
                    acc[i, j] *= rescale[i]
                T.copy(V[b, head // groups, k * block_N : (k + 1) * block_N, :], V_tile)
                T.gemm(weights, V_tile, acc, policy=T.GemmWarpPolicy.FullRow)

            for i, j in T.Parallel(block_M, dim):
                acc[i, j] /= row_sum[i]
            T.copy(acc, O[b, head, bx * block_M : (bx + 1) * block_M, :])

    return attention_kernel


def reference(q, k, v, causal=False):
    groups = q.shape[1] // k.shape[1]
    k, v = (np.repeat(x.astype(np.float64), groups, axis=1) for x in (k, v))
    scores = q.astype(np.float64) @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def main():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 4, 200, 64), np.float32)
    k, v = rng.standard_normal((2, 2, 2, 200, 64), np.float32)
    kernel = attention(batch=2, heads=4, seq_len=200, dim=64, causal=True, groups=2)
    np.testing.assert_allclose(kernel(q, k, v), reference(q, k, v, causal=True), atol=1e-5)
    print("attention matches NumPy")


if __name__ == "__main__":
    main()
