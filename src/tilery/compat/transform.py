"""`tilery.transform`."""

from typing import TypeVar

from tilery.kernel import PassConfigKey

__all__ = ["PassConfigKey", "simplify_prim_func"]

_Factory = TypeVar("_Factory")


def simplify_prim_func(func: _Factory) -> _Factory:
    """A hint, since every program is simplified as it is compiled."""
    return func
