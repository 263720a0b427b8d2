"""A mixture-of-experts layer: each token takes its `k` best experts, weighted by the softmax of their scores.

An expert is a SwiGLU network (Jiang et al., "Mixtral of Experts", 2024). The router lists each expert's
tokens on the device and drops none. The lists come in any order, but the result does not depend on it.

Try: tilery run examples/mixture_of_experts.py tokens=1024 experts=16 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit(out_idx=[-1])
def mixture_of_experts(
    tokens=256, dim=256, hidden=512, experts=8, k=2, block_M=64, block_N=64, block_K=32, dtype="float32"
):
    assert k <= experts, "k must be at most the number of experts"
    row_tiles = T.ceildiv(tokens, block_M)

    @T.prim_func
    def experts_kernel(
        X: T.Tensor((tokens, dim), dtype),
        W_router: T.Tensor((experts, dim), dtype),
        W_gate: T.Tensor((experts, hidden, dim), dtype),
        W_up: T.Tensor((experts, hidden, dim), dtype),
        W_down: T.Tensor((experts, dim, hidden), dtype),
        Y: T.Tensor((tokens, dim), dtype),
    ):
        # Job `token * k + rank` is a token's visit to one of its experts.
        counts = T.alloc_global((experts,), T.int32)
        queues = T.alloc_global((experts, tokens), T.int32)
        odds = T.alloc_global((tokens * k,), T.float32)  # against the token's best expert
        H = T.alloc_global((tokens * k, hidden), dtype)
        results = T.alloc_global((tokens * k, dim), T.float32)

        with T.Kernel(1, threads=32):
            T.clear(counts)

        with T.Kernel(row_tiles, threads=128) as bx:
            X_tile = T.alloc_shared((block_M, block_K), dtype)
            router_tile = T.alloc_shared((experts, block_K), dtype)
            scores = T.alloc_fragment((block_M, experts), T.float32)
            candidates = T.alloc_fragment((block_M, experts), T.int32)
            top = T.alloc_fragment((block_M,), T.float32)
            best = T.alloc_fragment((block_M,), T.float32)
            choice = T.alloc_fragment((block_M,), T.int32)

            T.clear(scores)
            for step in T.Pipelined(T.ceildiv(dim, block_K), num_stages=2):
                T.copy(X[bx * block_M, step * block_K], X_tile)
                T.copy(W_router[0, step * block_K], router_tile)
                T.gemm(X_tile, router_tile, scores, transpose_B=True)

            T.reduce_max(scores, top, dim=1)
            for rank in T.serial(k):
                T.reduce_max(scores, best, dim=1)
                for i, e in T.Parallel(block_M, experts):
                    candidates[i, e] = T.if_then_else(scores[i, e] == best[i], e, experts)
                T.reduce_min(candidates, choice, dim=1)
                for i, e in T.Parallel(block_M, experts):
                    if e == choice[i]:
                        scores[i, e] = -T.infinity(T.float32)
                for i in T.Parallel(block_M):
                    token = bx * block_M + i
                    if token < tokens:
                        place = T.atomic_add(counts[choice[i]], 1, return_prev=True)
                        queues[choice[i], place] = token * k + rank
                        odds[token * k + rank] = T.exp(best[i] - top[i])

        with T.Kernel(T.ceildiv(hidden, block_N), row_tiles, experts, threads=128) as (bx, by, expert):
            jobs = T.alloc_shared((block_M,), T.int32)
            X_tile = T.alloc_shared((block_M, block_K), dtype)
            gate_tile = T.alloc_shared((block_N, block_K), dtype)
            up_tile = T.alloc_shared((block_N, block_K), dtype)
            gate = T.alloc_fragment((block_M, block_N), T.float32)
            up = T.alloc_fragment((block_M, block_N), T.float32)

            if by * block_M < counts[expert]:
                take_jobs(queues, counts, expert, by * block_M, jobs)
                T.clear(gate)
                T.clear(up)
                for step in T.Pipelined(T.ceildiv(dim, block_K), num_stages=2):
                    for i, j in T.Parallel(block_M, block_K):
                        X_tile[i, j] = X[jobs[i] // k, step * block_K + j]
                    T.copy(W_gate[expert, bx * block_N, step * block_K], gate_tile)
                    T.copy(W_up[expert, bx * block_N, step * block_K], up_tile)
                    T.gemm(X_tile, gate_tile, gate, transpose_B=True)
                    T.gemm(X_tile, up_tile, up, transpose_B=True)
                for i, j in T.Parallel(block_M, block_N):
                    H[jobs[i], bx * block_N + j] = gate[i, j] * T.sigmoid(gate[i, j]) * up[i, j]

        with T.Kernel(T.ceildiv(dim, block_N), row_tiles, experts, threads=128) as (bx, by, expert):
            jobs = T.alloc_shared((block_M,), T.int32)
            H_tile = T.alloc_shared((block_M, block_K), dtype)
            down_tile = T.alloc_shared((block_N, block_K), dtype)
            down = T.alloc_fragment((block_M, block_N), T.float32)

            if by * block_M < counts[expert]:
                take_jobs(queues, counts, expert, by * block_M, jobs)
                T.clear(down)
                for step in T.Pipelined(T.ceildiv(hidden, block_K), num_stages=2):
                    for i, j in T.Parallel(block_M, block_K):
                        H_tile[i, j] = H[jobs[i], step * block_K + j]
                    T.copy(W_down[expert, bx * block_N, step * block_K], down_tile)
                    T.gemm(H_tile, down_tile, down, transpose_B=True)
                for i, j in T.Parallel(block_M, block_N):
                    results[jobs[i], bx * block_N + j] = down[i, j]

        with T.Kernel(tokens, threads=128) as token:
            mixed = T.alloc_fragment((dim,), T.float32)
            total = T.alloc_var(T.float32)

            T.clear(mixed)
            for job in T.serial(token * k, (token + 1) * k):
                total += odds[job]
                for d in T.Parallel(dim):
                    mixed[d] += odds[job] * results[job, d]
            for d in T.Parallel(dim):
                Y[token, d] = mixed[d] / total

    return experts_kernel


@T.macro
def take_jobs(queues, counts, expert, first, jobs):
    """Past the queue's end a job is -1: a row outside every tensor, which loads as 0 and is never stored."""
    for i in T.Parallel(jobs.shape[0]):
        jobs[i] = T.if_then_else(first + i < counts[expert], queues[expert, first + i], -1)


def reference(x, w_router, w_gate, w_up, w_down, k=2):
    x, w_router, w_gate, w_up, w_down = (a.astype(np.float64) for a in (x, w_router, w_gate, w_up, w_down))
    scores = x @ w_router.T
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    odds = np.exp(np.take_along_axis(scores - scores.max(1, keepdims=True), chosen, axis=1))
    gate, up = x @ w_gate.swapaxes(1, 2), x @ w_up.swapaxes(1, 2)
    results = (gate / (1 + np.exp(-gate)) * up) @ w_down.swapaxes(1, 2)
    return np.einsum("tk,ktd->td", odds / odds.sum(1, keepdims=True), results[chosen.T, np.arange(len(x))])


def main():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 96), np.float32)
    shapes = [(6, 96), (6, 150, 96), (6, 150, 96), (6, 96, 150)]
    weights = [rng.standard_normal(shape, np.float32) / 10 for shape in shapes]
    y = mixture_of_experts(200, 96, 150, experts=6)(x, *weights)
    np.testing.assert_allclose(y, reference(x, *weights), atol=1e-5)
    print("mixture_of_experts matches NumPy")


if __name__ == "__main__":
    main()
