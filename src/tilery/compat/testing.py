"""`tilery.testing`: seeds, comparisons and skips for the user's tests."""

from __future__ import annotations

import importlib.util
import random
import sys
import unittest
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilery.profiler import torch_assert_close

__all__ = [
    "main",
    "requires_cuda",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq",
    "requires_cuda_compute_version_ge",
    "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le",
    "requires_cuda_compute_version_lt",
    "requires_package",
    "set_random_seed",
    "torch_assert_close",
]

_Test = TypeVar("_Test", bound=Callable[..., Any])


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy, the profiler's inputs and, if it has been imported, PyTorch."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def main() -> NoReturn:
    """Run pytest on the calling file, and exit with its status."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


# pytest honours unittest's skips, so these need no pytest to import or to decorate.
def requires_cuda(test: _Test) -> _Test:
    return unittest.skip("needs CUDA, on which Tilery cannot run kernels")(test)


def requires_cuda_compute_version(
    major_version: int, minor_version: int = 0, mode: str = "ge"
) -> Callable[[_Test], _Test]:
    return requires_cuda


requires_cuda_compute_version_eq = requires_cuda_compute_version
requires_cuda_compute_version_ge = requires_cuda_compute_version
requires_cuda_compute_version_gt = requires_cuda_compute_version
requires_cuda_compute_version_le = requires_cuda_compute_version
requires_cuda_compute_version_lt = requires_cuda_compute_version


def requires_package(*names: str) -> Callable[[_Test], _Test]:
    missing = [name for name in names if not _is_installed(name)]
    return unittest.skipIf(missing, f"needs the package {', '.join(missing)}")


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:  # the parent of a dotted name is missing
        return False
