"""What Hopper's asynchronous instructions need around them, beyond barriers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilery.backends.cuda.tiles.code import instruction
from tilery.backends.cuda.tiles.wgmma import pinned
from tilery.backends.gpu import shared_memory
from tilery.backends.gpu.groups import launch_of, with_launch
from tilery.ir import (
    AddressOf,
    Allocate,
    Atomic,
    Body,
    Buffer,
    BufferStore,
    Call,
    Evaluate,
    For,
    Gemm,
    If,
    Node,
    PrimFunc,
    Scope,
    Section,
    Stmt,
    Var,
    While,
    build,
)
from tilery.ir.effects import accesses, barrier_memory, memory_written
from tilery.ir.ptx import INSTRUCTIONS
from tilery.ir.traversal import Tree, rewrite, walk
from tilery.passes.simplify import escaping_jumps

_GLOBAL, _SHARED_CTA = 1, 2  # as `fence_proxy_async` numbers the spaces
_RELEASES = ("sync_threads", "sync_named", "arrive_named", "sync_warp", "cluster_arrive", "mbarrier_arrive")


def commit_products(func: PrimFunc) -> PrimFunc:
    """Close a group after each asynchronous product, so that waits count right whatever it becomes.

    Before:  T.wgmma_gemm(A, B, C)
    After:   T.wgmma_gemm(A, B, C); wgmma_commit()
    """

    def rule(node: Node) -> Any:
        if isinstance(node, Gemm) and node.is_async:
            return node, replace(instruction("wgmma_commit"), span=node.span)
        return node

    return rewrite(func, rule)


def pin_accumulators(func: PrimFunc) -> PrimFunc:
    """Tell the C compiler that the program's own waits change the accumulators. Without any, drop the waits.

    Before:  wgmma(C, ...); wgmma_commit(); gemm_wait(0); use(C)
    After:   wgmma(C, ...); wgmma_commit(); gemm_wait(0); pin(C); use(C)
    """
    launch = launch_of(func)
    sections = [node for node in walk(launch) if isinstance(node, Section) and not _calls(node, "gemm_wait")]
    pending = {address.buffer for section in sections for address in _accumulators(section)}
    has_products = bool(_accumulators(launch))

    def visit(body: Body, visible: list[Buffer]) -> Body:
        done: list[Stmt] = []
        visible = list(visible)
        for node in body:
            match node:
                case Evaluate(Call("gemm_wait" | "wgmma_commit")) if not has_products:
                    continue
                case Evaluate(Call("gemm_wait")):
                    done += [node, *(replace(pinned(each), span=node.span) for each in visible)]
                    continue
                case Allocate(buffer) if buffer in pending:
                    visible.append(buffer)
                case If():
                    node = replace(
                        node,
                        then_body=visit(node.then_body, visible),
                        else_body=visit(node.else_body, visible),
                    )
                case For() | While():
                    node = replace(node, body=visit(node.body, visible))
            done.append(node)
        return tuple(done)

    return with_launch(func, replace(launch, body=visit(launch.body, [])))


def _calls(tree: Tree, *prefixes: str) -> list[Call]:
    return [node for node in walk(tree) if isinstance(node, Call) and node.op.startswith(prefixes)]


def _accumulators(tree: Tree) -> list[AddressOf]:
    return [
        call.args[0] for call in _calls(tree, "wgmma_") if call.args and isinstance(call.args[0], AddressOf)
    ]


def fence_proxies(func: PrimFunc) -> PrimFunc:
    """Make ordinary writes to shared memory visible to `wgmma` and to bulk copies, which take another path.

    Before:  S[i] = x; T.sync_threads(); wgmma(C, S, ...)
    After:   S[i] = x; T.fence_proxy_async(); T.sync_threads(); wgmma(C, S, ...)
    """
    launch = launch_of(func)
    uses = tuple(node for node in walk(launch) if _takes_the_other_path(node))
    if launch.thread_level or not uses:
        return func
    places = shared_memory.placements(func)
    used = {each.buffer.data for each in accesses(uses) if each.buffer.scope is Scope.SHARED}
    used -= barrier_memory(launch)
    watched = {
        data
        for data, place in places.items()
        if any(shared_memory.overlap(place, places[other]) for other in used & places.keys())
    }
    return with_launch(func, replace(launch, body=_Fencer(launch.body, watched).body(launch.body, False)[0]))


def _takes_the_other_path(node: Node) -> bool:
    row = INSTRUCTIONS.get(node.op) if isinstance(node, Call) else None
    return row is not None and row.ptx.startswith(
        ("wgmma.mma_async", "cp.async.bulk", "cp.reduce.async.bulk")
    )


class _Fencer:
    """Follows whether a thread may have written `watched` memory since its last fence."""

    def __init__(self, body: Body, watched: set[Var]) -> None:
        self._watched = watched
        self._has_async_writes = not watched.isdisjoint(memory_written(tuple(_calls(body, "move_async"))))
        # Whoever arrives that way is not there to fence, so the reader must.
        self._readers_fence = self._has_async_writes and bool(_calls(body, "mbarrier_arrive_async"))

    def body(self, body: Body, is_dirty: bool) -> tuple[Body, bool]:
        done: list[Stmt] = []
        for node in body:
            match node:
                case If():
                    then_body, after_then = self.body(node.then_body, is_dirty)
                    else_body, after_else = self.body(node.else_body, is_dirty)
                    node, is_dirty = (
                        replace(node, then_body=then_body, else_body=else_body),
                        after_then or after_else,
                    )
                case For() | While():
                    is_dirty = is_dirty or self._leaves_dirty(node.body)
                    node = replace(node, body=self.body(node.body, is_dirty)[0])
                case Section():
                    inner, is_dirty = self.body(node.body, is_dirty)
                    node = replace(node, body=inner)
                case Evaluate(Call("fence_proxy_async", (space,))):
                    is_dirty = is_dirty and build.as_int(space) == _GLOBAL
                case Evaluate(Call(op) as call) if (
                    op.startswith(_RELEASES) or op == "wgmma_fence" or _takes_the_other_path(call)
                ):
                    if (is_dirty and not op.startswith("wgmma")) or (
                        op == "wgmma_fence" and self._readers_fence
                    ):
                        done.append(replace(instruction("fence_proxy_async", _SHARED_CTA), span=node.span))
                        is_dirty = False
                case _:
                    is_dirty = is_dirty or self._writes(node)
            done.append(node)
        return tuple(done), is_dirty

    def _leaves_dirty(self, body: Body) -> bool:
        if escaping_jumps(body):
            return any(
                self._writes(node) for node in walk(body) if isinstance(node, Evaluate | BufferStore | Atomic)
            )
        return self.body(body, False)[1]

    def _writes(self, node: Stmt) -> bool:
        match node:
            case Evaluate(Call("async_wait")):
                return self._has_async_writes
            case Evaluate(Call("move_async")):
                return False
        return not self._watched.isdisjoint(memory_written(node))
