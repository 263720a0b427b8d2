"""Collects the statements of the function that this thread is tracing.

A load belongs to the place where the user wrote it, but reaches the IR only as part of a later
statement. So each value remembers its `Moment`, and one that a store has overtaken is bound back there.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from tilery import dtypes, ir
from tilery.errors import CompileError, Span
from tilery.ir import Body, Buffer, Expr, Scope, Stmt, Var
from tilery.ir.effects import own_accesses
from tilery.ir.externs import EXTERN
from tilery.ir.intrinsics import INDEX_ARITHMETIC
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import defined_vars, walk
from tilery.language.containers import Containers
from tilery.language.diagnostics import here, mistake
from tilery.language.growth import Growth
from tilery.language.index_facts import IndexFacts
from tilery.language.python_state import Change

if TYPE_CHECKING:
    from tilery.language.random import Stream
    from tilery.language.thread_level.scopes import Scopes

MAX_NESTING = 64  # of run-time loops and branches
MAX_STATEMENTS = 20_000


class NotTracingError(CompileError):
    """Something that builds a kernel was called from plain Python."""


class Kind(Enum):
    FUNCTION = auto()
    KERNEL = auto()
    BRANCH = auto()
    LOOP = auto()
    PARALLEL = auto()


_CONSTRUCTS = {Kind.BRANCH: "branch", Kind.LOOP: "loop", Kind.PARALLEL: "loop"}


@dataclass(eq=False)
class Block:
    """The body of a statement, while it is being filled."""

    kind: Kind
    opened_at: int
    span: Span | None
    counters: tuple[Var, ...] = ()
    statements: list[Stmt] = field(default_factory=list)
    inserted: dict[int, list[Stmt]] = field(default_factory=dict)  # ahead of the statement at that position
    defined: list[Var | Buffer] = field(default_factory=list)

    def body(self) -> Body:
        body: list[Stmt] = []
        for position, statement in enumerate(self.statements):
            body += (*self.inserted.get(position, ()), statement)
        return (*body, *self.inserted.get(len(self.statements), ()))


class Moment(NamedTuple):
    block: Block
    position: int
    time: int


active: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def current(what: str) -> Tracer:
    """The tracer that `what` needs."""
    tracer = active.get()
    if tracer is None:
        raise NotTracingError(
            f"{what} is used outside a kernel",
            hint="use it in the body of a @T.prim_func or @tilery.jit function, or in a macro that one calls",
            span=here(),
        )
    return tracer


# The sizes that `T.dynamic` made. Having one per name lets any function use them.
dynamic_sizes: dict[tuple[str, str], Var] = {}


def is_dynamic_size(var: Var) -> bool:
    return dynamic_sizes.get((var.name, var.dtype)) is var


class Tracer:
    def __init__(self, span: Span | None) -> None:
        self._clock = itertools.count(1)
        self.blocks = [Block(Kind.FUNCTION, 0, span)]
        self.facts = IndexFacts(self._version)
        self.definitions: dict[Var, Expr] = {}
        self.sizes_used: dict[Var, Span | None] = {}
        # Given only if the trace succeeds, since an error says the same better.
        self.warnings: dict[Span | None, str] = {}
        # By the identity of a `Place`, or by a nonlocal name.
        self.changes: dict[Hashable, Change] = {}
        self.containers = Containers()
        self.outputs: list[Buffer] = []
        self.pass_configs: dict[str, object] = {}
        self.compile_flags: list[str] = []
        self.random_streams: list[Stream] = []
        # The enclosing T.Kernel, without its body.
        self.launch: ir.Launch | None = None
        self.launched_at = self.now()
        # What it must begin with.
        self.prologue: Body = ()
        # After T.device_entry(): its declarations, the pointers that buffers are declared over, and the
        # values of the present assignment that must not become mutable.
        self.scopes: Scopes | None = None
        self.pointer_views: set[Var] = set()
        self.kept: list[object] = []
        # The enclosing loops, with None for one that is unrolled while tracing.
        self.loops: list[Block | None] = []
        # The target of the assignment whose right side is being evaluated.
        self.suggested_name: str | None = None
        self.conditional_depth = 0
        # These two serve the first run of an eager function, in which constants are placeholders.
        self.checks_assertions = True
        self.on_kernel: Callable[[], None] = lambda: None
        # Gives the value of a T.const by its name, in an eager function.
        self.constant: Callable[[str], int] | None = None
        # The operator of each T.alloc_reducer, and the T.comm_reducer that T.attr has named.
        self.reducers: dict[Buffer, str] = {}
        self.thread_reducer: object = None
        # What atomics have returned, until the user gives it a name.
        self.unnamed_results: set[Var] = set()
        self.growth = Growth()
        self._atomic_results: set[Var] = set()
        self._live: set[Var | Buffer] = set()
        self._written_at: dict[Var | None, int] = {}
        self._all_written_at = 0
        self._statement_count = 0

    @property
    def block(self) -> Block:
        return self.blocks[-1]

    def tick(self) -> int:
        return next(self._clock)

    def innermost(self, *kinds: Kind) -> Block | None:
        return next((block for block in reversed(self.blocks) if block.kind in kinds), None)

    # Blocks

    def open(self, kind: Kind, variables: Iterable[Var] = ()) -> Block:
        self.check_unconditional()
        if len(self.blocks) > MAX_NESTING + 1:  # The function and its kernel do not count.
            raise mistake(
                f"run-time loops and branches nest more than {MAX_NESTING} deep here",
                "join conditions with `and`, or look a value up in a buffer in place of a chain of `elif`",
            )
        self.blocks.append(Block(kind, self.tick(), here(), tuple(variables)))
        if kind in _CONSTRUCTS:
            self.containers.open(_CONSTRUCTS[kind])
        for var in self.block.counters:
            self.define(var)
        return self.block

    def close(self, block: Block) -> Body:
        if self.block is not block:
            raise mistake(
                "an exception left this run-time loop or branch, and was caught outside it",
                "catch compile-time exceptions inside the loop or branch that raises them",
                self.block.span,
            )
        self.blocks.pop()
        if block.kind in _CONSTRUCTS:
            self.containers.close()
        self._live.difference_update(block.defined)
        return block.body()

    # Names

    def define(self, name: Var | Buffer, block: Block | None = None) -> None:
        (block or self.block).defined.append(name)
        self._live.add(name)

    def is_live(self, name: Var | Buffer) -> bool:
        return name in self._live

    def check_live(self, *trees: ir.Node) -> None:
        for node in walk(trees):
            if isinstance(node, Var | Buffer) and node not in self._live:
                if isinstance(node, Var) and is_dynamic_size(node):
                    self.sizes_used.setdefault(node, here())
                    continue
                place = f" (at {node.span})" if node.span else ""
                raise mistake(
                    f"{node.name} is used outside the kernel, loop or branch that defines it{place}",
                    "allocate it ahead of that loop or branch"
                    if isinstance(node, Buffer)
                    else "to carry a value out of a loop or branch, store it in a T.alloc_var",
                )

    # Statements

    def check_unconditional(self, what: str = "a statement") -> None:
        if self.conditional_depth:
            raise mistake(
                f"{what} cannot be part of a run-time conditional or boolean expression",
                "use an `if` statement, or bind the result to a name on an earlier line",
            )

    def emit(self, statement: Stmt) -> None:
        """Add a statement that has no body."""
        self.check_unconditional()
        self._admit(statement, self.block)
        self.block.statements.append(statement)
        if _may_wait(statement):  # After a wait, what others wrote is there.
            self._all_written_at = self.tick()
        for access in own_accesses(statement):
            if access.writes:
                self._written_at[_memory(access.buffer)] = self.tick()
                if self.pointer_views and access.buffer.scope is not Scope.VAR:
                    self._all_written_at = self.tick()

    def emit_compound(self, statement: Stmt) -> None:
        """Add a statement whose header went through `check_live`, and whose bodies were blocks."""
        self.block.statements.append(statement)

    def insert(self, statement: Stmt, block: Block, position: int) -> None:
        self._admit(statement, block)
        block.inserted.setdefault(position, []).append(statement)

    def _admit(self, statement: Stmt, block: Block) -> None:
        self._statement_count += 1
        if self._statement_count > MAX_STATEMENTS:
            raise mistake(
                f"this function has more than {MAX_STATEMENTS} statements",
                "a loop over Python objects is written out once for each: loop over T.serial(n) instead",
            )
        for var in defined_vars(statement):
            self.define(var, block)
        if isinstance(statement, ir.Atomic) and statement.previous:
            self._atomic_results.add(statement.previous)
        if isinstance(statement, ir.Allocate | ir.DeclBuffer):
            self.check_live(statement.buffer.data, *statement.buffer.shape)
            self.define(statement.buffer, block)
        self.check_live(statement)

    def bind(self, name: str, value: Expr) -> Var:
        span = here()
        var = Var(name, value.ty, span=span)
        self.emit(ir.Bind(var, value, span=span))
        self.definitions[var] = value
        self.facts.bind(var, value)
        return var

    def manageable(self, value: Expr) -> Expr:
        """`value`, or a name for it if it is too large, as `sum` over many terms can be."""
        can_bind = not self.conditional_depth and self.launch is not None
        return self.bind("partial", value) if can_bind and self.growth.needs_name(value) else value

    # Loads

    def now(self) -> Moment:
        return Moment(self.block, len(self.block.statements), self.tick())

    def _version(self, buffer: Buffer) -> int:
        # A store that comes later in a loop precedes the loads of the next iteration.
        repeated = self.innermost(Kind.LOOP, Kind.PARALLEL, Kind.KERNEL)
        by_others = 0 if buffer.scope is Scope.VAR else self._all_written_at
        return max(self._written_at.get(_memory(buffer), 0), by_others, repeated.opened_at if repeated else 0)

    def as_of(self, moment: Moment, value: Expr) -> Expr:
        """An expression for what `value` was at `moment`."""
        if moment.block is self.block and moment.position == len(self.block.statements):
            return value
        loads = [node for node in walk(value) if isinstance(node, ir.BufferLoad)]
        if loads and moment.block not in self.blocks:
            raise mistake(
                f"a value of {loads[0].buffer.name} is used outside the kernel, loop or branch that loads it",
                "to carry a value out of a loop or branch, store it in a T.alloc_var",
            )
        stale = next((load for load in loads if self._version(load.buffer) > moment.time), None)
        if stale is None:
            return value
        var = Var(f"old_{stale.buffer.name}", value.ty, span=stale.span)
        self.insert(ir.Bind(var, value, span=stale.span), moment.block, moment.position)
        self.definitions[var] = value
        return var

    def varies_by_thread(self, value: ir.Node) -> bool:
        """Whether a thread index or per-thread memory reaches `value`."""
        threads = self.launch.thread_vars if self.launch else ()
        return any(
            node in threads or (isinstance(node, Buffer) and is_per_thread(node))
            for node in self._written_out(value)
        )

    def depends_on_data(self, value: Expr) -> bool:
        """Whether `value` is more than arithmetic on counters, sizes and int32 parameters."""

        def is_data(node: ir.Node) -> bool:
            match node:
                case ir.Call(op):
                    return op not in INDEX_ARITHMETIC
                case ir.Cast():
                    return node.dtype != dtypes.int64
                case Var() if node in self.blocks[0].defined and node not in self.definitions:
                    return node.dtype != dtypes.int32 and not is_dynamic_size(node)
            return isinstance(node, Buffer) or node in self._atomic_results

        return any(map(is_data, self._written_out(value)))

    def _written_out(self, value: ir.Node) -> Iterator[ir.Node]:
        """The nodes of `value`, and of the definitions of the names in it."""
        pending, seen = [value], set()
        while pending:
            for node in walk(pending.pop()):
                yield node
                if isinstance(node, Var) and node in self.definitions and node not in seen:
                    seen.add(node)
                    pending.append(self.definitions[node])


def _may_wait(statement: Stmt) -> bool:
    match statement:
        case ir.Bind(_, ir.Call("block_count")) | ir.Evaluate():
            return True
        case ir.Bind(_, ir.Call(op)):
            return op.startswith(EXTERN)
    return isinstance(statement, ir.Atomic) and statement.order != "relaxed"


def _memory(buffer: Buffer) -> Var | None:
    """Two global tensors may be one array, so all count as the same memory."""
    return None if buffer.scope is Scope.GLOBAL else buffer.data
