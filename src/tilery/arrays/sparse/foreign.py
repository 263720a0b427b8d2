"""SciPy's and PyTorch's sparse arrays, read as unchecked arrays, and made from checked ones.

Reading calls none of their conversions, since those trust the index arrays and crash on bad ones.
"""

from __future__ import annotations

import itertools
import sys
import warnings
from typing import Any

import numpy as np

from tilery.arrays import pytorch
from tilery.arrays.dlpack import Unusable
from tilery.arrays.sparse.levels import Array, Entries, Levels, Shape, pack, unpack
from tilery.arrays.sparse.validation import canonical, index_array, index_dtype_of, value_dtype
from tilery.errors import ArgumentError, FormatError, TileryWarning
from tilery.formats import Format


def is_scipy(value: object) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def is_torch(value: Any) -> bool:
    return pytorch.is_tensor(value) and str(value.layout).startswith("torch.sparse_")


def coordinate_levels(shape: Shape, coords: Any, values: Array, dense_rank: int = 0) -> Levels:
    """COO, with the last `dense_rank` modes dense."""
    rank = len(shape) - dense_rank
    if len(coords) != rank:
        raise FormatError(f"the shape {shape} needs {rank} rows of coordinates, but there are {len(coords)}")
    if values.shape[1:] != shape[rank:] or values.ndim == 0:
        raise FormatError(f"values of the shape {values.shape} do not suit a tensor of the shape {shape}")
    format = _coordinate_format(rank, dense_rank)
    if rank == 0:
        total = np.add.reduce(values, axis=0, dtype=value_dtype(values.dtype))
        return Levels(shape, format, (None,) * dense_rank, (None,) * dense_rank, np.reshape(total, -1))
    pos = np.array([0, len(values)], np.int32 if len(values) < 2**31 else np.int64)
    rest = (None,) * (len(shape) - 1)
    return Levels(shape, format, (pos, *rest), (*coords, *(None,) * dense_rank), values.reshape(-1))


def _coordinate_format(rank: int, dense_rank: int) -> Format:
    letters = Format.parse("coo", rank).levels
    return Format.parse(letters + "d" * dense_rank, rank + dense_rank)


def compressed_levels(shape: Shape, format: Format, pos: Any, crd: Any, values: Array) -> Levels:
    """A format with one compressed level, and so one row of `values` for each coordinate."""
    level = format.levels.index("s")
    inner = format.block or shape[level + 1 :]
    if values.ndim == 0 or values.shape[1:] != inner:
        raise FormatError(f"values of the shape {values.shape} do not suit {format} of the shape {shape}")
    before, after = (None,) * level, (None,) * (len(format.levels) - level - 1)
    return Levels(shape, format, (*before, pos, *after), (*before, crd, *after), values.reshape(-1))


def _block_format(values: Any) -> Format:
    if values.ndim != 3 or 0 in values.shape[1:]:
        raise FormatError(f"blocks must be matrices, but the values have the shape {tuple(values.shape)}")
    return Format.parse(f"bsr:{values.shape[1]}x{values.shape[2]}", 2)


# SciPy


def scipy_format(array: Any) -> Format:
    kind, rank = array.format, len(array.shape)
    if kind in ("coo", "dok"):
        return Format.parse("coo", rank)
    return compressed_format(kind, rank, np.asarray(array.data) if kind == "bsr" else None)


def compressed_format(kind: str, rank: int, values: Any) -> Format:
    if kind == "bsr":
        return Format.parse(_block_format(values), rank)
    return Format.parse("s" if rank == 1 else "csc" if kind == "csc" else "csr", rank)


