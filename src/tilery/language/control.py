"""Python's `if`, `for` and `while` while they are traced. Rewritten code drives these objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tilery import ir
from tilery.errors import CompileError
from tilery.ir import Body, Expr, build
from tilery.language import loops, promotion
from tilery.language.buffers import Array, Slice
from tilery.language.diagnostics import describe, here, mistake
from tilery.language.names import Bindings, Names
from tilery.language.rewriter import Pattern
from tilery.language.scalars import Scalar, is_run_time
from tilery.language.tracer import Block, Kind, Tracer


def run_time_condition(value: object, *, by_lane: bool = False) -> Expr | None:
    """None for a condition that Python can decide."""
    # Any other buffer may be an optional argument that is tested for being there.
    if isinstance(value, Slice) or (isinstance(value, Array) and not build.whole(value.buffer).axes):
        raise mistake(
            f"{describe(value)} is not a condition",
            "test an element, as in `if flag[0]:`; to see whether a buffer was given, write `is not None`",
        )
    if isinstance(value, Scalar) and is_run_time(value):
        return promotion.truth(value.expr, by_lane=by_lane)
    return None


class StaticBranch:
    def __init__(self, is_taken: bool) -> None:
        self._is_taken = is_taken

    def enters_then(self) -> bool:
        return self._is_taken

    def enters_else(self) -> bool:
        return not self._is_taken

    def close(self) -> None:
        pass


class RunTimeBranch:
    """Both arms are traced, one after the other."""

    def __init__(self, tracer: Tracer, names: Names, condition: Expr) -> None:
        tracer.check_live(condition)
        self._tracer, self._names, self._condition = tracer, names, condition
        self._other_state: Bindings = names.snapshot()
        self._arms: list[Body] = []
        self._block = tracer.open(Kind.BRANCH)

    def enters_then(self) -> bool:
        return True

    def enters_else(self) -> bool:
        self._arms.append(self._tracer.close(self._block))
        self._other_state = self._names.restore(self._other_state)
        self._block = self._tracer.open(Kind.BRANCH)
        return True

    def close(self) -> None:
        self._arms.append(self._tracer.close(self._block))
        self._names.merge(self._other_state, "branch")
        self._tracer.emit_compound(ir.If(self._condition, *self._arms, span=self._block.span))


class UnrolledLoop:
    """A loop over Python objects, whose body is traced once for each."""

    def __init__(self, tracer: Tracer, items: Iterable[Any]) -> None:
        self._tracer, self._block = tracer, tracer.block
        self._is_broken = False
        try:
            self._items = iter(items)
        except TypeError:
            raise mistake(
                f"a for loop cannot run over {describe(items)}",
                "loop over range(n), T.serial(n), T.Parallel(n) or a Python list",
            ) from None

    def __iter__(self) -> Iterator[Any]:
        depth = len(self._tracer.loops)
        self._tracer.loops.append(None)
        try:
            for item in self._items:
                yield item
                if self._is_broken:
                    break
        finally:  # A `return` leaves the loop too.
            del self._tracer.loops[depth:]

    def jump(self, word: str) -> bool:
        """Trace `break` or `continue`, and say whether the rest of the body is to be skipped."""
        if any(block.kind is Kind.BRANCH for block in self._inner_blocks()):
            raise loops.jump_in_unrolled_loop(word)
        self._is_broken = word == "break"
        return True

    def _inner_blocks(self) -> list[Block]:
        return self._tracer.blocks[self._tracer.blocks.index(self._block) + 1 :]

    def enters_else(self) -> bool:
        return not self._is_broken


class _RunTimeLoop:
    """A loop whose body is traced once."""

    def __init__(self, tracer: Tracer, names: Names) -> None:
        self._tracer, self._names = tracer, names

    def jump(self, word: str) -> bool:
        loops.jump(self._tracer, word)
        return self._tracer.block is self._tracer.loops[-1]

    def enters_else(self) -> bool:
        raise mistake("a run-time loop cannot have an `else`", "record the break in a T.alloc_var flag")


class ForLoop(_RunTimeLoop):
    def __init__(self, tracer: Tracer, names: Names, loop: loops.Loop, pattern: Pattern) -> None:
        super().__init__(tracer, names)
        self._loop, self._pattern = loop, pattern

    def __iter__(self) -> Iterator[Any]:
        before = self._names.snapshot()
        names = loops.index_names(self._pattern, self._loop.rank, self._loop.name)
        for indices in self._loop.trace(self._tracer, names):
            self._tracer.loops.append(self._tracer.block)
            yield loops.packed(indices, self._pattern)
            self._tracer.loops.pop()
        self._names.merge(before, "loop")


class WhileLoop(_RunTimeLoop):
    def __init__(self, tracer: Tracer, names: Names, condition: Callable[[], object]) -> None:
        super().__init__(tracer, names)
        self._condition = condition

    def __iter__(self) -> Iterator[None]:
        tracer, before, span = self._tracer, self._names.snapshot(), here()
        block = tracer.open(Kind.LOOP)
        value = self._condition()
        condition = run_time_condition(value)
        tested = [name for name, binding in before.items() if binding.read_at > block.opened_at]
        if condition is None and value:
            raise mistake(
                "the condition of this while loop is true at compile time, so it would never change",
                "test a run-time value, such as a T.alloc_var that the body updates, "
                "or compute Python values in an undecorated function",
            )
        runs = condition is not None
        condition = condition or build.FALSE
        tracer.check_live(condition)
        if block.statements:  # Those that the condition itself needs run ahead of each test.
            tracer.emit_compound(ir.If(build.call("not", condition), (ir.Break(span=span),), span=span))
            condition = build.TRUE
        if runs:
            tracer.loops.append(block)
            yield None
            tracer.loops.pop()
        body = tracer.close(block)
        for name in tested:
            if self._names.bindings[name] is not before[name]:
                raise CompileError(
                    f"this loop tests {name}, but assigning {name} in the body makes a new value that the "
                    "test never sees",
                    hint=f"declare `{name} = T.alloc_var(dtype, init=...)` ahead of the loop",
                    span=span,
                )
        self._names.merge(before, "loop")
        if condition != build.FALSE:
            tracer.emit_compound(ir.While(condition, body, span=span))
