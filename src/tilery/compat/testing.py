"""`tilery.testing`: seeds, comparisons and skips for the user's tests."""

from __future__ import annotations

import importlib.util
import operator
import random
import sys
import unittest
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np

from tilery.drivers.devices import attached
from tilery.profiler import torch_assert_close
from tilery.targets import Target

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
    """Run only if the default target is an attached CUDA device, or the simulator."""
    return unittest.skipIf(_compute_version() is None, "needs a CUDA device, or the cuda-sim target")(test)


def _compute_version() -> tuple[int, int] | None:
    target = Target()
    if target.kind != "cuda-sim" and not (target.kind == "cuda" and attached("cuda")):
        return None
    return divmod(int((target.arch or "sm_80")[3:].rstrip("af")), 10)


def requires_cuda_compute_version(
    major_version: int, minor_version: int = 0, mode: str = "ge"
) -> Callable[[_Test], _Test]:
    found, wanted = _compute_version(), (major_version, minor_version)
    fits = found is not None and getattr(operator, mode)(found, wanted)
    return unittest.skipUnless(fits, f"needs a CUDA compute version {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")


def requires_package(*names: str) -> Callable[[_Test], _Test]:
    missing = [name for name in names if not _is_installed(name)]
    return unittest.skipIf(missing, f"needs the package {', '.join(missing)}")


def _is_installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ImportError:  # the parent of a dotted name is missing
        return False
