"""Count, at run time, the threads that have reached a statement under a condition that they disagree on."""

from __future__ import annotations

from tilery.backends.gpu.tiles.places import Place
from tilery.backends.gpu.tiles.work import Team
from tilery.dtypes import int32, int64
from tilery.errors import Span
from tilery.ir import Allocate, Bind, Body, BufferLoad, BufferStore, Expr, For, If, Scope, Section, build
from tilery.passes.remarks import remark


class Census:
    """Each thread has a flag in shared memory, which is down between two counts."""

    def __init__(self, start: Place) -> None:
        self._thread = start.site.thread
        self._flags = build.buffer("is_present", (start.site.group.count,), int32, Scope.SHARED)
        self._is_used = False

    def setup(self) -> Body:
        """What the launch must begin with."""
        return (Allocate(self._flags), self._flag(0)) if self._is_used else ()

    def take(self, place: Place, span: Span | None) -> tuple[Body, Team]:
        remark(
            "threads may disagree on whether to run this, so those that do must count themselves first", span
        )
        self._is_used = True
        first, count = place.site.group
        before, present = (build.buffer(name, (), int32, Scope.VAR) for name in ("before", "present"))
        other, rank, size = build.var("other"), build.var("rank"), build.var("count")

        def tally(counter: BufferLoad) -> BufferStore:
            return BufferStore(
                counter.buffer, (), build.call("add", counter, BufferLoad(self._flags, (other,)))
            )

        def clamped(counter: BufferLoad, low: int) -> Expr:
            # It changes nothing, but lets indices be proved in range.
            return build.call("min", build.call("max", build.cast(counter, int64), low), count - 1 + low)

        totals = BufferLoad(before, ()), BufferLoad(present, ())
        visit = If(build.call("lt", other, self._thread), (tally(totals[0]),)), tally(totals[1])
        counting = (
            *(BufferStore(total.buffer, (), build.const(0, int32)) for total in totals),
            For(other, build.index(first), build.index(first + count), visit),
        )
        binds = Bind(rank, clamped(totals[0], 0)), Bind(size, clamped(totals[1], 1))
        for bind in binds:
            place.site.known.set_range(bind.var, place.site.known.bounds(bind.value))
        body = Allocate(before), Allocate(present), self._flag(1), Section("count_threads", counting)
        return (*body, self._flag(0), *binds), Team(rank, size)

    def _flag(self, value: int) -> Section:
        return Section(
            "count_threads", (BufferStore(self._flags, (self._thread,), build.const(value, int32)),)
        )
