"""The data that passes between the compiler, the back ends and a running kernel."""

# The names that are not in `__all__` are for the rest of Tilery only.
from tilery.abi.artifact import Artifact as Artifact
from tilery.abi.artifact import CompileOptions as CompileOptions
from tilery.abi.definition import (
    Binding,
    BufferInfo,
    KernelDefinition,
    KernelExpansion,
    KernelOptions,
    KernelSettings,
    ScalarBinding,
    ScalarInfo,
    integrate,
)
from tilery.abi.plan import Param
from tilery.abi.plan import Plan as Plan

__all__ = [
    "Binding",
    "BufferInfo",
    "KernelDefinition",
    "KernelExpansion",
    "KernelOptions",
    "KernelSettings",
    "Param",
    "ScalarBinding",
    "ScalarInfo",
    "integrate",
]
