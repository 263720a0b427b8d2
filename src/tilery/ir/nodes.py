"""The grammar of the IR.

Nodes are frozen. `==` and `hash` go by structure, except that a `Var` equals only itself; spans count
in neither. Expressions have no side effects. A body is a tuple of statements, and a name that one of
them introduces is visible until the end of that tuple.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform

from tilery.dtypes import DType, uint64
from tilery.errors import Span

_Class = TypeVar("_Class", bound=type)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def _node(cls: _Class) -> _Class:
    made: Any = dataclass(frozen=True, slots=True, eq=False, repr=False)(cls)
    if len(made.__match_args__) > 1:  # Every traversal asks each node for its fields.
        get = attrgetter(*made.__match_args__)
        made.fields = lambda self: get(self)
    else:
        made.fields = lambda self: tuple([getattr(self, name) for name in made.__match_args__])
    return made  # type: ignore[no-any-return]


@_node
class Node:
    span: Span | None = field(default=None, kw_only=True)
    _hash: int | None = field(default=None, init=False, kw_only=True)

    def fields(self) -> tuple[Any, ...]:
        """The constructor's positional arguments."""
        raise NotImplementedError  # `_node` gives each class its own.

    def _key(self) -> tuple[Any, ...]:
        return self.fields()

    def same_as(self, other: object) -> bool:
        return self is other

    def __eq__(self, other: Any) -> bool:
        if self is other or type(self) is not type(other):
            return self is other
        return (self._hash or hash(self)) == (other._hash or hash(other)) and self._key() == other._key()

    def __hash__(self) -> int:
        digest = self._hash
        if digest is None:
            digest = hash((type(self), self._key()))
            object.__setattr__(self, "_hash", digest)
        return digest

    def __reduce__(self) -> tuple[Any, ...]:
        # Leaves out the cached hash, which holds only in this process.
        return _restore, (type(self), self.fields(), self.span)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.fields()))})"


def _restore(cls: type[Node], fields: tuple[Any, ...], span: Span | None) -> Node:
    return cls(*fields, span=span)


# Types


class Scope(StrEnum):
    GLOBAL = "global"
    SHARED = "shared"  # one per block
    FRAGMENT = "local.fragment"  # one logical tile per block
    LOCAL = "local"  # one per thread
    VAR = "local.var"  # a mutable scalar per thread, of shape ()


@dataclass(frozen=True, slots=True)
class PrimType:
    dtype: DType

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", DType(self.dtype))


@dataclass(frozen=True, slots=True)
class PointerType:
    element: PrimType
    storage_scope: str = Scope.GLOBAL

    @property
    def element_type(self) -> PrimType:
        """TVM's name."""
        return self.element


Type = PrimType | PointerType


# Expressions


@_node
class Expr(Node):
    @property
    def ty(self) -> Type:
        return PrimType(self.dtype)

    @property
    def dtype(self) -> DType:
        """The type of the value; a pointer counts as uint64."""
        raise NotImplementedError


@_node
class Var(Expr):
    """An immutable value. Its name is for people and need not be unique."""

    name: str
    type: Type

    @property
    def ty(self) -> Type:
        return self.type

    @property
    def dtype(self) -> DType:
        return self.type.dtype if isinstance(self.type, PrimType) else uint64

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__


@_node
class Const(Expr):
    """A value that `type` holds exactly (`const` rounds and wraps); in every lane, for a vector."""

    value: bool | int | float
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type

    def _key(self) -> tuple[Any, ...]:
        return (struct.pack("d", self.value) if self.type.is_float else self.value), self.type


@_node
class Call(Expr):
    """An operator or intrinsic of the table in `intrinsics`. Nothing is converted implicitly.

    Only "reinterpret" gives a pointer, of a uint64 address.
    """

    op: str
    args: tuple[Expr, ...]
    type: DType | PointerType

    @property
    def ty(self) -> Type:
        return self.type if isinstance(self.type, PointerType) else PrimType(self.type)

    @property
    def dtype(self) -> DType:
        return uint64 if isinstance(self.type, PointerType) else self.type


@_node
class Cast(Expr):
    """Convert a value, as `evaluate.convert` does."""

    value: Expr
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


@_node
class Select(Expr):
    """Only the chosen arm is evaluated."""

    condition: Expr
    if_true: Expr
    if_false: Expr

    @property
    def dtype(self) -> DType:
        return self.if_true.dtype


