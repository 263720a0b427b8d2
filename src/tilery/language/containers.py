"""Python lists, dicts, sets and objects whose contents change under run-time control flow.

Tracing changes them once, whether the loop or branch runs never or many times. Each that traced code meets
is copied, so that a change shows whoever makes it, and a read that the change would falsify is refused.
"""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from tilery.errors import Span
from tilery.language.diagnostics import Traced, here, mistake
from tilery.language.python_state import MISSING, Place, is_same_constant

_MUTABLE = (list, dict, set, deque)
_HOLDERS = (*_MUTABLE, tuple)
# These tell the caller nothing about what was there.
_BLIND_METHODS = frozenset({"append", "appendleft", "extend", "insert", "add", "discard", "update", "clear"})


@dataclass(eq=False)
class _Watch:
    """One container in one run-time loop or branch."""

    container: Any
    before: Any
    name: str
    met_at: Span | None
    construct: str
    is_read: bool = False
    read_at: Span | None = None

    def refusal(self, consequence: str, span: Span | None) -> Exception:
        return mistake(
            f"{self.name} is changed inside a run-time {self.construct} (at {self.met_at}), but only once, "
            f"while tracing, so {consequence}",
            "keep run-time state in a T.alloc_var or T.alloc_local, "
            "or loop over a Python list, such as list(range(n)), which is unrolled",
            span,
        )


class Containers:
    def __init__(self) -> None:
        # For each enclosing run-time loop or branch: its number, its kind, and what it has met, by id.
        self._open: list[tuple[int, str, dict[int, _Watch]]] = []
        self._opened = 0
        # By id: the object, which keeps that id its own, and how many had been opened when it was made.
        self._births: dict[int, tuple[object, int]] = {}
        self._names: dict[int, str] = {}
        self._changed: dict[int, list[_Watch]] = {}
        self._searched: dict[int, object] = {}  # by `read_all`, since a loop or branch last opened or closed

    def open(self, construct: str) -> None:
        self._opened += 1
        self._searched.clear()
        self._open.append((self._opened, construct, {}))

    def close(self) -> None:
        self._searched.clear()
        for key, watch in self._open.pop()[2].items():
            if _are_same(watch.before, watch.container):
                continue
            self._changed.setdefault(key, []).append(watch)
            growth = len(watch.container) - len(watch.before)
            # A new key of a dict is like a name that is first bound there.
            is_resized = growth < 0 if isinstance(watch.container, dict) else growth != 0
            if watch.construct == "loop" and watch.is_read and is_resized:
                raise watch.refusal("every iteration would read the same contents", watch.read_at)

    def introduce(self, name: str, value: object, *, is_from_outside: bool = False) -> None:
        """Call this when `value` gets a name, or is found in a scope around the traced function."""
        if isinstance(value, _HOLDERS) or _attributes(value) is not None:
            self._births.setdefault(id(value), (value, 0 if is_from_outside else self._opened))
            self._names.setdefault(id(value), name)

    def read_all(self, value: object) -> None:
        """Traced code takes `value` as a whole, and so may read or change anything in it."""
        if (self._open or self._changed) and isinstance(value, _HOLDERS):
            if self._searched.get(id(value)) is value:
                return
            self._searched[id(value)] = value
            for container, holder in _nested(value, value, set()):
                self._inherit(container, holder)
                if isinstance(container, _MUTABLE):
                    self._read(container, container, MISSING)
        elif self._open and (attributes := _attributes(value)) is not None:
            self._watch(attributes, value)

    def read(self, place: Place) -> Any:
        owner = place.owner
        if place.is_attribute and (attributes := _attributes(owner)) is not None:
            self._read(attributes, owner, place.key)
        elif isinstance(owner, _MUTABLE):
            if not place.is_attribute:
                self._read(owner, owner, place.key)
            elif place.key not in _BLIND_METHODS:
                self._read(owner, owner, MISSING)
            else:
                self._watch(owner, owner)
                if place.key == "clear":
                    self._changed.pop(id(owner), None)
        value = place.get()
        if isinstance(value, _HOLDERS) or _attributes(value) is not None:
            self._inherit(value, owner)
        return value

    def write(self, place: Place, value: object) -> None:
        container = _attributes(place.owner) if place.is_attribute else place.owner
        if isinstance(container, _MUTABLE):
            self._watch(container, place.owner)
            for watch in self._changed.get(id(container), ()):  # This happens whether or not that ran.
                if isinstance(container, dict) or (
                    type(place.key) is int and len(watch.before) == len(container)
                ):
                    watch.before[place.key] = value
        place.set(value)

    def _inherit(self, part: object, holder: object) -> None:
        if id(holder) in self._births:
            self._births.setdefault(id(part), (part, self._births[id(holder)][1]))
            self._names.setdefault(id(part), self._names[id(holder)])

    def _watch(self, container: Any, owner: object) -> list[_Watch]:
        """`owner` is the container, or the object whose attributes it holds."""
        _, birth = self._births.get(id(owner), (owner, self._opened))
        found = []
        for number, construct, watches in self._open:
            if number > birth:
                if id(container) not in watches:
                    name = f"the Python {type(owner).__name__} in {self._names[id(owner)]}"
                    before = dict(container) if isinstance(container, dict) else list(container)
                    watches[id(container)] = _Watch(container, before, name, here(), construct)
                found.append(watches[id(container)])
        return found

    def _read(self, container: Any, owner: object, key: object) -> None:
        """All of it, if `key` is `MISSING`."""
        for watch in self._changed.get(id(container), ()):
            if not _agree(watch.before, container, key):
                raise watch.refusal(f"it cannot be read outside that {watch.construct}", here())
        for watch in self._watch(container, owner):
            if not watch.is_read:
                watch.is_read, watch.read_at = True, here()


def _attributes(value: object) -> dict[str, Any] | None:
    """Those of a module or of an instance of a user's class."""
    if isinstance(value, (Traced, *_HOLDERS)) or callable(value):
        return None
    home = value.__name__ if isinstance(value, ModuleType) else str(type(value).__module__)
    found = None if home.partition(".")[0] == "tilery" else getattr(value, "__dict__", None)
    return found if isinstance(found, dict) else None


def _nested(value: Any, holder: object, seen: set[int]) -> Iterator[tuple[Any, object]]:
    seen.add(id(value))
    yield value, holder
    parts = value.values() if isinstance(value, dict) else value
    if any(issubclass(kind, _HOLDERS) for kind in set(map(type, parts))):  # A long table costs little.
        for part in parts:
            if isinstance(part, _HOLDERS) and id(part) not in seen:
                yield from _nested(part, value, seen)


def _held(container: Any, key: object) -> Any:
    return Place(container, key, is_attribute=False).held()


def _agree(before: Any, now: Any, key: object) -> bool:
    if key is MISSING or isinstance(key, slice):
        return _are_same(before, now)
    old = _held(before, key)
    if old is MISSING and isinstance(now, dict) and not hasattr(now, "__missing__"):
        return True  # Python would fail if the change had not happened, as it would for an unbound name.
    return is_same_constant(old, _held(now, key))


def _are_same(before: Any, now: Any) -> bool:
    if len(before) != len(now):
        return False
    if isinstance(now, dict) and not all(map(is_same_constant, before.values(), now.values())):
        return False
    return all(map(operator.is_, before, now)) or all(map(is_same_constant, before, now))
