"""Cut a block's body into loops over its threads, wherever threads pass values to one another."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cpu.threads.conflicts import threads_interfere
from tilery.backends.cpu.threads.storage import place_per_thread, privatize
from tilery.errors import CompileError
from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    BufferLoad,
    BufferStore,
    DeclBuffer,
    Evaluate,
    Expr,
    For,
    Gemm,
    If,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Print,
    Scope,
    Stmt,
    TileOp,
    Var,
    While,
    build,
)
from tilery.ir.effects import accesses, commute, memory_read, own_accesses
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import fresh_copy, map_children, rewrite, walk
from tilery.passes.jumps import jumps_to_flags
from tilery.passes.masking import masked_result
from tilery.passes.remarks import remark
from tilery.passes.scoped import analyzer_for, inside, throughout
from tilery.passes.simplify import escaping_jumps, simplify_body
from tilery.passes.strides import cheapest_last, stride
from tilery.passes.tile_loops import ElementOp, as_loops, serial_nest, serially
from tilery.passes.variance import Variance

_ZERO = build.index(0)
# Each statement that joins a thread loop is checked against all of it, so its length is bounded.
_LONGEST_RUN = 48
# Every statement repeats the conditions around it, so any more of them get one name.
_LONGEST_MASK = 3


def split_threads(func: PrimFunc) -> PrimFunc:
    """Remove the thread variables. Code that is the same in all threads runs once.

    Before:  S[tx] = A[tx]; n = B[0]; C[tx] = S[63 - tx] * n
    After:   n = B[0]
             for tx in T.Parallel(64): S[tx] = A[tx]
             for tx in T.Parallel(64): C[tx] = S[63 - tx] * n
    """

    def split(node: Node) -> Node:
        if not isinstance(node, Launch):
            return node
        known = inside(node, analyzer_for(func))
        launch = replace(node, body=privatize(_lower_per_thread_ops(node.body, None)))
        launch = replace(
            launch, body=simplify_body(_lower_per_thread_ops(launch.body, Variance(launch)), known)
        )
        return launch if math.prod(launch.threads) == 1 else _Splitter(launch, known).run()

    return replace(func, body=map_children(func.body, split))


def _lower_per_thread_ops(body: Body, variance: Variance | None) -> Body:
    """Turn into serial loops the tile operations that each thread does by itself."""

    def rule(node: Node) -> Any:
        match node:
            case Evaluate(call) if call.op == "sync_threads":
                return ()  # Lockstep already orders all that a barrier would.
            case Gemm() | Parallel() if variance and variance.varies(_header(node)):
                raise CompileError(
                    f"the extents and operands of T.{'gemm' if isinstance(node, Gemm) else 'Parallel'} "
                    "are shared by all threads, but these depend on the thread",
                    hint="use a T.serial loop for work that each thread does by itself",
                    span=node.span,
                )
        if isinstance(node, ElementOp):
            if any(is_per_thread(access.buffer) for access in own_accesses(node)) or (
                variance and variance.varies(node)
            ):
                return serially(as_loops(node))
        return node

    return rewrite(body, rule)


def _header(node: Gemm | Parallel) -> Stmt:
    return replace(node, body=()) if isinstance(node, Parallel) else node


class _Splitter:
    def __init__(self, launch: Launch, known: Analyzer) -> None:
        self._launch = launch
        self._variance = Variance(launch)
        self._known = throughout(launch.body, known)
        self._thread_count = math.prod(launch.threads)
        self._extents = {
            var: build.index(extent)
            for var, extent in zip(launch.thread_vars, launch.threads, strict=True)
            if extent > 1
        }
        found = [access for access in accesses(launch.body) if access.buffer.scope is Scope.GLOBAL]
        self._threads = cheapest_last(tuple(reversed(self._extents)), found, self._known)

    def run(self) -> Launch:
        body = self._lower(self._launch.body, build.TRUE)
        threads = [(var, self._extents[var]) for var in self._threads]
        body = place_per_thread(body, self._variance.varying, self._is_thread_loop, threads)
        body = rewrite(body, lambda node: fresh_copy(node) if self._is_thread_loop(node) else node)
        return replace(self._launch, body=body)

    def _is_thread_loop(self, node: Node) -> bool:
        if isinstance(node, For):  # from `_deal_iterations`
            return any(isinstance(inner, Bind) and inner.var in self._extents for inner in node.body)
        return isinstance(node, Parallel) and node.vars == self._threads

    def _for_threads(self, body: Body, mask: Expr) -> Parallel:
        if mask != build.TRUE:
            # Names stay outside the branch, where a later loop can find them.
            body = tuple(part for node in body for part in self._masked(node, mask))
        return Parallel(
            self._threads, tuple(map(self._extents.__getitem__, self._threads)), body, span=body[0].span
        )

    def _masked(self, node: Stmt, mask: Expr) -> Body:
        match node:
            case Bind(var, value):
                return (replace(node, value=build.select(mask, value, build.const(0, var.dtype))),)
            case Atomic(previous=Var()):
                return masked_result(node, mask)
        return (If(mask, (node,), span=node.span),)

    def _variable(self, name: str, dtype: dtypes.DType) -> Buffer:
        buffer = build.buffer(name, (), dtype, Scope.VAR)
        self._variance.varying.add(buffer.data)
        return buffer

    def _name(self, name: str, value: Expr, like: Stmt) -> Bind:
        bind = Bind(build.var(name, value.dtype), value, span=like.span)
        self._variance.varying.add(bind.var)
        return bind

    # Classifying statements

    def _is_uniform(self, node: Stmt) -> bool:
        """Whether running `node` once stands for all threads. An atomic shows how often it ran."""
        return not self._variance.varies(node) and not counts_threads(node)

    def _fits_thread_loop(self, node: Stmt) -> bool:
        if escaping_jumps(node) or any(
            isinstance(inner, Parallel | TileOp | Print | Evaluate)
            or (isinstance(inner, Allocate) and not is_per_thread(inner.buffer))
            for inner in walk(node)
        ):
            return False
        if any(isinstance(inner, For) and self._reads_across_threads(inner) for inner in walk(node)):
            return False
        return not self._interferes((node,))

    def _interferes(self, body: Body) -> bool:
        return threads_interfere(body, self._threads, self._variance, self._known)

    def _reads_across_threads(self, loop: For) -> bool:
        """Whether memory is closer from one thread to the next than from one iteration to the next."""
        if self._variance.loop_diverges(loop):
            return False
        votes = 0
        for access in accesses(loop.body):
            if access.buffer.scope is Scope.GLOBAL and access.indices:
                by_thread, by_step = (
                    stride(access, var, self._known) for var in (self._threads[-1], loop.var)
                )
                if by_thread and by_step:
                    votes += 1 if by_thread < by_step else -1
        return votes > 0

    # Lowering

    def _lower(self, body: Body, mask: Expr) -> Body:
        """`body` for the threads where `mask` holds, of which there is at least one."""
        done: list[Stmt] = []
        run: list[Stmt] = []  # what the next thread loop holds so far

        def flush() -> None:
            if run:
                done.append(self._for_threads(tuple(run), mask))
                run.clear()

        pending = list(reversed(body))
        while pending:
            node = pending.pop()
            if len(run) == _LONGEST_RUN:
                flush()
            if isinstance(node, Allocate | DeclBuffer):
                done.append(node)
            elif isinstance(node, Print | Evaluate):  # Alone, so that lines come in the order of lockstep.
                flush()
                done.append(node if self._is_uniform(node) else self._for_threads((node,), mask))
            elif self._is_uniform(node):
                if escaping_jumps(node) or _has_effects(node) or not commute(node, tuple(run)):
                    flush()
                done.append(node)
            elif self._fits_thread_loop(node):
                # A loop with an atomic is not vectorised, so it is kept short.
                if run and (
                    counts_threads(node) != counts_threads(run[-1]) or self._interferes((*run, node))
                ):
                    flush()
                run.append(node)
            elif isinstance(node, BufferStore | Atomic):
                pending.extend(reversed(self._read_then_write(node)))
            elif (
                isinstance(node, If) and self._variance.varies(node.condition) and memory_read(node.condition)
            ):
                taken = self._name("taken", node.condition, node)
                pending += [replace(node, condition=taken.var), taken]
            else:
                flush()
                done.extend(self._lower_compound(node, mask))
        flush()
        return tuple(done)

    def _read_then_write(self, node: BufferStore | Atomic) -> Body:
        binds: list[Bind] = []

        def named(name: str, value: Expr) -> Expr:
            if node.buffer.data not in memory_read(value):
                return value
            binds.append(self._name(name, value, node))
            return binds[-1].var

        indices = tuple(named("index", index) for index in node.indices)
        write = replace(node, indices=indices, value=named("value", node.value))
        assert binds, node
        return (*binds, write)

    def _lower_compound(self, node: Stmt, mask: Expr) -> Body:
        if len(build.conjuncts(mask)) > _LONGEST_MASK:
            present = self._name("is_present", mask, node)
            return self._for_threads((present,), build.TRUE), *self._lower_compound(node, present.var)
        match node:
            case Parallel():
                return self._deal_iterations(node, mask)
            case If(condition, then_body, else_body) if self._variance.varies(condition):
                branches = (then_body, condition), (else_body, build.call("not", condition))
                return tuple(
                    part
                    for branch, taken in branches
                    if branch
                    for part in self._if_any(build.all_of((mask, taken)), branch)
                )
            case If(condition, then_body, else_body):
                return (
                    If(condition, self._lower(then_body, mask), self._lower(else_body, mask), span=node.span),
                )
            case For() | While() if not self._variance.loop_diverges(node):
                return (replace(node, body=self._lower(node.body, mask)),)
        assert isinstance(node, For | While), node
        return self._divergent_loop(node, mask)

    def _any(self, mask: Expr) -> tuple[Body, Expr]:
        found = build.buffer("any_thread", (), dtypes.int32, Scope.VAR)
        load = BufferLoad(found, ())
        gather = BufferStore(found, (), build.call("bit_or", load, build.cast(mask, dtypes.int32)))
        steps = Allocate(found), BufferStore(found, (), build.const(0, dtypes.int32))
        return (*steps, self._for_threads((gather,), build.TRUE)), build.call("ne", load, 0)

    def _if_any(self, mask: Expr, body: Body) -> Body:
        steps, found = self._any(mask)
        return (*steps, If(found, self._lower(body, mask), span=body[0].span))

    def _divergent_loop(self, loop: For | While, mask: Expr) -> Body:
        """Repeat until no thread is left in the loop. Flags stand in for `break` and `continue`."""
        alive, going, active = (self._variable(name, dtypes.bool_) for name in ("alive", "going", "active"))
        setup: list[Stmt] = [
            Allocate(alive),
            Allocate(going),
            Allocate(active),
            BufferStore(alive, (), build.TRUE),
        ]
        step: list[Stmt] = [BufferStore(going, (), build.TRUE)]
        if isinstance(loop, For):
            counter, stop = self._variable("next", loop.var.dtype), self._name("stop", loop.stop, loop)
            setup += [Allocate(counter), BufferStore(counter, (), loop.start, span=loop.span), stop]
            condition = build.call("lt", BufferLoad(counter, ()), stop.var)
            step += [
                Bind(loop.var, BufferLoad(counter, ())),
                BufferStore(counter, (), build.call("add", loop.var, 1)),
            ]
        else:
            condition = loop.condition
        test = (
            BufferStore(active, (), build.call("and", BufferLoad(alive, ()), condition), span=loop.span),
            BufferStore(alive, (), BufferLoad(active, ())),
        )
        inner_mask = build.all_of((mask, BufferLoad(active, ())))
        search, found = self._any(inner_mask)
        body = self._lower((*step, *jumps_to_flags(loop.body, alive, going)), inner_mask)
        repeat = (*self._lower(test, mask), *search, If(build.call("not", found), (Break(),)), *body)
        return (*self._lower(tuple(setup), mask), While(build.TRUE, repeat, span=loop.span))

    def _deal_iterations(self, loop: Parallel, mask: Expr) -> Body:
        """Run a loop that uses per-thread state, each iteration as the thread that it falls to."""
        remark("this T.Parallel loop uses per-thread state, so it is not vectorised", loop.span)
        number: Expr = _ZERO
        for var, extent in zip(loop.vars, loop.extents, strict=True):
            number = build.call("add", build.call("mul", number, extent), var)
        setup: Body = ()
        thread = build.call("floormod", number, self._thread_count)
        if mask != build.TRUE:
            present = build.buffer("present", (self._thread_count,), dtypes.int64, Scope.LOCAL)
            count, each = build.buffer("count", (), dtypes.int64, Scope.VAR), build.var("thread")
            counted = BufferLoad(count, ())
            enlist = (
                BufferStore(present, (counted,), each),
                BufferStore(count, (), build.call("add", counted, 1)),
            )
            survey = For(each, _ZERO, present.shape[0], (*self._as_thread(each), If(mask, enlist)))
            setup = Allocate(present), Allocate(count), BufferStore(count, (), _ZERO), survey
            thread = BufferLoad(present, (build.call("floormod", number, counted),))
        return setup + serial_nest(loop.vars, loop.extents, (*self._as_thread(thread), *loop.body), loop.span)

    def _as_thread(self, number: Expr) -> Body:
        binds: list[Stmt] = []
        for var, extent in self._extents.items():
            binds.append(Bind(var, build.call("floormod", number, extent)))
            number = build.call("floordiv", number, extent)
        return tuple(binds)


def _has_effects(node: Stmt) -> bool:
    return any(isinstance(inner, Print | Evaluate) for inner in walk(node))


def counts_threads(node: Stmt) -> bool:
    """Whether there is an atomic or an arrival that each thread runs, outside any `Parallel`."""
    if isinstance(node, If):
        return any(map(counts_threads, node.then_body + node.else_body))
    if isinstance(node, For | While):
        return any(map(counts_threads, node.body))
    return isinstance(node, Atomic) or (isinstance(node, Evaluate) and node.call.op.endswith("_each"))
