"""The names of one traced call, and which of them may still be read after a run-time loop or branch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from tilery.errors import Span
from tilery.language.buffers import Variable
from tilery.language.diagnostics import Traced, here, mistake
from tilery.language.python_state import is_same_constant
from tilery.language.scalars import Scalar, is_run_time
from tilery.language.tracer import Kind, Tracer


class Unreadable(Traced):
    """Stands in a Python variable that has no value here, and says why when it is used."""

    __slots__ = ("_hint", "_message")

    def __init__(self, message: str, hint: str) -> None:
        self._message, self._hint = message, hint

    def refuse(self, *others: object) -> NoReturn:
        raise mistake(self._message, self._hint)

    # A nested undecorated function reads the variable directly.
    describe = __bool__ = __index__ = __float__ = __getitem__ = __call__ = __neg__ = refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __eq__ = refuse
    __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __truediv__ = __rtruediv__ = __rfloordiv__ = refuse
    __hash__ = object.__hash__


@dataclass(eq=False)
class Binding:
    value: Any
    span: Span | None
    bound_at: int
    is_first: bool  # The name had no value before.
    read_at: int = 0


Bindings = dict[str, Binding]


def is_same(a: object, b: object) -> bool:
    if isinstance(a, Scalar) and isinstance(b, Scalar) and not is_run_time(a) and not is_run_time(b):
        return a.expr == b.expr
    return is_same_constant(a, b)


class Names:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.bindings: Bindings = {}
        # What Python's own variables must be set to before they are next read.
        self.corrections: dict[str, Any] = {}

    def get(self, name: str) -> Any:
        binding = self.bindings.get(name)
        return None if binding is None else binding.value

    def note_read(self, name: str, value: object) -> None:
        binding = self.bindings.get(name)
        if binding is not None and binding.value is value:
            binding.read_at = self._tracer.tick()

    def set(self, name: str, value: Any) -> Any:
        self.corrections.pop(name, None)
        self._tracer.containers.introduce(name, value)
        old = self.bindings.get(name)
        if old is None or not is_same(old.value, value):
            self.bindings[name] = Binding(value, here(), self._tracer.tick(), old is None)
        return self.bindings[name].value

    def would_shadow(self, name: str) -> bool:
        """Whether another line has bound `name`. A loop that is unrolled runs one line many times."""
        return name in self.bindings and self.bindings[name].span != here()

    def is_from_outside(self, name: str) -> bool:
        """Whether `name` was bound ahead of the innermost run-time loop or branch."""
        body = self._tracer.innermost(Kind.LOOP, Kind.BRANCH)
        return body is not None and self.bindings[name].bound_at < body.opened_at

    def warn_if_carried(self, name: str) -> None:
        """Call this before assigning: Python would carry the value to the next iteration, and we do not."""
        if old := self.bindings.get(name):
            self._warn_if_carried(name, old.bound_at, old.read_at)

    def warn_if_carried_in(self, owner: object, what: str, read_at: int) -> None:
        """The same for a part of `owner`, if a name shows that the object is older than the loop."""
        for binding in self.bindings.values():
            if binding.value is owner:
                self._warn_if_carried(what, binding.bound_at, read_at)

    def _warn_if_carried(self, what: str, bound_at: int, read_at: int) -> None:
        loop = self._tracer.innermost(Kind.LOOP, Kind.PARALLEL)
        if loop is not None and bound_at < loop.opened_at < read_at:
            self._tracer.warnings[here()] = (
                f"{what} is assigned in a run-time loop, but every iteration starts from its value before "
                "the loop; to carry it, make it a T.alloc_var"
            )

    def snapshot(self) -> Bindings:
        return dict(self.bindings)

    def restore(self, before: Bindings) -> Bindings:
        """Go back to how things were ahead of a branch, and give how its first arm left them."""
        after, self.bindings = self.bindings, dict(before)
        for name, binding in after.items():
            if name not in before:
                self.corrections[name] = Unreadable(
                    f"{name} is assigned only in the other arm of this run-time branch (at {binding.span})",
                    "assign it ahead of the branch",
                )
            elif before[name] is not binding:
                self.corrections[name] = before[name].value
        return after

    def merge(self, other: Bindings, construct: str) -> None:
        """Continue from two states, of which only the running kernel will know which holds."""
        for name in self.bindings.keys() | other.keys():
            ours, theirs = self.bindings.get(name), other.get(name)
            if ours is theirs:
                continue
            candidates = [binding for binding in (ours, theirs) if binding is not None]
            latest = max(candidates, key=lambda binding: binding.bound_at)
            is_settled = all(each.is_first and is_same(each.value, latest.value) for each in candidates)
            if not is_settled or (is_run_time(latest.value) and not isinstance(latest.value, Variable)):
                if not isinstance(latest.value, Unreadable):
                    latest = Binding(_expired(name, latest, construct), latest.span, latest.bound_at, False)
            self.bindings[name] = latest
            self.corrections[name] = latest.value


def _expired(name: str, binding: Binding, construct: str) -> Unreadable:
    return Unreadable(
        f"{name} is bound inside a run-time {construct} (at {binding.span}), and cannot be read after it",
        f"to carry a value out, declare `{name} = T.alloc_var(dtype, init=...)` ahead of the {construct}; "
        "otherwise give the inner value a name of its own",
    )
