"""The gradients of flash attention, causal or not.

A block owns `block_N` keys and streams over the queries. It recomputes their weights from the log of each
softmax sum, keeps dK and dV in registers, and adds its part of dQ atomically (Dao, "FlashAttention-2", 2023).

Try: tilery run examples/attention_backward.py heads=8 causal=true --check --bench
"""

import math

import numpy as np

import tilery
import tilery.language as T


def default_block():
    """Tiles of 64 rows, or of 16 where shared memory is scarce."""
    target = tilery.Target()
    return 16 if target.is_gpu and target.max_shared_memory_per_block < 128 * 1024 else 64


@tilery.jit(out_idx=[-3, -2, -1])
def attention_backward(
    batch=1, heads=4, seq_len=512, dim=64, causal=False, block_M=None, block_N=None, dtype="float32"
):
    """dQ, dK and dV, from the forward pass's inputs, its results `O` and `log_sum`, and dO."""
    block_M, block_N = block_M or default_block(), block_N or default_block()
    shape = (batch, heads, seq_len, dim)
    scale = 1 / math.sqrt(dim)
    log2_e = math.log2(math.e)

    @T.prim_func
    def backward_kernel(
        Q: T.Tensor(shape, dtype),
        K: T.Tensor(shape, dtype),
        V: T.Tensor(shape, dtype),
        O: T.Tensor(shape, dtype),
        log_sum: T.Tensor(shape[:3], T.float32),
        dO: T.Tensor(shape, dtype),
        dQ: T.Tensor(shape, dtype),
        dK: T.Tensor(shape, dtype),
        dV: T.Tensor(shape, dtype),
    ):
        mean = T.alloc_global(shape[:3], T.float32)  # of each row of dP, under the weights P: that is O . dO
        dQ_sum = T.alloc_global(shape, T.float32)

        with T.Kernel(T.ceildiv(seq_len, block_M), heads, batch, threads=128) as (bx, head, b):
            products = T.alloc_fragment((block_M, dim), T.float32)
            dots = T.alloc_fragment((block_M,), T.float32)
            for i, d in T.Parallel(block_M, dim):
                row = bx * block_M + i
                products[i, d] = T.float32(O[b, head, row, d]) * dO[b, head, row, d]
                dQ_sum[b, head, row, d] = 0
            T.reduce_sum(products, dots, dim=1)
            T.copy(dots, mean[b, head, bx * block_M])

        with T.Kernel(T.ceildiv(seq_len, block_N), heads, batch, threads=128) as (bx, head, b):
            K_tile = T.alloc_shared((block_N, dim), dtype)
            V_tile = T.alloc_shared((block_N, dim), dtype)
            Q_tile = T.alloc_shared((block_M, dim), dtype)
            dO_tile = T.alloc_shared((block_M, dim), dtype)
            log_sum_tile = T.alloc_shared((block_M,), T.float32)
            mean_tile = T.alloc_shared((block_M,), T.float32)
            # The weights P and the scores S have a row for each key, so they feed dV and dK as they are.
            P = T.alloc_fragment((block_N, block_M), T.float32)
            dP = T.alloc_fragment((block_N, block_M), T.float32)
            weights = T.alloc_fragment((block_N, block_M), dtype)
            dS = T.alloc_shared((block_N, block_M), dtype)
            dK_acc = T.alloc_fragment((block_N, dim), T.float32)
            dV_acc = T.alloc_fragment((block_N, dim), T.float32)
            dQ_part = T.alloc_fragment((block_M, dim), T.float32)

            T.copy(K[b, head, bx * block_N, 0], K_tile)
            T.copy(V[b, head, bx * block_N, 0], V_tile)
            T.clear(dK_acc)
            T.clear(dV_acc)

            first = bx * block_N // block_M if causal else 0
            for q in T.Pipelined(first, T.ceildiv(seq_len, block_M), num_stages=2):
                T.copy(Q[b, head, q * block_M, 0], Q_tile)
                T.copy(dO[b, head, q * block_M, 0], dO_tile)
                T.copy(log_sum[b, head, q * block_M], log_sum_tile)
                T.copy(mean[b, head, q * block_M], mean_tile)

                T.gemm(K_tile, Q_tile, P, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block_N, block_M):
                    key = bx * block_N + j
                    visible = key <= q * block_M + i if causal else key < seq_len
                    weight = T.exp2((P[j, i] * scale - log_sum_tile[i]) * log2_e)
                    P[j, i] = T.if_then_else(visible, weight, 0)
                T.copy(P, weights)
                T.gemm(weights, dO_tile, dV_acc)

                T.gemm(V_tile, dO_tile, dP, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block_N, block_M):
                    dS[j, i] = P[j, i] * (dP[j, i] - mean_tile[i]) * scale
                T.gemm(dS, Q_tile, dK_acc)
                T.gemm(dS, K_tile, dQ_part, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ_sum[b, head, q * block_M, 0], dQ_part)

            T.copy(dK_acc, dK[b, head, bx * block_N, 0])
            T.copy(dV_acc, dV[b, head, bx * block_N, 0])

        with T.Kernel(T.ceildiv(seq_len, block_M), heads, batch, threads=128) as (bx, head, b):
            T.copy(dQ_sum[b, head, bx * block_M : (bx + 1) * block_M, :], dQ[b, head, bx * block_M, 0])

    return backward_kernel


def forward(q, k, v, causal=False):
    """The output, the log of each softmax sum, and the weights, in float64."""
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(scores.shape[-1], dtype=bool), scores, -np.inf)
    log_sum = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - log_sum[..., None])
    return weights @ v, log_sum, weights


def reference(q, k, v, d_out, causal=False):
    q, k, v, d_out = (x.astype(np.float64) for x in (q, k, v, d_out))
    _, _, weights = forward(q, k, v, causal)
    d_weights = d_out @ v.swapaxes(-1, -2)
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / math.sqrt(q.shape[-1])
    return d_scores @ k, d_scores.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_out


def main():
    q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 2, 2, 200, 64), np.float32)
    out, log_sum, _ = (x.astype(np.float32) for x in forward(q, k, v, causal=True))
    gradients = attention_backward(2, 2, 200, 64, causal=True)(q, k, v, out, log_sum, d_out)
    for result, expected in zip(gradients, reference(q, k, v, d_out, causal=True), strict=True):
        np.testing.assert_allclose(result, expected, atol=2e-5)
    print("attention_backward matches NumPy")


if __name__ == "__main__":
    main()