@_node
class Buffer(Node):
    """An array over the memory that `data` points at. Views of one memory share `data`.

    `strides` count elements; None means contiguous and row-major. Only global buffers have strides (outside
    a thread-level `Launch`) or run-time shapes (outside a trusted one). Traversals treat a buffer as a leaf.
    """

    name: str
    data: Var
    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None = None

    @property
    def scope(self) -> Scope:
        assert isinstance(self.data.type, PointerType)
        return Scope(self.data.type.storage_scope)


@_node
class BufferLoad(Expr):
    """One element. Outside a global buffer, along any axis, it is 0; outside any other, a fault."""

    buffer: Buffer
    indices: tuple[Expr, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype


@_node
class AddressOf(Expr):
    """A pointer for an intrinsic to read or write through."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    writes: bool = False

    @property
    def ty(self) -> Type:
        return PointerType(PrimType(self.buffer.dtype), self.buffer.scope)

    @property
    def dtype(self) -> DType:
        return uint64


@_node
class Region(Node):
    """A box of a buffer, with a start and an extent for each axis. A negative extent is empty."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes whose extent is not the constant 1. Those of two regions pair up in order."""
        return tuple(
            axis
            for axis, extent in enumerate(self.extents)
            if not (isinstance(extent, Const) and extent.value == 1)
        )


# Statements


@_node
class Stmt(Node):
    pass


Body = tuple[Stmt, ...]


@_node
class Bind(Stmt):
    """Evaluate `value` here and name it."""

    var: Var
    value: Expr


@_node
class Allocate(Stmt):
    """Give `buffer` memory of undefined contents, afresh each time this runs.

    With `is_output` it is returned, after the function's `outputs`, so a launch may compute its size.
    """

    buffer: Buffer
    is_output: bool = False
    align_bytes: int = 0  # a power of two, where the target's own alignment may be too small


@_node
class DeclBuffer(Stmt):
    """Introduce another view of the memory at `buffer.data`."""

    buffer: Buffer


@_node
class BufferStore(Stmt):
    """`value` has the buffer's dtype. A store outside a global buffer is dropped."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@_node
class Atomic(Stmt):
    """Set an element to `op(element, value)` in one step, and bind `previous` to what it held.

    Besides the operators of reductions there are "exchange", which leaves `value`, and "load", which
    leaves the element as it is.
    """

    op: str
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    previous: Var | None = None
    order: str = "relaxed"


@_node
class Evaluate(Stmt):
    """Call an intrinsic for its effect."""

    call: Call


@_node
class Assert(Stmt):
    condition: Expr
    message: str


@_node
class Print(Stmt):
    """Write a line: `texts`, with one of `values` between each two.

    It is written once if the threads or iterations that reach it agree on every value, else once by each.
    """

    texts: tuple[str, ...]
    values: tuple[Expr, ...]


@_node
class If(Stmt):
    condition: Expr
    then_body: Body
    else_body: Body = ()


class LoopKind(StrEnum):
    """A hint: every kind means a serial loop."""

    SERIAL = "serial"
    UNROLL = "unroll"
    VECTORIZED = "vectorized"
    PIPELINED = "pipelined"


@_node
class For(Stmt):
    """Run `body` for each `var` in `range(start, stop)`. The bounds are evaluated once, on entry."""

    var: Var
    start: Expr
    stop: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    stages: int = 0


@_node
class While(Stmt):
    condition: Expr
    body: Body


@_node
class Break(Stmt):
    """Leave the innermost `For` or `While`. It never crosses a `Parallel`."""


@_node
class Continue(Stmt):
    """Go on with the innermost `For`, `While` or `Parallel`."""


@_node
class Parallel(Stmt):
    """Independent iterations from 0, shared among the threads that reach this statement.

    Iteration n, in row-major order, runs on the (n % count)-th of those threads. That shows only when
    the body uses a thread index or per-thread memory from outside. The body holds no other `Parallel`,
    and no tile operation but on per-thread memory.
    """

    vars: tuple[Var, ...]
    extents: tuple[Expr, ...]
    body: Body


# Tile operations. Each reads all of its inputs before it writes, and converts values to the dtype of
# its destination. It runs once for the block, if any thread reaches it. It runs once per thread if an
# operand is per-thread memory, or if a start, an extent or a value differs between threads.


class CopyMode(StrEnum):
    """When the result of a `Copy` is there. Until then, neither side may be written, nor `dst` read."""

    SYNC = "sync"  # at once
    ASYNC = "async"  # global to shared: with the threads' `move_async` copies, so at an `async_wait`
    BULK = "bulk"  # to shared memory: when its `barrier` says so; to global memory: at a `bulk_wait`


@_node
class Copy(Stmt):
    """The paired extents are equal. With `atomic`, elements are combined by that operator.

    The first of the threads that reach a bulk copy issues it, and has `barrier` expect its bytes.

    The blocks of a cluster whose ranks are set in `multicast` all run the copy, and all receive what
    `src` is in the lowest of them. With `dst_block`, `dst` and `barrier` are those of the block of that
    rank, and the copy also arrives at `barrier`, once.
    """

    src: Region
    dst: Region
    atomic: str | None = None
    mode: CopyMode = CopyMode.SYNC
    barrier: AddressOf | None = None
    multicast: int = 0
    dst_block: Expr | None = None

    @property
    def is_plain(self) -> bool:
        """Whether it is done at once, and within the block."""
        return self.mode is CopyMode.SYNC and not self.multicast and self.dst_block is None


@_node
class Fill(Stmt):
    dst: Region
    value: Expr


class WarpPolicy(StrEnum):
    """A hint: how the warps divide the result of a `Gemm`."""

    SQUARE = "square"
    FULL_ROW = "full_row"  # each warp has whole rows
    FULL_COLUMN = "full_column"


@_node
class Gemm(Stmt):
    """`c += a @ b`, or `c = a @ b` if `clear`, over the last two axes, whose extents are constant.

    Sums are kept in `c`'s dtype; for a float narrower than float32, in float32 until the end.

    If it `is_async`, then until a `gemm_wait` covers it no operand may be written, and only other
    asynchronous products may use `c`.
    """

    a: Region
    b: Region
    c: Region
    transpose_a: bool
    transpose_b: bool
    clear: Expr
    policy: WarpPolicy = WarpPolicy.SQUARE
    is_async: bool = False
    allows_tf32: bool = False  # whether float32 operands may lose their last 13 bits


@_node
class Reduce(Stmt):
    """Fold `src` along `axis` with a binary `op`, from that operator's identity.

    The other `axes` of `src` pair with those of `dst`. Elements are converted to `dst`'s dtype first
    (after `abs`, if `absolute`), and accumulate as in `Gemm`. Unless `clear`, the result is then
    combined with what `dst` holds.
    """

    op: str
    src: Region
    dst: Region
    axis: int
    clear: bool = True
    absolute: bool = False


@_node
class Scan(Stmt):
    """Inclusive scan of `src` along its `axis` with a binary `op`, accumulating as in `Reduce`."""

    op: str
    src: Region
    dst: Region
    axis: int
    reverse: bool = False


TileOp = Copy | Fill | Gemm | Reduce | Scan


@_node
class Section(Stmt):
    """Statements that a back end prints as a helper function called `name`."""

    name: str
    body: Body


@_node
class Launch(Stmt):
    """A `T.Kernel` block: a grid of independent blocks, whose threads run `body` in lockstep.

    There are one to three `block_vars` and always three `thread_vars`, x first.

    A `trusted` launch is serial code for one thread, whose generator vouches that no access is out of range
    and that blocks do not race. Only its `VECTORIZED` loops are worth vectorising, and its shared buffers
    may have sizes that the host computed.

    The blocks of a `cluster` run together, and can reach one another's shared memory. Their ranks count
    with x fastest. In a `thread_level` launch threads are not in lockstep: nothing orders their accesses
    but the barriers that it holds, and an access outside a global buffer is undefined.

    `panel_size` is a hint: run the blocks in panels of that many rows (or columns) of the grid.
    """

    block_vars: tuple[Var, ...]
    grid: tuple[Expr, ...]
    thread_vars: tuple[Var, ...]
    threads: tuple[int, ...]
    body: Body
    prelude: str = ""
    trusted: bool = False
    cluster: tuple[int, ...] = (1, 1, 1)
    thread_level: bool = False
    panel_size: int = 0
    panel_order: str = "row"  # or "column"


@_node
class PrimFunc(Node):
    """A program. `body` runs on the host and holds the launches.

    A `Var` in a parameter's shape or strides that is not itself a parameter is a dynamic size, read
    from the arguments. `outputs` are the positions of the parameters that `T.empty` declared, in the
    order in which they are returned. `pass_configs` and `compile_flags` are defaults for compiling it.
    """

    name: str
    params: tuple[Buffer | Var, ...]
    body: Body
    outputs: tuple[int, ...] = ()
    pass_configs: tuple[tuple[str, Any], ...] = ()
    compile_flags: tuple[str, ...] = ()

    def script(self) -> str:
        """The function as source text that `tilery.from_source` reads back."""
        from tilery.ir.printer import print_function

        return print_function(self)

    def _repr_html_(self) -> str:
        from tilery.ir.printer.highlighting import highlight

        return highlight(f"<PrimFunc {self.name}>", self.script(), ".py")
