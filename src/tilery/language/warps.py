"""Operations across the lanes of a warp, and across the threads of a block.

The lanes that take part in one are those of its mask that reach it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilery import dtypes, ir
from tilery.dtypes import DType, is_narrow_float
from tilery.ir import Expr, build
from tilery.ir.warps import WARP_SIZE
from tilery.language import functions, promotion
from tilery.language.diagnostics import builtin, here, mistake
from tilery.language.instructions import emit, in_kernel
from tilery.language.launch import enclosing_launch
from tilery.language.roles import linear_thread
from tilery.language.scalars import Scalar, as_int, expression, integer, operand, static_int
from tilery.language.tracer import Kind, current

ALL_LANES = 0xFFFFFFFF


def check_per_thread(what: str, *, within_warp: bool = False) -> ir.Launch:
    """Only what stays `within_warp` may be in a thread-level kernel, which has no barriers but its own."""
    launch, tracer = in_kernel(what)[1] if within_warp else enclosing_launch(what), current(what)
    tracer.check_unconditional(what)
    if tracer.innermost(Kind.PARALLEL):
        raise mistake(
            f"{what} works across threads, so it cannot be inside T.Parallel",
            "write the loop with T.get_thread_binding(), or reduce a tile with T.reduce_sum",
        )
    return launch


def _across(what: str, op: str, dtype: DType, *args: Expr) -> Scalar:
    check_per_thread(what, within_warp=op != "block_count")
    tracer = current(what)
    result = ir.Var(what.removeprefix("T."), ir.PrimType(dtype), span=here())
    tracer.emit(ir.Bind(result, ir.Call(op, args, dtype, span=here()), span=here()))
    return Scalar(result)


def _mask(mask: object, what: str) -> Expr:
    known = ALL_LANES if mask is None else as_int(mask)
    if known is not None:
        return build.const(known, dtypes.uint32)
    return build.cast(integer(mask, f"the mask of {what}"), dtypes.uint32)


def _truth(predicate: object, what: str) -> Expr:
    return promotion.truth(operand(predicate, f"the predicate of {what}"))


def _shuffle(what: str, op: str, value: object, amount: object, width: object, mask: object) -> Scalar:
    lanes = WARP_SIZE if width is None else static_int(width, f"the width of {what}")
    if not 0 < lanes <= WARP_SIZE or lanes.bit_count() != 1:
        raise mistake(f"the width of {what} cannot be {lanes}", f"pass a power of two, up to {WARP_SIZE}")
    sent = expression(value, f"the value of {what}")
    distance = build.cast(integer(amount, f"the lane of {what}"), dtypes.int32)
    return _across(what, op, sent.dtype, _mask(mask, what), sent, distance, build.const(lanes, dtypes.int32))


@builtin
def shfl_sync(value: object, srcLane: object, width: object = None, mask: object = None) -> Scalar:
    """`value` in lane `srcLane % width` of this thread's group of `width` lanes."""
    return _shuffle("T.shfl_sync", "warp_index", value, srcLane, width, mask)


@builtin
def shfl_xor(value: object, delta: object, width: object = None, mask: object = None) -> Scalar:
    """`value` in lane `lane ^ delta`, or this thread's own if that is in a later group of `width` lanes."""
    return _shuffle("T.shfl_xor", "warp_xor", value, delta, width, mask)


@builtin
def shfl_down(value: object, delta: object, width: object = None, mask: object = None) -> Scalar:
    """`value` in lane `lane + delta`, or this thread's own if that is outside its group of `width` lanes."""
    return _shuffle("T.shfl_down", "warp_down", value, delta, width, mask)


@builtin
def shfl_up(value: object, delta: object, width: object = None, mask: object = None) -> Scalar:
    """`value` in lane `lane - delta`, or this thread's own if that is outside its group of `width` lanes."""
    return _shuffle("T.shfl_up", "warp_up", value, delta, width, mask)


def _in_tvm_order(name: str, op: str) -> Callable[..., Scalar]:
    def function(mask: object, value: object, lane: object, width: object, warp_size: object) -> Scalar:
        return _shuffle(f"T.{name}", op, value, lane, width, mask)

    function.__name__ = function.__qualname__ = name
    return builtin(function)


tvm_warp_shuffle = _in_tvm_order("tvm_warp_shuffle", "warp_index")
tvm_warp_shuffle_up = _in_tvm_order("tvm_warp_shuffle_up", "warp_up")
tvm_warp_shuffle_down = _in_tvm_order("tvm_warp_shuffle_down", "warp_down")


def _ballot(what: str, vote: Expr, mask: object = None) -> Any:
    return _across(what, "warp_ballot", dtypes.uint32, _mask(mask, what), vote)


def _as_int(flag: Any) -> Scalar:
    return Scalar(build.cast(flag.expr, dtypes.int32))


@builtin
def ballot_sync(predicate: object, mask: object = None) -> Scalar:
    """A uint64 with a bit for each lane in which `predicate` holds."""
    votes = _ballot("T.ballot_sync", _truth(predicate, "T.ballot_sync"), mask)
    return Scalar(build.cast(votes.expr, dtypes.uint64))


@builtin
def ballot(predicate: object) -> Scalar:
    return Scalar(build.cast(_ballot("T.ballot", _truth(predicate, "T.ballot")).expr, dtypes.uint64))


@builtin
def activemask() -> Scalar:
    """A uint64 with a bit for each lane that runs this."""
    return Scalar(build.cast(_ballot("T.activemask", build.TRUE).expr, dtypes.uint64))


