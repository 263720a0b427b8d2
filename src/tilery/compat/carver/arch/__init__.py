"""`tilery.carver.arch`."""

from tilery.compat.refusals import LIST_THE_CONFIGS, refused

from . import driver

__all__ = ["CDNA", "CUDA", "driver"]

CUDA = refused("carver.arch.CUDA", LIST_THE_CONFIGS)
CDNA = refused("carver.arch.CDNA", LIST_THE_CONFIGS)
