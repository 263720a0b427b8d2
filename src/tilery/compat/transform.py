"""`tilery.transform`."""

from tilery.kernel import PassConfigKey

__all__ = ["PassConfigKey"]
