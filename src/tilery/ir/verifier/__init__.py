"""Checks that a function obeys the rules of the grammar, at any stage of lowering."""

from tilery.ir.verifier.functions import verify

__all__ = ["verify"]
