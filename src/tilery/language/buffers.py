"""What a traced body holds for memory: whole arrays, slices, single elements and mutable variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from tilery import ir
from tilery.arith import simplify
from tilery.dtypes import DType
from tilery.ir import Buffer, Expr, build
from tilery.language import promotion
from tilery.language.diagnostics import Traced, describe, here, mistake
from tilery.language.scalars import Scalar, Symbol, as_int, as_number, converted, integer, plain
from tilery.language.tracer import active, current


@dataclass(frozen=True, eq=False)
class Point:
    """One element, or the origin of a tile."""

    buffer: Buffer
    indices: tuple[Scalar, ...]

    def index_exprs(self) -> tuple[Expr, ...]:
        return tuple(index.expr for index in self.indices)

    def load(self) -> Scalar:
        return Scalar(ir.BufferLoad(self.buffer, self.index_exprs(), span=here()), self)

    def store(self, value: object) -> None:
        tracer = current("a store")
        stored = converted(value, self.buffer.dtype, f"a value stored to {self.buffer.name}")
        tracer.emit(ir.BufferStore(self.buffer, self.index_exprs(), stored, span=here()))


class Variable(Scalar):
    """A T.alloc_var or a T.Ref: every use loads it, and assigning to its name stores."""

    __slots__ = ("made_at", "place")

    def __init__(self, place: Point, made_at: int = 0) -> None:
        super().__init__(place.load().expr, place)
        self.place = place
        self.made_at = made_at

    @property
    def expr(self) -> Expr:
        return self.place.load().expr


class _Tile(Traced):
    """Many elements, on which Python's operators are a mistake."""

    __slots__ = ()
    __array_ufunc__ = None

    def _refuse(self, *others: object) -> NoReturn:
        raise mistake(
            f"{self.describe()} is not a number, so Python's operators do not apply to it",
            "work on its elements in a `for i, j in T.Parallel(m, n)` loop, or use T.copy, T.fill or T.gemm",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __pow__ = __matmul__ = __neg__ = __abs__ = __invert__ = _refuse
    __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Scalar) or as_number(other) is not None:
            self._refuse()
        return self is other

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[NoReturn]:
        raise mistake(f"{self.describe()} cannot be iterated", "loop over its indices with T.serial")

    def __repr__(self) -> str:
        return f"<{self.describe().removeprefix('the ')}>"


