"""Loops as vector code."""

from tilery.backends.cpu.vectorize.loops import vectorize

__all__ = ["vectorize"]
