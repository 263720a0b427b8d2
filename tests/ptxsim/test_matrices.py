"""The small forms of `ldmatrix` and `mma` agree with the large ones, which Triton calibrates."""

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
