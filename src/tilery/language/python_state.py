"""Items, attributes and `nonlocal` names that are assigned under run-time control flow.

Tracing changes them once, whether the loop or branch runs never or many times. So, as with a plain name,
reading one afterwards is refused.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from tilery.errors import Span
from tilery.language.diagnostics import here, mistake

MISSING: Any = object()


class Place(NamedTuple):
    """An item or an attribute of `owner`."""

    owner: Any
    key: Any
    is_attribute: bool

    def get(self) -> Any:
        return getattr(self.owner, self.key) if self.is_attribute else self.owner[self.key]

    def set(self, value: Any) -> None:
        if self.is_attribute:
            setattr(self.owner, self.key, value)
        else:
            self.owner[self.key] = value

    def held(self) -> Any:
        """What is there, or `MISSING`."""
        if isinstance(self.owner, dict) and not self.is_attribute:
            return self.owner.get(self.key, MISSING)
        try:
            return self.get()
        except (AttributeError, LookupError, TypeError):
            return MISSING

    def identity(self) -> Hashable:
        key = self.key
        if isinstance(self.owner, list) and isinstance(key, int) and key < 0:
            key += len(self.owner)
        return id(self.owner), self.is_attribute, key if isinstance(key, str) else repr(key)

    def describe(self) -> str:
        part = f"the attribute {self.key}" if self.is_attribute else f"the item {self.key!r}"
        return f"{part} of a Python {type(self.owner).__name__}"


class Change(NamedTuple):
    """An assignment that replaced a value inside a run-time loop or branch."""

    what: str
    construct: str
    body: object  # of that loop, or the arm of that branch
    owner: Any  # kept alive, since its id is in the key
    span: Span | None

    def refusal(self) -> Exception:
        return mistake(
            f"{self.what} is assigned inside a run-time {self.construct} (at {self.span}), "
            "and cannot be read outside it",
            f"to carry a value out, put a T.alloc_var there ahead of the {self.construct}",
            here(),
        )


def is_same_constant(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and repr(a) == repr(b))
