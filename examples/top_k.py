"""The `k` largest values of each row and their columns, as a mixture-of-experts router picks them.

Values come largest first, and equal ones from left to right. Rows must hold no NaN.

Try: tilery run examples/top_k.py M=4096 N=128 k=8 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T


@tilery.jit
def top_k(X, k=4, block_M=32, dtype="float32"):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), dtype)
    values = T.empty((M, k), dtype)
    columns = T.empty((M, k), T.int32)

    with T.Kernel(T.ceildiv(M, block_M), threads=128) as bx:
        x = T.alloc_fragment((block_M, N), T.float32)
        remaining = T.alloc_fragment((block_M, N), T.int32)  # each column's number, or N once it is taken
        candidates = T.alloc_fragment((block_M, N), T.int32)
        best = T.alloc_fragment((block_M,), T.float32)
        best_column = T.alloc_fragment((block_M,), T.int32)

        T.copy(X[bx * block_M, 0], x)
        for i, j in T.Parallel(block_M, N):
            remaining[i, j] = j
        for rank in T.serial(k):
            T.reduce_max(x, best, dim=1)
            for i, j in T.Parallel(block_M, N):
                candidates[i, j] = T.if_then_else(x[i, j] == best[i], remaining[i, j], N)
            T.reduce_min(candidates, best_column, dim=1)
            for i, j in T.Parallel(block_M, N):
                if j == best_column[i]:
                    x[i, j] = -T.infinity(T.float32)
                    remaining[i, j] = N
            for i in T.Parallel(block_M):
                values[bx * block_M + i, rank] = best[i]
                columns[bx * block_M + i, rank] = best_column[i]
    return values, columns


def reference(x, k=4):
    columns = np.argsort(-x.astype(np.float64), axis=1, kind="stable")[:, :k]
    return np.take_along_axis(x, columns, axis=1), columns.astype(np.int32)


def main():
    x = np.random.default_rng(0).standard_normal((100, 60), np.float32)
    for result, expected in zip(top_k(x), reference(x), strict=True):
        np.testing.assert_array_equal(result, expected)
    print("top_k matches NumPy")


if __name__ == "__main__":
    main()