def from_scipy(array: Any) -> Levels:
    kind, shape = array.format, tuple(map(int, array.shape))
    if kind == "coo":
        return coordinate_levels(shape, array.coords, np.asarray(array.data))
    if kind == "dok":
        coords = np.array(list(array.keys()), np.int64).reshape(-1, len(shape)).T
        return coordinate_levels(shape, coords, np.array(list(array.values()), array.dtype))
    if kind == "dia":
        return pack(diagonal_entries(shape, array.offsets, np.asarray(array.data)), scipy_format(array))
    pos, crd, values = _joined_rows(array) if kind == "lil" else (array.indptr, array.indices, array.data)
    return scipy_compressed_levels(shape, scipy_format(array), pos, crd, np.asarray(values))


def scipy_compressed_levels(shape: Shape, format: Format, pos: Any, crd: Any, values: Array) -> Levels:
    """SciPy allows spare room at the end of the coordinates and the values."""
    pos, crd = index_array(pos, "offsets"), index_array(crd, "coordinates")
    if len(pos) and values.ndim and 0 <= pos[-1] < len(crd) == len(values):
        crd, values = crd[: pos[-1]], values[: pos[-1]]
    return compressed_levels(shape, format, pos, crd, values)


def _joined_rows(array: Any) -> tuple[Array, Array, Array]:
    lengths = [len(row) for row in array.rows]
    if lengths != [len(row) for row in array.data]:
        raise FormatError("a row of the LIL array has not as many values as columns")
    values = np.array(list(itertools.chain.from_iterable(array.data)), array.dtype)
    return np.cumsum([0, *lengths]), np.array(list(itertools.chain.from_iterable(array.rows))), values


def diagonal_entries(shape: Shape, offsets: Any, data: Array) -> Entries:
    """SciPy's DIA. As there, the zeros that pad a diagonal are not entries."""
    offsets = index_array(offsets, "offsets of the diagonals")
    if len(shape) != 2 or data.ndim != 2 or len(data) != len(offsets):
        raise FormatError(f"{len(offsets)} diagonals do not suit values of the shape {data.shape}")
    diagonals, columns = np.nonzero(data[:, : shape[1]])
    rows = columns - offsets[diagonals]
    inside = (rows >= 0) & (rows < shape[0])
    values = data[diagonals[inside], columns[inside]].astype(value_dtype(data.dtype), copy=False)
    return Entries(shape, (rows[inside], columns[inside]), values)


def to_scipy(levels: Levels) -> Any:
    import scipy.sparse

    shape, format = levels.shape, levels.format
    if not shape:
        raise ArgumentError("SciPy has no sparse array of rank 0", hint="use to_dense()")
    if kind := compressed_kind(format):
        arrays = levels.values.reshape(-1, *format.block or ()), *_copies(levels.crd[1], levels.pos[1])
        array = getattr(scipy.sparse, f"{kind}_array")(arrays, shape=shape)
        array.data = arrays[0]  # SciPy copies a view of a much larger array.
        return array
    entries = unpack(levels)
    coords = tuple(key.astype(index_dtype_of(levels)) for key in entries.coords)
    return scipy.sparse.coo_array((entries.values, coords), shape=shape)


def compressed_kind(format: Format) -> str | None:
    if format.block:
        return "bsr"
    return next((kind for kind in ("csr", "csc") if format == kind), None)


def _copies(*arrays: Array | None) -> list[Array]:
    """The other libraries change index arrays in place, so they get their own."""
    return [np.array(array) for array in arrays]


# PyTorch


def torch_format(tensor: Any) -> Format:
    kind, rank, dense_rank = _torch_kind(tensor), tensor.ndim, tensor.dense_dim()
    if kind == "coo":
        return _coordinate_format(rank - dense_rank, dense_rank)
    if rank > 2:
        return Format.parse("csf", rank)
    return _block_format(tensor.values()) if kind in ("bsr", "bsc") else Format.parse(kind, 2)


def _torch_kind(tensor: Any) -> str:
    return str(tensor.layout).removeprefix("torch.sparse_")


