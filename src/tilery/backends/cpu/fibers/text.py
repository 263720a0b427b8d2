"""The C that a launch with fibers needs: helpers for its block, and its description for the host."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilery.backends.cfamily.text import string_literal
from tilery.backends.cpu.fibers.state import REASONS, Reason
from tilery.errors import quote
from tilery.ir import Allocate, Call, Evaluate, Launch, PrimFunc, build
from tilery.ir.traversal import walk

SUPPORT = """\
/* An mbarrier. With a count, this initialises it. */
static inline void tl_barrier_update(void *barrier, int64_t count, int64_t arrivals, int64_t bytes) {
    struct { uint64_t count : 20, arrived : 20; int64_t bytes : 23; uint64_t phase : 1; } *it = barrier;
    if (count) {
        *(uint64_t *)barrier = count;
        return;
    }
    it->arrived += arrivals;
    it->bytes += bytes;
    if (it->arrived >= it->count && !it->bytes) it->arrived -= it->count, it->phase ^= 1;
}

/* One arrival at a barrier that keeps its arrivals, and how often `count` of them came. */
static inline void tl_barrier_count(void *barrier, int64_t count) {
    int64_t *it = barrier;
    if (++it[0] >= count) it[0] = 0, it[1]++;
}

"""


class Team(NamedTuple):
    """What `tl_run_fibers` must know of a launch."""

    fibers: int
    table_bytes: int
    cluster: tuple[int, ...]
    spans_grid: bool
    places: list[str]  # an initialiser for each `tl_place`, from the first


def team_of(func: PrimFunc) -> Team | None:
    launch = func.body[-1]
    assert isinstance(launch, Launch)
    match launch.body:
        case (Allocate(table), Evaluate(Call("fiber_start", (fibers,))), *_):
            pass
        case _:
            return None
    places, reasons = {}, set()
    for node in walk(launch):
        if isinstance(node, Evaluate) and node.call.op == "fiber_stop":
            number, reason, first, count = build.static_ints(node.call.args)
            span = node.span or launch.span
            who = f"threads {first} to {first + count - 1}"
            texts = who, f" wait{quote(span)} for {REASONS[Reason(reason)]}", span.file if span else ""
            is_cause = reason not in (Reason.ROLES, Reason.CLUSTER, Reason.GRID)
            places[number] = (
                f"{{{', '.join(map(string_literal, texts))}, {span.line if span else 0}, {is_cause:d}}}"
            )
            reasons.add(reason)
    return Team(
        build.static_ints((fibers,))[0],
        math.prod(build.static_ints(table.shape)) * table.dtype.bytes,
        launch.cluster,
        not reasons.isdisjoint((Reason.GRID, Reason.FLAG)),
        [places.get(number, "{0}") for number in range(max(places, default=0) + 1)],
    )
