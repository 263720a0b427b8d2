"""`Tensor`: storage that is valid and canonical from the moment it is made, so that kernels can trust it."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from tilery.arrays.sparse import foreign
from tilery.arrays.sparse.levels import (
    INT32,
    INT64,
    Array,
    Entries,
    Levels,
    Shape,
    level_letters,
    level_sizes,
    narrowest_index_dtype,
    pack,
    pack_dense,
    unpack,
)
from tilery.arrays.sparse.validation import canonical, checked_shape, converted, index_dtype_of, value_dtype
from tilery.errors import ArgumentError, FormatError
from tilery.formats import Format, FormatLike

_PICKLE_VERSION = 1


class Tensor:
    """A tensor in any format. Its index arrays are its own and read-only; its `values` can be written.

    `Tensor(shape, format, dtype)` is all zeros.
    """

    __slots__ = ("__weakref__", "_levels")
    __module__ = "tilery.sparse"
    _levels: Levels

    def __init__(self, shape: Any = (), format: FormatLike = "dense", dtype: Any = "float64") -> None:
        extents = checked_shape(shape)
        nothing = Entries(extents, [np.empty(0, INT32) for _ in extents], np.empty(0, value_dtype(dtype)))
        self._levels = trusted(*pack(nothing, Format.parse(format, len(extents))))._levels

    @property
    def levels(self) -> Levels:
        """`shape`, `format`, `pos`, `crd` and `values` in one tuple."""
        return self._levels

    @property
    def shape(self) -> Shape:
        return self._levels.shape

    @property
    def ndim(self) -> int:
        return len(self._levels.shape)

    @property
    def format(self) -> Format:
        return self._levels.format

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._levels.values.dtype

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return index_dtype_of(self._levels)

    @property
    def nnz(self) -> int:
        """The number of stored values, zeros included."""
        return len(self._levels.values)

    @property
    def pos(self) -> tuple[Array | None, ...]:
        """For each level, where each parent's children start, or None if the level needs no such array."""
        return self._levels.pos

    @property
    def crd(self) -> tuple[Array | None, ...]:
        """For each level, the coordinate at each position, or None if the level is dense."""
        return self._levels.crd

    @property
    def coords(self) -> Array:
        """The coordinates of `values`, rank by nnz, in a new read-only array."""
        coords = np.array(unpack(self._levels).coords, self.index_dtype).reshape(self.ndim, self.nnz)
        coords.flags.writeable = False
        return coords

    @property
    def values(self) -> Array:
        return self._levels.values

    @values.setter
    def values(self, values: Any) -> None:
        try:
            np.copyto(self._levels.values, values)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"cannot set the {self.nnz} {self.dtype} values: {error}") from None

    # Conversions

    def to_format(self, format: FormatLike) -> Tensor:
        """This very tensor if it has that format. Stored zeros are kept, except those of a dense tensor."""
        wanted = Format.parse(format, self.ndim)
        if wanted == self.format:
            return self
        if self.format.is_dense:
            return trusted(*pack_dense(self._dense_view().copy(), wanted))
        return trusted(*pack(unpack(self._levels), wanted, self.index_dtype))

    def astype(self, dtype: Any = None, *, index_dtype: Any = None) -> Tensor:
        """With values or indices of another type. What needs no conversion is shared."""
        shape, format, pos, crd, values = self._levels
        values = converted(values, dtype)
        if index_dtype is not None:
            width = self._checked_index_dtype(index_dtype)
            pos, crd = (
                tuple(None if array is None else array.astype(width, copy=False) for array in arrays)
                for arrays in (pos, crd)
            )
        return trusted(shape, format, pos, crd, values)

    def _checked_index_dtype(self, dtype: Any) -> np.dtype[Any]:
        if dtype not in (INT32, INT64):
            raise ArgumentError(f"index_dtype must be int32 or int64, but is {dtype!r}")
        lengths = [len(array) for array in self.crd if array is not None]
        if dtype == INT32 and lengths and narrowest_index_dtype(self.nnz, *lengths, *self.shape) == INT64:
            raise ArgumentError(f"int32 indices are too narrow for {self!r}", hint="use int64")
        return INT32 if dtype == INT32 else INT64

    def copy(self) -> Tensor:
        """With values of its own."""
        return trusted(*self._levels._replace(values=self.values.copy()))

    def transpose(self, axes: Any = None) -> Tensor:
        """The same arrays under another mode order: CSR becomes CSC. Only BSR is copied."""
        axes = tuple(reversed(range(self.ndim)) if axes is None else map(operator.index, axes))
        if sorted(axes) != list(range(self.ndim)):
            raise ArgumentError(f"axes must name each of the {self.ndim} axes once, but is {axes}")
        shape, format = tuple(self.shape[axis] for axis in axes), self.format
        if format.block:
            entries = unpack(self._levels)
            blocked = Format.parse("bsr:" + "x".join(str(format.block[axis]) for axis in axes), 2)
            swapped = Entries(shape, [entries.coords[axis] for axis in axes], entries.values)
            return trusted(*pack(swapped, blocked, self.index_dtype))
        format = Format.parse(str(Format(format.levels, tuple(map(axes.index, format.order)))), self.ndim)
        return trusted(*self._levels._replace(shape=shape, format=format))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def to_dense(self) -> Array:
        """A new NumPy array."""
        if self.format.is_dense:
            return self._dense_view().copy()
        array = Tensor(self.shape, "dense", self.dtype)._dense_view()
        array[tuple(unpack(self._levels).coords)] = self.values
        return array

    def to_scipy(self) -> Any:
        """A SciPy array with the same `values`: CSR, CSC or BSR for those formats, and otherwise COO."""
        return foreign.to_scipy(self._levels)

    def to_torch(self) -> Any:
        """A sparse PyTorch tensor with the same `values`, in the layout that `to_scipy` would choose."""
        return foreign.to_torch(self._levels)

    def _dense_view(self) -> Array:
        stored = self.values.reshape(level_sizes(self.shape, self.format))
        return stored.transpose([self.format.order.index(mode) for mode in range(self.ndim)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if not self.format.is_dense:
            raise ArgumentError(f"{self!r} is not made dense by accident", hint="call its to_dense()")
        return np.array(self._dense_view(), dtype, copy=copy)

    def item(self) -> Any:
        """The value of a tensor of rank 0, as a Python number."""
        if self.shape:
            raise ArgumentError(f"only a tensor of rank 0 is a number, but the shape is {self.shape}")
        return self.values.item()

    def __bool__(self) -> bool:
        return bool(self.shape or self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    # Indexing. Index variables and expressions belong to `tilery.sparse`, which lies above this package.

    def __getitem__(self, key: Any) -> Any:
        """`A[i, j]` with index variables is part of an expression. `A[2, 3]` is an element."""
        indices = _as_tuple(key)
        for index in indices:
            if hasattr(index, "access"):
                return index.access(self, indices)
        return self._element(indices)

    def __setitem__(self, key: Any, value: Any) -> None:
        """`y[i] = A[i, j] * x[j]` computes at once. A tensor of rank 0 is assigned to as `s[None]`."""
        indices = _as_tuple(key)
        for part in (*indices, value):
            if hasattr(part, "assign"):
                return self._become(part.assign(self, indices, value))
        if not self.format.is_dense:
            raise ArgumentError(
                f"single elements of a {self.format} tensor cannot be set",
                hint="build it with sparse.from_coords, or write to its values",
            )
        self._dense_view()[self._coordinates(indices)] = value

    __iter__ = None

    def _become(self, result: Tensor) -> None:
        if not self.format.is_dense:
            self._levels = result._levels
        elif result is not self:
            self.values = result.values  # in place, for the array that `asarray` wrapped

    def _coordinates(self, indices: tuple[Any, ...]) -> tuple[int, ...]:
        if len(indices) != self.ndim or not all(isinstance(index, int | np.integer) for index in indices):
            raise ArgumentError(f"{self!r} takes {self.ndim} index variables or integers, but got {indices}")
        if not all(-extent <= index < extent for index, extent in zip(indices, self.shape, strict=True)):
            raise IndexError(f"{indices} is out of range for the shape {self.shape}")
        return tuple(int(index) % extent for index, extent in zip(indices, self.shape, strict=True))

    def _element(self, indices: tuple[Any, ...]) -> Any:
        place, format = self._coordinates(indices), self.format
        path = [place[mode] for mode in format.order]
        if format.block:
            path = [part[k] for k in (0, 1) for part in map(divmod, place, format.block)]
        start, stop = 0, 1  # the positions that match so far
        sizes = level_sizes(self.shape, format)
        for level, letter in enumerate(level_letters(format)):
            if letter == "d":
                start = start * sizes[level] + path[level]
                stop = start + 1
                continue
            pos, crd = self.pos[level], self.crd[level]
            assert crd is not None
            if pos is not None:
                start, stop = int(pos[start]), int(pos[stop])
            bounds = np.array([path[level], path[level] + 1], crd.dtype)
            start, stop = (start + int(at) for at in np.searchsorted(crd[start:stop], bounds).tolist())
            if start == stop:
                return self.dtype.type(0)
        return self.values[start]

    def __repr__(self) -> str:
        return f"<Tensor {self.dtype} {list(self.shape)}, {self.format}, {self.nnz} stored>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (_PICKLE_VERSION, self.shape, str(self.format), self.pos, self.crd, self.values)


def trusted(
    shape: Shape, format: Format, pos: tuple[Array | None, ...], crd: tuple[Array | None, ...], values: Array
) -> Tensor:
    """A tensor from contiguous arrays that are known to be canonical. Nothing is checked or copied."""
    tensor = Tensor.__new__(Tensor)
    tensor._levels = Levels(shape, format, tuple(map(_read_only, pos)), tuple(map(_read_only, crd)), values)
    return tensor


def _read_only(array: Array | None) -> Array | None:
    """Through a read-only buffer, since a mere flag could be set again."""
    return None if array is None else np.frombuffer(array.data.toreadonly(), array.dtype)


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else () if key is None or key is Ellipsis else (key,)


def _unpickle(version: int, shape: Shape, format: str, pos: Any, crd: Any, values: Array) -> Tensor:
    if version != _PICKLE_VERSION:
        raise FormatError(f"the pickled tensor has version {version}", hint="load it with a newer Tilery")
    return trusted(*canonical(Levels(shape, Format.parse(format, len(shape)), pos, crd, values), own=True))
