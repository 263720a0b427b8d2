"""Flash decoding: attention for one new token, with a long key-value cache split among blocks.

The first launch attends to each part of the cache alone, and the second merges the parts by their
softmax sums. The query heads that share a key-value head form the rows of one tile.

Try: tilery run examples/flash_decoding.py cache_len=4096 --check --bench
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
def flash_decoding(batch=2, heads=32, kv_heads=2, dim=64, splits=4, block_N=None, dtype="float32"):
    assert heads % kv_heads == 0, "kv_heads must divide heads"
    block_N = block_N or default_block()
    group = heads // kv_heads
    cache_len = T.dynamic("cache_len")
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def decoding_kernel(
        Q: T.Tensor((batch, heads, dim), dtype),
        K: T.Tensor((batch, cache_len, kv_heads, dim), dtype),
        V: T.Tensor((batch, cache_len, kv_heads, dim), dtype),
        O: T.Tensor((batch, heads, dim), dtype),
    ):
        part_out = T.alloc_global((batch, splits, heads, dim), T.float32)
        part_max = T.alloc_global((batch, splits, heads), T.float32)
        part_sum = T.alloc_global((batch, splits, heads), T.float32)

        with T.Kernel(splits, kv_heads, batch, threads=128) as (part, kv_head, b):
            Q_tile = T.alloc_shared((group, dim), dtype)
            K_tile = T.alloc_shared((block_N, dim), dtype)
            V_tile = T.alloc_shared((block_N, dim), dtype)
            scores = T.alloc_fragment((group, block_N), T.float32)
            weights = T.alloc_fragment((group, block_N), dtype)
            acc = T.alloc_fragment((group, dim), T.float32)
            row_max = T.alloc_fragment((group,), T.float32)
            old_max = T.alloc_fragment((group,), T.float32)
            rescale = T.alloc_fragment((group,), T.float32)
            row_sum = T.alloc_fragment((group,), T.float32)

            T.copy(Q[b, kv_head * group, 0], Q_tile)
            T.clear(acc)
            T.clear(row_sum)
            # Finite, so that a part that lies wholly past the cache's end weighs 0 and not NaN.
            T.fill(row_max, T.min_value(T.float32))

            steps = T.ceildiv(cache_len, splits * block_N)
            for k in T.Pipelined(part * steps, (part + 1) * steps, num_stages=2):
                T.copy(K[b, k * block_N : (k + 1) * block_N, kv_head, :], K_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(group, block_N):
                    inside = k * block_N + j < cache_len
                    scores[i, j] = T.if_then_else(inside, scores[i, j] * scale, -T.infinity(T.float32))

                T.copy(row_max, old_max)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(group):
                    rescale[i] = T.exp2(old_max[i] - row_max[i])
                    row_sum[i] *= rescale[i]
                for i, j in T.Parallel(group, block_N):
                    scores[i, j] = T.exp2(scores[i, j] - row_max[i])
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                T.copy(scores, weights)

                for i, j in T.Parallel(group, dim):
                    acc[i, j] *= rescale[i]
                T.copy(V[b, k * block_N : (k + 1) * block_N, kv_head, :], V_tile)
                T.gemm(weights, V_tile, acc)

            T.copy(acc, part_out[b, part, kv_head * group, 0])
            T.copy(row_max, part_max[b, part, kv_head * group])
            T.copy(row_sum, part_sum[b, part, kv_head * group])

        with T.Kernel(heads, batch, threads=64) as (head, b):
            merged = T.alloc_fragment((dim,), T.float32)
            top = T.alloc_var(T.float32, init=T.min_value(T.float32))
            total = T.alloc_var(T.float32)

            for part in T.serial(splits):
                top = T.max(top, part_max[b, part, head])
            T.clear(merged)
            for part in T.serial(splits):
                weight = T.exp2(part_max[b, part, head] - top)
                total += weight * part_sum[b, part, head]
                for d in T.Parallel(dim):
                    merged[d] += weight * part_out[b, part, head, d]
            for d in T.Parallel(dim):
                O[b, head, d] = merged[d] / total

    return decoding_kernel


def reference(q, k, v):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[2], axis=2) for x in (k, v))
    scores = np.einsum("bhd,bshd->bhs", q.astype(np.float64), k) / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("bhs,bshd->bhd", weights / weights.sum(-1, keepdims=True), v)


def main():
    rng = np.random.default_rng(0)
    q = rng.standard_normal((2, 32, 64), np.float32)
    k, v = rng.standard_normal((2, 2, 1000, 2, 64), np.float32)
    np.testing.assert_allclose(flash_decoding()(q, k, v), reference(q, k, v), atol=1e-5)
    print("flash_decoding matches NumPy")


if __name__ == "__main__":
    main()
