"""Clusters and mbarriers as NVIDIA's own headers use them give NumPy's answers."""

from pathlib import Path

import numpy as np
import pytest

from support.toolchains import require, require_module
from tilery import ptxsim
from tilery.drivers.nvrtc import compile_to_ptx, header_options

X = np.random.default_rng(0).integers(0, 1000, (8, 64), np.int32)
ROTATED = np.roll(X.reshape(2, 4, 64), 1, axis=1).reshape(8, 64)
EXPECTED = {
    "rotate_by_stores": ROTATED,
    "rotate_by_bulk_copy": ROTATED,
    "rotate_by_async_stores": ROTATED,
    "multicast": np.tile(X[0], (8, 1)),
    "multicast_box": np.tile(X[:2, :32].ravel(), (8, 1)),
    "add_rows": np.pad(X.sum(axis=0, keepdims=True), [(0, 7), (0, 0)]),
    "reverse_twice": 2 * X[:, ::-1],
}


@pytest.fixture(scope="module")
def ptx():
    require_module("cuda")
    require(any(Path(option[2:], "cuda/ptx").exists() for option in header_options()), "CUDA's C++ headers")
    file = Path(__file__).with_name("header_kernels.cu")
    return compile_to_ptx(file.read_text(), str(file), "sm_90a", header_options())


@pytest.mark.parametrize("kernel", EXPECTED)
def test_a_kernel_of_two_clusters(ptx, kernel):
    y, maps = np.zeros_like(X), [ptxsim.TensorMap(X, (2, 32))] * kernel.endswith("box")
    ptxsim.run(ptx, kernel, (4, 2), 64, [X, y, *maps])
    np.testing.assert_array_equal(y, EXPECTED[kernel])
