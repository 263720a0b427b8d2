"""Causal linear attention in chunks: O[t] is the sum over s <= t of (Q[t] . K[s]) V[s] / sqrt(dim).

Within a chunk that is a masked matmul. All earlier chunks enter through one running state, K^T V, so
the work grows linearly with the sequence. Tensors are (batch, seq_len, heads, dim).

Try: tilery run examples/linear_attention.py seq_len=4096 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


def default_block():
    """Tiles of 64 rows, or of 32 where shared memory is scarce."""
    target = tilery.Target()
    return 32 if target.is_gpu and target.max_shared_memory_per_block < 96 * 1024 else 64


@tilery.jit(out_idx=[-2, -1])
def linear_attention(
    batch=1, seq_len=1024, heads=4, dim=64, dim_v=64, chunk=None, block_V=None, dtype="float32"
):
    """Gives the output and the final state."""
    chunk, block_V = chunk or default_block(), block_V or default_block()

    @T.prim_func
    def linear_attention_kernel(
        Q: T.Tensor((batch, seq_len, heads, dim), dtype),
        K: T.Tensor((batch, seq_len, heads, dim), dtype),
        V: T.Tensor((batch, seq_len, heads, dim_v), dtype),
        O: T.Tensor((batch, seq_len, heads, dim_v), dtype),
        final_state: T.Tensor((batch, heads, dim, dim_v), T.float32),
    ):
        with T.Kernel(T.ceildiv(dim_v, block_V), heads, batch, threads=128) as (bv, head, b):
            Q_tile = T.alloc_shared((chunk, dim), dtype)
            K_tile = T.alloc_shared((chunk, dim), dtype)
            V_tile = T.alloc_shared((chunk, block_V), dtype)
            scores = T.alloc_fragment((chunk, chunk), T.float32)
            masked = T.alloc_shared((chunk, chunk), dtype)
            state = T.alloc_fragment((dim, block_V), T.float32)
            state_tile = T.alloc_shared((dim, block_V), dtype)
            acc = T.alloc_fragment((chunk, block_V), T.float32)

            T.clear(state)
            for c in T.Pipelined(T.ceildiv(seq_len, chunk), num_stages=2):
                T.copy(Q[b, c * chunk : (c + 1) * chunk, head, :], Q_tile)
                T.copy(K[b, c * chunk : (c + 1) * chunk, head, :], K_tile)
                T.copy(V[b, c * chunk : (c + 1) * chunk, head, bv * block_V : (bv + 1) * block_V], V_tile)

                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    masked[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.gemm(masked, V_tile, acc, clear_accum=True)
                T.copy(state, state_tile)
                T.gemm(Q_tile, state_tile, acc)
                T.gemm(K_tile, V_tile, state, transpose_A=True)

                for i, j in T.Parallel(chunk, block_V):
                    O[b, c * chunk + i, head, bv * block_V + j] = acc[i, j] * dim**-0.5
            T.copy(state, final_state[b, head, 0, bv * block_V])

    return linear_attention_kernel


def reference(q, k, v):
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    out = np.tril(q @ k.swapaxes(2, 3)) @ v * q.shape[-1] ** -0.5
    return out.swapaxes(1, 2), k.swapaxes(2, 3) @ v


def main():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 200, 4, 64), np.float32)
    for result, expected in zip(linear_attention(seq_len=200)(q, k, v), reference(q, k, v), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-4)
    print("linear_attention matches NumPy")


if __name__ == "__main__":
    main()
