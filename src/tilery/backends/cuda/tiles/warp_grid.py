"""How warps share a product, and where the tensor cores keep its operands.

The layouts are those of "Matrix Fragments for mma.m16n8k16" in the PTX ISA, and of its siblings. Counted in
bytes they are all the same, and wgmma stacks four of them.
"""

from __future__ import annotations

from typing import NamedTuple

from tilery.ir import Gemm, WarpPolicy, build
from tilery.layout.threads import Digit, ThreadLayout

ROWS, COLUMNS = 16, 8  # of one warp's instruction


class Product(NamedTuple):
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, op: Gemm) -> Product:
        m, n = build.static_ints(op.c.extents[-2:])
        return cls(m, n, build.static_ints(op.b.extents[-2:])[op.transpose_b])


class WarpGrid(NamedTuple):
    """Warps take turns down the rows, 16 at a time, and each has one stretch of the columns."""

    product: Product
    down: int
    across: int

    @classmethod
    def choose(cls, product: Product, warps: int, policy: WarpPolicy) -> WarpGrid:
        """The one with the least work for a warp. Warps that are left over repeat the work of others."""

        def cost(grid: WarpGrid) -> tuple[int, ...]:
            first = {WarpPolicy.FULL_ROW: grid.row_steps, WarpPolicy.FULL_COLUMN: grid.column_steps}
            # A step of A is twice the words of one of B.
            work = 4 * grid.row_steps * grid.column_steps + 2 * grid.row_steps + grid.column_steps
            return first.get(policy, 0), work, grid.across, grid.down

        grids = (
            cls(product, down, across)
            for down in range(1, warps + 1)
            for across in range(1, warps // down + 1)
        )
        return min(grids, key=cost)

    @property
    def row_steps(self) -> int:
        return -(-self.product.m // (ROWS * self.down))

    @property
    def column_steps(self) -> int:
        return -(-self.product.n // (COLUMNS * self.across))

    def of_c(self) -> ThreadLayout:
        stretch = COLUMNS * self.column_steps
        return ThreadLayout(
            (self.product.m, self.product.n),
            (Digit(4, 1, 2), Digit(8, 0, 1), Digit(self.down, 0, ROWS), Digit(self.across, 1, stretch)),
            (
                Digit(2, 1, 1),
                Digit(2, 0, 8),
                Digit(self.column_steps, 1, COLUMNS),
                Digit(self.row_steps, 0, ROWS * self.down),
            ),
        )

    def of_interleaved_c(self) -> ThreadLayout:
        """As `of_c`, where two steps take the even and the odd ones of 16 columns."""
        pairs, stretch = self.column_steps // 2, COLUMNS * self.column_steps
        return ThreadLayout(
            (self.product.m, self.product.n),
            (Digit(4, 1, 4), Digit(8, 0, 1), Digit(self.down, 0, ROWS), Digit(self.across, 1, stretch)),
            (
                Digit(4, 1, 1),
                Digit(2, 0, 8),
                Digit(pairs, 1, 2 * COLUMNS),
                Digit(self.row_steps, 0, ROWS * self.down),
            ),
        )

    def of_a(self, depth: int, along: Depth) -> ThreadLayout:
        """Of `depth` terms, which lie `along` one axis. Registers go by row step within depth step."""
        m, step = 1 - along.axis, along.step
        return ThreadLayout(
            along.shape(self.product.m, depth),
            (along.lanes, Digit(8, m, 1), Digit(self.down, m, ROWS), Digit(self.across)),
            (
                along.word,
                Digit(2, m, 8),
                along.halves,
                Digit(self.row_steps, m, ROWS * self.down),
                Digit(-(-depth // step), along.axis, step),
            ),
        )

    def of_b(self, depth: int, along: Depth) -> ThreadLayout:
        """Of one step, which has `depth` terms."""
        n = 1 - along.axis
        return ThreadLayout(
            along.shape(self.product.n, depth),
            (
                along.lanes,
                Digit(8, n, 1),
                Digit(self.down),
                Digit(self.across, n, COLUMNS * self.column_steps),
            ),
            (along.word, along.halves, Digit(self.column_steps, n, COLUMNS)),
        )


class Depth(NamedTuple):
    """The digits of one step along K, which is `axis` of an operand as it is stored.

    The order of a sum's terms is free if A and B agree on it. When `paired`, a thread has two neighbouring
    words, as it has of C, so that one product's float32 result can be the next one's A.
    """

    axis: int
    per_word: int
    paired: bool = False

    @property
    def step(self) -> int:
        return 8 * self.per_word

    @property
    def word(self) -> Digit:
        return Digit(self.per_word, self.axis, 1)

    @property
    def lanes(self) -> Digit:
        return Digit(4, self.axis, self.per_word * (2 if self.paired else 1))

    @property
    def halves(self) -> Digit:
        return Digit(2, self.axis, self.per_word * (1 if self.paired else 4))

    def shape(self, other: int, depth: int) -> tuple[int, int]:
        return (other, depth) if self.axis else (depth, other)
