"""`T.gemm` as `mma.sync`: each warp loads its operands into registers, and multiplies them there."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.byte_operands import can_interleave, load_interleaved, on_interleaved_sums
from tilery.backends.cuda.tiles.code import WORD_BYTES, instruction, register, repeated, total
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, load_elements, move_matrices
from tilery.backends.cuda.tiles.warp_grid import ROWS, Depth, Product, WarpGrid
from tilery.backends.cuda.tiles.widening import WIDENED, widen
from tilery.backends.gpu.tiles.unit import GemmOperands, GemmPlan, Registers, Site
from tilery.ir import Allocate, Body, Buffer, Expr, Gemm, LoopKind, Region, Scope, WarpPolicy, build
from tilery.ir.warps import WARP_SIZE
from tilery.layout.threads import ThreadLayout

# Instructions of one warp. A longer product keeps its loop over K, to fit the instruction cache.
_MOST_UNROLLED = 512


def plan_mma(op: Gemm, kind: str, site: Site, policy: WarpPolicy) -> GemmPlan | None:
    """`kind` is the instruction's type in PTX. Gives None for a fragment A that would need padding."""
    product, per_word = Product.of(op), WORD_BYTES // op.b.buffer.dtype.bytes
    grid = WarpGrid.choose(product, site.group.count // WARP_SIZE, policy)
    in_registers = op.a.buffer.scope is Scope.FRAGMENT
    # Such a B is loaded word by word in any case.
    paired = in_registers and per_word == 1 and not op.transpose_b
    along_a = Depth(int(not op.transpose_a), per_word, paired)
    along_b = Depth(int(op.transpose_b), per_word, paired)
    if in_registers and (product.k % along_a.step or product.m % (ROWS * grid.down)):
        return None

    interleaves = per_word == 4 and not op.transpose_b and can_interleave(op.b, grid, site.known)
    passes = 2 if kind == "f16" and op.b.buffer.dtype in WIDENED else 1

    def emit(operands: GemmOperands) -> Body:
        a, b, c = operands.a, operands.b, operands.c

        def step(place: Expr, depth: int, known: Analyzer) -> Body:
            here = site._replace(known=known)
            if interleaves:
                loads, b_words = load_interleaved(b, grid, place, here)
            else:
                loads, b_words = _load(b, grid.of_b(depth, along_b), along_b, place, here)
            if isinstance(a, Region):
                a_loads, a_words = _load(a, grid.of_a(depth, along_a), along_a, place, here)
                loads, a_first = a_loads + loads, total()
            else:
                a_words, a_first = a.buffer, total((place, grid.row_steps))
            if passes > 1:
                for_a, a_words = widen(a_words, total((a_first, 4)), 4 * grid.row_steps, 2, known)
                for_b, b_words = widen(b_words, total(), 2 * grid.column_steps, 1, known)
                loads, a_first = loads + for_a + for_b, total()
            word = WORD_BYTES // b_words.dtype.bytes

            def multiply(n: int, i: Expr, j: Expr, known: Analyzer) -> Body:
                left = register(a_words, total((total((total(a_first, i), passes), n), 4 * word)), known)
                right = register(b_words, total((total((j, passes), n), 2 * word)), known)
                place = total((i, grid.column_steps), j)

                def add_to(array: Buffer, first: Expr) -> Body:
                    sums = register(array, first, known)
                    return (instruction(f"mma_{kind}", replace(sums, writes=True), left, right, sums),)

                if interleaves:
                    return on_interleaved_sums(c.buffer, place, known, add_to)
                return add_to(c.buffer, total((place, 4)))

            def row(n: int, i: Expr, known: Analyzer) -> Body:
                return repeated("j", grid.column_steps, known, partial(multiply, n, i))

            return sum((repeated("i", grid.row_steps, known, partial(row, n)) for n in range(passes)), loads)

        steps, rest = divmod(product.k, along_a.step)
        is_short = steps * passes * grid.row_steps * grid.column_steps <= _MOST_UNROLLED
        kind_of_loop = LoopKind.UNROLL if is_short or in_registers else LoopKind.SERIAL
        body = bounds_checks(b, site.known) + (bounds_checks(a, site.known) if isinstance(a, Region) else ())
        body += repeated(
            "step", steps, site.known, lambda k, known: step(k, along_a.step, known), kind_of_loop
        )
        return body + (step(build.index(steps), rest, site.known) if rest else ())

    sums = grid.of_interleaved_c() if interleaves else grid.of_c()
    return GemmPlan(sums, grid.of_a(product.k, along_a) if in_registers else None, emit)


def _load(tile: Region, layout: ThreadLayout, along: Depth, step: Expr, site: Site) -> tuple[Body, Buffer]:
    """One step of an operand, whose missing terms are zeros."""
    starts, depth = list(tile.starts), layout.shape[along.axis]
    starts[along.axis - 2] = total(starts[along.axis - 2], (step, along.step))
    part = replace(tile, starts=tuple(starts), extents=(*tile.extents[:-2], *map(build.index, layout.shape)))
    words = build.buffer(f"{tile.buffer.name}_part", (layout.register_count,), tile.buffer.dtype, Scope.LOCAL)
    fragment = Registers(words, layout)
    loads = move_matrices("ldmatrix", part, fragment, site) if depth == along.step else None
    return (Allocate(words), *(loads or load_elements(part, fragment, site, along.axis, depth))), words
