"""Serial code with waits, as code that can stop at each and go on from there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tilery.arith.analyzer import reads_memory
from tilery.backends.cpu.fibers import state
from tilery.backends.cpu.fibers.state import Table, effect
from tilery.backends.gpu.groups import Group
from tilery.errors import CompileError
from tilery.ir import (
    Allocate,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    DeclBuffer,
    Evaluate,
    Expr,
    For,
    If,
    Parallel,
    PointerType,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.build import call
from tilery.ir.storage import in_shared_memory
from tilery.ir.traversal import Tree, defined_vars, free_vars, map_children, substitute, walk
from tilery.passes.tile_loops import serial_nest

_RUNNING, _STOPPED = build.index(0), build.index(-1)


def _waits(tree: Tree) -> bool:
    return any(isinstance(node, Call) and node.op in ("fiber_wait", "fiber_yield") for node in walk(tree))


class Resumable:
    """`seeking` is 0 while a fiber runs, -1 once it has stopped, and else the wait that it goes back to.

    Before:  for k in range(n): a; wait(c); b
    After:   if seeking == 0: saved = 0
             if seeking in (0, 1):
                 for k in range(saved, n):
                     if seeking == 0: saved = k; a
                     if seeking in (0, 1): seeking = 0 if c else -1; place = 1
                     if seeking == 0: b
                     if seeking != 0: break
    """

    def __init__(self, table: Table, moved: Buffer) -> None:
        self._table, self._moved = table, BufferStore(moved, (), build.TRUE)
        self._seeking = build.buffer("seeking", (), _RUNNING.dtype, Scope.VAR)
        self._sought = BufferLoad(self._seeking, ())
        self._is_running = call("eq", self._sought, 0)
        self._places = self._row = 0
        self._group = Group(0, 0)
        self.kept: list[Stmt] = [
            Allocate(self._seeking)
        ]  # the allocations that must come ahead of all fibers

    def fiber(self, body: Body, number: int, group: Group) -> Body:
        self._row, self._group = 1 + number, group
        end = self._table.store(self._row, state.PLACE, _STOPPED)
        return (
            BufferStore(self._seeking, (), self._table.load(self._row, state.PLACE)),
            If(self._is_running, (self._moved,)),
            *self._body(body),
            If(self._is_running, (end,)),
        )

    def _home(self, var: Var) -> Buffer:
        home = build.buffer(f"saved_{var.name}", (), var.dtype, Scope.SHARED)
        self.kept.append(Allocate(home))
        return home

    def _body(self, body: Body) -> Body:
        pieces = [tuple(run) for _, run in groupby(_with_stable_headers(body), lambda n: _waits(n) and id(n))]
        used_later, used = [], set[Var]()
        for piece in reversed(pieces):
            used_later.append(used)
            used = used | free_vars(piece).keys()
        done: list[Stmt] = []
        saved: dict[Var, Expr] = {}
        for piece, wanted in zip(pieces, reversed(used_later), strict=True):
            piece = substitute(piece, saved) if saved else piece
            if _waits(piece):
                done += [step for node in piece for step in self._waiting(node)]
            else:
                done += self._straight(piece, wanted, saved)
        return tuple(done)

    def _straight(self, piece: Body, wanted: set[Var], saved: dict[Var, Expr]) -> Body:
        """Statements that do not wait. What they define for later ones is added to `saved`."""
        wanted = wanted | {var for node in piece if isinstance(node, DeclBuffer) for var in free_vars(node)}
        lasting = {
            node.buffer.data: in_shared_memory(node.buffer.data)
            for node in piece
            if isinstance(node, Allocate) and node.buffer.data in wanted
        }
        saved |= lasting
        ahead: list[Stmt] = []
        guarded: list[Stmt] = []
        inner: set[Var] = set()
        for node in substitute(piece, lasting) if lasting else piece:
            is_pure = isinstance(node, DeclBuffer) or (
                isinstance(node, Bind) and not reads_memory(node.value)
            )
            if isinstance(node, Allocate) and node.buffer.data in lasting.values():
                self.kept.append(node)
            elif is_pure and inner.isdisjoint(free_vars(node)):
                ahead.append(node)
            else:
                guarded.append(node)
                inner.update(defined_vars(node))
                for var in wanted.intersection(defined_vars(node)):
                    value: Expr = var
                    saved[var] = BufferLoad(home := self._home(var), ())
                    if isinstance(var.type, PointerType):
                        value, saved[var] = _address(node), Call("reinterpret", (saved[var],), var.type)
                    guarded.append(BufferStore(home, (), value, span=node.span))
        if not guarded:
            return tuple(ahead)
        running = If(self._is_running, tuple(guarded), span=guarded[0].span)
        return (*ahead, running, *_views_again(guarded, inner, saved))

    def _waiting(self, node: Stmt) -> Body:
        first = self._places + 1
        before: Body = ()
        if isinstance(node, Evaluate):
            inner = self._wait(node)
        elif isinstance(node, If):
            inner = (
                If(node.condition, self._body(node.then_body), self._body(node.else_body), span=node.span),
            )
        else:
            assert isinstance(node, For | While), node
            body, leave = self._body(node.body), If(call("not", self._is_running), (Break(),))
            if isinstance(node, For):
                home = self._home(node.var)
                before = (If(self._is_running, (BufferStore(home, (), node.start),)),)
                node = replace(node, start=call("max", node.start, BufferLoad(home, ())))
                body = (BufferStore(home, (), node.var), *body)
            inner = (replace(node, body=(*body, leave)),)
        is_inside = build.all_of([call("ge", self._sought, first), call("le", self._sought, self._places)])
        is_inside = call("eq", self._sought, first) if first == self._places else is_inside
        return (*before, If(call("or", self._is_running, is_inside), inner, span=node.span))

    def _wait(self, node: Evaluate) -> Body:
        self._places += 1
        operand, reason = node.call.args
        go_on: Body = (BufferStore(self._seeking, (), _RUNNING),)
        stop = (
            effect("fiber_stop", self._places, reason, *self._group, span=node.span),
            self._table.store(self._row, state.PLACE, self._places),
            BufferStore(self._seeking, (), _STOPPED),
        )
        if node.call.op == "fiber_wait":
            return (If(operand, (*go_on, self._moved), stop, span=node.span),)
        # A loop that does more than wait is no deadlock, but it lets other blocks run all the same.
        is_busy = (self._table.store(0, state.MOVED, 1),) * bool(build.as_int(operand))
        return (If(self._is_running, stop, (*go_on, *is_busy), span=node.span),)


def _address(node: Stmt) -> Expr:
    """The number that a pointer is made of."""
    match node:
        case Bind(_, Call("reinterpret", (number,))) if not isinstance(number.ty, PointerType):
            return number
    raise CompileError(
        "on the CPU, this pointer cannot be kept across a wait",
        hint="take it again after the wait",
        span=node.span,
    )


def _views_again(body: Sequence[Stmt], inner: set[Var], saved: dict[Var, Expr]) -> Body:
    """The views of `body`, for what follows it. Their `inner` addresses and sizes get new names."""
    views = tuple(node for node in body if isinstance(node, DeclBuffer))
    names = {var: replace(var) for var in free_vars(views) if var in inner}
    binds = tuple(Bind(name, saved[var]) for var, name in names.items())
    saved |= names
    return (*binds, *substitute(views, names))


def _with_stable_headers(body: Body) -> Iterator[Stmt]:
    """A branch or a loop that waits is entered again, so its header must then give the same values."""
    for node in body:
        if isinstance(node, Evaluate) or not _waits(node):
            yield node
        elif isinstance(node, Parallel):
            yield from _with_stable_headers(serial_nest(node.vars, node.extents, node.body, node.span))
        elif isinstance(node, While):
            test = If(call("not", node.condition), (Break(),), span=node.span)
            yield While(build.TRUE, (test, *node.body), span=node.span)
        else:
            yield from _with_header_named(node)


def _with_header_named(node: Stmt) -> Body:
    binds: list[Stmt] = []

    def named(part: Any) -> Any:
        if not isinstance(part, Expr) or not reads_memory(part):
            return part
        binds.append(Bind(name := build.var("taken" if isinstance(node, If) else "bound", part.dtype), part))
        return name

    named_node = map_children(node, named)
    return (*binds, named_node)
