"""The matrix unit of CUDA: which instruction takes a product, and which copies go by matrices."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

from tilery import dtypes
from tilery.backends.cuda.tiles.code import WARP_SIZE
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, move_matrices
from tilery.backends.cuda.tiles.mma import plan_mma
from tilery.backends.cuda.tiles.tile_flow import Obstacle
from tilery.backends.cuda.tiles.warp_grid import Product
from tilery.backends.cuda.tiles.wgmma import plan_wgmma
from tilery.backends.gpu.tiles.unit import GemmPlan, Registers, Site
from tilery.ir import Body, Copy, Gemm, Region, Scope, Var, WarpPolicy, build
from tilery.passes.remarks import remark

# The name in PTX of each dtype that the instructions take.
_KINDS = {
    dtypes.float16: "f16",
    dtypes.bfloat16: "bf16",
    dtypes.float32: "tf32",
    dtypes.int8: "s8",
    dtypes.uint8: "u8",
}


@dataclass(frozen=True, slots=True)
class TensorCores:
    allows_tf32: bool  # for any float32 product
    has_wgmma: bool
    has_stmatrix: bool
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

    def _kind(self, op: Gemm, site: Site) -> str:
        a, b, c = (each.buffer.dtype for each in (op.a, op.b, op.c))
        sums_fit = c.is_float and c.bits <= 32 if a.is_float else c == dtypes.int32
        if a != b or a not in _KINDS or not sums_fit:
            raise Obstacle(f"they do not add {a} times {b} to {c}")
        if a == dtypes.float32 and not (op.allows_tf32 or self.allows_tf32):
            raise Obstacle(
                "they would drop 13 bits of float32, which only T.tfloat32 tiles or fast math allow"
            )
        if not site.group.is_whole_warps(WARP_SIZE):
            raise Obstacle("its threads are not whole warps")
        return _KINDS[a]

    def lower_copy(
        self, op: Copy, src: Region | Registers, dst: Region | Registers, site: Site
    ) -> Body | None:
        if not op.is_plain or op.atomic or src.buffer.dtype != dst.buffer.dtype:
            return None
        match src, dst:
            case Region() as tile, Registers() as fragment:
                name = "ldmatrix"
            case Registers() as fragment, Region() as tile if self.has_stmatrix:
                name = "stmatrix"
            case _:
                return None
        layout = fragment.layout
        if (
            tile.buffer.scope is not Scope.SHARED
            or tuple(map(build.as_int, tile.extents[-2:])) != layout.shape
        ):
            return None
        if name == "stmatrix" and layout.register_count * site.group.count != math.prod(layout.shape):
            return None  # Padding or replicas would be written too.
        body = move_matrices(name, tile, fragment, site)
        return body and bounds_checks(tile, site.known) + body
