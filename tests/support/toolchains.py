"""Tests that need something beyond Python and a C compiler skip without it, except in CI."""

import importlib
import importlib.util
import os

import pytest


def require(found: bool, what: str) -> None:
    """Skip the test unless `found`; fail it instead when TILERY_REQUIRE_TOOLCHAINS is set."""
    if found:
        return
    if os.environ.get("TILERY_REQUIRE_TOOLCHAINS"):
        pytest.fail(f"needs {what}, and TILERY_REQUIRE_TOOLCHAINS is set", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def require_module(name: str):
    """Import an optional package, such as "torch", under the rule of `require`."""
    require(importlib.util.find_spec(name) is not None, f"the package {name}")
    return importlib.import_module(name)
