"""Fragments, `Parallel` loops and tile operations, lowered to the code of one thread."""

from tilery.backends.gpu.tiles.lowering import lower_tiles

__all__ = ["lower_tiles"]
