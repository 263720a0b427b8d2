"""`tilery.tvm.script`: the language, and the reader of its scripts."""

from tilery.language.script import from_source

from . import tirx

__all__ = ["from_source", "tirx"]