class Memory(Traced):
    """`A.data`: the memory under an array, from which `T.Tensor` makes another view."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def describe(self) -> str:
        return f"the pointer {self.array.name}.data"


class Array(_Tile):
    """A tensor or an on-chip buffer."""

    __slots__ = ("_scope", "buffer", "shape")

    def __init__(self, buffer: Buffer, scope: str | None = None) -> None:
        """`scope` is the user's spelling of the buffer's scope."""
        self.buffer = buffer
        self._scope = scope or str(buffer.scope)
        self.shape = tuple(map(_size, buffer.shape))

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def data(self) -> Memory:
        return Memory(self)

    @property
    def strides(self) -> tuple[int | Scalar, ...]:
        if self.buffer.strides is not None:
            return tuple(map(_size, self.buffer.strides))
        strides: list[Any] = [1]
        for extent in reversed(self.shape[1:]):
            strides.insert(0, extent if as_int(strides[0]) == 1 else extent * strides[0])
        return tuple(strides[: len(self.shape)])

    def scope(self) -> str:
        return self._scope

    def ptr_to(self, indices: object) -> Scalar:
        """A pointer to the element at `indices`."""
        from tilery.language.pointers import address_of  # which is built on this module

        return address_of(self[indices])

    def describe(self) -> str:
        return f"the buffer {self.name} of shape {self.shape}"

    def __getitem__(self, key: object) -> Scalar | Slice:
        entries = _entries(key, len(self.shape), self)
        if not any(isinstance(entry, slice) for entry in entries):
            return self._point(entries).load()
        starts, extents = zip(*map(self._bounds, entries, self.buffer.shape), strict=True)
        sliced = tuple(axis for axis, entry in enumerate(entries) if isinstance(entry, slice))
        return Slice(self.buffer, tuple(map(Scalar, starts)), tuple(map(Scalar, extents)), sliced)

    def __setitem__(self, key: object, value: object) -> None:
        _assign(self[key], value)

    def _point(self, entries: Sequence[object]) -> Point:
        indices = map(self._index, entries, self.buffer.shape)
        return Point(self.buffer, tuple(map(Scalar, indices)))

    def _index(self, entry: object, size: Expr) -> Expr:
        index = integer(entry, f"an index of {self.name}")
        return promotion.operate("add", size, index) if _is_negative(entry) else index

    def _bounds(self, entry: object, size: Expr) -> tuple[Expr, Expr]:
        if not isinstance(entry, slice):
            start = self._index(entry, size)
            return start, promotion.typed(1)
        if entry.step is not None and as_int(entry.step) != 1:
            raise mistake(
                f"a slice of {self.name} cannot have a step",
                "take the elements one by one in a T.Parallel loop, as in B[i] = A[2 * i]",
            )
        role = f"a bound of a slice of {self.name}"
        # A negative start stays negative (a halo), except in `A[-2:]`; likewise a stop, except in `A[1:-1]`.
        if entry.start is None:
            start = promotion.typed(0)
        else:
            start = self._index(entry.start, size) if entry.stop is None else integer(entry.start, role)
        if entry.stop is None:
            stop = size
        else:
            stop = integer(entry.stop, role) if _is_negative(entry.start) else self._index(entry.stop, size)
        return start, _distance(start, stop)


class Slice(_Tile):
    """A box of a buffer. `sliced` are the axes that were given a range."""

    __slots__ = ("buffer", "extents", "sliced", "starts")

    def __init__(
        self, buffer: Buffer, starts: tuple[Scalar, ...], extents: tuple[Scalar, ...], sliced: tuple[int, ...]
    ) -> None:
        self.buffer, self.starts, self.extents, self.sliced = buffer, starts, extents, sliced

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def shape(self) -> tuple[int | Scalar, ...]:
        return tuple(plain(extent.expr) for extent in self.extents)

    def describe(self) -> str:
        return f"the slice of {self.buffer.name} of shape {self.shape}"

    def region(self) -> ir.Region:
        starts, extents = (tuple(each.expr for each in part) for part in (self.starts, self.extents))
        return ir.Region(self.buffer, starts, extents, span=here())

    def __getitem__(self, key: object) -> Scalar | Slice:
        """Indices count from the slice's start, with one for each axis or for each sliced axis."""
        count = len(key) if isinstance(key, tuple | list) else 1
        axes = self.sliced if count <= len(self.sliced) else range(len(self.starts))
        outer: list[object] = list(self.starts)
        for axis, entry in zip(axes, _entries(key, len(axes), self), strict=True):
            start, extent = self.starts[axis], self.extents[axis]
            if isinstance(entry, slice):
                low = start if entry.start is None else start + _from_end(entry.start, extent)
                high = start + (extent if entry.stop is None else _from_end(entry.stop, extent))
                outer[axis] = slice(low, high, entry.step)
            else:
                outer[axis] = start + _from_end(entry, extent)
        return Array(self.buffer)[tuple(outer)]

    def __setitem__(self, key: object, value: object) -> None:
        _assign(self[key], value)


def _size(expr: Expr) -> int | Scalar:
    return Symbol(expr) if isinstance(expr, ir.Var) else plain(expr)


def _is_negative(index: object) -> bool:
    number = as_number(index)
    return number is not None and number < 0


def _from_end(index: object, extent: Scalar) -> object:
    return extent + index if _is_negative(index) else index


def _entries(key: object, rank: int, indexed: Traced) -> list[object]:
    entries = list(key) if isinstance(key, tuple | list) else [key]
    ellipsis = next((position for position, entry in enumerate(entries) if entry is ...), None)
    if ellipsis is not None:
        entries[ellipsis : ellipsis + 1] = [slice(None)] * (rank - len(entries) + 1)
    if rank == 0 and len(entries) == 1 and as_int(entries[0]) == 0:
        return []
    if len(entries) != rank:
        given = "1 index" if len(entries) == 1 else f"{len(entries)} indices"
        raise mistake(
            f"{describe(indexed)} has {rank} {'axis' if rank == 1 else 'axes'}, but is given {given}",
            "give one index for each axis; `:` takes a whole axis",
        )
    return entries


def _distance(start: Expr, stop: Expr) -> Expr:
    if build.as_int(start) == 0:
        return stop
    low, high = current("a slice").facts.difference(stop, start)
    return promotion.typed(low) if low == high else simplify(promotion.signed_difference(stop, start))


def _assign(target: Scalar | Slice, value: object) -> None:
    if isinstance(target, Scalar):
        assert target.origin is not None
        target.origin.store(value)
        return
    from tilery.language import tile_ops  # which is built on this module

    if isinstance(value, _Tile):
        tile_ops.copy(value, target)
    else:
        tile_ops.fill(target, value)


def suggested_name(default: str) -> str:
    """The name that the value now being made is about to be given."""
    tracer = active.get()
    return (tracer and tracer.suggested_name) or default