def from_torch(tensor: Any) -> Levels:
    if pytorch.loses_gradient(tensor):
        message = "a sparse tensor that requires grad is read as data, and no gradient reaches it"
        warnings.warn(message, TileryWarning, stacklevel=1)
    kind, shape = _torch_kind(tensor), tuple(tensor.shape)
    if kind == "coo":
        coords, values = _views(tensor._indices(), tensor._values())
        return coordinate_levels(shape, coords, values, tensor.dense_dim())
    if kind in ("csr", "bsr"):
        pos, crd, values = _views(tensor.crow_indices(), tensor.col_indices(), tensor.values())
    else:
        pos, crd, values = _views(tensor.ccol_indices(), tensor.row_indices(), tensor.values())
    if len(shape) == 2 and kind != "bsc":
        return compressed_levels(shape, torch_format(tensor), pos, crd, values)
    return pack(_batched_entries(shape, kind, pos, crd, values), torch_format(tensor))


def _views(*tensors: Any) -> list[Array]:
    try:
        return [pytorch.view_tensor(tensor) for tensor in tensors]
    except Unusable as reason:
        raise ArgumentError(f"a sparse tensor {reason}") from None


def _batched_entries(shape: Shape, kind: str, pos: Array, crd: Array, values: Array) -> Entries:
    """PyTorch's general compressed tensor: batch modes, two sparse modes (maybe blocked), dense modes."""
    batch_rank, is_blocked = pos.ndim - 1, kind[0] == "b"
    batch, matrix, inner = shape[:batch_rank], shape[batch_rank : batch_rank + 2], shape[batch_rank + 2 :]
    if not is_blocked and values.ndim > batch_rank:
        values = np.expand_dims(values, (batch_rank + 1, batch_rank + 2))
    block = values.shape[batch_rank + 1 : batch_rank + 3]
    if (
        (pos.shape[:-1], crd.shape[:-1], values.shape) != (batch, batch, crd.shape + block + inner)
        or (len(matrix), len(block)) != (2, 2)
        or any(size == 0 or extent % size for extent, size in zip(matrix, block, strict=True))
    ):
        raise FormatError(f"the arrays of a {kind} tensor do not suit its shape {shape}")
    grid = (matrix[0] // block[0], matrix[1] // block[1])
    format = Format.parse("csr" if kind.endswith("r") else "csc", 2)
    places: Array = np.indices(crd.shape)
    sparse_coords: Array = np.empty((2, *crd.shape), np.int64)
    for index in np.ndindex(batch):
        levels = compressed_levels(grid, format, pos[index], crd[index], places[-1][index])
        canonical(levels, own=False)
        sparse_coords[:, *index] = unpack(levels).coords
    places, sparse_coords = (array.reshape(len(array), crd.size, 1) for array in (places, sparse_coords))
    within = np.indices(block + inner).reshape(2 + len(inner), 1, -1)
    rows, columns = (sparse_coords[mode] * block[mode] + within[mode] for mode in (0, 1))
    coords = [key.reshape(-1) for key in np.broadcast_arrays(*places[:-1], rows, columns, *within[2:])]
    return Entries(shape, coords, values.reshape(-1).astype(value_dtype(values.dtype), copy=False))


def to_torch(levels: Levels) -> Any:
    import torch

    shape, format = levels.shape, levels.format
    values = torch.from_numpy(levels.values if levels.values.flags.writeable else levels.values.copy())
    if kind := compressed_kind(format):
        pos, crd = map(torch.from_numpy, _copies(levels.pos[1], levels.crd[1]))
        blocks, layout = values.reshape(len(crd), *format.block or ()), getattr(torch, f"sparse_{kind}")
        return torch.sparse_compressed_tensor(pos, crd, blocks, shape, layout=layout, check_invariants=False)
    coords = np.array(unpack(levels).coords, np.int64).reshape(len(shape), len(values))
    in_order = list(format.order) == sorted(format.order)
    return torch.sparse_coo_tensor(
        torch.from_numpy(coords), values, shape, is_coalesced=in_order, check_invariants=False
    )
