"""`tilery.transform`."""

from tilery import PassConfigKey

__all__ = ["PassConfigKey"]
