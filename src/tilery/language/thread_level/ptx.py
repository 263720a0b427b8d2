"""`T.ptx` and `T.cuda`: single instructions. Each is a row of `ir.ptx`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from tilery import dtypes, ir
from tilery.ir import Expr, build
from tilery.language import barriers, missing, promotion, roles
from tilery.language.diagnostics import builtin, here, mistake
from tilery.language.instructions import call, in_kernel, in_range, issue, shared_address
from tilery.language.scalars import Scalar, Symbol, operand, static_flag


class Namespace:
    """A dotted part of a name, which may be callable itself, as `mbarrier.arrive` is."""

    def __init__(self, path: str, function: Callable[..., Any] | None = None) -> None:
        self._path, self._function = path, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._function is None:
            raise mistake(f"T.{self._path} is not an instruction", f"it holds {', '.join(dir(self))}")
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        message = f"T.{self._path}.{name} is not supported"
        raise missing.UnknownNameError(
            message, hint=f"T.{self._path} holds {', '.join(dir(self))}", span=here()
        )

    def __dir__(self) -> list[str]:
        return [name for name in vars(self) if not name.startswith("_")]


ptx, cuda = Namespace("ptx"), Namespace("cuda")


def _named(path: str) -> Callable[[Callable[..., Any]], None]:
    """Put a function at `T.<path>`."""

    def place(function: Callable[..., Any]) -> None:
        root, *inner, last = path.split(".")
        owner = {"ptx": ptx, "cuda": cuda}[root]
        for name in inner:
            owner = vars(owner).setdefault(name, Namespace(f"{owner._path}.{name}"))
        function.__name__ = path
        vars(owner)[last] = Namespace(path, builtin(function))

    return place


def _choice(value: object, words: dict[str, str], role: str) -> str:
    if not isinstance(value, str) or value not in words:
        raise mistake(f"{role} cannot be {value!r}", f"pass one of {', '.join(map(repr, words))}")
    return words[value]


@_named("ptx.map_shared_rank")
def _map_shared_rank(ptr: object, rank: object) -> Scalar:
    """The address of the same place in the shared memory of block `rank` of the cluster."""
    in_kernel("T.ptx.map_shared_rank")
    return Scalar(call("T.ptx.map_shared_rank", "map_shared_rank", ptr, rank))


@_named("ptx.cp_async.bulk.s2c")
def _shared_to_cluster(dst_ptr: object, src_ptr: object, size: object, mbar: object) -> None:
    """Begin to copy `size` bytes to a mapped address. They are credited to the mapped barrier `mbar`."""
    what = "T.ptx.cp_async.bulk.s2c"
    size_bytes = in_range(size, f"the size of {what}, in bytes,", 0, barriers.MAX_COUNT, 16)
    issue(what, "bulk_copy_to_cluster", dst_ptr, src_ptr, size_bytes, mbar)


@_named("ptx.mbarrier.init")
def _init(bar: object, thread_count: object) -> None:
    count = in_range(thread_count, "thread_count", 1, barriers.MAX_COUNT)
    issue("T.ptx.mbarrier.init", "mbarrier_init", bar, count)


def _is_own(address: Expr) -> bool:
    """Whether an address is certain to be in this block."""
    pointer_views = in_kernel("an arrival")[0].pointer_views
    return isinstance(address, ir.AddressOf) and address.buffer.data not in pointer_views


def _arrive_at(what: str, op: str, bar: object, cta_id: object, pred: object, *args: object) -> None:
    address = shared_address(bar, f"the barrier of {what}")
    if cta_id is not None:
        address = call(what, "map_shared_rank", address, cta_id)
    condition = build.TRUE if pred is None else promotion.truth(operand(pred, "pred"))
    with nullcontext() if condition == build.TRUE else roles.Branch(condition):
        issue(what, op, address, *args, "cta" if _is_own(address) else "cluster")


@_named("ptx.mbarrier.arrive")
def _arrive(bar: object, cta_id: object = None, pred: object = None) -> None:
    """Arrive if `pred` holds; with `cta_id`, at the barrier of that block."""
    _arrive_at("T.ptx.mbarrier.arrive", "mbarrier_arrive", bar, cta_id, pred)


@_named("ptx.mbarrier.arrive.expect_tx")
def _arrive_expect(bar: object, byte_count: object, cta_id: object = None, pred: object = None) -> None:
    what = "T.ptx.mbarrier.arrive.expect_tx"
    _arrive_at(what, "mbarrier_arrive_expect", bar, cta_id, pred, barriers.byte_count(byte_count, what))


@_named("ptx.mbarrier.try_wait")
def _try_wait(bar: object, phase: object) -> None:
    """Despite its name, block while the barrier's phase has this parity."""
    what = "T.ptx.mbarrier.try_wait"
    issue(what, "mbarrier_wait", bar, barriers.parity_of(phase, what))


def _lanes(aligned: object) -> str:
    return ".aligned" if static_flag(aligned, "aligned") else ""


@_named("ptx.barrier.cluster.arrive")
def _cluster_arrive(sem: object = "", aligned: object = True) -> None:
    order = _choice(sem, {"": ".release", "release": ".release", "relaxed": ".relaxed"}, "sem")
    issue("T.ptx.barrier.cluster.arrive", "cluster_arrive", order, _lanes(aligned))


@_named("ptx.barrier.cluster.wait")
def _cluster_wait(acquire: object = False, aligned: object = True) -> None:
    """It acquires either way, as the instruction does."""
    issue("T.ptx.barrier.cluster.wait", "cluster_wait", _lanes(aligned))


@_named("ptx.fence.mbarrier_init")
def _fence_mbarrier_init() -> None:
    issue("T.ptx.fence.mbarrier_init", "fence_mbarrier_init")


@_named("ptx.fence.proxy_async")
def _fence_proxy_async(space: object = "") -> None:
    spaces = {"": "", **{name: f".{name}" for name in ("global", "shared::cta", "shared::cluster")}}
    issue("T.ptx.fence.proxy_async", "fence_proxy_async", _choice(space, spaces, "space"))


@_named("ptx.elect_sync")
def _elect_sync() -> Scalar:
    """True in one lane of the warp. All lanes take part, even in `a and T.ptx.elect_sync()`."""
    tracer, _ = in_kernel("T.ptx.elect_sync")
    elected = build.var("elected", dtypes.bool_)
    depth, tracer.conditional_depth = tracer.conditional_depth, 0
    tracer.emit(ir.Bind(elected, call("T.ptx.elect_sync", "elect"), span=here()))
    tracer.conditional_depth = depth
    return Symbol(elected)


@_named("cuda.cta_sync")
def _cta_sync() -> None:
    roles.sync_threads()


@_named("cuda.warp_sync")
def _warp_sync() -> None:
    roles.sync_warp()


@_named("cuda.cluster_sync")
def _cluster_sync() -> None:
    barriers.cluster_sync()
