"""`tilery.carver.arch`."""

from . import driver

__all__ = ["driver"]
