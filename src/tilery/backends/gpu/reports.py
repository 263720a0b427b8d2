"""Faults and printed lines as records in a buffer, for GPUs that can neither trap nor print.

The buffer holds int32 words: a header, and then the records. Each place that reports is a `Site`,
which the name of a `Section` describes, so that the lowered function is all that the host needs to word it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from tilery import dtypes
from tilery.dtypes import int32
from tilery.errors import Span
from tilery.ir import (
    AddressOf,
    Allocate,
    Assert,
    Atomic,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Cast,
    Expr,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Print,
    Scope,
    Section,
    Select,
    Stmt,
    While,
    build,
)
from tilery.ir.effects import prints
from tilery.ir.intrinsics import has_effect
from tilery.ir.traversal import Tree, children, map_children, rewrite, walk

# The header: whether a thread faulted, the site of the first that did, and the words that records asked for.
FAULTED, FAULT_SITE, USED = range(3)
HEADER_WORDS = 4
_PRINTING_WORDS = 1 << 22
_MARK = "report "


class Site(NamedTuple):
    """A record of a print holds its site, its block (z, y, x), its thread, its `loops`, and its values."""

    kind: str  # "print", or that of a `KernelError`
    texts: tuple[str, ...]  # those of a print; a fault has one
    dtypes: tuple[str, ...] = ()
    path: tuple[int, ...] = ()  # where it stands in the kernel, and then in each loop around it
    is_shared_out: bool = False  # whether it is part of a `T.Parallel` loop
    span: Span | None = None

    @property
    def loops(self) -> int:
        return len(self.path) - 1

    @property
    def words(self) -> int:
        return 5 + self.loops + sum(1 + (dtypes.DType(dtype).bits == 64) for dtype in self.dtypes)


def sites_of(lowered: PrimFunc) -> dict[int, Site]:
    """By number. Where there are any, the last parameter of `lowered` is the buffer of reports."""
    sites = {}
    for node in walk(lowered):
        if isinstance(node, Section) and node.name.startswith(_MARK):
            number, kind, texts, types, path, is_shared_out = json.loads(node.name.removeprefix(_MARK))
            sites[number] = Site(kind, tuple(texts), tuple(types), tuple(path), is_shared_out, node.span)
    return sites


def record_reports(func: PrimFunc) -> PrimFunc:
    """Turn `Assert`, `check_index` and `Print` in per-thread code into writes to one more parameter.

    Before:  B[0] = S[check_index(p, 64)]
    After:   if not 0 <= p < 64: (if T.atomic_or(reports[0], 1) == 0: reports[1] = site)
             B[0] = S[p if 0 <= p < 64 else 0]

    A thread that faults goes on, so that it reaches every barrier. It prints no more, and leaves each
    `while` loop that no other thread depends on.
    """
    return _recorded(func, with_faults=True)


def record_prints(func: PrimFunc) -> PrimFunc:
    """Like `record_reports`, for a target that can trap: `Assert` and `check_index` stay."""
    return _recorded(func, with_faults=False)


def _recorded(func: PrimFunc, with_faults: bool) -> PrimFunc:
    *views, launch = func.body
    assert isinstance(launch, Launch)
    with_faults = with_faults and _can_fault(launch)
    if not (prints(launch) or with_faults):
        return func
    recorder = _Recorder(launch, with_faults)
    body = recorder.kernel()
    return replace(func, params=(*func.params, recorder.reports), body=(*views, replace(launch, body=body)))


def _can_fault(tree: Tree) -> bool:
    return any(isinstance(node, Assert) or _is_check(node) for node in walk(tree))


def _is_check(node: Node) -> bool:
    return isinstance(node, Call) and node.op == "check_index"


def _has_while(tree: Tree) -> bool:
    return any(isinstance(node, While) for node in walk(tree))


def _waits(tree: Tree) -> bool:
    return any(has_effect(node) and getattr(node, "op", "") != "move" for node in walk(tree))


def _in_range(index: Expr, size: Expr) -> Expr:
    return build.all_of((build.call("ge", index, 0), build.call("lt", index, size)))


def _clamped(node: Any) -> Any:
    def rule(part: Node) -> Node:
        if isinstance(part, Call) and _is_check(part):
            return build.select(_in_range(*part.args), part.args[0], build.const(0, part.dtype))
        return part

    return rewrite(node, rule)


def _checks(node: Node, reached: tuple[Expr, ...], name: str) -> Iterator[tuple[Expr, str]]:
    """When each `check_index` in `node` fails, and its message, in the order of evaluation."""
    match node:
        case Select(condition, if_true, if_false):
            yield from _checks(condition, reached, name)
            yield from _checks(if_true, (*reached, condition), name)
            yield from _checks(if_false, (*reached, build.call("not", condition)), name)
        case Call("and" | "or" as op, (a, b)):
            yield from _checks(a, reached, name)
            yield from _checks(b, (*reached, a if op == "and" else build.call("not", a)), name)
        case _:
            if isinstance(node, BufferLoad | AddressOf | BufferStore | Atomic):
                name = node.buffer.name
            for child in children(node):
                yield from _checks(child, reached, name)
            if isinstance(node, Call) and _is_check(node):
                index, size = node.args
                fails = build.all_of((*reached, build.call("not", _in_range(index, size))))
                extent = build.as_int(size)
                along = "" if extent is None else f", along an axis of size {extent}"
                yield _clamped(fails), f"an index is out of range for {name}{along}"


def _word(value: int) -> Expr:
    return build.const(value, int32)


def _narrowest(value: Expr) -> Expr:
    """An index that was narrowed prints the same without the int64 that a target may lack."""
    is_widened = isinstance(value, Cast) and (value.value.dtype, value.dtype) == (int32, dtypes.int64)
    return value.value if isinstance(value, Cast) and is_widened else value


def _words_of(value: Expr) -> list[Expr]:
    if value.dtype.is_float:
        value = Call("reinterpret", (value,), dtypes.DType(f"int{value.dtype.bits}"))
    halves = (value, build.call("shr", value, 32)) if value.dtype.bits == 64 else (value,)
    return [build.cast(half, int32) for half in halves]


def _linear_thread(launch: Launch) -> Expr:
    x, y, z = (build.cast(var, int32) for var in launch.thread_vars)
    if launch.threads[1:] == (1, 1):
        return x
    rows = build.call("add", build.call("mul", z, launch.threads[1]), y)
    return build.call("add", build.call("mul", rows, launch.threads[0]), x)


class _Place(NamedTuple):
    path: tuple[int, ...] = ()  # of the loops around
    counters: tuple[Buffer, ...] = ()  # their iterations so far
    section: int | None = None  # the position of the `Section` around


class _Recorder:
    def __init__(self, launch: Launch, with_faults: bool) -> None:
        self._launch = launch
        self._with_faults = with_faults
        self._sites = self._positions = 0
        size = _PRINTING_WORDS if prints(launch) else HEADER_WORDS
        self.reports = build.buffer("tl_reports", (_word(size),), int32, Scope.GLOBAL)
        minds_faults = with_faults and any(isinstance(node, Print | While) for node in walk(launch))
        self._sound = build.buffer("is_sound", (), dtypes.bool_, Scope.VAR) if minds_faults else None

    def kernel(self) -> Body:
        body = self._body(self._launch.body, _Place())
        if self._sound is None:
            return body
        # Shared memory stays at the top.
        start = next(at for at, node in enumerate(body) if not isinstance(node, Allocate))
        flag = Allocate(self._sound), BufferStore(self._sound, (), build.TRUE)
        return (*body[:start], *flag, *body[start:])

    def _body(self, body: Body, place: _Place) -> Body:
        return map_children(body, lambda node: self._statement(node, place))

    def _statement(self, node: Stmt, place: _Place) -> Any:
        self._positions += 1
        position = self._positions
        if not (
            prints(node) or (self._with_faults and _can_fault(node)) or (self._sound and _has_while(node))
        ):
            return node
        match node:
            case Section(_, body):
                return replace(node, body=self._body(body, place._replace(section=place.section or position)))
            case If(condition, then_body, else_body):
                arms = self._body(then_body, place), self._body(else_body, place)
                return (*self._faults(condition, node), If(self._clamped(condition), *arms, span=node.span))
            case For() | While():
                return self._loop(node, place, position)
        faults, node = self._faults(node, node), self._clamped(node)
        match node:
            case Assert(condition, message):
                return (*faults, self._fault(build.call("not", condition), "assertion", message, node.span))
            case Print():
                return (*faults, self._print(node, place, position))
        return (*faults, node)

    def _loop(self, node: For | While, place: _Place, position: int) -> Body:
        header = (node.start, node.stop) if isinstance(node, For) else (node.condition,)
        before: list[Stmt] = []
        first: list[Stmt] = []
        if prints(node) and place.section is None:
            counter = build.buffer("iterations", (), int32, Scope.VAR)
            before += Allocate(counter), BufferStore(counter, (), _word(0))
            first.append(BufferStore(counter, (), build.call("add", BufferLoad(counter, ()), 1)))
            place = place._replace(path=(*place.path, position), counters=(*place.counters, counter))
        faults = [fault for part in header for fault in self._faults(part, node)]
        body = (*first, *self._body(node.body, place))
        if isinstance(node, For):
            start, stop = map(self._clamped, header)
            return (*before, *faults, replace(node, start=start, stop=stop, body=body))
        condition = self._clamped(node.condition)
        if self._sound and not _waits(node):
            condition = build.call("and", BufferLoad(self._sound, ()), condition)
        if faults:
            condition, body = build.TRUE, (*faults, If(build.call("not", condition), (Break(),)), *body)
        return (*before, While(condition, body, span=node.span))

    def _clamped(self, node: Any) -> Any:
        return _clamped(node) if self._with_faults else node

    def _faults(self, tree: Node, owner: Stmt) -> list[Stmt]:
        found = dict.fromkeys(_checks(tree, (), "a tile")) if self._with_faults and _can_fault(tree) else ()
        return [self._fault(fails, "out_of_bounds", message, owner.span) for fails, message in found]

    def _new_site(self, site: Site) -> tuple[Expr, str]:
        self._sites += 1
        return _word(self._sites), _MARK + json.dumps([self._sites, *site[:-1]])

    def _fault(self, fails: Expr, kind: str, message: str, span: Span | None) -> Stmt:
        number, name = self._new_site(Site(kind, (message,)))
        earlier = build.var("earlier", int32)
        body: Body = (
            Atomic("bit_or", self.reports, (_word(FAULTED),), _word(1), earlier),
            If(build.call("eq", earlier, 0), (BufferStore(self.reports, (_word(FAULT_SITE),), number),)),
            *([BufferStore(self._sound, (), build.FALSE)] if self._sound else []),
        )
        return Section(name, (If(fails, body),), span=span)

    def _print(self, node: Print, place: _Place, position: int) -> Stmt:
        node = replace(node, values=tuple(map(_narrowest, node.values)))
        types = tuple(str(value.dtype) for value in node.values)
        path = (*place.path, place.section or position)
        site = Site("print", node.texts, types, path, place.section is not None)
        number, name = self._new_site(site)
        thread = _linear_thread(self._launch)
        block = [build.cast(var, int32) for var in self._launch.block_vars]
        words = [number, *[_word(0)] * (3 - len(block)), *reversed(block), thread]
        words += [BufferLoad(counter, ()) for counter in place.counters]
        words += [word for value in node.values for word in _words_of(value)]

        used = build.var("used", int32)
        fits = _in_range(used, _word(_PRINTING_WORDS - HEADER_WORDS - len(words) + 1))
        stores = [
            BufferStore(self.reports, (build.call("add", used, HEADER_WORDS + at),), word)
            for at, word in enumerate(words)
        ]
        body: Body = (
            Atomic("add", self.reports, (_word(USED),), _word(len(words)), used),
            If(fits, tuple(stores)),
        )
        if self._sound:
            body = (If(BufferLoad(self._sound, ()), body),)
        return Section(name, body, span=node.span)
