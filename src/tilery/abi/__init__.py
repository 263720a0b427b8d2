"""The data that passes between the compiler, the back ends and a running kernel."""

from tilery.abi.artifact import Artifact, CompileOptions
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
from tilery.abi.plan import Param, Plan

__all__ = [
    "Artifact",
    "Binding",
    "BufferInfo",
    "CompileOptions",
    "KernelDefinition",
    "KernelExpansion",
    "KernelOptions",
    "KernelSettings",
    "Param",
    "Plan",
    "ScalarBinding",
    "ScalarInfo",
    "integrate",
]
