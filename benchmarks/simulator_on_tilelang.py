"""Calibrates the simulator on TileLang's sm_90a PTX. It needs tilelang 0.1.16 and nvcc, but no GPU."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import tilelang
import tilelang.language as T

from tilery import ptxsim


@T.prim_func
def matmul(
    A: T.Tensor((200, 320), "float16"), B: T.Tensor((320, 136), "float16"), C: T.Tensor((200, 136), "float16")
):
    with T.Kernel(2, 2, threads=256) as (j, i):
        a, b = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
        total, c = T.alloc_fragment((128, 128), "float32"), T.alloc_shared((128, 128), "float16")
        T.clear(total)
        for k in T.Pipelined(5, num_stages=2):
            T.copy(A[i * 128, k * 64], a)
            T.copy(B[k * 64, j * 128], b)
            T.gemm(a, b, total)
        T.copy(total, c)
        T.copy(c, C[i * 128, j * 128])


def exchange(in_bulk):
    @T.prim_func
    def exchange(X: T.Tensor((2, 256), "float32"), Y: T.Tensor((2, 256), "float32")):
        with T.ClusterKernel(2, threads=128, cluster_dims=(2, 1, 1)) as rank:
            mine, theirs = T.alloc_shared((256,), "float32"), T.alloc_shared((256,), "float32")
            barrier = T.alloc_cluster_barrier([1])
            for i in T.Parallel(256):
                mine[i] = X[rank, i]
            T.cluster_sync()
            if in_bulk:
                T.copy_cluster(mine, theirs, dst_block=1 - rank, remote_barrier=barrier[0])
                T.mbarrier_wait_parity(barrier[0], 0)
            else:
                T.copy_cluster(mine, theirs, dst_block=1 - rank)
                T.cluster_sync()
            for i in T.Parallel(256):
                Y[rank, i] = theirs[i]
            T.cluster_sync()

    return exchange


@T.prim_func
def multicast(X: T.Tensor((64, 64), "float16"), Y: T.Tensor((2, 64, 64), "float16")):
    with T.ClusterKernel(2, threads=128, cluster_dims=(2, 1, 1)) as rank:
        tile = T.alloc_shared((64, 64), "float16")
        T.cluster_sync()  # Without it, the other block's mbarrier may not be ready.
        T.copy_cluster(X, tile, cluster_mask=3)
        for i, j in T.Parallel(64, 64):
            Y[rank, i, j] = tile[i, j]


def run(func, name, grid, threads, args, cluster=None):
    with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
        source = tilelang.lower(func, target=target).kernel_source
    package, nvcc = Path(tilelang.__file__).parent, shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    options = [
        "-std=c++20",
        "-arch=sm_90a",
        "-w",
        f"-I{package}/src",
        f"-I{package}/3rdparty/cutlass/include",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        subprocess.run([nvcc, "-ptx", *options, "kernel.cu"], cwd=folder, check=True)
        ptx = Path(folder, "kernel.ptx").read_text()
    report = ptxsim.run(ptx, f"{name}_kernel", grid, threads, args, 64 * 1024, cluster)
    print(f"{name}: no findings in {report.instructions.total()} warp instructions")


def main():
    rng = np.random.default_rng(0)
    a, b, c = (
        rng.integers(-4, 5, shape).astype(np.float16) for shape in [(200, 320), (320, 136), (200, 136)]
    )
    maps = [ptxsim.TensorMap(array, (rows, 64), 128) for array, rows in [(a, 128), (b, 64), (c, 128)]]
    run(matmul, "matmul", (2, 2), 384, maps)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float))
    for in_bulk in (True, False):
        x, y = rng.standard_normal((2, 2, 256), np.float32)
        run(exchange(in_bulk), "exchange", 2, 128, [x, y], cluster=2)
        np.testing.assert_array_equal(y, x[::-1])
    x, y = a[:64, :64].copy(), np.zeros((2, 64, 64), np.float16)
    run(multicast, "multicast", 2, 128, [ptxsim.TensorMap(x, (64, 64)), y], cluster=2)
    np.testing.assert_array_equal(y, [x, x])


if __name__ == "__main__":
    main()
