"""Fragments, `Parallel` loops and tile operations, lowered to the code of one thread."""

from tilery.backends.gpu.tiles.lowering import collect_placements, lower_tiles

__all__ = ["collect_placements", "lower_tiles"]
