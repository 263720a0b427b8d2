"""`tilery.tileop.base`."""

from tilery.language import GemmWarpPolicy

__all__ = ["GemmWarpPolicy"]
