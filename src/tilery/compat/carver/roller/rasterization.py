"""`tilery.carver.roller.rasterization`."""

from tilery.compat.refusals import LIST_THE_CONFIGS, refused

__all__ = ["NoRasterization"]

NoRasterization = refused("carver.roller.rasterization.NoRasterization", LIST_THE_CONFIGS)
