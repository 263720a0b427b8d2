"""Kernels inside other frameworks."""

from tilery.interop.torch_op import as_torch_op

__all__ = ["as_torch_op"]
