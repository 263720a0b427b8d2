import ml_dtypes
import numpy as np
import pytest

from tilery.profiler import torch_assert_close


def test_a_share_of_the_elements_may_differ():
    a, b = np.zeros((10, 100)), np.zeros((10, 100))
    a[3, 7] = 1
    torch_assert_close(a, b)
    a[5, 0] = np.nan
    with pytest.raises(AssertionError, match=r"2 of 1000 .* at \(3, 7\)"):
        torch_assert_close(a, b)


def test_shapes_and_dtypes_must_agree():
    with pytest.raises(AssertionError, match="shape"):
        torch_assert_close(np.ones(3), np.ones((1, 3)))
    with pytest.raises(AssertionError, match="dtype"):
        torch_assert_close(np.ones(3), np.ones(3, np.float32))


def test_libraries_may_be_mixed(torch):
    tensor = torch.tensor([[1.5, float("nan")], [3, 4]], dtype=torch.bfloat16, requires_grad=True).T
    array = np.array([[1.5, 3], [np.nan, 4]], ml_dtypes.bfloat16)
    torch_assert_close(tensor, array, rtol=0, atol=0)
    with pytest.raises(AssertionError):
        torch_assert_close(tensor, array, equal_nan=False)
