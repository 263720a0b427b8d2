"""One call of a traced function: what its assignments and operators mean. See `rewriter` for the calls."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any, NoReturn

from tilery import dtypes, ir
from tilery.ir import build
from tilery.language import control, functions, loops
from tilery.language.allocation import alloc_var
from tilery.language.buffers import Array, Slice, Variable
from tilery.language.control import run_time_condition
from tilery.language.declarations import let
from tilery.language.diagnostics import Traced, here, mistake, unsupported
from tilery.language.launch import HardwareIndex, Launcher
from tilery.language.names import Names, Unreadable, is_same
from tilery.language.overloads import OVERLOADS, contains
from tilery.language.pointers import Pointer
from tilery.language.python_state import MISSING, Change, Place
from tilery.language.rewriter import Pattern
from tilery.language.scalars import Alias, Scalar, Symbol, as_number, expression, is_run_time
from tilery.language.tracer import Kind, Tracer

_Deferred = Callable[[], Any]
# Given a parameter's name, its present value and its annotation in the body, gives its new value.
Declarer = Callable[[str, Any, Any], Any]


class _Keys:
    def __getitem__(self, key: Any) -> Any:
        return key


class Activation:
    keys = _Keys()
    overload = staticmethod(lambda function: OVERLOADS.get(id(function), function))

    def __init__(self, tracer: Tracer, declare: Declarer | None = None) -> None:
        self._tracer = tracer
        self._names = Names(tracer)
        self._declare = declare
        self._depth = len(tracer.blocks)
        self._assignment_began = 0
        self._read_at: dict[Hashable, int] = {}

    # Names

    def read(self, name: str, value: Any) -> Any:
        if isinstance(value, Unreadable):
            value.refuse()
        change = self._tracer.changes.get(name)
        if change is not None and change.owner is value:
            self._check_current(name)
        self._names.note_read(name, value)
        return value.place.load() if isinstance(value, Variable) else value

    def outer(self, name: str, value: Any) -> Any:
        """`value` is that of a global or of an enclosing function's variable."""
        self._tracer.containers.introduce(name, value, is_from_outside=True)
        return value

    def whole(self, value: Any) -> Any:
        """`value` is used for more than taking an item or an attribute."""
        self._tracer.containers.read_all(value)
        return value

    def global_value(self, load: _Deferred) -> Any:
        try:
            return load()
        except NameError:
            return MISSING

    def name(self, name: str, value: Any) -> Any:
        """Give `value` a name, and do nothing else."""
        return self._names.set(name, value)

    def forget(self, name: str) -> None:
        self._names.bindings.pop(name, None)

    def is_stale(self, name: str) -> bool:
        return name in self._names.corrections

    def value_of(self, name: str) -> Any:
        return self._names.corrections.pop(name)

    def declare(self, name: str, value: Any, annotation: Any) -> Any:
        return self.name(name, self._declare(name, value, annotation)) if self._declare else value

    # Assignments

    def target(self, pattern: Pattern) -> Pattern:
        """An assignment begins; its right side is evaluated next."""
        self._assignment_began = self._tracer.tick()
        self._tracer.kept.clear()
        self.suggest(pattern)
        return pattern

    def suggest(self, pattern: Pattern) -> None:
        self._tracer.suggested_name = pattern if isinstance(pattern, str) else None

    def second(self, first: None, value: Any) -> Any:
        return value

    def assign(self, name: str, value: Any, *nonlocal_value: Any) -> Any:
        held = nonlocal_value[0] if nonlocal_value else self._names.get(name)
        if self._stores_into(held, value):
            return held
        if self._tracer.scopes:
            return self.name(name, self._thread_value(name, value, held))
        value = self.evaluated(name, value)
        if value is not held:
            self._names.warn_if_carried(name)
        self._tracer.changes.pop(name, None)
        if nonlocal_value:
            self._note_change(name, name, value, held, value)
        return self.name(name, value)

    def is_thread_level(self) -> bool:
        return self._tracer.scopes is not None

    def annotate(self, name: str, annotation: _Deferred, value: Any = None) -> Any:
        """`name: annotation = value`. Only a thread-level kernel looks at the annotation."""
        if not self._tracer.scopes:
            return self.assign(name, value)
        kind = annotation()
        if kind is let:
            is_number = as_number(value) is not None
            return self.name(name, value if is_number else self.evaluated(name, value))
        if isinstance(kind, str) or any(kind is each for each in (int, float, bool)):
            return self.name(name, self._mutable(name, kind, value))
        return self.assign(name, value)

    def _thread_value(self, name: str, value: Any, held: Any) -> Any:
        """What `name = value` gives in a thread-level kernel, if `name` is not a mutable scalar yet."""
        if self._names.would_shadow(name):
            if isinstance(held, Pointer):
                raise mistake(
                    f"the pointer {name} cannot be assigned again", "give this one a name of its own"
                )
            if self._names.is_from_outside(name) and (
                isinstance(held, Scalar) or as_number(held) is not None
            ):
                raise mistake(
                    f"{name} is immutable, so this loop or branch cannot assign it",
                    f"declare it after T.device_entry() with a plain `{name} = ...`, or use another name",
                )
        if any(value is each for each in self._tracer.kept) or self._is_new_variable(value):
            return value
        if isinstance(value, Pointer) or not (isinstance(value, Scalar) or as_number(value) is not None):
            return self.evaluated(name, value)
        return self._mutable(name, expression(value).dtype, value)

    def _mutable(self, name: str, dtype: object, value: Any) -> Variable:
        self._tracer.suggested_name = name
        variable = alloc_var(dtype, init=0 if value is None else value)
        self._tracer.suggested_name = None
        return variable

    def _is_new_variable(self, value: object) -> bool:
        return isinstance(value, Variable) and value.made_at > self._assignment_began

    def _stores_into(self, held: object, value: object) -> bool:
        self._tracer.suggested_name = None
        if not isinstance(held, Variable) or not self._tracer.is_live(held.place.buffer):
            return False
        if isinstance(value, Array | Slice) or self._is_new_variable(value):
            return False
        held.place.store(value)
        return True

    def evaluated(self, name: str, value: Any) -> Any:
        """`value`, computed here and now if it is a run-time scalar."""
        if not isinstance(value, Scalar) or isinstance(value, Alias) or self._is_new_variable(value):
            return value
        if not is_run_time(value):
            return value.constant if value.dtype == dtypes.int32 else value
        self._tracer.unnamed_results.clear()
        if isinstance(value, Pointer):
            is_named = isinstance(value.expr, ir.Var)
            return Pointer(value.expr if is_named else self._tracer.bind(name, value.expr), value.target)
        if isinstance(value, Symbol):
            return Scalar(value.expr)
        origin = value.origin if value.origin and value.origin.indices else None
        return Scalar(self._tracer.bind(name, value.expr), origin)

    def item(self, owner: Any, key: Any) -> Place:
        return Place(owner, key, is_attribute=False)

    def attribute(self, owner: Any, name: str) -> Place:
        return Place(owner, name, is_attribute=True)

    def store(self, place: Place, value: Any) -> None:
        if isinstance(place.owner, Array | Slice | Scalar) and not place.is_attribute:
            place.owner[place.key] = value
            return
        held = place.held()
        if self._stores_into(held, value):
            return
        value = self.evaluated(place.key if place.is_attribute else "item", value)
        self._tracer.containers.write(place, value)
        identity = place.identity()
        read_at, earlier = self._read_at.get(identity, 0), self._tracer.changes.get(identity)
        is_set_afresh = earlier is not None and earlier.body in self._tracer.blocks
        if not is_set_afresh and not is_same(held, value):
            self._names.warn_if_carried_in(place.owner, place.describe(), read_at)
        self._note_change(identity, place.describe(), place.owner, held, value)

    def fetch(self, place: Place) -> Any:
        if isinstance(place.owner, Traced):
            return place.get()
        identity = place.identity()
        self._check_current(identity)
        self._read_at[identity] = self._tracer.tick()
        return self._tracer.containers.read(place)

    def _note_change(self, key: Hashable, what: str, owner: Any, old: Any, new: Any) -> None:
        earlier = self._tracer.changes.pop(key, None)
        body = self._tracer.innermost(Kind.BRANCH, Kind.LOOP, Kind.PARALLEL)
        if body is not None and old is not MISSING and (earlier or not is_same(old, new)):
            construct = "branch" if body.kind is Kind.BRANCH else "loop"
            self._tracer.changes[key] = Change(what, construct, body, owner, here())

    def _check_current(self, key: Hashable) -> None:
        change = self._tracer.changes.get(key)
        if change is not None and change.body not in self._tracer.blocks:
            raise change.refusal()

    def combine(self, in_place_operator: str, old: Any, value: Any) -> Any:
        if isinstance(old, list) and in_place_operator == "iadd":
            self._tracer.containers.read(Place(old, "extend", is_attribute=True))
        else:
            self._tracer.containers.read_all(old)
        return getattr(operator, in_place_operator)(old, value)

    # Conditional expressions

    def _conditionally(self, deferred: _Deferred) -> Any:
        self._tracer.conditional_depth += 1
        try:
            return deferred()
        finally:
            self._tracer.conditional_depth -= 1

    def both(self, left: Any, right: _Deferred) -> Any:
        return functions.And(left, self._conditionally(right)) if is_run_time(left) else left and right()

    def either(self, left: Any, right: _Deferred) -> Any:
        return functions.Or(left, self._conditionally(right)) if is_run_time(left) else left or right()

    def negate(self, value: Any) -> Any:
        return functions.Not(value) if run_time_condition(value, by_lane=True) is not None else not value

    def is_in(self, value: Any, collection: Any) -> Any:
        return contains(collection, value)

    def is_identical(self, left: Any, right: Any) -> bool:
        if any(is_run_time(a) and isinstance(b, bool) for a, b in ((left, right), (right, left))):
            raise mistake(
                "`is` compares Python objects, so a run-time value is never True or False",
                "test the value itself, or compare it with ==",
            )
        return left is right

    def chain(self, left: Any, *links: tuple[Callable[[Any, Any], Any], _Deferred]) -> Any:
        (compare, deferred), *others = links
        right = deferred()
        result = compare(left, right)
        return self.both(result, lambda: self.chain(right, *others)) if others else result

    def choose(self, condition: Any, if_true: _Deferred, if_false: _Deferred) -> Any:
        if run_time_condition(condition, by_lane=True) is None:
            return if_true() if condition else if_false()
        return functions.if_then_else(condition, self._conditionally(if_true), self._conditionally(if_false))

    # Statements

    def branch(self, condition: Any) -> control.StaticBranch | control.RunTimeBranch:
        test = run_time_condition(condition)
        if test is None:
            return control.StaticBranch(bool(condition))
        return control.RunTimeBranch(self._tracer, self._names, test)

    def loop(self, iterable: Any, pattern: Pattern) -> control.ForLoop | control.UnrolledLoop:
        if isinstance(iterable, range):
            iterable = loops.serial(iterable.start, iterable.stop, iterable.step)
        if isinstance(iterable, loops.Loop):
            return control.ForLoop(self._tracer, self._names, iterable, pattern)
        if isinstance(iterable, HardwareIndex):
            iterable = [Scalar(iterable.expr)]
        return control.UnrolledLoop(self._tracer, iterable)

    def loop_while(self, condition: _Deferred) -> control.WhileLoop:
        return control.WhileLoop(self._tracer, self._names, condition)

    def refuse_assigning_condition(self) -> NoReturn:
        raise unsupported("`:=` in the condition of a while loop", "keep the value in a T.alloc_var")

    def enter(self, manager: Any, pattern: Pattern) -> Any:
        if isinstance(manager, loops.Loop):
            raise mistake(f"{manager.name} is a loop, not a block", f"write `for i in {manager.name}(...)`")
        return manager.binding(pattern) if isinstance(manager, Launcher) and pattern else manager

    def leave(self, value: Any) -> Any:
        if any(block.kind is not Kind.KERNEL for block in self._tracer.blocks[self._depth :]):
            raise mistake(
                "`return` cannot be inside a run-time loop or branch",
                "put the rest of the body under `else`, or store the result in a T.alloc_var and return that",
            )
        return value

    def check(self, condition: Any, text: str, message: _Deferred | None) -> None:
        if not is_run_time(condition):
            if self._tracer.checks_assertions and not condition:
                raise AssertionError(message() if message else text)
            return
        test = run_time_condition(condition) or build.TRUE
        self._tracer.emit(ir.Assert(test, str(message()) if message else text, span=here()))
