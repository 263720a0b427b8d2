"""Flash attention that visits only chosen blocks of the scores (Dao et al., "FlashAttention", 2022).

The pattern is in compressed rows: row `r` of blocks, counted through all heads, attends to the blocks
`columns[offsets[r] : offsets[r + 1]]`. A query that sees no key gives zeros.

Try: tilery run examples/block_sparse_attention.py seq_len=4096 kept=2000 --check --bench
"""

import math

import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def block_sparse_attention(heads=4, seq_len=1024, dim=64, block=64, causal=False, dtype="float32"):
    shape = (heads, seq_len, dim)
    blocks = T.ceildiv(seq_len, block)
    kept = T.dynamic("kept")
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def block_sparse_kernel(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        offsets: T.Tensor((heads * blocks + 1,), T.int32),
        columns: T.Tensor((kept,), T.int32),
        O: T.Tensor(shape, dtype),
    ):
        with T.Kernel(blocks, heads, threads=128) as (bx, head):
            Q_tile = T.alloc_shared((block, dim), dtype)
            K_tile = T.alloc_shared((block, dim), dtype)
            V_tile = T.alloc_shared((block, dim), dtype)
            scores = T.alloc_fragment((block, block), T.float32)
            weights = T.alloc_fragment((block, block), dtype)
            acc = T.alloc_fragment((block, dim), T.float32)
            row_max = T.alloc_fragment((block,), T.float32)
            old_max = T.alloc_fragment((block,), T.float32)
            rescale = T.alloc_fragment((block,), T.float32)
            row_sum = T.alloc_fragment((block,), T.float32)

            T.copy(Q[head, bx * block, 0], Q_tile)
            T.clear(acc)
            T.clear(row_sum)
            # Finite, so that a block that is wholly hidden weighs 0 and not NaN.
            T.fill(row_max, T.min_value(T.float32))

            row = head * blocks + bx
            for entry in T.Pipelined(offsets[row], offsets[row + 1], num_stages=2):
                first = columns[entry] * block
                T.copy(K[head, first, 0], K_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(block, block):
                    visible = first + j <= bx * block + i if causal else first + j < seq_len
                    scores[i, j] = T.if_then_else(visible, scores[i, j] * scale, -T.infinity(T.float32))

                T.copy(row_max, old_max)
                T.reduce_max(scores, row_max, dim=1, clear=False)
                for i in T.Parallel(block):
                    rescale[i] = T.exp2(old_max[i] - row_max[i])
                    row_sum[i] *= rescale[i]
                for i, j in T.Parallel(block, block):
                    scores[i, j] = T.exp2(scores[i, j] - row_max[i])
                T.reduce_sum(scores, row_sum, dim=1, clear=False)
                T.copy(scores, weights)

                for i, j in T.Parallel(block, dim):
                    acc[i, j] *= rescale[i]
                T.copy(V[head, first, 0], V_tile)
                T.gemm(weights, V_tile, acc)

            for i, j in T.Parallel(block, dim):
                acc[i, j] /= T.max(row_sum[i], 1)  # the largest weight is 1, so only a sum of 0 is raised
            T.copy(acc, O[head, bx * block, 0])

    return block_sparse_kernel


def compress(mask):
    """`offsets` and `columns`, from booleans of shape (heads, blocks, blocks)."""
    offsets = np.cumsum([0, *mask.sum(-1).flat], dtype=np.int32)
    return offsets, np.nonzero(mask)[-1].astype(np.int32)


def reference(q, k, v, mask, block=64, causal=False):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    places = np.arange(q.shape[1])
    visible = mask[:, places[:, None] // block, places // block]
    if causal:
        visible &= places <= places[:, None]
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    weights = np.where(visible, np.exp(scores - scores.max(-1, keepdims=True)), 0)
    sums = weights.sum(-1, keepdims=True)
    return weights / np.where(sums > 0, sums, 1) @ v


def main():
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 2, 300, 64), np.float32)
    mask = rng.random((2, 10, 10)) < 0.3
    out = block_sparse_attention(2, 300, 64, block=32, causal=True)(q, k, v, *compress(mask))
    np.testing.assert_allclose(out, reference(q, k, v, mask, block=32, causal=True), atol=1e-5)
    print("block_sparse_attention matches NumPy")


if __name__ == "__main__":
    main()
