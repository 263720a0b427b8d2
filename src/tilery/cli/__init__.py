"""The `tilery` command."""

from tilery.cli.app import main

__all__ = ["main"]
