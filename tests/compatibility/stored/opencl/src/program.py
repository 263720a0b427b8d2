# Tilery script, version 2
import tilery.language as T

n = T.dynamic("n")


@T.prim_func
def shift(
    X: T.Tensor((n, 4), T.float32),
    step: T.float32,
    Y: T.Tensor((n, 4), T.float32),
):
    assert step != 0.0, "no step"
    for i in T.serial(n):
        for j in T.serial(4):
            Y[i, j] = X[i, j] + step
