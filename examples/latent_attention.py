"""Multi-head latent attention, for one new token.

All heads share one cached vector for each position, which serves as both key and value, and a short key
that carries the position (DeepSeek-AI, "DeepSeek-V2", 2024). So the heads form the rows of a tile, and each
tile of the cache is loaded once for two products. Queries and results are in the latent space.

Try: tilery run examples/latent_attention.py heads=128 cache_len=4096 --check --bench
"""

import math

import numpy as np

import tilery
import tilery.language as T


def default_block(row_bytes):
    """The most rows, up to 64, at which the queries and two stages of the cache fit in shared memory."""
    target = tilery.Target()
    room = target.max_shared_memory_per_block if target.is_gpu else math.inf
    return next((rows for rows in (64, 32, 16, 8, 4) if 3.1 * rows * row_bytes <= room), 2)


@tilery.jit(out_idx=[-1])
def latent_attention(
    batch=2, heads=64, dim=512, rope_dim=64, scale=192**-0.5, block_H=None, block_N=None, dtype="float32"
):
    """softmax((Q C^T + Q_rope K_rope^T) * scale) C, where C is the cache."""
    block = default_block((dim + rope_dim) * T.dtype(dtype).bytes)
    block_H, block_N = block_H or min(block, heads), block_N or block
    cache_len = T.dynamic("cache_len")
    log2_scale = scale * math.log2(math.e)

    @T.prim_func
    def latent_kernel(
        Q: T.Tensor((batch, heads, dim), dtype),
        Q_rope: T.Tensor((batch, heads, rope_dim), dtype),
        C: T.Tensor((batch, cache_len, dim), dtype),
        K_rope: T.Tensor((batch, cache_len, rope_dim), dtype),
        O: T.Tensor((batch, heads, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(heads, block_H), batch, threads=256) as (bx, b):
            Q_tile = T.alloc_shared((block_H, dim), dtype)
            Q_rope_tile = T.alloc_shared((block_H, rope_dim), dtype)
            C_tile = T.alloc_shared((block_N, dim), dtype)
            K_rope_tile = T.alloc_shared((block_N, rope_dim), dtype)
            # `acc` is so wide that warps split its columns, and each needs whole rows of the weights.
            weights = T.alloc_shared((block_H, block_N), dtype)
            scores = T.alloc_fragment((block_H, block_N), T.float32)
            acc = T.alloc_fragment((block_H, dim), T.float32)
            row_max = T.alloc_fragment((block_H,), T.float32)
            old_max = T.alloc_fragment((block_H,), T.float32)
            rescale = T.alloc_fragment((block_H,), T.float32)
            row_sum = T.alloc_fragment((block_H,), T.float32)

            T.copy(Q[b, bx * block_H, 0], Q_tile)
            T.copy(Q_rope[b, bx * block_H, 0], Q_rope_tile)
            T.clear(acc)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity(T.float32))

            for k in T.Pipelined(T.ceildiv(cache_len, block_N), num_stages=2):
                T.copy(C[b, k * block_N, 0], C_tile)
                T.copy(K_rope[b, k * block_N, 0], K_rope_tile)
                T.gemm(Q_tile, C_tile, scores, transpose_B=True, clear_accum=True)
                T.gemm(Q_rope_tile, K_rope_tile, scores, transpose_B=True)
                for i, j in T.Parallel(block_H, block_N):
                    inside = k * block_N + j < cache_len
                    scores[i, j] = T.if_then_else(inside, scores[i, j] * log2_scale, -T.infinity(T.float32))

                T.copy(row_max, old_max)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(block_H):
                    rescale[i] = T.exp2(old_max[i] - row_max[i])
                    row_sum[i] *= rescale[i]
                for i, j in T.Parallel(block_H, block_N):
                    scores[i, j] = T.exp2(scores[i, j] - row_max[i])
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                T.copy(scores, weights)

                for i, j in T.Parallel(block_H, dim):
                    acc[i, j] *= rescale[i]
                T.gemm(weights, C_tile, acc)

            for i, j in T.Parallel(block_H, dim):
                acc[i, j] /= row_sum[i]
            T.copy(acc, O[b, bx * block_H, 0])

    return latent_kernel


def reference(q, q_rope, cache, k_rope, scale=192**-0.5):
    queries, keys = (np.concatenate(x, -1).astype(np.float64) for x in ((q, q_rope), (cache, k_rope)))
    scores = queries @ keys.swapaxes(-1, -2) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ cache.astype(np.float64)


def main():
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, rows, dim), np.float32) for rows in (64, 300) for dim in (512, 64)]
    np.testing.assert_allclose(latent_attention()(*inputs), reference(*inputs), atol=2e-5)
    print("latent_attention matches NumPy")


if __name__ == "__main__":
    main()
