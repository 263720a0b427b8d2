"""The Walsh-Hadamard transform of each row, unscaled, by warp shuffles.

It is one butterfly for each bit of the column's number, in any order (Fino and Algazi, "Unified matrix
treatment of the fast Walsh-Hadamard transform", 1976). Bits that pick a register need no exchange, and those
that pick a lane take a shuffle. Those that pick a warp first trade places with two bits of the lane, through
shared memory.

Try: tilery run examples/hadamard.py M=512 N=4096 --check --bench
"""

import numpy as np

import tilery
import tilery.language as T

RUN, LANES, WARPS = 4, 32, 4  # a thread holds runs of neighbours, for wide loads
CHUNK = RUN * LANES * WARPS


def strides(start, stop):
    return [1 << bit for bit in range(stop.bit_length() - 1) if 1 << bit >= start]


@T.macro
def between_registers(x, stride):
    for pair in T.unroll(x.shape[0] // 2):
        low = pair // stride * 2 * stride + pair % stride
        x[low], x[low + stride] = x[low] + x[low + stride], x[low] - x[low + stride]


@T.macro
def between_lanes(x, lane, stride):
    sign = T.if_then_else(lane & stride == 0, 1.0, -1.0)
    for r in T.unroll(x.shape[0]):
        x[r] = T.shfl_xor(x[r], stride) + sign * x[r]


@tilery.jit(out_idx=[-1])
def hadamard(M=256, N=1024, dtype="float32"):
    assert N > 0 and N & (N - 1) == 0, "N must be a power of two"
    chunks = T.ceildiv(N, CHUNK)  # a block takes one long row, or a chunk of short ones
    spans_warps = N > RUN * LANES

    @T.prim_func
    def hadamard_kernel(X: T.Tensor((M, N), dtype), Y: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(M * N, chunks * CHUNK), threads=LANES * WARPS) as bx:
            x = T.alloc_local((chunks * RUN,), T.float32)
            tx = T.get_thread_binding()
            lane, warp = tx % LANES, tx // LANES

            for c in T.unroll(chunks):
                for r in T.vectorized(RUN):
                    place = (bx * chunks + c) * CHUNK + tx * RUN + r
                    x[c * RUN + r] = X[place // N, place % N]
            for stride in strides(1, min(N, RUN)) + strides(RUN, chunks * RUN):
                between_registers(x, stride)
            for stride in strides(1, min(N // RUN, LANES)):
                between_lanes(x, lane, stride)

            # The thread whose elements this one ends with. Eight lanes stay together, so accesses stay wide.
            source = lane // 8 * LANES + warp * 8 + lane % 8 if spans_warps else tx
            if spans_warps:
                exchange = T.alloc_shared((LANES * WARPS, RUN), T.float32)
                for c in T.unroll(chunks):
                    T.copy(x[c * RUN : (c + 1) * RUN], exchange[tx, :])
                    T.copy(exchange[source, :], x[c * RUN : (c + 1) * RUN])
                for stride in strides(1, min(N // (RUN * LANES), WARPS)):
                    between_lanes(x, lane, 8 * stride)

            for c in T.unroll(chunks):
                for r in T.vectorized(RUN):
                    place = (bx * chunks + c) * CHUNK + source * RUN + r
                    Y[place // N, place % N] = x[c * RUN + r]

    return hadamard_kernel


def reference(x):
    matrix = np.ones((1, 1))
    while len(matrix) < x.shape[1]:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return x.astype(np.float64) @ matrix


def main():
    x = np.random.default_rng(0).standard_normal((10, 1024), np.float32)
    np.testing.assert_allclose(hadamard(10, 1024)(x), reference(x), atol=1e-4)
    print("hadamard matches NumPy")


if __name__ == "__main__":
    main()
