"""`tilery.carver`."""

from . import arch, template

__all__ = ["arch", "template"]
