"""`T.gemm` as `wgmma`: groups of four warps multiply straight from shared memory, asynchronously.

Descriptors follow "Shared Memory Matrix Layout" and "Matrix Descriptor Format" in the PTX ISA.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import WORD_BYTES, instruction, register, repeated, total
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, is_multiple
from tilery.backends.cuda.tiles.tile_flow import Obstacle, size_bytes
from tilery.backends.cuda.tiles.warp_grid import COLUMNS, Depth, Product, WarpGrid
from tilery.backends.gpu.swizzle import Swizzle, described_address
from tilery.backends.gpu.tiles.unit import GemmOperands, GemmPlan, Site
from tilery.ir import AddressOf, Body, Buffer, Call, Evaluate, Expr, Gemm, Region, Scope, Var, build
from tilery.ir.warps import WARP_SIZE

GROUP_WARPS = 4
GROUP_THREADS = GROUP_WARPS * WARP_SIZE
_GROUP_ROWS, _MOST_COLUMNS = 64, 256  # of one instruction
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}


def pinned(registers: Buffer) -> Evaluate:
    address = AddressOf(registers, (build.index(0),), writes=True)
    op = "pin_f32" if registers.dtype == dtypes.float32 else "pin_b32"
    return instruction(op, address, size_bytes(registers) // WORD_BYTES)


class _Matrix(NamedTuple):
    """An operand in shared memory."""

    tile: Region
    along: Depth
    swizzle: Swizzle

    @classmethod
    def of(cls, tile: Region, along: Depth, undescribable: Collection[Var], known: Analyzer) -> _Matrix:
        name, swizzle = tile.buffer.name, Swizzle.described(tile.buffer)
        if swizzle is None:
            raise Obstacle(f"{name} is not made of eight rows at a time, each a multiple of 32 bytes")
        if tile.buffer.data in undescribable:
            raise Obstacle(f"{name} is also reached by its address, or as a matrix of another shape")
        if along.axis == 0 and along.per_word != 2:
            raise Obstacle(
                f"{name} does not have K as its last axis, which only 16-bit operands can do without"
            )
        found = cls(tile, along, swizzle)
        column = tile.starts[-1]
        step = along.step if along.axis and build.as_int(column) is not None else found.span
        if not (is_multiple(tile.starts[-2], 8, known) and is_multiple(column, step, known)):
            raise Obstacle(f"the slice of {name} does not start on a boundary of its swizzle")
        return found

    @property
    def span(self) -> int:
        return self.swizzle.span_bytes // self.tile.buffer.dtype.bytes

    def can_start_every(self, count: int) -> bool:
        """Along M or N."""
        return self.along.axis == 1 or count % self.span == 0

    def descriptor(self, first: Expr, further: Expr, step: Expr, known: Analyzer) -> Expr:
        """Of one `step` along K, from `first + further` along M or N. Only `first` varies by thread."""
        swizzle, size = self.swizzle, self.tile.buffer.dtype.bytes
        *leading, row, column = self.tile.starts
        within = (build.as_int(column) or 0) % self.span
        depth = total((step, self.along.step))
        if self.along.axis:
            origin, down, across = (total(row, first), total(column, -within)), further, total(depth, within)
        else:
            origin, down, across = (row, total(column, first)), depth, further
        offset_bytes = total(
            (down, swizzle.span_bytes),
            (build.call("floordiv", across, self.span), swizzle.panel_bytes),
            (build.call("floormod", across, self.span), size),
        )
        # The "leading" stride leads to the next panel, which a step along K never does.
        leading_bytes = 16 if self.along.axis else swizzle.panel_bytes
        fields = leading_bytes >> 4 << 16 | swizzle.repeat_bytes >> 4 << 32
        fields |= _SWIZZLE_MODES[swizzle.span_bytes] << 62
        address = described_address(AddressOf(self.tile.buffer, (*leading, *map(known.simplify, origin))))
        start = build.cast(Call("address_field", (address,), dtypes.uint32), dtypes.uint64)
        offset = build.cast(known.simplify(build.call("floordiv", offset_bytes, 16)), dtypes.uint64)
        return build.call("add", build.call("bit_or", start, fields), offset)


def plan_wgmma(op: Gemm, kind: str, site: Site, undescribable: Collection[Var]) -> GemmPlan:
    """Raises `Obstacle` where it cannot apply. An asynchronous product is left for the program to commit."""
    product, per_word = Product.of(op), WORD_BYTES // op.b.buffer.dtype.bytes
    along_a, along_b = Depth(int(not op.transpose_a), per_word), Depth(int(op.transpose_b), per_word)
    if not site.group.is_whole_warps(GROUP_THREADS):
        raise Obstacle(f"its threads are not whole groups of {GROUP_THREADS}")
    if product.m % _GROUP_ROWS or product.n % COLUMNS or product.k % along_a.step:
        raise Obstacle(f"M, N and K are not multiples of {_GROUP_ROWS}, {COLUMNS} and {along_a.step}")
    in_registers = op.a.buffer.scope is Scope.FRAGMENT
    if not in_registers:
        _Matrix.of(op.a, along_a, undescribable, site.known)
    matrix = _Matrix.of(op.b, along_b, undescribable, site.known)
    grid, width = _share_out(product, site.group.count // GROUP_THREADS, matrix)
    stretch, groups_down = COLUMNS * grid.column_steps, grid.down // GROUP_WARPS
    group = build.call("floordiv", site.thread, GROUP_THREADS)
    first_row = total((build.call("floormod", group, groups_down), _GROUP_ROWS))
    first_column = total(
        (build.call("floormod", build.call("floordiv", group, groups_down), grid.across), stretch)
    )

    def emit(operands: GemmOperands) -> Body:
        a, b, c = operands.a, matrix._replace(tile=operands.b), operands.c.buffer
        flips = () if per_word != 2 else (op.transpose_a, not op.transpose_b)[in_registers:]

        def multiply(step: Expr, i: Expr, j: Expr, known: Analyzer) -> Body:
            sums = register(c, total((i, stretch // 2), (j, width // 2)), known, writes=True)
            if isinstance(a, Region):
                rows = total((i, _GROUP_ROWS * groups_down))
                left = _Matrix.of(a, along_a, undescribable, known).descriptor(first_row, rows, step, known)
            else:
                left = register(a.buffer, total((total((step, grid.row_steps), i), 4 * per_word)), known)
            right = b.descriptor(first_column, total((j, width)), step, known)
            adds = known.simplify(
                build.call("or", build.call("gt", step, 0), build.call("not", operands.clear))
            )
            name = f"wgmma_{kind}_registers" if in_registers else f"wgmma_{kind}"
            return (instruction(name, sums, left, right, adds, width, *flips),)

        def one_step(step: Expr, known: Analyzer) -> Body:
            def row(i: Expr, known: Analyzer) -> Body:
                return repeated("j", stretch // width, known, lambda j, known: multiply(step, i, j, known))

            return repeated("i", grid.row_steps, known, row)

        body = bounds_checks(b.tile, site.known)
        body += bounds_checks(a, site.known) if isinstance(a, Region) else (pinned(a.buffer),)
        body += (pinned(c), instruction("wgmma_fence"))
        body += repeated("step", product.k // along_a.step, site.known, one_step)
        if operands.must_finish or not op.is_async:
            body += (instruction("wgmma_commit"), instruction("gemm_wait", 0), pinned(c))
        return body

    return GemmPlan(grid.of_c(), grid.of_a(product.k, along_a) if in_registers else None, emit, clears=True)


def _share_out(product: Product, groups: int, b: _Matrix) -> tuple[WarpGrid, int]:
    """The grid that keeps the most groups busy, by rows if it can, and the columns of one instruction."""
    found = []
    for down in range(1, groups + 1):
        for across in range(1, groups // down + 1):
            if product.m % (_GROUP_ROWS * down) or product.n % (COLUMNS * across):
                continue
            stretch = product.n // across
            for width in range(COLUMNS, min(stretch, _MOST_COLUMNS) + 1, COLUMNS):
                # Integer instructions have fewer shapes.
                exists = b.along.per_word < 4 or width <= 32 or width % 16 == 0
                if exists and stretch % width == 0 and (width == product.n or b.can_start_every(width)):
                    found.append((down * across, down, width, across))
    if not found:
        raise Obstacle(f"no instruction's width divides N = {product.n}")
    _, down, width, across = max(found)
    return WarpGrid(product, GROUP_WARPS * down, across), width
