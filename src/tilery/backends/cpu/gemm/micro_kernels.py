"""A product as loops over register tiles, around micro-kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

from tilery.backends.cpu import vectors
from tilery.backends.cpu.gemm.blocking import Run, panel_width, panels, row_runs, vector_widths
from tilery.backends.cpu.gemm.liveness import Limits
from tilery.backends.cpu.gemm.operands import Matrix
from tilery.backends.cpu.gemm.prefetch import (
    Upcoming,
    line_count,
    prefetch_share,
)
from tilery.ir import (
    Bind,
    Body,
    Buffer,
    BufferLoad,
    BufferStore,
    Expr,
    For,
    If,
    LoopKind,
    Scope,
    Section,
    Stmt,
    Var,
    build,
)
from tilery.ir.traversal import substitute
from tilery.targets.cpu import CpuModel

_ZERO = build.index(0)
# More requests at once than a core has room for hold up its arithmetic.
_MOST_LINES_AT_ONCE = 32
_SHALLOWEST_PIECE = 32

# Gives the buffer and indices of B's element at a panel number, a depth and a column of that panel.
PanelElement = Callable[[Expr, Expr, int], tuple[Buffer, tuple[Expr, ...]]]


class Product:
    """`c += a @ b` for operands that all have the dtype of the sums."""

    def __init__(
        self, a: Matrix, b: PanelElement, c: Matrix, depth: Expr, clear: Expr, upcoming: Sequence[Upcoming],
        cpu: CpuModel,
    ) -> None:  # fmt: skip
        self._a, self._b, self._c, self._depth, self._clear = a, b, c, depth, clear
        self._upcoming, self._cpu, self._dtype = upcoming, cpu, c.region.buffer.dtype
        rows, columns = c.shape
        self._width = panel_width(columns, self._dtype, cpu)
        self._plan = [
            (run, row_runs(rows, len(vector_widths(run.size, self._dtype, cpu)), cpu))
            for run in panels(columns, self._width)
        ]
        self._steps = sum(run.count * each.count for run, heights in self._plan for each in heights)

    def loops(self, live: Limits) -> Body:
        """A panel of B stays in the first-level cache while all rows of A pass by."""
        body: list[Stmt] = []
        taken = 0
        for run, heights in self._plan:
            panel = build.var("panel")
            first, per_panel = run.start // self._width, sum(each.count for each in heights)
            row_loops: list[Stmt] = []
            for height, earlier in zip(
                heights, accumulate([0, *(each.count for each in heights)]), strict=False
            ):
                tile = build.var("tile")
                step = _affine(taken + earlier - first * per_panel, (panel, per_panel), (tile, 1))
                top = _affine(height.start, (tile, height.size))
                kernel = self._micro_kernel(top, height.size, panel, run, step)
                row_loops.append(For(tile, _ZERO, _needed(height, live[0]), kernel))
            body.append(
                For(
                    panel,
                    build.index(first),
                    build.call("add", _needed(run, live[1]), first),
                    tuple(row_loops),
                )
            )
            taken += run.count * per_panel
        return tuple(body)

    def _micro_kernel(self, top: Expr, height: int, panel: Expr, run: Run, step: Expr) -> Body:
        widths = vector_widths(run.size, self._dtype, self._cpu)
        starts = [0, *accumulate(widths)]
        sums = {
            (i, j): build.buffer(f"c{i}_{j}", (), self._dtype.with_lanes(lanes), Scope.VAR)
            for i in range(height)
            for j, lanes in enumerate(widths)
        }
        k = build.var("k")
        b_row = [
            Bind(
                build.var(f"b{j}", self._dtype.with_lanes(lanes)),
                vectors.load(*self._b(panel, k, starts[j]), lanes),
            )
            for j, lanes in enumerate(widths)
        ]
        terms: list[Stmt] = [*b_row]
        for i in range(height):
            a = build.var(f"a{i}", self._dtype)
            terms.append(Bind(a, BufferLoad(self._a.region.buffer, self._a.at(build.call("add", top, i), k))))
            for j, b in enumerate(b_row):
                product = build.call("mul", vectors.broadcast(a, widths[j]), b.var)
                terms.append(
                    BufferStore(sums[i, j], (), build.call("add", BufferLoad(sums[i, j], ()), product))
                )

        # C is added at the end, so that its loads overlap with the next tile's products.
        def finish(adds: bool) -> Body:
            stores: list[Stmt] = []
            for (i, j), total in sums.items():
                indices = self._c.at(build.call("add", top, i), _affine(starts[j], (panel, self._width)))
                value: Expr = BufferLoad(total, ())
                if adds:
                    value = build.call("add", vectors.load(self._c.region.buffer, indices, widths[j]), value)
                stores.append(vectors.store(self._c.region.buffer, indices, value))
            return tuple(stores)

        zeros = (
            part for total in sums.values() for part in vectors.variable(total, build.const(0, total.dtype))
        )
        fetches, products = self._with_fetches(k, tuple(terms), step)
        body = (*zeros, products, If(self._clear, finish(False), finish(True)))
        return (*fetches, Section(f"micro_kernel_{height}x{run.size}", body))

    def _with_fetches(self, k: Var, terms: Body, step: Expr) -> tuple[Body, Stmt]:
        """What to fetch beforehand, and the loop over `k`. Many fetches are spread between pieces of it."""
        depth = self._a.shape[1]
        lines = sum(line_count(each.region) for each in self._upcoming) // self._steps
        pieces = min(-(-lines // _MOST_LINES_AT_ONCE), depth // _SHALLOWEST_PIECE)
        if pieces < 2:
            fetches = tuple(prefetch_share(each, step, self._steps) for each in self._upcoming)
            return fetches, For(k, _ZERO, self._depth, terms, LoopKind.UNROLL)
        size = 1 << (depth // pieces).bit_length() - 1
        piece, pieces = build.var("piece"), -(-depth // size)
        turn, first = _affine(0, (step, pieces), (piece, 1)), _affine(0, (piece, size))
        fetches = tuple(prefetch_share(each, turn, self._steps * pieces) for each in self._upcoming)
        left = build.call("min", build.call("sub", self._depth, first), size)
        part = For(k, _ZERO, left, substitute(terms, {k: build.call("add", first, k)}), LoopKind.UNROLL)
        return (), For(piece, _ZERO, build.index(pieces), (*fetches, part))


def _needed(run: Run, live: Expr | None) -> Expr:
    """How many tiles of `run` hold any of the first `live` elements."""
    if live is None:
        return build.index(run.count)
    tiles = build.call("floordiv", build.call("add", live, run.size - 1 - run.start), run.size)
    return build.call("min", tiles, run.count)


def _affine(constant: int, *terms: tuple[Expr, int]) -> Expr:
    total: Expr = build.index(constant)
    for term, factor in terms:
        total = build.call("add", total, build.call("mul", term, factor))
    return total
