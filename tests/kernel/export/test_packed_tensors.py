import numpy as np

import tilery
import tilery.language as T


def test_an_export_takes_packed_and_vector_tensors(tmp_path):
    n = T.dynamic("n")

    @T.prim_func
    def unpack(Q: T.Tensor(n, T.int4), S: T.Tensor(1, T.float8_e5m2), Y: T.Tensor(n, T.float32x2)):
        with T.Kernel(n) as i:
            Y[i] = T.float32x2(Q[i], Q[i] * S[0])

    kernel = tilery.load(tilery.compile(unpack, [2], target="cpu").export(tmp_path / "unpack"))
    y = kernel(np.uint8([0xF2]), np.float32([0.5]).astype(T.float8_e5m2.numpy))
    assert y.tolist() == [[2, 1], [-1, -0.5]]
