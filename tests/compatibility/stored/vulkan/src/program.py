# Tilery script, version 2
import tilery.language as T

n = T.dynamic("n")


@T.prim_func
def shift(
    X: T.Tensor((n, 4), T.float32),
    step: T.float32,
    Y: T.Tensor((n, 4), T.float32),
):
    with T.Kernel((n + 7) // 8, threads=32) as b:
        assert step != 0.0, "no step"
        for i, j in T.Parallel(8, 4):
            Y[b * 8 + i, j] = X[b * 8 + i, j] + step
