"""Rewrites the 4-bit dtypes into those that every back end has."""

from tilery.passes.nibbles.packing import pack_nibbles

__all__ = ["pack_nibbles"]
