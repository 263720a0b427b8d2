"""Statements as Python text."""

from __future__ import annotations

from collections.abc import Sequence

from tilery import dtypes
from tilery.ir import build, nodes
from tilery.ir.effects import accesses
from tilery.ir.nodes import (
    Body,
    Buffer,
    Const,
    Expr,
    LoopKind,
    PointerType,
    PrimFunc,
    PrimType,
    Scope,
    Stmt,
    Var,
)
from tilery.ir.printer.expressions import ExpressionPrinter
from tilery.ir.printer.tiles import ATOMICS, tile_operation
from tilery.ir.printer.writer import call_text, dtype_text, quoted, tuple_text, type_text
from tilery.ir.storage import static_bytes
from tilery.ir.traversal import children, free_vars, walk

_ALLOCATORS = {
    Scope.GLOBAL: "T.alloc_global",
    Scope.SHARED: "T.alloc_shared",
    Scope.FRAGMENT: "T.alloc_fragment",
    Scope.LOCAL: "T.alloc_local",
}
_LOOPS = {
    LoopKind.SERIAL: "T.serial",
    LoopKind.UNROLL: "T.unroll",
    LoopKind.VECTORIZED: "T.vectorized",
    LoopKind.PIPELINED: "T.Pipelined",
}
_BARRIER = nodes.Call("sync_threads", (), dtypes.int32)


def has_own_type(buffer: Buffer) -> bool:
    """Whether the pointer under `buffer` is typed as the front end would type it."""
    return buffer.data.type == PointerType(PrimType(buffer.dtype), buffer.scope)


def is_plain(buffer: Buffer) -> bool:
    return has_own_type(buffer) and buffer.dtype.lanes == 1


def _index_dtypes(variables: Sequence[Var], implied: Sequence[nodes.Type]) -> str | None:
    """None if the front end would give the variables their dtypes by itself."""
    given = [var.dtype for var in variables]
    if [var.ty for var in variables] == list(implied) and all(dtype.bits >= 32 for dtype in given):
        return None
    return dtype_text(given[0]) if len(set(given)) == 1 else tuple_text(map(dtype_text, given))


