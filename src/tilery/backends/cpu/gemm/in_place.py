"""A piece of global memory that is a panel already is not copied for a product."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from tilery.arith import Analyzer
from tilery.backends.cpu.gemm.operands import compute_type, is_inside, is_one_panel
from tilery.ir import Allocate, Body, Buffer, Copy, Gemm, Node, PrimFunc, Scope, Stmt, build
from tilery.ir.effects import accesses, memory_read
from tilery.ir.traversal import rewrite
from tilery.passes.scoped import ScopedRewriter
from tilery.targets.cpu import CpuModel


def read_panels_in_place(func: PrimFunc, cpu: CpuModel) -> PrimFunc:
    """Only `lower_gemms` takes the result, since no other `Gemm` has an operand in global memory.

    Before:  T.copy(W[p, k, 0], panel); T.gemm(a, panel, c)
    After:   T.gemm(a, W[p, k:k + 256, :], c)
    """
    forwarder = _Forwarder(func, cpu)
    func = forwarder.run(func)
    return rewrite(
        func, lambda node: () if isinstance(node, Allocate) and node.buffer in forwarder.gone else node
    )


class _Forwarder(ScopedRewriter):
    def __init__(self, func: PrimFunc, cpu: CpuModel) -> None:
        self.gone: set[Buffer] = set()
        self._uses, self._cpu = Counter(access.buffer.data for access in accesses(func)), cpu

    def visit(self, node: Node, known: Analyzer) -> Any:
        return self.descend(node, known) if isinstance(node, Stmt) else node

    def body(self, body: Body, known: Analyzer) -> Body:
        done: list[Stmt] = []
        for node in super().body(body, known):
            match done[-1:], node:
                case [Copy() as copy], Gemm() as gemm if self._is_needless(copy, gemm, known):
                    self.gone.add(gemm.b.buffer)
                    done[-1] = replace(gemm, b=copy.src)
                case _:
                    done.append(node)
        return tuple(done)

    def _is_needless(self, copy: Copy, gemm: Gemm, known: Analyzer) -> bool:
        source, tile, rank = copy.src, gemm.b.buffer, len(copy.src.starts)
        return (
            copy.dst == gemm.b == build.whole(tile)
            and self._uses[tile.data] == 2
            and not (copy.atomic or gemm.transpose_b or memory_read(source.starts))
            and source.buffer.scope is Scope.GLOBAL
            and source.buffer.strides is None
            and source.buffer.dtype == tile.dtype == compute_type(gemm)
            and source.axes == (rank - 2, rank - 1)
            and source.extents[-2:] == gemm.b.extents[-2:]
            and is_one_panel(source, tile.dtype, self._cpu)
            and is_inside(source, known)
        )
