"""4-bit elements and vectors."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same

E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
VALUES = {"uint4": np.arange(16), "int4": np.r_[0:8, -8:0], "float4_e2m1fn": E2M1}


def pack(codes):
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)]).astype(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def nearest_codes(reals, dtype):
    if dtype == "float4_e2m1fn":
        return np.clip(reals, -6, 6).astype(T.float4_e2m1fn.numpy).view(np.uint8)
    return np.clip(np.trunc(reals), VALUES[dtype].min(), VALUES[dtype].max()).astype(int) & 15


@pytest.mark.parametrize("dtype", VALUES)
def test_codes_widen_and_reals_round_into_whole_bytes(rng, dtype):
    @tilery.jit
    def convert(Q, X):
        m, n = T.const("m, n")
        Q: T.Tensor((m, n), dtype)
        X: T.Tensor((m, n))
        Wide, Narrow, Sum = T.empty((m, n)), T.empty((m, n), dtype), T.empty((m, n), dtype)
        with T.Kernel(T.ceildiv(n, 32)) as b:
            tile = T.alloc_fragment((m, 32), dtype)
            T.copy(Q[0, b * 32], tile)
            T.copy(tile, Wide[0, b * 32])
            T.copy(X[:, b * 32 : b * 32 + 32], Narrow[:, b * 32 : b * 32 + 32])
            for i, j in T.Parallel(m, 32):
                column = b * 32 + j
                Sum[i, column] = tile[i, j] + Q[i, column - 1]
        return Wide, Narrow, Sum

    codes = rng.integers(0, 16, (3, 54))
    reals = (np.arange(162, dtype=np.float32).reshape(3, 54) - 80) / 4
    wide, narrow, total = convert(pack(codes).view(np.int8), reals)
    values = VALUES[dtype][codes]
    assert_same(wide, values.astype(np.float32))
    assert narrow.dtype == (np.int8 if dtype == "int4" else np.uint8)
    assert_same(narrow.view(np.uint8), pack(nearest_codes(reals, dtype)))
    sums = values + np.pad(values, [(0, 0), (1, 0)])[:, :-1]
    assert_same(total.view(np.uint8), pack(nearest_codes(sums, dtype) if "float" in dtype else sums & 15))


def test_neighbouring_threads_store_neighbouring_halves_of_odd_rows(rng):
    @tilery.jit
    def shuffle(Q: T.Tensor((3, 7), T.uint4), Kept: T.Tensor(16, T.uint4)):
        Out, Bytes = T.empty((3, 7), T.uint4), T.empty(4, T.uint8)
        with T.Kernel(3, threads=8) as row:
            t = T.get_thread_binding()
            tile = T.alloc_shared(8, T.uint4)
            tile[t] = Q[row, 7 - t]
            Out[row, t] = tile[t]
            if row == 1:
                T.copy(T.view(tile, 4, T.uint8), Bytes)
                Kept[t + 3] = t
        return Out, Bytes

    codes, kept = rng.integers(1, 16, (3, 7)), np.full(8, 0xAB, np.uint8)
    padded = pack(codes)
    padded[:, -1] |= 0xF0  # The half after a row is no element.
    out, raw = shuffle(padded, kept)
    backwards = np.pad(codes, [(0, 0), (0, 1)])[:, ::-1]
    assert_same(out, pack(backwards[:, :7]))
    assert_same(raw, pack(backwards[1]))
    assert_same(kept, pack(np.r_[11, 10, 11, 0:8, 10, 11, 10, 11, 10]))


def test_a_run_of_any_length_is_updated_in_place(rng):
    @tilery.jit
    def bump(X: T.Tensor((2, 8), T.uint4), n: T.int32):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(2, n):
                X[i, j] += 1

    codes = rng.integers(0, 16, (2, 8))
    for n in (-3, 1, 5, 8):
        bump(x := pack(codes), n)
        assert_same(x, pack(codes + (np.arange(8) < n) & 15))


def test_one_array_is_passed_as_halves_and_as_bytes():
    @tilery.jit
    def add_halves(Halves: T.Tensor(8, T.uint4), Bytes: T.Tensor(4, T.uint8)):
        with T.Kernel(1, threads=4):
            for i in T.Parallel(4):
                Bytes[i] = T.uint8(Halves[2 * i]) + Halves[2 * i + 1]

    add_halves(x := np.uint8([0x12, 0xFF, 0x40, 0x09]), x)
    assert x.tolist() == [3, 30, 4, 9]


@pytest.mark.parametrize("dtype, sums", [("int4", "int32"), ("float4_e2m1fn", "float32")])
def test_a_product_over_a_dynamic_depth(rng, dtype, sums):
    k = T.dynamic("k")

    @T.prim_func
    def product(A: T.Tensor((30, k), dtype), B: T.Tensor((16, k), dtype), C: T.Tensor((30, 16), sums)):
        with T.Kernel(1, threads=32):
            a, b = T.alloc_shared((32, 32), dtype), T.alloc_shared((16, 32), dtype)
            c = T.alloc_fragment((32, 16), sums)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, 32), num_stages=2):
                T.copy(A[0, step * 32], a)
                T.copy(B[0, step * 32], b)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, C[0, 0])

    a, b = rng.integers(0, 16, (30, 70)), rng.integers(0, 16, (16, 70))
    kernel = tilery.compile(tilery.from_source(product.script()), out_idx=2)
    np.testing.assert_array_equal(kernel(pack(a), pack(b)), VALUES[dtype][a] @ VALUES[dtype][b].T)
    assert not any("tensor cores" in remark for remark in kernel.remarks)


def test_pytorch_has_a_name_for_pairs_of_float4(torch):
    @tilery.jit
    def negate(X: T.Tensor(4, T.float4_e2m1fn)):
        Y = T.empty(4, T.float4_e2m1fn)
        with T.Kernel(1):
            for i in T.Parallel(4):
                Y[i] = -X[i]
        return Y

    y = negate(torch.tensor([0x21, 0xF3], dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert y.dtype == torch.float4_e2m1fn_x2
    assert y.view(torch.uint8).tolist() == [0xA9, 0x7B]


def test_vectors_are_viewed_computed_on_and_reinterpreted(rng):
    @T.prim_func
    def program(
        X: T.Tensor(64),
        H: T.Tensor(32, T.float16x2),
        Y: T.Tensor(32, T.float32x2),
        W: T.Tensor((2, 32), T.uint32),
    ):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            pairs = T.view(X, 32, T.float32x2)
            tile = T.alloc_shared(32, T.float32x2)
            T.fill(tile, T.float32x2(1, 2))
            total = T.alloc_var(T.float32x2)
            total += pairs[t + 1] * 2 + H[t] + tile[31 - t]
            total = T.float32x2(T.extract_lane(total, 1), T.extract_lane(total, 0))
            tile[t] = T.max(total, t - 16)
            T.copy(tile, Y)
            W[0, t] = T.reinterpret(H[t], T.uint32)
            W[1, t] = T.extract_lane(T.reinterpret(X[t], T.uint8x4), 3)

    x, h = rng.integers(-9, 9, 64).astype(np.float32), rng.integers(-9, 9, (32, 2)).astype(np.float16)
    y, w = tilery.compile(tilery.from_source(program.script()), out_idx=[2, 3])(x, h)
    total = np.r_[x[2:], 0, 0].reshape(32, 2) * 2 + h + [1, 2]
    np.testing.assert_array_equal(y, np.maximum(total[:, ::-1], np.arange(32)[:, None] - 16))
    assert_same(w, np.stack([h.view(np.uint32)[:, 0], x[:32].view(np.uint32) >> 24]))


def test_the_last_half_of_an_odd_row_shares_a_word_with_whole_bytes(rng):
    @tilery.jit
    def narrow(X: T.Tensor((5, 13), T.int32), Q: T.Tensor((5, 13), T.uint4)):
        with T.Kernel(1, threads=32):
            T.copy(X, Q)

    codes, q = rng.integers(0, 16, (5, 13), np.int32), np.zeros((5, 7), np.uint8)
    narrow(codes, q)
    assert_same(q, pack(codes))