@builtin
def any_sync(predicate: object, mask: object = None) -> Scalar:
    return _as_int(_ballot("T.any_sync", _truth(predicate, "T.any_sync"), mask) != 0)


@builtin
def all_sync(predicate: object, mask: object = None) -> Scalar:
    return _as_int(_ballot("T.all_sync", build.call("not", _truth(predicate, "T.all_sync")), mask) == 0)


def _match(what: str, value: object, mask: Expr) -> Any:
    sent = expression(value, f"the value of {what}")
    bits = sent.dtype.bits * sent.dtype.lanes
    if bits > 64:
        raise mistake(f"{what} compares up to 64 bits, not a {sent.dtype}", "match its lanes one by one")
    if sent.dtype.is_float or sent.dtype.lanes > 1:
        sent = ir.Call("reinterpret", (sent,), DType(f"uint{bits}"))
    word = build.cast(sent, dtypes.uint64 if sent.dtype.bits == 64 else dtypes.uint32)
    return _across(what, "warp_match", dtypes.uint32, mask, word)


@builtin
def match_any_sync(value: object, mask: object = None) -> Scalar:
    """A uint32 with a bit for each lane whose `value` has the same bits as this thread's."""
    return _match("T.match_any_sync", value, _mask(mask, "T.match_any_sync"))  # type: ignore[no-any-return]


@builtin
def match_all_sync(value: object, mask: object = None) -> Scalar:
    """The lanes that take part, if `value` has the same bits in all of them; else 0."""
    what = "T.match_all_sync"
    alike, lanes = _match(what, value, _mask(mask, what)), _ballot(what, build.TRUE, mask)
    return Scalar(build.select((alike == lanes).expr, lanes.expr, build.const(0, dtypes.uint32)))


def named(name: str, value: object) -> Scalar:
    return Scalar(current(name).bind(name, expression(value)))


def butterfly(value: Scalar, combine: Callable[[Any, Any], Any], stride: int, count: int) -> Scalar:
    """Combine the values of `count` lanes that are `stride` apart. Both are powers of two."""
    while count > 1:
        count //= 2
        value = named("partial", combine(value, shfl_xor(value, stride * count)))
    return value


def _reducing(kind: str, combine: Callable[[Any, Any], Any]) -> Callable[[object], Scalar]:
    what = f"T.warp_reduce_{kind}"

    def function(value: object) -> Scalar:
        launch, tracer = check_per_thread(what, within_warp=True), current(what)
        given = expression(value, f"the value of {what}")
        if kind.startswith("bit") and given.dtype.is_float:
            raise mistake(f"{what} takes integers, not {given.dtype}", "convert it with T.reinterpret")
        is_narrow = is_narrow_float(given.dtype)
        wide = dtypes.float32.with_lanes(given.dtype.lanes) if is_narrow else given.dtype
        total = named("partial", build.cast(given, wide))
        # A thread-level kernel's block has no size until its function ends.
        is_whole = not tracer.scopes and math.prod(launch.threads) % WARP_SIZE == 0
        if is_whole and tracer.block.kind is Kind.KERNEL:
            return butterfly(total, combine, 1, WARP_SIZE).astype(given.dtype)
        thread = Scalar(tracer.scopes.thread) if tracer.scopes else linear_thread(launch)
        return _among_present(total, combine, thread).astype(given.dtype)

    function.__name__ = function.__qualname__ = what.removeprefix("T.")
    return builtin(function)


def _among_present(total: Scalar, combine: Callable[[Any, Any], Any], thread: Scalar) -> Scalar:
    """The butterfly for any set of lanes: each step reads the last lane present in the other half."""
    lane: Any = named("lane", thread % WARP_SIZE)
    present = _ballot("T.activemask", build.TRUE)
    for half in (1, 2, 4, 8, 16):
        first = ((lane ^ half) & -half).astype(dtypes.uint32)
        others: Any = named("others", (present >> first) & ((1 << half) - 1))
        last = (first + 31 - functions.clz(others).astype(dtypes.uint32)).astype(dtypes.int32)
        theirs = shfl_sync(total, functions.if_then_else(others != 0, last, lane))
        total = named("partial", functions.if_then_else(others != 0, combine(total, theirs), total))
    return total


warp_reduce_sum = _reducing("sum", lambda a, b: a + b)
warp_reduce_max = _reducing("max", functions.max_)
warp_reduce_min = _reducing("min", functions.min_)
warp_reduce_bitand = _reducing("bitand", lambda a, b: a & b)
warp_reduce_bitor = _reducing("bitor", lambda a, b: a | b)


def _count(what: str, vote: Expr) -> Any:
    return _across(what, "block_count", dtypes.int32, vote)


@builtin
def syncthreads_count(predicate: object) -> Scalar:
    """A barrier for the block, which gives the number of threads in which `predicate` holds."""
    return _count("T.syncthreads_count", _truth(predicate, "T.syncthreads_count"))  # type: ignore[no-any-return]


@builtin
def syncthreads_or(predicate: object) -> Scalar:
    return _as_int(_count("T.syncthreads_or", _truth(predicate, "T.syncthreads_or")) != 0)


@builtin
def syncthreads_and(predicate: object) -> Scalar:
    return _as_int(
        _count("T.syncthreads_and", build.call("not", _truth(predicate, "T.syncthreads_and"))) == 0
    )


@builtin
def sync_grid() -> None:
    """A barrier for every thread of every block."""
    check_per_thread("T.sync_grid")
    emit("T.sync_grid", ir.Call("sync_grid", (), dtypes.int32, span=here()))
