"""Which values and memory can differ between the threads of a block."""

from __future__ import annotations

from tilery.ir import (
    Allocate,
    Atomic,
    Bind,
    Body,
    Break,
    Buffer,
    Call,
    Continue,
    Evaluate,
    For,
    If,
    Launch,
    Node,
    Parallel,
    Section,
    Stmt,
    Var,
    While,
)
from tilery.ir.effects import accesses, own_accesses
from tilery.ir.intrinsics import has_effect
from tilery.ir.storage import is_per_thread
from tilery.ir.traversal import Tree, children, walk


class Variance:
    """`varying` holds variables, and the `data` of per-thread memory whose copies can differ.

    Per-thread memory that is not varying has the same contents in every thread, so one copy serves.
    """

    def __init__(self, launch: Launch) -> None:
        threads = zip(launch.thread_vars, launch.threads, strict=True)
        self.varying: set[Var] = {var for var, extent in threads if extent > 1}
        count = -1
        while self.varying and count != len(self.varying):
            count = len(self.varying)
            self._body(launch.body, diverged=False, iteration_memory=None)

    def varies(self, tree: Tree) -> bool:
        return any(
            (node.data if type(node) is Buffer else node) in self.varying
            for node in walk(tree)
            if type(node) in (Var, Buffer)
        )

    def loop_diverges(self, loop: For | While) -> bool:
        """Whether threads that enter `loop` together can part ways for the rest of an iteration."""
        header = (loop.start, loop.stop) if isinstance(loop, For) else loop.condition
        return self.varies(header) or self._jumps_apart(loop.body, False)

    def parts_ways(self, node: Node) -> bool:
        """Whether it is a branch or a loop that threads may take differently."""
        if isinstance(node, If):
            return self.varies(node.condition)
        return isinstance(node, For | While) and self.loop_diverges(node)

    def _jumps_apart(self, body: Body, diverged: bool) -> bool:
        return any(
            self._jumps_apart(node.then_body + node.else_body, diverged or self.varies(node.condition))
            if isinstance(node, If)
            else diverged and isinstance(node, Break | Continue)
            for node in body
        )

    def _body(self, body: Body, diverged: bool, iteration_memory: set[Var] | None) -> None:
        for node in body:
            self._statement(node, diverged, iteration_memory)

    def _statement(self, node: Stmt, diverged: bool, iteration_memory: set[Var] | None) -> None:
        """Inside a `Parallel`, `iteration_memory` is what its body has allocated."""
        match node:
            case Bind(_, Call("block_count")) if not diverged:
                pass
            case Bind(var, value):
                if has_effect(value) or self.varies(value):
                    self.varying.add(var)
            case Allocate(buffer) if iteration_memory is not None:
                iteration_memory.add(buffer.data)
            case If(condition, then_body, else_body):
                self._body(then_body + else_body, diverged or self.varies(condition), iteration_memory)
            case For() | While():
                parts = self.loop_diverges(node)
                if parts and isinstance(node, For):
                    self.varying.add(node.var)
                self._body(node.body, diverged or parts, iteration_memory)
            case Parallel():
                self._body(node.body, False, set())
            case Section(_, body):
                self._body(body, diverged, iteration_memory)
            case Evaluate(call):
                if diverged or call.op != "move" or self.varies(call):
                    written = (access.buffer for access in accesses(call) if access.writes)
                    self.varying.update(buffer.data for buffer in written if is_per_thread(buffer))
            case _:
                if isinstance(node, Atomic) and node.previous and iteration_memory is None:
                    self.varying.add(node.previous)
                for access in own_accesses(node):
                    data = access.buffer.data
                    if access.writes and is_per_thread(access.buffer):
                        by_iteration = iteration_memory is not None and data not in iteration_memory
                        if diverged or by_iteration or self.varies(tuple(children(node))):
                            self.varying.add(data)
