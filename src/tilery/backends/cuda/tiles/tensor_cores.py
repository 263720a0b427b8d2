"""The matrix unit of CUDA: which instruction takes a product, and which copies go by matrices."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import repeated
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, move_matrices
from tilery.backends.cuda.tiles.mma import plan_mma
from tilery.backends.cuda.tiles.tile_flow import Obstacle
from tilery.backends.cuda.tiles.warp_grid import Product
from tilery.backends.cuda.tiles.wgmma import plan_wgmma
from tilery.backends.cuda.tiles.widening import WIDENED
from tilery.backends.gpu.tiles.unit import GemmPlan, Registers, Site
from tilery.ir import (
    Allocate,
    Body,
    BufferLoad,
    BufferStore,
    Copy,
    Expr,
    Gemm,
    Region,
    Scope,
    Var,
    WarpPolicy,
    build,
)
from tilery.ir.ptx import INSTRUCTIONS
from tilery.ir.warps import WARP_SIZE
from tilery.passes.remarks import remark

# The name in PTX of each dtype that the instructions take.
_KINDS = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "tf32",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
}


@dataclass(frozen=True, slots=True)
class TensorCores:
    arch: str
    allows_tf32: bool  # for any float32 product
    has_wgmma: bool
    undescribable: Collection[Var]

    def plan_gemm(self, op: Gemm, site: Site, whole_rows: bool) -> GemmPlan | None:
        if 0 in Product.of(op):
            return None
        try:
            kind = self._kind(op, site)
        except Obstacle as obstacle:
            remark(f"this T.gemm does not use the tensor cores: {obstacle}", op.span)
            return None
        if self.has_wgmma:
            try:
                return plan_wgmma(op, kind, site, self.undescribable)
            except Obstacle as obstacle:
                remark(f"this T.gemm uses mma.sync, not wgmma: {obstacle}", op.span)
        by_rows = whole_rows or op.a.buffer.scope is Scope.FRAGMENT
        return plan_mma(op, kind, site, WarpPolicy.FULL_ROW if by_rows else op.policy)

    def _has(self, instruction: str) -> bool:
        return INSTRUCTIONS[instruction].exists_on(self.arch)

    def _kind(self, op: Gemm, site: Site) -> str:
        a, b, c = (each.buffer.dtype for each in (op.a, op.b, op.c))
        sums_fit = c.is_float and c.bits <= 32 if a.is_float else c == dtypes.int32
        if a != b or a not in _KINDS or not sums_fit:
            raise Obstacle(f"those of {self.arch} do not add {a} times {b} to {c}")
        if a == dtypes.float32 and not (op.allows_tf32 or self.allows_tf32):
            raise Obstacle(
                "they would drop 13 bits of float32, which only T.tfloat32 tiles or fast math allow"
            )
        if not site.group.is_whole_warps(WARP_SIZE):
            raise Obstacle("its threads are not whole warps")
        return "f16" if a in WIDENED and not self._has(f"mma_{_KINDS[a]}") else _KINDS[a]

    def lower_copy(
        self, op: Copy, src: Region | Registers, dst: Region | Registers, site: Site
    ) -> Body | None:
        if not op.is_plain or op.atomic:
            return None
        match src, dst:
            case Region() as tile, Registers() as fragment if _pair_up(tile, fragment):
                is_exact = tile.buffer.dtype == fragment.buffer.dtype
                body = move_matrices("ldmatrix", tile, fragment, site) if is_exact else None
            case Registers() as fragment, Region() as tile if _pair_up(tile, fragment) and self._has(
                "stmatrix"
            ):
                body = _store_matrices(fragment, tile, site)
            case _:
                return None
        return body and bounds_checks(tile, site.known) + body


def _pair_up(tile: Region, fragment: Registers) -> bool:
    extents = tuple(map(build.as_int, tile.extents[-2:]))
    return tile.buffer.scope is Scope.SHARED and extents == fragment.layout.shape


def _store_matrices(fragment: Registers, tile: Region, site: Site) -> Body | None:
    layout, dtype = fragment.layout, tile.buffer.dtype
    if layout.register_count * site.group.count != math.prod(layout.shape):
        return None  # Padding or replicas would be written too.
    if fragment.buffer.dtype == dtype:
        return move_matrices("stmatrix", tile, fragment, site)
    converted = build.buffer(f"{tile.buffer.name}_part", fragment.buffer.shape, dtype, Scope.LOCAL)

    def convert(place: Expr, known: Analyzer) -> Body:
        return (BufferStore(converted, (place,), build.cast(BufferLoad(fragment.buffer, (place,)), dtype)),)

    stores = move_matrices("stmatrix", tile, Registers(converted, layout), site)
    return stores and (
        Allocate(converted),
        *repeated("r", layout.register_count, site.known, convert),
        *stores,
    )
