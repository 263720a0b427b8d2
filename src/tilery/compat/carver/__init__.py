"""`tilery.carver`."""

from . import arch

__all__ = ["arch"]
