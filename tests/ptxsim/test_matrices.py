"""The forms of matrix instructions that Triton does not calibrate agree with those that it does."""

import numpy as np
import pytest


@pytest.mark.parametrize("suffix", ["", ".trans"])
def test_fewer_matrices_are_the_first_of_four(cuda, suffix):
    body = """
        __shared__ int4 s[32];
        s[t] = x[t]; __syncwarp();
        int row = __cvta_generic_to_shared(s + t), *r = y + 7 * t;
        asm("ldmatrix.sync.aligned.m8n8.x4$.shared.b16 {%0, %1, %2, %3}, [%7];"
            "ldmatrix.sync.aligned.x2$.m8n8.shared.b16 {%4, %5}, [%7];"
            "ldmatrix.sync.aligned.m8n8.x1$.shared.b16 {%6}, [%7];"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]), "=r"(r[4]), "=r"(r[5]), "=r"(r[6])
            : "r"(row) : "memory");
    """
    x, y = np.arange(256, dtype=np.uint16), np.zeros((32, 7), np.int32)
    cuda("int4 *x, int *y", body.replace("$", suffix), x, y, block=32)
    np.testing.assert_array_equal(np.sort(y[:, :4].copy().view(np.uint16), axis=None), x)
    np.testing.assert_array_equal(y[:, 4:], y[:, [0, 1, 0]])


@pytest.mark.parametrize(
    "types, depth, dtype",
    [("f32.f16.f16.f32", 8, "float16"), ("f32.tf32.tf32.f32", 4, "float32"), ("s32.s8.s8.s32", 16, "int8")],
)
def test_two_shallow_products_are_one_deep_product(cuda, types, depth, dtype):
    def mma(k, total, a, b):
        return f'"mma.sync.aligned.m16n8k{k}.row.col.{types} {{{total}}}, {{{a}}}, {{{b}}}, {{{total}}};"'

    deep, shallow = "%0, %1, %2, %3", "%4, %5, %6, %7"
    text = mma(2 * depth, deep, "%8, %9, %10, %11", "%12, %13")
    text += mma(depth, shallow, "%8, %9", "%12") + mma(depth, shallow, "%10, %11", "%13")
    results = ", ".join(f'"+r"(y[8 * t + {i}])' for i in range(8))
    inputs = ", ".join(f'"r"(x[6 * t + {i}])' for i in range(6))
    x, y = np.random.default_rng(0).integers(1, 9, 768).astype(dtype), np.zeros((32, 8), np.int32)
    cuda("int *x, int *y", f"asm({text} : {results} : {inputs});", x, y, block=32)
    assert y.all()
    np.testing.assert_array_equal(y[:, 4:], y[:, :4])


@pytest.mark.parametrize("suffix", ["", ".trans"])
def test_stmatrix_undoes_ldmatrix(cuda, suffix):
    body = """
        __shared__ int4 s[32], d[32];
        s[t] = d[t] = x[t]; __syncwarp();
        asm("{ .reg .b32 r<2>; ldmatrix.sync.aligned.m8n8.x2$.b16 {r0, r1}, [%0];"
            "stmatrix.sync.aligned.m8n8.x2$.b16 [%1], {r0, r1}; }" :: "l"(s + t), "l"(d + 31 - t) : "memory");
        __syncwarp(); x[t] = d[t];
    """
    x = np.arange(256, dtype=np.uint16).reshape(32, 8)
    expected = np.vstack([x[:16], x[15::-1]])
    cuda("int4 *x", body.replace("$", suffix), x, block=32, arch="sm_90")
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize("transposed", [0, 1])
def test_wgmma_reads_unswizzled_blocks_of_8_by_8_and_negates(cuda, transposed):
    body = f"""
        __shared__ int4 s[128];
        s[t] = x[t];
        asm volatile("fence.proxy.async; bar.sync 0; wgmma.fence.sync.aligned;" ::: "memory");
        size_t a = __cvta_generic_to_shared(s) >> 4 | 8 << 16 | 16ull << 32;
        float *d = y + 8 * t;
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{%0, %1, %2, %3, %4, %5, %6, %7}},"
            "%8, %8, 0, -1, 1, {transposed}, {transposed};"
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
            : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3]), "=f"(d[4]), "=f"(d[5]), "=f"(d[6]), "=f"(d[7])
            : "l"(a) : "memory");
    """
    a, y = np.random.default_rng(0).integers(-4, 5, (64, 16)), np.zeros((4, 8, 4, 2, 2, 2), np.float32)
    blocks = a.reshape(8, 8, 2, 8).transpose((0, 2, 3, 1) if transposed else (0, 2, 1, 3))
    cuda("int4 *x, float *y", body, np.ascontiguousarray(blocks, np.float16), y, block=128, arch="sm_90a")
    np.testing.assert_array_equal(y.transpose(0, 4, 1, 3, 2, 5).reshape(64, 16), -a @ a[:16].T)
