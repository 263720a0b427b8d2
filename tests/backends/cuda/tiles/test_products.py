"""Products on the tensor cores, run as PTX. Whole numbers add exactly, so results are compared exactly."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, normal, small

AMPERE, HOPPER = "cuda-sim -arch=sm_80", "cuda-sim -arch=sm_90a"
ORDERS = [(False, False), (False, True), (True, False), (True, True)]


def product(m, n, k, dtype, flips=(False, False), threads=128, fragments="", sums=None, gemm=T.gemm):
    """C = A @ B if `clear`, else C += A @ B."""
    sums = sums or ("int32" if "int" in dtype else "float32")
    a_shape, b_shape = (k, m) if flips[0] else (m, k), (n, k) if flips[1] else (k, n)

    @T.prim_func
    def multiply(
        A: T.Tensor(a_shape, dtype), B: T.Tensor(b_shape, dtype), C: T.Tensor((m, n), sums), clear: T.bool
    ):
        with T.Kernel(1, threads=threads):
            a = (T.alloc_fragment if "a" in fragments else T.alloc_shared)(a_shape, dtype)
            b = (T.alloc_fragment if "b" in fragments else T.alloc_shared)(b_shape, dtype)
            c = T.alloc_fragment((m, n), sums)
            T.copy(A, a)
            T.copy(B, b)
            T.copy(C, c)
            gemm(a, b, c, *flips, clear_accum=clear)
            if gemm is T.wgmma_gemm:
                T.wait_wgmma(0)
            T.copy(c, C)

    return multiply


def check(rng, target, m, n, k, dtype, flips=(False, False), **options):
    kernel = tilery.compile(product(m, n, k, dtype, flips, **options), target=target)
    stored, sums = (str(param.dtype) for param in kernel.params[1:3])
    a, b = small(rng, (m, k), stored), small(rng, (k, n), stored)
    exact = a.astype(np.float64) @ b.astype(np.float64)
    a, b = (each.T.copy() if flip else each for each, flip in zip((a, b), flips, strict=True))
    c = small(rng, (m, n), sums)
    for clear, expected in [(False, exact + c), (True, exact)]:
        kernel(a, b, c, clear)
        assert_same(c, expected.astype(sums))
    return kernel


@pytest.mark.parametrize("flips", ORDERS)
@pytest.mark.parametrize("dtype", ["float16", "tfloat32", "int8"])
def test_mma_takes_each_type_in_each_order(rng, dtype, flips):
    kernel = check(rng, AMPERE, 32, 32, 64, dtype, flips)
    assert kernel.last_report.instructions["mma"] and not kernel.remarks
    assert not kernel.last_report.bank_conflicts


@pytest.mark.parametrize("width", [16, 48, 80, 96])
def test_no_width_has_bank_conflicts(rng, width):
    report = check(rng, AMPERE, 16, width, width, "bfloat16").last_report
    assert report.instructions["ldmatrix"] and not report.bank_conflicts


@pytest.mark.parametrize(
    "m, n, k, dtype, options",
    [
        (16, 104, 32, "float16", {"threads": 384}),
        (48, 24, 16, "float16", {"threads": 96, "sums": "float16"}),
        (19, 41, 27, "float16", {"flips": (True, False)}),
        (3, 8, 40, "uint8", {"threads": 32, "flips": (False, True)}),
        (64, 16, 32, "float16", {"fragments": "a", "flips": (True, False)}),
        (32, 16, 16, "tfloat32", {"fragments": "ab"}),
    ],
)
def test_mma_takes_any_shape_and_any_warps(rng, m, n, k, dtype, options):
    assert check(rng, AMPERE, m, n, k, dtype, **options).last_report.instructions["mma"]


@pytest.mark.parametrize("fast_math", [False, True])
def test_float32_is_tf32_only_under_fast_math(rng, fast_math):
    configs = {"tl.enable_fast_math": fast_math}
    kernel = tilery.compile(product(16, 16, 16, "float32"), target=AMPERE, pass_configs=configs)
    a, c = normal(rng, (16, 16)), np.zeros((16, 16), np.float32)
    kernel(a, np.eye(16, dtype=np.float32), c, True)
    np.testing.assert_allclose(c, a, rtol=2**-10)
    assert (c == a).all() != fast_math
    assert any("T.tfloat32" in remark for remark in kernel.remarks) != fast_math


@pytest.mark.parametrize(
    "m, n, k, dtype, options",
    [
        *[(64, 32, 32, "float16", {"flips": flips}) for flips in ORDERS[::3]],
        (128, 128, 16, "float16", {"flips": (True, False)}),
        (64, 8, 128, "float16", {"flips": (False, True)}),
        (64, 48, 96, "bfloat16", {"flips": (True, False)}),
        (128, 24, 16, "float16", {"threads": 256, "flips": (False, True)}),
        (64, 64, 32, "float16", {"threads": 256, "gemm": T.wgmma_gemm}),
        (128, 32, 32, "float16", {"fragments": "a"}),
        (64, 16, 40, "tfloat32", {"flips": (False, True)}),
        (64, 40, 64, "int8", {"flips": (False, True)}),
    ],
)
def test_wgmma_takes_what_it_can(rng, m, n, k, dtype, options):
    kernel = check(rng, HOPPER, m, n, k, dtype, **options)
    assert kernel.last_report.instructions["wgmma"] and not kernel.last_report.instructions["mma"]
    assert not kernel.last_report.bank_conflicts


@pytest.mark.parametrize("m, dtype, reason", [(32, "float16", "multiples of 64"), (64, "int8", "last axis")])
def test_the_rest_is_left_to_mma_with_a_remark(rng, m, dtype, reason):
    kernel = check(rng, HOPPER, m, 32, 32, dtype, gemm=T.wgmma_gemm)
    assert kernel.last_report.instructions["mma"]
    assert any(reason in remark for remark in kernel.remarks)


@pytest.mark.parametrize(
    "arch, dtype, opcode", [("sm_89", "float8_e4m3fn", "mma"), ("sm_90a", "float8_e5m2", "wgmma")]
)
def test_float8_takes_the_tensor_cores_that_have_it(rng, arch, dtype, opcode):
    kernel = check(rng, f"cuda-sim -arch={arch}", 64, 16, 32, dtype, (False, opcode == "wgmma"))
    assert kernel.last_report.instructions[opcode]


@pytest.mark.parametrize(
    "m, n, k, dtype, options",
    [
        (32, 32, 64, "float8_e4m3fn", {}),
        (19, 41, 45, "float8_e5m2", {"flips": (True, True)}),
        (128, 16, 64, "float8_e5m2", {"fragments": "a", "flips": (False, True)}),
    ],
)
def test_float8_is_widened_for_those_that_lack_it(rng, m, n, k, dtype, options):
    kernel = check(rng, AMPERE, m, n, k, dtype, **options)
    assert kernel.last_report.instructions["mma"] and not kernel.remarks


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_widening_keeps_every_value_in_every_byte(dtype):
    kernel = tilery.compile(product(256, 8, 32, dtype, (False, True)), target=AMPERE)
    values, rows = np.arange(256, dtype=np.uint8).view(dtype), np.arange(256)
    for turn in range(4):
        a, c = np.zeros((256, 32), dtype), np.zeros((256, 8), np.float32)
        a[rows, (rows + turn) % 32] = values
        kernel(a, np.ones((8, 32), dtype), c, True)
        assert_same(c[:, 0], values.astype(np.float32))


def test_a_wide_tile_takes_no_address_arithmetic_in_its_loop(rng):
    @T.prim_func
    def wide(A: T.Tensor((T.dynamic("n"), 16, 256), "float16"), C: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32):
            a, c = T.alloc_shared((16, 256), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(c)
            for k in T.Pipelined(A.shape[0], num_stages=2):
                T.copy(A[k, 0, 0], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    kernel = tilery.compile(wide, out_idx=[1], target=AMPERE)
    a = small(rng, (3, 16, 256), "float16")
    assert_same(kernel(a), np.einsum("sik,sjk->ij", *[a.astype(np.float32)] * 2))
    assert "tl_ldmatrix_4(" not in kernel.kernel_source and "tl_cp_async_at" in kernel.kernel_source


@pytest.mark.parametrize("arch, store", [("sm_80", "st"), ("sm_90a", "stmatrix")])
def test_fragments_move_by_matrices_and_without_conflicts(rng, arch, store):
    @T.prim_func
    def square(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=128):
            a, out = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            held, c = T.alloc_fragment((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(a, held)
            T.gemm(held, a, c, clear_accum=True)
            T.copy(c, out)
            T.copy(out, C)

    kernel = tilery.compile(square, out_idx=[1], target=f"cuda-sim -arch={arch}")
    a = small(rng, (64, 64), "float16")
    assert_same(kernel(a), (a.astype(np.float32) @ a).astype(np.float16))
    counts = kernel.last_report
    assert counts.instructions["ldmatrix"] and counts.instructions[store] and not counts.bank_conflicts


def test_later_architectures_take_mma():
    ptx = tilery.compile(product(64, 16, 16, "float16"), target="cuda -arch=sm_120a").get_ptx()
    assert "mma.sync" in ptx and "wgmma" not in ptx


@pytest.mark.parametrize("target", [AMPERE, HOPPER])
def test_a_swizzled_tile_is_right_in_slices_views_and_single_elements(rng, target):
    @T.prim_func
    def mixed(A: T.Tensor((2, 64, 96), "float16"), C: T.Tensor((64, 40), "float32"), stage: T.int32):
        with T.Kernel(1, threads=128):
            a = T.alloc_shared((2, 64, 96), "float16")
            c = T.alloc_fragment((64, 40), "float32")
            T.copy(A, a)
            pairs = T.view(a, (128 * 48,), "uint32")
            for i in T.Parallel(100):
                pairs[i * 61] = 0
            T.gemm(a[stage, :, 16:80], a[1, 8:48, 32:96], c, transpose_B=True, clear_accum=True)
            T.gemm(a[0, :, 3:19], a[1, 1:17, 5:45], c)
            for i, j in T.Parallel(64, 40):
                C[i, j] = c[i, j] + a[1, j, i]

    a, c = small(rng, (2, 64, 96), "float16"), np.zeros((64, 40), np.float32)
    kernel = tilery.compile(mixed, target=target)
    kernel(a, c, 1)
    a.reshape(-1).view(np.uint32)[: 100 * 61 : 61] = 0
    exact = a.astype(np.float32)
    expected = exact[1, :, 16:80] @ exact[1, 8:48, 32:].T + exact[0, :, 3:19] @ exact[1, 1:17, 5:45]
    assert_same(c, expected + exact[1, :40, :64].T)
    with pytest.raises(tilery.KernelError, match="out of range"):
        kernel(a, c, 2)


def test_a_transpose_through_shared_memory_is_swizzled_too(rng):
    @T.prim_func
    def transpose(A: T.Tensor((32, 32), "float32"), B: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((32, 32), "float32")
            lane = T.get_thread_binding()
            for i in T.serial(32):
                tile[i, lane] = A[i, lane]
            for i in T.serial(32):
                B[i, lane] = tile[lane, i]

    kernel, a = tilery.compile(transpose, out_idx=[1], target=AMPERE), normal(rng, (32, 32))
    assert_same(kernel(a), a.T)
    assert not kernel.last_report.bank_conflicts