class StatementPrinter(ExpressionPrinter):
    def __init__(self, func: PrimFunc) -> None:
        super().__init__()
        self._in_launch = self._in_parallel = False
        # The memories that are used other than by loading and storing an element.
        self._exposed = {
            child.data if isinstance(child, Buffer) else child
            for node in walk(func.body)
            for child in children(node)
            if isinstance(child, Var)
            or (
                isinstance(child, Buffer)
                and not isinstance(node, nodes.Allocate | nodes.BufferLoad | nodes.BufferStore)
            )
        }

    def layout(self, buffer: Buffer) -> dict[str, str | None]:
        """The arguments that the explicit forms for a buffer share."""
        strides = None if buffer.strides is None else self.sizes(buffer.strides)
        return {"shape": self.sizes(buffer.shape), "dtype": dtype_text(buffer.dtype), "strides": strides}

    def statements(self, body: Body) -> None:
        position = 0
        while position < len(body):
            if self._variable(body[position : position + 2]):
                position += 2
            else:
                self._statement(body[position], is_last=position == len(body) - 1)
                position += 1

    def _assign(self, name: Var | Buffer, text: str) -> None:
        self.line(f"{self.define(name)} = {text}")

    def _nested(self, header: str, body: Body) -> None:
        with self.block(header):
            self.statements(body)

    def _loop(self, variables: Sequence[Var], iterable: str, body: Body) -> None:
        with self.scope():
            self._nested(f"for {', '.join(map(self.define, variables))} in {iterable}", body)

    def _variable(self, pair: Body) -> bool:
        """Print an allocation and the store that initialises it as a T.alloc_var, if they are one."""
        match pair:
            case (nodes.Allocate(buffer) as allocation, nodes.BufferStore(stored, _, value)) if (
                buffer.scope is Scope.VAR
                and stored == buffer
                and not allocation.align_bytes
                and is_plain(buffer)
                and buffer.data not in self._exposed
                and buffer.data not in free_vars(value)
            ):
                self._assign(
                    buffer, call_text("T.alloc_var", dtype_text(buffer.dtype), init=self.converted(value))
                )
                self.variables.add(buffer)
                return True
        return False

    def _condition(self, node: Expr) -> str:
        # Python itself would decide a constant one.
        return call_text("T.ir.condition", self.expr(node)) if isinstance(node, Const) else self.expr(node)

    def _statement(self, node: Stmt, is_last: bool) -> None:
        match node:
            case nodes.Bind(var, value) if var.ty != value.ty:
                self._assign(var, call_text("T.ir.bind", self.expr(value), type=type_text(var.ty)))
            case nodes.Bind(var, Const() as value):
                self._assign(var, call_text("T.ir.bind", self.expr(value)))
            case nodes.Bind(var, value):
                self._assign(var, self.value(value))
            case nodes.Allocate(buffer):
                self._assign(buffer, self._allocation(node))
            case nodes.DeclBuffer(buffer):
                self._assign(buffer, self._view(buffer))
            case nodes.BufferStore(buffer, indices, value):
                self.line(f"{self.element(buffer, indices)} = {self.converted(value)}")
            case nodes.Atomic():
                self._atomic(node)
            case nodes.Evaluate(call):
                is_barrier = call == _BARRIER and self._in_launch
                self.line("T.sync_threads()" if is_barrier else call_text("T.ir.evaluate", self.expr(call)))
            case nodes.Assert(condition, message):
                self.line(f"assert {self._condition(condition)}, {quoted(message)}")
            case nodes.Print():
                self.line(self._print_call(node))
            case nodes.If():
                self._if(node)
            case nodes.For():
                self._loop([node.var], self._range(node), node.body)
            case nodes.While(condition, body) if condition == build.FALSE:
                with self.scope():
                    self._nested(f"for {self.fresh('_')} in T.ir.never()", body)
            case nodes.While(condition, body):
                self._nested(f"while {self._condition(condition)}", body)
            case nodes.Break() | nodes.Continue():
                word = type(node).__name__.lower()
                # Python's own would hide the statements after it.
                self.line(word if is_last else call_text("T.ir.jump", quoted(word)))
            case nodes.Parallel():
                self._parallel(node)
            case nodes.Section(name, body):
                self._nested(f"with T.ir.section({quoted(name)})", body)
            case nodes.Launch():
                self._launch(node)
            case _:
                assert isinstance(node, nodes.TileOp), node
                self.line(tile_operation(self, node))

    def _print_call(self, node: nodes.Print) -> str:
        values = list(map(self.expr, node.values))
        match node.texts:
            case (message,):
                return call_text("T.print", msg=quoted(message))
            case (label, "") if not label or (label.endswith(": ") and label != ": "):
                return call_text("T.print", *values, msg=quoted(label[:-2]) if label else None)
        return call_text("T.ir.print", f"[{', '.join(map(quoted, node.texts))}]", *values)

    def _allocation(self, node: nodes.Allocate) -> str:
        buffer, scope, is_output = node.buffer, node.buffer.scope, node.is_output
        is_allowed_here = (scope is Scope.LOCAL or not self._in_parallel) and not is_output
        is_allowed_here &= not node.align_bytes
        is_allowed_here &= scope is Scope.GLOBAL or static_bytes(buffer) is not None
        if scope in _ALLOCATORS and is_plain(buffer) and buffer.strides is None and is_allowed_here:
            return call_text(_ALLOCATORS[scope], self.sizes(buffer.shape), dtype_text(buffer.dtype))
        pointer = None if has_own_type(buffer) else type_text(buffer.data.type)
        options = {**self.layout(buffer), "pointer": pointer, "is_output": is_output or None}
        return call_text("T.ir.allocate", quoted(scope), **options, align_bytes=node.align_bytes or None)

    def _view(self, buffer: Buffer) -> str:
        owner = self.owners.get(buffer.data)
        size_bytes = static_bytes(buffer)
        if (
            owner is None
            or buffer.dtype.lanes > 1
            or owner.dtype.lanes > 1
            or not size_bytes
            or size_bytes != static_bytes(owner)
        ):
            return call_text("T.ir.declare", self.expr(buffer.data), **self.layout(buffer))
        if buffer.dtype == owner.dtype:
            return call_text("T.reshape", self.names[owner], self.sizes(buffer.shape))
        return call_text("T.view", self.names[owner], self.sizes(buffer.shape), dtype_text(buffer.dtype))

    def _atomic(self, node: nodes.Atomic) -> None:
        head = [f"T.atomic_{node.op}"] if node.op in ATOMICS else ["T.ir.atomic", quoted(node.op)]
        text = call_text(
            *head,
            self.element(node.buffer, node.indices),
            self.converted(node.value),
            memory_order=None if node.order == "relaxed" else quoted(node.order),
            return_prev=node.previous is not None or None,
        )
        if node.previous is None:
            self.line(text)
        else:
            self._assign(node.previous, text)

    def _if(self, node: nodes.If) -> None:
        keyword = "if"
        while True:
            self._nested(f"{keyword} {self._condition(node.condition)}", node.then_body)
            match node.else_body:
                case (nodes.If() as inner,) if self.fits_one_line(inner.condition):
                    keyword, node = "elif", inner
                case ():
                    return
                case _:
                    return self._nested("else", node.else_body)

    def _range(self, node: nodes.For) -> str:
        start, stop = node.start, node.stop
        stages = node.stages or None
        is_pipeline = node.kind is LoopKind.PIPELINED and node.stages >= 0
        if node.var.dtype not in (dtypes.int32, dtypes.int64) or (stages and not is_pipeline):
            kind = None if node.kind is LoopKind.SERIAL else quoted(node.kind)
            return call_text("T.ir.loop", self.expr(start), self.expr(stop), kind=kind, stages=stages)
        bounds = [stop] if build.as_int(start) == 0 else [start, stop]
        return call_text(_LOOPS[node.kind], *map(self.expr, bounds), num_stages=stages)

    def _parallel(self, node: nodes.Parallel) -> None:
        extents = [self.expr(extent) for extent in node.extents]
        index_dtype = _index_dtypes(node.vars, [extent.ty for extent in node.extents])
        outer = free_vars(node)
        # T.Parallel over a thread's own array means a serial loop.
        fills_local = any(
            use.writes and use.buffer.scope is Scope.LOCAL and use.buffer.data in outer
            for use in accesses(node)
        )
        function = "T.ir.parallel" if index_dtype or fills_local else "T.Parallel"
        self._in_parallel = True
        self._loop(node.vars, call_text(function, *extents, index_dtype=index_dtype), node.body)
        self._in_parallel = False

    def _launch(self, node: nodes.Launch) -> None:
        implied = [extent.ty for extent in node.grid] + [PrimType(dtypes.int32)] * 3
        index_dtype = _index_dtypes(node.block_vars + node.thread_vars, implied)
        is_ordinary = index_dtype is None and all((build.as_int(extent) or 0) >= 0 for extent in node.grid)
        threads = node.threads[0] if node.threads[1:] == (1, 1) else node.threads
        header = call_text(
            "T.Kernel" if is_ordinary and not node.trusted and not node.thread_level else "T.ir.kernel",
            *map(self.expr, node.grid),
            threads=threads,
            prelude=quoted(node.prelude) if node.prelude else None,
            index_dtype=index_dtype,
            cluster_dims=None if node.cluster == (1, 1, 1) else node.cluster,
            trusted=node.trusted or None,
            thread_level=node.thread_level or None,
        )
        used = free_vars(node.body)
        self._in_launch = True
        with self.scope():
            names = [self.define(var) for var in node.block_vars]
            with self.block(f"with {header} as {tuple_text(names) if names[1:] else names[0]}"):
                if node.panel_size:
                    order = None if node.panel_order == "row" else quoted(node.panel_order)
                    self.line(call_text("T.use_swizzle", node.panel_size, order=order))
                for axis, var in enumerate(node.thread_vars):
                    if var in used:
                        self._assign(var, f"T.get_thread_binding({axis or ''})")
                self.statements(node.body)
        self._in_launch = False
