import numpy as np
import pytest

import tilery
import tilery.language as T
from support.abilities import shared_bytes
from support.arrays import assert_same, full_range, normal, small


@tilery.jit
def gemm(A, B, C, dtype, accum_dtype, transpose_A=False, transpose_B=False, clear=False, scope="shared"):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((K, M) if transpose_A else (M, K), dtype)
    B: T.Tensor((N, K) if transpose_B else (K, N), dtype)
    C: T.Tensor((M, N), accum_dtype)
    allocate = T.alloc_shared if scope == "shared" else T.alloc_fragment
    with T.Kernel(1, threads=384):
        a = allocate(A.shape, dtype)
        b = allocate(B.shape, dtype)
        c = T.alloc_fragment((M, N), accum_dtype)
        T.copy(A, a)
        T.copy(B, b)
        T.copy(C, c)
        T.gemm(a, b, c, transpose_A, transpose_B, clear_accum=clear)
        T.copy(c, C)


def check(rng, m, n, k, dtype="float32", accum_dtype="float32", **options):
    a, b, c = small(rng, (m, k), dtype), small(rng, (k, n), dtype), small(rng, (m, n), accum_dtype)
    expected = a.astype(np.float64) @ b.astype(np.float64) + (0 if options.get("clear") else c)
    a = a.T.copy() if options.get("transpose_A") else a
    b = b.T.copy() if options.get("transpose_B") else b
    gemm(a, b, c, dtype, accum_dtype, **options)
    assert_same(c, expected.astype(accum_dtype))


