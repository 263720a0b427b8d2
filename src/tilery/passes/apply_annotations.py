"""Write out, at each access, what a kernel's annotations and options say about its tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import Any

from tilery.arith import Analyzer, simplify
from tilery.errors import CompileError
from tilery.ir import (
    AddressOf,
    Atomic,
    Buffer,
    BufferLoad,
    BufferStore,
    Call,
    Copy,
    DeclBuffer,
    Evaluate,
    Expr,
    Fill,
    Gemm,
    If,
    Launch,
    Node,
    Parallel,
    PrimFunc,
    Reduce,
    Region,
    Scan,
    Var,
    build,
)
from tilery.ir.effects import own_accesses
from tilery.ir.traversal import map_children, rewrite, substitute, walk
from tilery.passes.guard_accesses import unproved_bounds
from tilery.passes.rewriting import StorageRewriter
from tilery.passes.scoped import ScopedRewriter

_ANNOTATIONS = ("stored_at", "safe_value")
_Element = BufferLoad | BufferStore | Atomic | AddressOf


def apply_annotations(func: PrimFunc) -> PrimFunc:
    """Permute the accesses to tensors that have a layout, and pad those that have a safe value.

    Before:  T.annotate_layout({A: lambda i, j: [j, i]}); T.annotate_safe_value({A: 7}); x = A[r, c]
    After:   x = A_view[c, r] if 0 <= r < m and 0 <= c < n else 7
    """
    if not annotated_tensors(func):
        return func
    return rewrite(func, lambda node: _Annotated(node).visit(node) if isinstance(node, Launch) else node)


def annotated_tensors(func: PrimFunc) -> set[Buffer]:
    """Those that have a layout or a safe value."""
    elements = [node.args[0] for node in walk(func) if isinstance(node, Call) and node.op in _ANNOTATIONS]
    return {element.buffer for element in elements if isinstance(element, BufferLoad)}


class _Annotated(StorageRewriter):
    def __init__(self, launch: Launch) -> None:
        self._layouts: dict[Buffer, tuple[tuple[Var, ...], BufferLoad]] = {}
        self._paddings: dict[Buffer, Expr] = {}
        for node in walk(launch):
            match node:
                case Parallel(
                    counters, _, (Evaluate(Call("stored_at", (BufferLoad(of), BufferLoad() as to))),)
                ):
                    if of in self._layouts:
                        message = f"{of.name} has two layouts in one kernel"
                        raise CompileError(message, hint="annotate it once", span=node.span)
                    self._layouts[of] = counters, to
                case Call("safe_value", (BufferLoad(buffer), value)):
                    self._paddings[buffer] = value
        self._views = {place.buffer: buffer for buffer, (_, place) in self._layouts.items()}
        self._declared_within = {node.buffer for node in walk(launch) if isinstance(node, DeclBuffer)}

    def rewrite(self, node: Any) -> Any:
        match node:
            case Launch():
                first = [
                    DeclBuffer(view) for view, of in self._views.items() if of not in self._declared_within
                ]
                return replace(node, body=(*first, *self.body(node.body)))
            case DeclBuffer(buffer) if buffer in self._layouts:
                return node, DeclBuffer(self._layouts[buffer][1].buffer)
            case DeclBuffer(buffer) if buffer in self._views:
                return ()
            case Parallel(body=(Evaluate(Call("stored_at")),)) | Evaluate(Call("safe_value")):
                return ()
            case Copy() | Fill() if any(
                self._is_changed(use.buffer, use.reads) for use in own_accesses(node)
            ):
                return self.by_element(node, "a tensor with a layout or a safe value")
            case Gemm() | Reduce() | Scan():
                for part in node.fields():
                    if isinstance(part, Region) and self._is_changed(part.buffer, True):
                        raise CompileError(
                            f"{part.buffer.name} has a layout or a safe value, so it cannot be an operand",
                            hint="copy it through a tile",
                        )
        node = map_children(node, self.visit)
        if isinstance(node, _Element) and self._is_changed(node.buffer, isinstance(node, BufferLoad)):
            return self._element(node)
        return node

    def _is_changed(self, buffer: Buffer, is_read: bool) -> bool:
        return buffer in self._layouts or (is_read and buffer in self._paddings)

    def _element(self, node: Any) -> Any:
        buffer = node.buffer
        inside = build.all_of(unproved_bounds(buffer, node.indices, Analyzer()))
        if buffer in self._layouts:
            counters, place = self._layouts[buffer]
            indices = substitute(place.indices, dict(zip(counters, node.indices, strict=True)))
            node = replace(node, buffer=place.buffer, indices=indices)
        match node:
            case BufferLoad():
                return build.select(inside, node, self._paddings.get(buffer, build.const(0, node.dtype)))
            case Atomic(previous=Var()):  # The view's own guard then gives the result.
                first = build.select(inside, node.indices[0], build.index(-1))
                return replace(node, indices=(first, *node.indices[1:]))
        return node if isinstance(node, AddressOf) else If(inside, (node,), span=node.span)


def guard_by_memory(func: PrimFunc) -> PrimFunc:
    """Let the index of a single element run past its axis. The tensor's memory still bounds it, in one test.

    Before:  x = A[i, P[i]]
    After:   A_flat = T.reshape(A, (m * n,)); x = A_flat[i * n + P[i]]
    """
    return _Flattener(func).run(func)


class _Flattener(ScopedRewriter):
    def __init__(self, func: PrimFunc) -> None:
        self._tensors = {
            param
            for param in func.params
            if isinstance(param, Buffer) and len(param.shape) > 1 and not param.strides
        } - annotated_tensors(func)
        self._flat: dict[Buffer, Buffer] | None = None  # inside a launch

    def visit(self, node: Node, known: Analyzer) -> Any:
        if isinstance(node, Launch) and not node.thread_level and not node.trusted:
            flat: dict[Buffer, Buffer] = {}
            self._flat = flat
            launch = self.descend(node, known)
            self._flat = None
            return replace(launch, body=(*map(DeclBuffer, flat.values()), *launch.body))
        new = self.descend(node, known)
        is_access = isinstance(new, BufferLoad | BufferStore | Atomic) and new.buffer in self._tensors
        if not is_access or self._flat is None or not unproved_bounds(new.buffer, new.indices, known):
            return new
        buffer, offset = new.buffer, new.indices[0]
        for index, extent in zip(new.indices[1:], buffer.shape[1:], strict=True):
            offset = build.call("add", build.call("mul", offset, extent), index)
        size = simplify(reduce(partial(build.call, "mul"), buffer.shape))
        flat_view = self._flat.setdefault(buffer, replace(buffer, name=f"{buffer.name}_flat", shape=(size,)))
        return replace(new, buffer=flat_view, indices=(offset,))
