"""`T.Kernel`, and the indices of the block and the thread inside it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilery import dtypes, ir
from tilery.ir.verifier.clusters import check_cluster
from tilery.language import loops, promotion
from tilery.language.diagnostics import Traced, builtin, describe, here, mistake
from tilery.language.rewriter import Pattern
from tilery.language.scalars import Scalar, Symbol, as_int, plain, static_int
from tilery.language.tracer import Block, Kind, current

_DEFAULT_THREADS = 128
MIXED_DIALECTS = (
    "a function cannot have both T.device_entry() and T.Kernel, whose rules differ",
    "make each kernel a function of its own",
)


class Launcher(Traced):
    """The context manager that `T.Kernel` gives."""

    def __init__(
        self, grid: list[Scalar], threads: tuple[int, ...], prelude: str, cluster: tuple[int, ...] = (1, 1, 1)
    ) -> None:
        self._grid, self._threads, self._prelude, self._cluster = grid, threads, prelude, cluster
        self._pattern: Pattern = "bx" if len(grid) == 1 else ("bx", "by", "bz")[: len(grid)]
        self._block: Block | None = None

    def describe(self) -> str:
        return "a T.Kernel block"

    def __iter__(self) -> Iterator[Any]:
        raise mistake("T.Kernel is a block, not a loop", "write `with T.Kernel(...) as bx:`")

    def binding(self, pattern: Pattern) -> Launcher:
        """Take the names of the block indices from the target of `as`."""
        self._pattern = pattern
        return self

    def __enter__(self) -> Any:
        tracer = current("T.Kernel")
        if tracer.scopes:
            raise mistake(*MIXED_DIALECTS)
        if tracer.launch is not None:
            raise mistake("T.Kernel blocks cannot nest", "put them one after the other")
        if tracer.innermost(Kind.PARALLEL):
            raise mistake("T.Kernel cannot be inside T.Parallel", "add the loop's extent to the grid")
        names = loops.index_names(self._pattern, len(self._grid), "T.Kernel")
        grid = tuple(extent.expr for extent in self._grid)
        tracer.launched_at = tracer.now()
        blocks = tuple(loops.index_var(tracer, *each) for each in zip(names, grid, strict=True))
        threads = tuple(
            loops.index_var(tracer, name, promotion.typed(count))
            for name, count in zip(("tx", "ty", "tz"), self._threads, strict=True)
        )
        tracer.launch = ir.Launch(
            blocks, grid, threads, self._threads, (), self._prelude, cluster=self._cluster, span=here()
        )
        check_cluster(tracer.launch)
        self._block = tracer.open(Kind.KERNEL, blocks + threads)
        return loops.packed(list(map(Scalar, blocks)), self._pattern)

    def __exit__(self, exception_type: object, *others: object) -> None:
        if exception_type is None:
            tracer = current("T.Kernel")
            assert tracer.launch is not None and self._block is not None
            tracer.emit_compound(replace(tracer.launch, body=tracer.prologue + tracer.close(self._block)))
            tracer.launch, tracer.prologue = None, ()


@builtin
def Kernel(
    *blocks: object,
    threads: object = None,
    prelude: str | None = None,
    is_cpu: bool = False,
    cluster_dims: object = None,
) -> Launcher:
    """A grid of independent blocks, each of which runs the body on `threads` threads."""
    current("T.Kernel").on_kernel()
    if len(blocks) > 3:
        raise mistake(
            f"a grid has at most 3 extents, but T.Kernel is given {len(blocks)}",
            "multiply two of them together, and split the index with // and %",
        )
    if not isinstance(prelude, str | None):
        raise mistake(f"prelude must be C text, but is {describe(prelude)}", "pass a string, or None")
    grid = [loops.index_bound(extent, "an extent of T.Kernel") for extent in blocks or (1,)]
    if any((as_int(extent) or 0) < 0 for extent in grid):
        raise mistake("an extent of T.Kernel is negative", "give each extent 0 or more blocks")
    if threads is None:
        threads = 1 if is_cpu else _DEFAULT_THREADS
    cluster = dimensions(1 if cluster_dims is None else cluster_dims, "cluster_dims", "cluster")
    return Launcher(grid, dimensions(threads, "threads", "block"), prelude or "", cluster)


@builtin
def ClusterKernel(
    *blocks: object, cluster_dims: object, threads: object = None, prelude: str | None = None
) -> Launcher:
    """A `Kernel` whose grid, still counted in blocks, is divided into clusters that run together."""
    return Kernel(*blocks, threads=threads, prelude=prelude, cluster_dims=cluster_dims)


def dimensions(given: object, role: str, of: str) -> tuple[int, ...]:
    """The three extents of a block or a cluster."""
    counts = [static_int(count, role) for count in (given if isinstance(given, tuple | list) else [given])]
    if not 1 <= len(counts) <= 3 or not all(1 <= count <= dtypes.int32.max_value for count in counts):
        raise mistake(f"{role}={given!r} is not a {of}'s size", "give one to three positive ints")
    return (*counts, 1, 1)[:3]


def enclosing_launch(what: str) -> ir.Launch:
    tracer = current(what)
    if tracer.scopes:
        raise mistake(
            f"{what} belongs to T.Kernel, and this is a thread-level kernel",
            "use T.thread_id, T.cta_id and their kin, and the instructions of T.ptx",
        )
    launch = tracer.launch
    if launch is None:
        raise mistake(f"{what} is used outside T.Kernel", "move it inside `with T.Kernel(...)`")
    return launch


def _axis(dim: object) -> int:
    axis = static_int(dim, "dim")
    if not 0 <= axis < 3:
        raise mistake(f"there is no dimension {axis} of threads or blocks", "pass 0, 1 or 2")
    return axis


@builtin
def get_thread_bindings() -> list[Scalar]:
    return [Symbol(var) for var in enclosing_launch("a thread index").thread_vars]


@builtin
def get_block_bindings() -> list[Scalar]:
    return [Symbol(var) for var in enclosing_launch("a block index").block_vars]


@builtin
def get_thread_extents() -> list[int]:
    return list(enclosing_launch("a thread extent").threads)


@builtin
def get_block_extents() -> list[int | Scalar]:
    grid, tracer = enclosing_launch("a block extent").grid, current("a block extent")
    return [*(plain(tracer.as_of(tracer.launched_at, extent)) for extent in grid), 1, 1][:3]


@builtin
def get_thread_binding(dim: object = 0) -> Scalar:
    return get_thread_bindings()[_axis(dim)]


@builtin
def get_block_binding(dim: object = 0) -> int | Scalar:
    indices: list[int | Scalar] = [*get_block_bindings(), 0, 0]
    return indices[_axis(dim)]


@builtin
def get_thread_extent(dim: object = 0) -> int:
    return get_thread_extents()[_axis(dim)]


@builtin
def get_block_extent(dim: object = 0) -> int | Scalar:
    return get_block_extents()[_axis(dim)]


class HardwareIndex(Symbol):
    """What `T.thread_binding` gives: a value, and also a loop in which each thread runs its own iteration."""

    __slots__ = ()


@builtin
def thread_binding(
    start: object, stop: object = None, thread: str | None = None, *, annotations: object = None
) -> Scalar:
    if isinstance(stop, str):
        stop, thread = None, stop
    if stop is None:
        start, stop = 0, start
    launch = enclosing_launch("T.thread_binding")
    tags = [f"{kind}Idx.{axis}" for kind in ("thread", "block") for axis in "xyz"]
    extents = (*map(promotion.typed, launch.threads), *launch.grid)
    known = dict(zip(tags, zip(launch.thread_vars + launch.block_vars, extents, strict=True), strict=False))
    thread = thread or tags[0]
    if thread not in known:
        raise mistake(f"this kernel has no index {thread!r}", f"use one of {', '.join(known)}")
    var, extent = known[thread]
    difference = current("T.thread_binding").facts.difference(loops.index_bound(stop, "stop").expr, extent)
    if as_int(start) != 0 or difference != (0, 0):
        raise mistake(
            f"{thread} runs from 0 to {plain(extent)} in this kernel, not from {start} to {stop}",
            "give the same extent as T.Kernel does",
        )
    return HardwareIndex(var)