@pytest.mark.parametrize(
    "m, n, k", [(16, 104, 32), (1, 1, 1), (1, 70, 9), (70, 1, 9), (13, 17, 1), (7, 33, 50), (64, 64, 300)]
)
def test_every_row_and_column_is_computed(rng, m, n, k):
    check(rng, m, n, min(k, shared_bytes() // (4 * (m + n)) - 1))


@pytest.mark.parametrize("transpose_A, transpose_B", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_operands_may_be_transposed(rng, dtype, transpose_A, transpose_B):
    check(rng, 19, 41, 27, dtype, transpose_A=transpose_A, transpose_B=transpose_B)


@pytest.mark.parametrize(
    "dtype, accum_dtype",
    [
        ("float16", "float16"),
        ("float16", "float32"),
        ("bfloat16", "float32"),
        ("float64", "float64"),
        ("int8", "int32"),
        ("uint8", "int32"),
        ("int32", "int32"),
    ],
)
def test_products_accumulate_in_the_dtype_of_c(rng, dtype, accum_dtype):
    check(rng, 19, 41, 27, dtype, accum_dtype)


@pytest.mark.parametrize("scope", ["shared", "fragment"])
def test_clear_accum_ignores_what_the_accumulator_held(rng, scope):
    check(rng, 16, 24, 16, clear=True, scope=scope)
    a, c = np.ones((16, 16), np.float32), np.full((16, 24), np.nan, np.float32)
    gemm(a, np.ones((16, 24), np.float32), c, "float32", "float32", clear=True, scope=scope)
    assert (c == 16).all()


def test_int8_products_are_exact_over_the_whole_range(rng):
    n = min(16, shared_bytes() // 4096)
    a, b = full_range(rng, (n, 2048), "int8"), full_range(rng, (2048, n), "int8")
    a[0], b[:, 0], a[1], b[:, 1] = -128, -128, 127, 127
    c = np.ones((n, n), np.int32)
    gemm(a, b, c, "int8", "int32")
    assert_same(c, a.astype(np.int32) @ b.astype(np.int32) + 1)


def test_float32_operands_keep_all_their_bits_and_their_infinities(rng):
    a, b = normal(rng, (16, 16)), np.eye(16, dtype=np.float32)
    a[3, 5] = np.inf
    c = np.zeros((16, 16), np.float32)
    gemm(a, b, c, "float32", "float32")
    expected = a.copy()
    expected[3] = np.where(np.arange(16) == 5, np.inf, np.nan)
    assert_same(c, expected)


def test_tfloat32_is_stored_as_float32_and_keeps_ten_bits(rng):
    a, c = normal(rng, (16, 16)), np.zeros((16, 16), np.float32)
    gemm(a, np.eye(16, dtype=np.float32), c, T.tfloat32, "float32")
    np.testing.assert_allclose(c, a, rtol=2**-10)


def test_clear_accum_may_be_a_run_time_condition(rng):
    @tilery.jit
    def matmul(A: T.Tensor((20, 48), T.float16), B: T.Tensor((48, 24), T.float16)):
        C = T.empty((20, 24), T.float32)
        with T.Kernel(1):
            a = T.alloc_shared((20, 16), T.float16)
            b = T.alloc_shared((16, 24), T.float16)
            c = T.alloc_fragment((20, 24), T.float32)
            T.clear(a)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * 16], a)
                T.copy(B[k * 16, 0], b)
                T.gemm(a, b, c, clear_accum=k == 0)
            T.copy(c, C)
        return C

    a, b = small(rng, (20, 48), "float16"), small(rng, (48, 24), "float16")
    assert_same(matmul(a, b), a.astype(np.float32) @ b.astype(np.float32))


def test_operands_may_be_slices(rng):
    @tilery.jit
    def sliced(A: T.Tensor((2, 16, 32), T.float32), B: T.Tensor((32, 40), T.float32)):
        C = T.empty((16, 40), T.float32)
        with T.Kernel(1):
            a = T.alloc_shared((2, 16, 32), T.float32)
            b = T.alloc_shared((32, 40), T.float32)
            c = T.alloc_fragment((16, 40), T.float32)
            T.copy(A, a)
            T.copy(B, b)
            T.clear(c)
            for stage in T.serial(2):
                T.gemm(a[stage, :, 8:24], b[stage * 16 : stage * 16 + 16, :], c)
            T.copy(c, C)
        return C

    a, b = small(rng, (2, 16, 32)), small(rng, (32, 40))
    assert_same(sliced(a, b), a[0, :, 8:24] @ b[:16] + a[1, :, 8:24] @ b[16:])


def test_an_operand_may_have_other_uses(rng):
    @tilery.jit
    def reuse(A: T.Tensor((24, 24), T.float32)):
        C = T.empty((24, 24), T.float32)
        with T.Kernel(1):
            a = T.alloc_shared((24, 24), T.float32)
            c = T.alloc_fragment((24, 24), T.float32)
            d = T.alloc_fragment((24, 24), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            for i in T.Parallel(24):
                a[i, i] += 1
            T.gemm(c, a, d, clear_accum=True)
            for i, j in T.Parallel(24, 24):
                C[i, j] = d[i, j] + a[j, i]
        return C

    a = small(rng, (24, 24))
    changed = a + np.eye(24, dtype=np.float32)
    assert_same(reuse(a), a @ a.T @ changed + changed.T)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_operand_is_rounded_however_it_was_written(rng, dtype):
    @tilery.jit
    def rounded(A: T.Tensor((16, 16), T.float32), I: T.Tensor((16, 16), T.float32)):
        C = T.empty((2, 16, 16), T.float32)
        with T.Kernel(1):
            copied = T.alloc_shared((16, 16), dtype)
            stored = T.alloc_fragment((16, 16), dtype)
            identity = T.alloc_shared((16, 16), dtype)
            c = T.alloc_fragment((16, 16), T.float32)
            T.copy(A, copied)
            T.copy(I, identity)
            for i, j in T.Parallel(16, 16):
                stored[i, j] = A[i, j]
            T.gemm(copied, identity, c, clear_accum=True)
            T.copy(c, C[0, 0, 0])
            T.gemm(stored, identity, c, clear_accum=True)
            T.copy(c, C[1, 0, 0])
        return C

    a = normal(rng, (16, 16))
    assert_same(rounded(a, np.eye(16, dtype=np.float32)), np.stack([a, a]).astype(dtype).astype(np.float32))


def test_an_operand_keeps_its_values_when_the_tensor_it_came_from_changes(rng):
    @tilery.jit
    def square_in_place(A: T.Tensor((16, 16), T.float32)):
        with T.Kernel(1):
            a = T.alloc_shared((16, 16), T.float32)
            b = T.alloc_shared((16, 16), T.float32)
            c = T.alloc_fragment((16, 16), T.float32)
            T.copy(A, a)
            T.copy(A, b)
            T.clear(A)
            T.gemm(a, b, c, clear_accum=True)
            T.copy(c, A)

    a = small(rng, (16, 16))
    expected = a @ a
    square_in_place(a)
    assert_same(a, expected)
