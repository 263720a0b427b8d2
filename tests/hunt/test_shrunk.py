"""Random programs that a target once got wrong or refused, shrunk. Each runs on the targets that failed."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same


def on(*targets):
    return pytest.mark.parametrize("target", targets, indirect=True)


@on("vulkan")
def test_small_indices_of_either_sign_need_no_int64(target):
    @tilery.jit
    def count(Y: T.Tensor((16, 16), T.int32)):
        with T.Kernel(1, threads=16):
            t = T.get_thread_binding()
            for k in T.serial(t, 0, -1):
                Y[t, T.abs(k - 8) // 2] += 1
            for k in T.serial(t, 0, -2):
                Y[t, (~k ^ 1) // -3 + T.truncdiv(-k, 2) % 4] += 16

    found, expected = np.zeros((2, 16, 16), np.int32)
    count(found)
    for t in range(16):
        for k in range(t, 0, -1):
            expected[t, abs(k - 8) // 2] += 1
        for k in range(t, 0, -2):
            expected[t, (~k ^ 1) // -3 + int(-k / 2) % 4] += 16
    assert_same(found, expected)
