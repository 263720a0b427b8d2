"""Copies into the tiles that `wgmma` reads, in the order in which those are stored."""

from __future__ import annotations

from dataclasses import replace

from tilery.backends.cuda.tiles.code import total
from tilery.backends.gpu.swizzle import LINE_BYTES, Swizzle
from tilery.ir import Copy, CopyMode, For, Gemm, LoopKind, Node, PrimFunc, Region, Scope, build
from tilery.ir.traversal import rewrite, walk


def copy_by_panels(func: PrimFunc) -> PrimFunc:
    """Narrow panels all start in one bank, so threads that copied along a whole row would conflict.

    Before:  T.copy(A[0:64, 0:48], S)                      # of halves, in three panels
    After:   for p in T.unroll(3): T.copy(A[0:64, 16 * p : 16 * p + 16], S[:, 16 * p : 16 * p + 16])
    """
    operands = {each.buffer for node in walk(func) if isinstance(node, Gemm) for each in (node.a, node.b)}

    def rule(node: Node) -> Node:
        if not isinstance(node, Copy) or node.mode is CopyMode.BULK or node.multicast:
            return node
        src, dst = node.src, node.dst
        if (src.buffer.scope, dst.buffer.scope) != (Scope.GLOBAL, Scope.SHARED) or dst.buffer not in operands:
            return node
        swizzle = Swizzle.described(dst.buffer)
        if not swizzle or swizzle.span_bytes in (LINE_BYTES, swizzle.row_bytes):
            return node
        if dst.extents[-1] != dst.buffer.shape[-1]:
            return node
        panel, width = build.var("panel"), swizzle.span_bytes // dst.buffer.dtype.bytes

        def part(of: Region) -> Region:
            starts, extents, axis = list(of.starts), list(of.extents), of.axes[-1]
            starts[axis], extents[axis] = total(starts[axis], (panel, width)), build.index(width)
            return replace(of, starts=tuple(starts), extents=tuple(extents))

        count = build.index(swizzle.row_bytes // swizzle.span_bytes)
        body = (replace(node, src=part(src), dst=part(dst)),)
        return For(panel, build.index(0), count, body, LoopKind.UNROLL, span=node.span)

    return rewrite(func, rule)
