"""Turn a function without any `T.Kernel` into launches, statement by statement."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Set
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilery.arith import Analyzer
from tilery.ir import (
    Allocate,
    Assert,
    Bind,
    Body,
    Buffer,
    DeclBuffer,
    For,
    If,
    Launch,
    Node,
    PrimFunc,
    Scope,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import memory_read
from tilery.ir.traversal import defined_vars, free_vars, rewrite, walk
from tilery.passes.scoped import analyzer_for, inside
from tilery.passes.simplify import escaping_jumps, remove_unused, simplify
from tilery.schedules.machine import Machine
from tilery.schedules.normalize.digits import with_a_loop_for_each_digit
from tilery.schedules.normalize.distribute import Irregular, distribute
from tilery.schedules.normalize.forms import Stage
from tilery.schedules.normalize.fuse import fuse
from tilery.schedules.normalize.inline import inline_temporaries, needed_before_stages, sink_initialisations
from tilery.schedules.normalize.prepare import (
    split_off_tensors,
    with_named_atomics,
    with_serial_loops,
    with_sizes_written_out,
)
from tilery.schedules.normalize.scratch import in_scope, moved, needed_before, privatize
from tilery.schedules.rules import choose
from tilery.schedules.rules.fallback import fallback, in_one_thread, trips
from tilery.schedules.tiling import Choice
from tilery.targets import Target

# Less work than this is not worth a launch in each iteration of a loop on the host.
_FEWEST_TRIPS_TO_LAUNCH = 4096
_MOST_FUSED_STAGES = 24
_LARGEST_THREAD_ARRAY_BYTES = 4096
_LARGEST_NEW_TEMPORARY_ELEMENTS = 1 << 26
# The interpreter takes a whole tile in one step, so a GPU's schedules suit it.
ANY_GPU = Target({"kind": "any", "gpu": True, "max_shared_memory_per_block": 1 << 16})


class Scheduled(NamedTuple):
    func: PrimFunc
    choices: list[Choice]
    notes: list[str]  # why nests took the fallback


def schedule(func: PrimFunc, target: Target) -> Scheduled:
    """`func` has had its indices widened."""
    func, machine = (
        with_a_loop_for_each_digit(simplify(with_sizes_written_out(with_serial_loops(func)))),
        Machine(ANY_GPU if target.kind == "interpreter" else target),
    )
    scheduler = _Scheduler(func, machine)
    parameters = {param.data for param in func.params if isinstance(param, Buffer)}
    outputs = {node.buffer.data for node in func.body if isinstance(node, Allocate) and node.is_output}
    body = scheduler.body(func.body, parameters | outputs, analyzer_for(func))
    # Serial code keeps its variables in registers if it is one launch.
    tensors, rest = split_off_tensors(func.body)
    if all(map(_is_serial, scheduler.choices)) and not _needs_host(rest):
        scheduler.choices = [in_one_thread(_per_thread(rest), machine)]
        body = tensors + scheduler.choices[0].body

    def simplified(node: Node) -> Node | Body:
        # Each launch is lowered alone, so it must keep the bounds that the host's branches imply.
        return simplify(replace(func, body=(node,))).body if isinstance(node, Launch) else node

    func = remove_unused(replace(func, body=rewrite(body, simplified)))
    return Scheduled(func, scheduler.choices, scheduler.notes)


def _is_serial(choice: Choice) -> bool:
    return choice.values.get("parallel_loops") == ()


def _is_small(buffer: Buffer) -> bool:
    sizes = [build.as_int(size) for size in buffer.shape]
    return (
        None not in sizes
        and math.prod(filter(None, sizes)) * buffer.dtype.bytes <= _LARGEST_THREAD_ARRAY_BYTES
    )


def _allocations(body: Body) -> list[Allocate]:
    return [node for node in walk(body) if isinstance(node, Allocate)]


def _needs_host(body: Body) -> bool:
    return any(
        node.buffer.scope is Scope.GLOBAL and (node.is_output or not _is_small(node.buffer))
        for node in _allocations(body)
    )


def _per_thread(body: Body) -> Body:
    """`body` with all the memory that it allocates private to one thread."""
    buffers = [
        node.buffer for node in _allocations(body) if node.buffer.scope not in (Scope.VAR, Scope.LOCAL)
    ]
    return moved(body, {buffer: in_scope(buffer, Scope.LOCAL) for buffer in buffers})


class _Scheduler:
    def __init__(self, func: PrimFunc, machine: Machine) -> None:
        self.choices: list[Choice] = []
        self.notes: list[str] = []
        self._machine = machine
        self._arrays = [param for param in func.params if isinstance(param, Buffer)]
        self._scratch: list[Buffer] = []
        self._viewed = {node.buffer.data for node in walk(func) if isinstance(node, DeclBuffer)}

    def body(self, body: Body, needed_after: Set[Var], known: Analyzer) -> Body:
        """Statements of the host."""
        body = with_named_atomics(body)
        on_chip = [node.buffer for node in body if isinstance(node, Allocate)]
        body = moved(
            body, {each: in_scope(each, Scope.GLOBAL) for each in on_chip if each.scope is not Scope.GLOBAL}
        )
        needed_after = needed_after | self._viewed
        done: Body = ()
        start = 0
        for at, node in enumerate(body):
            if isinstance(node, Allocate):
                self._scratch += [node.buffer] if node.buffer.data not in needed_after else []
                self._arrays.append(node.buffer)
            # Only what looks at memory, or ends the call, must wait for the work before it.
            if isinstance(node, Assert) or (_is_declaration(node) and memory_read(node)):
                done += self._work(body[start:at], self._needed(body[at:], needed_after), known)
                start = at
            if _is_declaration(node):
                done += (node,)
        return done + self._work(body[start:], needed_after, known)

    def _needed(self, body: Body, needed_after: Set[Var]) -> set[Var]:
        scratch = {buffer.data for buffer in self._scratch}
        return needed_before(body, needed_after) | (needed_after - scratch)

    def _work(self, body: Body, needed_after: Set[Var], known: Analyzer) -> Body:
        nests = tuple(node for node in body if not _is_declaration(node))
        needed = [self._needed(nests[at + 1 :], needed_after) for at in range(len(nests))]
        stages = [self._stages(nest, after, known) for nest, after in zip(nests, needed, strict=True)]
        done: Body = ()
        at = 0
        while at < len(nests):
            end = next((each for each in range(at, len(nests)) if stages[each] is None), len(nests))
            if end == at:
                done += self._irregular(nests[at], needed[at], known)
                at += 1
                continue
            choices = self._kernels(
                [each for part in stages[at:end] for each in part or ()], needed[end - 1], known
            )
            body = tuple(node for choice in choices for node in choice.body)
            made = self._new_temporaries(body)
            if wasteful := [buffer for buffer in made if not self._is_affordable(buffer)]:
                culprit = next(
                    n for n in range(at, end) if wasteful[0].data in free_vars(tuple(stages[n] or ()))
                )
                self._note(nests[culprit], f"{wasteful[0].name} would become too large an array")
                stages[culprit] = None
                continue
            self.choices += choices
            done += (*map(Allocate, made), *body)
            at = end
        return done

    def _stages(self, nest: Stmt, needed_after: Set[Var], known: Analyzer) -> list[Stage] | None:
        try:
            return distribute(privatize(nest, self._scratch, needed_after, lambda _: True), known)
        except Irregular as reason:
            self._note(nest, str(reason))
            return None

    def _note(self, nest: Stmt, reason: str) -> None:
        text = f"this nest takes the fallback schedule, since {reason}"
        self.notes.append(f"{nest.span}: {text}" if nest.span else text)

    def _kernels(self, stages: list[Stage], needed_after: Set[Var], known: Analyzer) -> list[Choice]:
        """Each kernel takes the longest run of stages that a rule accepts."""
        stages = sink_initialisations(inline_temporaries(stages, needed_after, known))
        choices = []
        while stages:
            for end in range(min(len(stages), _MOST_FUSED_STAGES), 0, -1):
                needed = needed_before_stages(stages[end:], needed_after)
                work = fuse(stages[:end], needed, known)
                if work is not None and not work.stores:
                    break
                if work is not None and (choice := choose(work, self._machine)):
                    choices.append(replace(choice, body=rewrite(choice.body, partial(_located, work))))
                    break
            else:
                raise AssertionError("some rule takes any one stage")
            stages = stages[end:]
        return choices

    def _new_temporaries(self, body: Body) -> list[Buffer]:
        declared = {*(each.data for each in self._arrays), *self._viewed}
        declared |= {var for node in walk(body) for var in defined_vars(node)}
        buffers = (node for node in walk(body) if isinstance(node, Buffer))
        return list(dict.fromkeys(buffer for buffer in buffers if buffer.data not in declared))

    def _is_affordable(self, buffer: Buffer) -> bool:
        """Whether it is small, or not much larger than an array that the program has anyway."""

        def parts(of: Buffer) -> tuple[int, Counter[Node]]:
            static = math.prod(size for size in map(build.as_int, of.shape) if size is not None)
            return static, Counter(size for size in of.shape if build.as_int(size) is None)

        static, dynamic = parts(buffer)
        if not dynamic and static <= _LARGEST_NEW_TEMPORARY_ELEMENTS:
            return True
        return any(dynamic <= sizes and static <= 16 * count for count, sizes in map(parts, self._arrays))

    def _irregular(self, nest: Stmt, needed_after: Set[Var], known: Analyzer) -> Body:
        if _needs_host((nest,)):
            tensors, (nest,) = split_off_tensors((nest,))
            if tensors:
                self._arrays += [each.buffer for each in _allocations(tensors)]
                return tensors + self._irregular(
                    nest, needed_after | {each.buffer.data for each in _allocations(tensors)}, known
                )
        needs_host = _needs_host((nest,))
        if not needs_host:
            (private,) = _per_thread((privatize(nest, self._scratch, needed_after, _is_small),))
            (private,) = remove_unused(PrimFunc("", (), (private,))).body or (nest,)
            if choice := fallback(private, known, self._machine):
                self.choices.append(choice)
                return choice.body
        count = len(self.choices), len(self.notes)
        on_host = self._on_host(nest, needed_after, known, needs_host)
        if on_host is not None and (needs_host or not all(map(_is_serial, self.choices[count[0] :]))):
            return (on_host,)
        del self.choices[count[0] :], self.notes[count[1] :]
        self.choices.append(in_one_thread((nest if needs_host else private,), self._machine))
        return self.choices[-1].body

    def _on_host(self, nest: Stmt, needed_after: Set[Var], known: Analyzer, must: bool) -> Stmt | None:
        """The host runs the loop or branch itself, and launches what is inside."""
        if isinstance(nest, If) and not escaping_jumps(nest):
            arms = (self.body(arm, needed_after, known) for arm in (nest.then_body, nest.else_body))
            return If(nest.condition, *arms, span=nest.span)
        if isinstance(nest, For | While) and not escaping_jumps(nest.body):
            if must or trips(nest.body) >= _FEWEST_TRIPS_TO_LAUNCH:
                own = {var for node in walk(nest) for var in defined_vars(node)}
                needed = needed_after | (needed_before((nest,), set()) - own)
                return replace(nest, body=self.body(nest.body, needed, inside(nest, known)))
        return None


def _is_declaration(node: Stmt) -> bool:
    return isinstance(node, Allocate | Bind | DeclBuffer | Assert)


def _located(work: Node, node: Node) -> Node:
    return replace(node, span=work.span) if isinstance(node, Stmt) and node.span is None else node
