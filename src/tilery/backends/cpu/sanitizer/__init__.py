"""Runs a kernel in a program of its own, under AddressSanitizer."""

from tilery.backends.cpu.sanitizer.running import run_sanitized

__all__ = ["run_sanitized"]
