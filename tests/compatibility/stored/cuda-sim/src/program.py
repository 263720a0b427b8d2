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
        tx = T.get_thread_binding()
        full = T.alloc_shared((1,), T.uint64)
        if tx == 0:
            T.ir.evaluate(T.call("mbarrier_init", T.ir.address(full[0], writes=True), 32, dtype=T.int32))
            T.ir.evaluate(T.call("fence_mbarrier_init", dtype=T.int32))
        T.sync_threads()
        assert step != 0.0, "no step"
        tile = T.alloc_shared((8, 4), T.float32)
        T.ir.copy(X[b * 8 : b * 8 + 8, :], tile, mode="bulk", barrier=T.ir.address(full[0], writes=True))
        T.ir.evaluate(T.call("mbarrier_arrive", T.ir.address(full[0], writes=True), 0, dtype=T.int32))
        T.ir.evaluate(T.call("mbarrier_wait", T.ir.address(full[0], writes=True), 0, dtype=T.int32))
        for i, j in T.Parallel(8, 4):
            Y[b * 8 + i, j] = tile[i, j] + step
