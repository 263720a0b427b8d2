"""`tilery.cuda`."""

from . import intrinsics

__all__ = ["intrinsics"]
