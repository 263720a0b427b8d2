"""Y += alpha * X, in the bare style: a `T.prim_func` of any length that updates its argument.

Try: tilery run examples/axpy.py n=1000000 alpha=2 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T

BLOCK = 4096
n = T.dynamic("n")


@T.prim_func
def axpy(alpha: T.float32, X: T.Tensor((n,), T.float32), Y: T.Tensor((n,), T.float32)):
    with T.Kernel(T.ceildiv(n, BLOCK), threads=256) as bx:
        # Stores past the end of a tensor are dropped, so the last block needs no guard.
        for i in T.Parallel(BLOCK):
            Y[bx * BLOCK + i] += alpha * X[bx * BLOCK + i]


def main():
    x, y = np.random.default_rng(0).standard_normal((2, 10000), np.float32)
    expected = y + 2 * x
    tilery.compile(axpy)(2.0, x, y)
    np.testing.assert_array_equal(y, expected)
    print("axpy matches NumPy")


if __name__ == "__main__":
    main()
