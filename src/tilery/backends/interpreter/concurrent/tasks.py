"""Threads that are at one place in the program, and their way through its control flow.

A task splits where its threads part, and two tasks merge when they come to one place. A place is a path
of numbers, so places are ordered as the program runs.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tilery.backends.interpreter import operators
from tilery.backends.interpreter.concurrent.team import Wait
from tilery.backends.interpreter.expressions import bound, branch
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.statements import execute
from tilery.backends.interpreter.values import Lanes, Mask, Ramp, Value, Vector, both, collapse, mask_of
from tilery.errors import Span
from tilery.ir import nodes
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Body, Stmt, Var


@dataclass(slots=True)
class Frame:
    """A body that is running. `turn` is the arm of a branch, or the iteration of a loop."""

    owner: Stmt
    body: Body
    turn: int
    index: int
    # How many values and views there were on entry. Later ones end with the body.
    values: int
    views: int


class Task:
    def __init__(self, block: Block, lanes: Lanes, frames: list[Frame]) -> None:
        self.block, self.frames = block, frames
        self.wait: Wait | None = None
        self.demotions = 0  # A task with more runs only when the others cannot.
        self.changes_seen = -1  # the scheduler's count, when it last rested in a polling loop
        self._run_on(lanes)

    def _run_on(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.threads: Array = np.full(lanes.shape, lanes.mask)

    @property
    def place(self) -> list[int]:
        return [number for frame in self.frames for number in (frame.turn, frame.index)]

    @property
    def statement(self) -> Stmt:
        """The one that is next: at the end of a loop's body, the loop."""
        frame = self.frames[-1]
        return frame.body[frame.index] if frame.index < len(frame.body) else frame.owner

    @property
    def span(self) -> Span | None:
        return self.statement.span or next((f.owner.span for f in self.frames[::-1] if f.owner.span), None)

    @property
    def is_done(self) -> bool:
        return len(self.frames) == 1 and self.frames[0].index == len(self.frames[0].body)

    def is_in_other_arm(self, other: Task) -> bool:
        for ours, theirs in zip(self.frames, other.frames, strict=False):
            if (ours.turn, ours.index) != (theirs.turn, theirs.index):
                return ours.turn != theirs.turn and isinstance(ours.owner, nodes.If)
        return False

    # Parting and meeting

    def split(self, kept: Mask) -> Task:
        """Keep some of the threads, and give a task for the others."""
        block = replace(self.block, values=dict(self.block.values), views=dict(self.block.views))
        other = Task(
            block, self.lanes.only(self.threads & ~np.asarray(kept)), [replace(f) for f in self.frames]
        )
        other.wait = self.wait
        self._run_on(self.lanes.only(kept))
        return other

    def merge(self, other: Task) -> None:
        block, ours = self.block, self.threads
        self._run_on(self.lanes.only(mask_of(ours | other.threads)))
        for var, value in block.values.items():
            if (theirs := other.block.values[var]) is not value:
                block.values[var] = collapse(_choose(ours, value, theirs), var.dtype, self.lanes)
        for buffer, view in list(block.views.items()):
            if view.origins is not None and other.block.views[buffer] is not view:
                execute(block, (nodes.DeclBuffer(buffer),), self.lanes)

    # Control flow

    def advance(self) -> None:
        """Go past the statement, and out of the branches that it ends."""
        frame = self.frames[-1]
        frame.index += 1
        if frame.index == len(frame.body) and isinstance(frame.owner, nodes.If | nodes.Section):
            self._leave()
        elif frame.index == len(frame.body):
            self.forget(frame.values, frame.views)

    def _enter(self, owner: Stmt, body: Body, turn: int = 0) -> None:
        self.frames.append(Frame(owner, body, turn, 0, len(self.block.values), len(self.block.views)))
        if not body and isinstance(owner, nodes.If | nodes.Section):
            self._leave()

    def forget(self, values: int, views: int) -> None:
        while len(self.block.values) > values:
            self.block.values.popitem()
        while len(self.block.views) > views:
            self.block.views.popitem()

    def _leave(self) -> None:
        frame = self.frames.pop()
        # A `For` has its counter and its bound ahead of the body's values.
        self.forget(frame.values - 2 * isinstance(frame.owner, nodes.For), frame.views)
        self.advance()

    def steer(self, node: Stmt, stops: dict[int, Var]) -> Task | None:
        """Run a statement of control flow. If the threads part, give the task of those that go later.

        `stops` has a variable for the bound of each `For`, so that it is split and merged like any other.
        """
        block, frame = self.block, self.frames[-1]
        match node:
            case nodes.If(condition, then_body, else_body):
                taken = branch(block, condition, self.lanes)
                other = self.split(taken) if self._is_part(taken) else None
                if taken is not False:
                    self._enter(node, then_body)
                if other or taken is False:
                    (other or self)._enter(node, else_body, 1)
                return other
            case nodes.Section():
                self._enter(node, node.body)
            case nodes.Break() | nodes.Continue():
                while not isinstance(self.frames[-1].owner, nodes.For | nodes.While):
                    self.frames.pop()
                loop = self.frames[-1]
                self.forget(loop.values, loop.views)
                loop.index = len(loop.body)
                if isinstance(node, nodes.Break):
                    self._leave()
            case nodes.For() | nodes.While() if frame.index == len(frame.body):
                return self._repeat(frame, node, stops)
            case nodes.For(var, start, stop):
                limit = stops.setdefault(id(node), Var("stop", var.type))
                block.values[var], block.values[limit] = (
                    bound(block, start, self.lanes),
                    bound(block, stop, self.lanes),
                )
                self._enter(node, node.body)
                return self._test(node, stops)
            case nodes.While():
                self._enter(node, node.body)
                return self._test(node, stops)
        return None

    def _is_part(self, mask: Mask) -> bool:
        return not isinstance(mask, bool) and bool((self.threads & ~mask).any())

    def _repeat(self, frame: Frame, loop: nodes.For | nodes.While, stops: dict[int, Var]) -> Task | None:
        frame.turn, frame.index = frame.turn + 1, 0
        if isinstance(loop, nodes.For):
            dtype, values = loop.var.dtype, self.block.values
            values[loop.var] = operators.apply("add", (values[loop.var], Ramp(1, dtype)), dtype, dtype)
        return self._test(loop, stops)

    def _test(self, loop: nodes.For | nodes.While, stops: dict[int, Var]) -> Task | None:
        if isinstance(loop, nodes.For):
            counter, stop = self.block.values[loop.var], self.block.values[stops[id(loop)]]
            staying = both(self.lanes.mask, mask_of(np.asarray(counter.array < stop.array)))
        else:
            staying = branch(self.block, loop.condition, self.lanes)
        other = self.split(staying) if self._is_part(staying) else None
        if other or staying is False:
            (other or self)._leave()
        return other


def _choose(ours: Array, a: Value, b: Value) -> Value:
    if isinstance(a, Ramp) and isinstance(b, Ramp) and (a.base, a.steps) == (b.base, b.steps):
        return a
    taints = [np.int32(0) if each.taint is None else each.taint for each in (a, b)]
    taint = None if a.taint is None and b.taint is None else np.where(ours, *taints)
    return Vector(np.where(ours, a.array, b.array), taint)
