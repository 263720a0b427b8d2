"""`tilery.tvm.target`."""

from tilery.targets import Target

__all__ = ["Target"]
