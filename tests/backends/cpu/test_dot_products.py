import numpy as np

import tilery
import tilery.language as T
from tilery.targets.cpu import host_cpu


def test_products_of_halves_are_one_instruction_and_wrap_alike(rng):
    @T.prim_func
    def dots(A: T.Tensor((35,), "int32"), B: T.Tensor((35,), "int32"), C: T.Tensor((35,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(35):
                a, b = A[i], B[i]
                C[i] = a + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)

    halves = rng.integers(-(2**15), 2**15, (2, 35, 2), np.int16)
    halves[:, 0] = -(2**15)
    a, b = halves.view(np.int32)[..., 0]
    kernel = tilery.compile(dots, out_idx=[2], target="cpu")
    np.testing.assert_array_equal(kernel(a, b), (a + halves.prod(0, np.int64).sum(-1)).astype(np.int32))
    assert ("vpmaddwd" in kernel.kernel_source) == ("avx2" in host_cpu().features)
