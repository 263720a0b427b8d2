"""Say in each printed line where it comes from. That also decides, for all targets, how often it prints."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.dtypes import is_narrow_float
from tilery.ir import Expr, Launch, Node, Parallel, PrimFunc, Print, Stmt, Var, build
from tilery.ir.effects import prints
from tilery.ir.traversal import map_children
from tilery.passes.variance import Variance

_Piece = str | Expr


def label_prints(func: PrimFunc) -> PrimFunc:
    """Before:  T.print(n, "n"); T.print(A[tx])
    After:   print("[block ", bx, "] n: ", n); print("[block ", bx, ", thread ", tx, "] ", A[tx])

    Inside a `Parallel` the iteration stands in the thread's place. Narrow floats become float32.
    """

    def rule(node: Node) -> Any:
        if isinstance(node, Launch):
            return _labelled(node, node, Variance(node), ())
        return map_children(node, rule) if isinstance(node, Stmt) else node

    return map_children(func, rule) if prints(func) else func


def _labelled(node: Node, launch: Launch, variance: Variance, iteration: tuple[Var, ...]) -> Any:
    if not isinstance(node, Print):
        counters = node.vars if isinstance(node, Parallel) else iteration
        is_leaf = not isinstance(node, Stmt)
        return (
            node if is_leaf else map_children(node, lambda part: _labelled(part, launch, variance, counters))
        )
    pieces: list[_Piece] = ["[block ", *_coordinates(launch.block_vars)]
    for var in iteration:
        pieces += (f", {var.name}=", var)
    if not iteration and variance.varies(node):
        rank = max(axis for axis, extent in enumerate(launch.threads, start=1) if extent > 1)
        pieces += (", thread ", *_coordinates(launch.thread_vars[:rank]))
    pieces += ("] ", node.texts[0])
    for value, text in zip(node.values, node.texts[1:], strict=True):
        is_narrow = is_narrow_float(value.dtype)
        pieces += (build.cast(value, dtypes.float32) if is_narrow else value, text)
    return _joined(node, pieces)


def _coordinates(counters: tuple[Var, ...]) -> list[_Piece]:
    listed = [piece for var in counters for piece in (", ", var)][1:]
    return [*counters] if len(counters) == 1 else ["(", *listed, ")"]


def _joined(node: Print, pieces: list[_Piece]) -> Print:
    texts, values = [""], []
    for piece in pieces:
        if isinstance(piece, str):
            # No stream takes a lone surrogate, and C's strings end at a NUL.
            texts[-1] += piece.encode(errors="backslashreplace").decode().replace("\0", "\\0")
        else:
            texts.append("")
            values.append(piece)
    return replace(node, texts=tuple(texts), values=tuple(values))
