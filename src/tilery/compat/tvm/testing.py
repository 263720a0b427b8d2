"""`tilery.tvm.testing`: `main`, the skips, and a comparison."""

import numpy as np
from numpy.typing import ArrayLike

from tilery.compat.testing import main, requires_cuda, requires_cuda_compute_version, requires_package

__all__ = ["assert_allclose", "main", "requires_cuda", "requires_cuda_compute_version", "requires_package"]


def assert_allclose(actual: ArrayLike, desired: ArrayLike, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    """NumPy's, except that the shapes must be equal too."""
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol=rtol, atol=atol)
