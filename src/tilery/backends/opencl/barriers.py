"""Keeps barriers in shapes that every driver compiles rightly."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery import dtypes
from tilery.ir import Call, Evaluate, If, Node, PrimFunc, While
from tilery.ir.traversal import rewrite, walk
from tilery.passes.simplify import escaping_jumps

_BARRIER = Evaluate(Call("sync_threads", (), dtypes.int32))


def close_branches(func: PrimFunc) -> PrimFunc:
    """Follow each branch that holds a barrier with another, which all of its threads reach too.

    PoCL copies the code after such a branch into both arms, and mixes up the threads' values in the copies.

    It does the same with a branch that ends the body of a `While`, so a barrier ends that too.

    Before:  if b > 0: (...; T.sync_threads(); ...)
    After:   if b > 0: (...; T.sync_threads(); ...)
             T.sync_threads()
    """

    def rule(node: Node) -> Any:
        if isinstance(node, If) and not escaping_jumps((node,)):
            if _holds_barrier(node):
                return node, _BARRIER
        if isinstance(node, While) and _holds_barrier(node) and node.body[-1] != _BARRIER:
            return replace(node, body=(*node.body, _BARRIER))
        return node

    return rewrite(func, rule)


def _holds_barrier(node: Node) -> bool:
    return any(isinstance(each, Call) and each.op == "sync_threads" for each in walk(node))
