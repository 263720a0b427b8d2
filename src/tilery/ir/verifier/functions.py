"""Walks a function, and checks each name and statement against the scope that it stands in."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilery import dtypes
from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.ir import build, nodes
from tilery.ir.atomics import MEMORY_ORDERS
from tilery.ir.intrinsics import has_effect
from tilery.ir.nodes import Body, Buffer, Call, Const, Expr, PointerType, PrimFunc, Region, Scope, Stmt, Var
from tilery.ir.storage import is_per_thread, static_bytes
from tilery.ir.traversal import children, walk
from tilery.ir.verifier.clusters import check_cluster, check_transfer
from tilery.ir.verifier.operations import (
    check_call,
    check_fold,
    check_gemm,
    check_pairing,
    is_exact,
    violation,
)


def verify(func: PrimFunc) -> PrimFunc:
    """Return `func`, or raise a `CompileError` at the first statement that breaks a rule."""
    try:
        _Verifier().function(func)
    except CompileError as error:
        error.locate(func.span)
        raise
    return func


class _Verifier:
    def __init__(self) -> None:
        self.defined: set[Var] = set()
        # Insertion order lets a scope drop what it added.
        self.visible: dict[Var | Buffer, None] = {}
        self.memory_bytes: dict[Var, int | None] = {}
        self.enclosing: list[type[Stmt]] = []
        self.host_values: set[Var | Buffer] | None = None  # inside a trusted launch
        self.is_plain_nest = False  # a function without launches, which a default schedule gives some
        self.cluster_size, self.is_thread_level = 1, False

    # Names

    def define(self, var: Var) -> None:
        if not isinstance(var, Var):
            raise violation(f"a {type(var).__name__} stands where a variable must be defined")
        if var in self.defined:
            raise violation(f"{var.name} is defined more than once")
        self.defined.add(var)
        self.visible[var] = None

    def define_index(self, var: Var) -> None:
        self.define(var)
        if isinstance(var.type, PointerType):
            raise violation(f"the index {var.name} is a pointer")
        self.integers((var,), f"the variable {var.name}")

    def use(self, name: Var | Buffer) -> None:
        if name not in self.visible:
            raise violation(
                f"{name.name} is used where it is not defined",
                "use a value only in the kernel, loop or branch that defines it; "
                "a dynamic size must appear in the shape or strides of a parameter",
            )

    @contextmanager
    def scope(self, owner: Stmt) -> Iterator[None]:
        count = len(self.visible)
        self.enclosing.append(type(owner))
        yield
        self.enclosing.pop()
        while len(self.visible) > count:
            self.visible.popitem()

    def declare(self, buffer: Buffer) -> None:
        pointer = buffer.data.type
        if not isinstance(pointer, PointerType) or pointer.storage_scope not in list(Scope):
            raise violation(f"the data of {buffer.name} is not a pointer into a known scope")
        self.use(buffer.data)
        self.integers(buffer.shape + (buffer.strides or ()), f"a size of {buffer.name}")
        if any((build.as_int(extent) or 0) < 0 for extent in buffer.shape):
            raise violation(f"{buffer.name} has a negative size", "give every axis a size of 0 or more")
        if buffer.strides is not None and len(buffer.strides) != len(buffer.shape):
            raise violation(
                f"{buffer.name} has {len(buffer.shape)} axes but {len(buffer.strides)} strides",
                "give one stride for each axis",
            )
        size_bytes = static_bytes(buffer)
        is_pointer_view = self.is_thread_level and static_bytes(replace(buffer, strides=None)) is not None
        if (
            buffer.scope is not Scope.GLOBAL
            and size_bytes is None
            and not (is_pointer_view or self.is_workspace(buffer))
        ):
            raise violation(
                f"the {buffer.scope} buffer {buffer.name} has a run-time shape or strides",
                "give a tile a constant shape, and cover a dynamic size with several tiles",
            )
        if buffer.scope is Scope.VAR and buffer.shape:
            raise violation(f"the variable {buffer.name} has a shape")
        available = self.memory_bytes.setdefault(buffer.data, size_bytes)
        if available is not None and size_bytes is not None and size_bytes > available:
            raise violation(
                f"the view {buffer.name} takes {size_bytes} bytes of a memory that has {available}",
                "make the view no larger than the buffer that it views",
            )
        self.visible[buffer] = None

    def is_workspace(self, buffer: Buffer) -> bool:
        if self.host_values is None or buffer.scope is not Scope.SHARED or buffer.strides is not None:
            return False
        names = [node for node in walk(buffer.shape) if isinstance(node, Var | Buffer)]
        return all(isinstance(name, Var) and name in self.host_values for name in names)

    # Expressions

    def expr(self, root: Expr) -> DType:
        pending = [root]
        while pending:
            node = pending.pop()
            match node:
                case Var():
                    self.use(node)
                case Const():
                    if not is_exact(node.value, node.dtype):
                        raise violation(f"{node.dtype} cannot hold the constant {node.value!r}")
                case Call():
                    if check_call(node):
                        raise violation(f"{node.op} has an effect, so it cannot be part of an expression")
                    pending.extend(node.args)
                case nodes.BufferLoad(buffer, indices) | nodes.AddressOf(buffer, indices):
                    self.element(buffer, indices)
                case nodes.Cast(value, dtype):
                    if value.dtype.lanes != dtype.lanes:
                        raise violation(f"a cast from {value.dtype} to {dtype} changes the number of lanes")
                    pending.append(value)
                case nodes.Select(condition, if_true, if_false):
                    if condition.dtype not in (dtypes.bool_, dtypes.bool_.with_lanes(node.dtype.lanes)):
                        raise violation(f"a {condition.dtype} condition cannot choose a {node.dtype}")
                    if if_true.dtype != if_false.dtype:
                        raise violation(f"the arms of a select are {if_true.dtype} and {if_false.dtype}")
                    pending += (condition, if_true, if_false)
                case _:
                    raise violation(f"a {type(node).__name__} stands where an expression must")
        return root.dtype

    def expect(self, value: Expr, dtype: DType, role: str) -> None:
        if self.expr(value) != dtype:
            raise violation(f"{role} must be {dtype}, not {value.dtype}")

    def integers(self, values: Sequence[Expr], role: str) -> None:
        for value in values:
            dtype = self.expr(value)
            if not dtype.is_integer or dtype.lanes > 1:
                raise violation(f"{role} must be an integer, not {dtype}", "convert it with T.cast")

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> None:
        self.use(buffer)
        if len(indices) != len(buffer.shape):
            raise violation(
                f"{buffer.name} has {len(buffer.shape)} axes but is given {len(indices)} indices",
                "give one index for each axis",
            )
        self.integers(indices, f"an index of {buffer.name}")

    # Statements

    def function(self, func: PrimFunc) -> None:
        buffers = [param for param in func.params if isinstance(param, Buffer)]
        for param in func.params:
            self.define(param.data if isinstance(param, Buffer) else param)
        for buffer in buffers:
            for node in walk(buffer.shape + (buffer.strides or ())):
                if isinstance(node, Buffer) or any(node is other.data for other in buffers):
                    raise violation(f"a size of {buffer.name} depends on another parameter's memory")
                if isinstance(node, Var) and node not in self.defined:
                    self.define_index(node)
            self.declare(buffer)
            if buffer.scope is not Scope.GLOBAL:
                raise violation(f"the parameter {buffer.name} is not global", "annotate it with T.Tensor")
        tensors = {position for position, param in enumerate(func.params) if isinstance(param, Buffer)}
        if not tensors.issuperset(func.outputs) or len(set(func.outputs)) < len(func.outputs):
            raise violation(f"the outputs {func.outputs} are not positions of distinct tensor parameters")
        self.is_plain_nest = not any(isinstance(node, nodes.Launch) for node in walk(func.body))
        self.statements(func.body)

    def statements(self, body: Body) -> None:
        if not isinstance(body, tuple):
            raise violation(f"a body must be a tuple, not a {type(body).__name__}")
        for statement in body:
            try:
                self.statement(statement)
            except CompileError as error:
                error.locate(getattr(statement, "span", None))
                raise

    def nested(self, owner: Stmt, body: Body, indices: Sequence[Var] = ()) -> None:
        with self.scope(owner):
            for var in indices:
                self.define_index(var)
            self.statements(body)

    def statement(self, node: Stmt) -> None:
        match node:
            case nodes.Bind(var, Call() as call) if has_effect(call):
                self.statement(nodes.Evaluate(call))
                if call.dtype != var.dtype:
                    raise violation(f"the value of {var.name} must be {var.dtype}, not {call.dtype}")
                self.define(var)
            case nodes.Bind(var, value):
                self.expect(value, var.dtype, f"the value of {var.name}")
                if isinstance(value.ty, PointerType) and value.ty != var.ty:
                    raise violation(f"{var.name} does not have the pointer type of its value")
                if isinstance(var.type, PointerType):
                    self.memory_bytes[var] = None  # Only its address is known.
                self.define(var)
            case nodes.BufferStore(buffer, indices, value):
                self.element(buffer, indices)
                self.expect(value, buffer.dtype, f"a value stored to {buffer.name}")
            case nodes.Allocate(buffer):
                self.define(buffer.data)
                self.declare(buffer)
                if node.align_bytes < 0 or node.align_bytes.bit_count() > 1:
                    raise violation(
                        f"{buffer.name} is aligned to {node.align_bytes} bytes", "give a power of two"
                    )
                if node.is_output and self.enclosing:
                    raise violation(f"the output {buffer.name} is allocated in a kernel, a loop or a branch")
                if buffer.scope is not Scope.GLOBAL:
                    if not (self.is_plain_nest and is_per_thread(buffer)):
                        self.in_kernel(f"the allocation of {buffer.name}")
                elif nodes.Launch in self.enclosing:
                    raise violation(
                        f"the tensor {buffer.name} is allocated in a kernel", "move it before T.Kernel"
                    )
            case nodes.DeclBuffer(buffer):
                self.declare(buffer)
            case nodes.Atomic(op, buffer, indices, value, previous, order):
                self.element(buffer, indices)
                self.expect(value, buffer.dtype, f"a value combined with {buffer.name}")
                if op not in ("load", "exchange"):
                    check_fold(op, buffer)
                if order not in MEMORY_ORDERS:
                    raise violation(
                        f"{order!r} is not a memory order", f"use one of {', '.join(MEMORY_ORDERS)}"
                    )
                if previous is not None:
                    self.define(previous)
                    if previous.type != nodes.PrimType(buffer.dtype):
                        raise violation(f"the previous value of {buffer.name} must be {buffer.dtype}")
            case nodes.Evaluate(Call() as call):
                check_call(call)
                for arg in call.args:
                    self.expr(arg)
            case nodes.Assert(condition):
                self.expect(condition, dtypes.bool_, "a condition")
            case nodes.Print(texts, values):
                self.in_kernel("T.print")
                if len(texts) != len(values) + 1 or any(self.expr(value).lanes > 1 for value in values):
                    raise violation("a print needs one scalar between each two of its texts")
            case nodes.If(condition, then_body, else_body):
                self.expect(condition, dtypes.bool_, "a condition")
                self.nested(node, then_body)
                self.nested(node, else_body)
            case nodes.For(var, start, stop, body):
                self.expect(start, var.dtype, f"the start of {var.name}")
                self.expect(stop, var.dtype, f"the stop of {var.name}")
                self.nested(node, body, (var,))
            case nodes.While(condition, body):
                self.expect(condition, dtypes.bool_, "a condition")
                self.nested(node, body)
            case nodes.Break() | nodes.Continue():
                self.jump(node)
            case nodes.Parallel():
                self.parallel(node)
            case nodes.Section(_, body):
                self.nested(node, body)
            case nodes.Launch():
                self.launch(node)
            case nodes.Copy() | nodes.Fill() | nodes.Gemm() | nodes.Reduce() | nodes.Scan():
                self.tile_operation(node)
            case _:
                raise violation(f"a {type(node).__name__} stands where a statement must")

    def in_kernel(self, what: str) -> None:
        if nodes.Launch not in self.enclosing:
            raise violation(f"{what} is outside any kernel", "move it inside `with T.Kernel(...)`")

    def jump(self, node: Stmt) -> None:
        word = type(node).__name__.lower()
        innermost = next((kind for kind in reversed(self.enclosing) if kind is not nodes.If), None)
        if innermost is nodes.Parallel and isinstance(node, nodes.Break):
            raise violation("break cannot leave a T.Parallel loop", "skip iterations with `if` or `continue`")
        if innermost not in (nodes.For, nodes.While, nodes.Parallel):
            raise violation(f"{word} has no loop to act on", "put it in a loop of the same kernel")

    def parallel(self, node: nodes.Parallel) -> None:
        if not self.is_plain_nest:
            self.in_kernel("T.Parallel")
        if nodes.Parallel in self.enclosing:
            raise violation(
                "T.Parallel loops cannot nest", "write one T.Parallel(m, n), or make one T.serial"
            )
        if not node.vars or len(node.vars) != len(node.extents):
            raise violation(f"T.Parallel has {len(node.extents)} extents and {len(node.vars)} variables")
        self.integers(node.extents, "an extent of T.Parallel")
        self.nested(node, node.body, node.vars)

    def launch(self, node: nodes.Launch) -> None:
        if nodes.Launch in self.enclosing:
            raise violation("T.Kernel blocks cannot nest", "put them one after the other")
        if not 1 <= len(node.grid) <= 3 or len(node.block_vars) != len(node.grid):
            raise violation("a grid needs one to three extents, and a block variable for each")
        if len(node.thread_vars) != 3 or len(node.threads) != 3 or min(node.threads) < 1:
            raise violation("a block needs three thread variables, and three positive extents")
        self.integers(node.grid, "an extent of the grid")
        if node.trusted and node.threads != (1, 1, 1):
            raise violation("a trusted launch must have one thread")
        check_cluster(node)
        if node.panel_size < 0 or node.panel_order not in ("row", "column"):
            raise violation(f"blocks cannot run in panels of {node.panel_size} by {node.panel_order}")
        self.cluster_size, self.is_thread_level = math.prod(node.cluster), node.thread_level
        self.host_values = set(self.visible) if node.trusted else None
        self.nested(node, node.body, node.block_vars + node.thread_vars)
        self.host_values = None

    def tile_operation(self, node: nodes.TileOp) -> None:
        name = f"T.{type(node).__name__.lower()}" if not isinstance(node, nodes.Scan) else "a scan"
        self.in_kernel(name)
        regions = [child for child in children(node) if isinstance(child, Region)]
        for region in regions:
            self.element(region.buffer, region.starts)
            self.element(region.buffer, region.extents)
        per_thread = any(is_per_thread(region.buffer) for region in regions)
        if nodes.Parallel in self.enclosing and not per_thread:
            raise violation(
                f"{name} is shared among the threads, so it cannot be inside T.Parallel",
                "move it out of the loop, or make the loop T.serial",
            )
        match node:
            case nodes.Copy(src, dst, atomic):
                check_pairing(src, src.axes, dst)
                if atomic is not None:
                    check_fold(atomic, dst.buffer)
                if node.barrier is not None:
                    self.expr(node.barrier)
                self.integers([node.dst_block] if node.dst_block is not None else [], "dst_block")
                check_transfer(node, self.cluster_size)
            case nodes.Fill(dst, value):
                if self.expr(value).lanes != dst.buffer.dtype.lanes:
                    raise violation(f"a {value.dtype} cannot fill {dst.buffer.name}")
            case nodes.Gemm():
                self.expect(node.clear, dtypes.bool_, "clear_accum")
                check_gemm(node)
            case nodes.Reduce(op, src, dst, axis) | nodes.Scan(op, src, dst, axis):
                if not 0 <= axis < len(src.extents):
                    raise violation(f"{src.buffer.name} has no axis {axis}")
                check_fold(op, dst.buffer)
                folded = axis if isinstance(node, nodes.Reduce) else None
                check_pairing(src, [kept for kept in src.axes if kept != folded], dst)
