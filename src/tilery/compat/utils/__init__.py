"""`tilery.utils`."""

from . import tensor

__all__ = ["tensor"]
