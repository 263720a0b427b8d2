"""Every sparse format, and a reader of level arrays that shares no code with the product."""

import itertools
import re

import numpy as np

DTYPES = ["float32", "float64", "complex64", "complex128", "int32", "int64"]


def level_strings(rank):
    words = map("".join, itertools.product("dsucq", repeat=rank))
    return [word for word in words if not re.search("(^|[dsq])[cq]", word)]


def all_formats(rank):
    orders = [",".join(map(str, order)) for order in itertools.permutations(range(rank))]
    return [f"{levels}:{order}" for levels in level_strings(rank) for order in orders] if rank else ["dense"]


def random_array(rng, shape, density=0.4, dtype="float64"):
    """Small whole numbers, whose sums and products are exact in any order."""
    values = rng.choice([-3, -2, -1, 1, 2, 3], shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values * (rng.random(shape) < density)).astype(dtype)


def checked_places(tensor):
    """The coordinates of each value, nnz by rank, after checking that the arrays are canonical."""
    format = tensor.format
    block = format.block or (1,) * tensor.ndim
    paths = np.empty((1, 0), np.int64)  # from the root to each position of a level
    for level, (letter, mode) in enumerate(zip(format.levels, format.order, strict=True)):
        size, pos, crd = tensor.shape[mode] // block[mode], tensor.pos[level], tensor.crd[level]
        assert (pos is not None, crd is not None) == (letter in "su", letter != "d")
        for array in (pos, crd):
            assert array is None or (array.dtype == tensor.index_dtype and not array.flags.writeable)
        if letter == "d":
            pos, crd = np.arange(len(paths) + 1) * size, np.tile(np.arange(size), len(paths))
        if pos is not None:
            assert len(pos) == len(paths) + 1 and pos[0] == 0 and (np.diff(pos) >= 0).all()
            paths = paths.repeat(np.diff(pos), axis=0)
        assert ((crd >= 0) & (crd < size)).all()
        paths = np.column_stack([paths, crd])
        if format.levels[level + 1 : level + 2] not in ("c", "q"):
            # The first coordinate in which two neighbours differ outweighs all the later ones.
            steps = np.sign(np.diff(paths, axis=0)) @ 2 ** np.arange(level, -1, -1)
            assert (steps > 0).all(), f"level {level} is not sorted and unique"
    places = paths[:, [format.order.index(mode) for mode in range(tensor.ndim)]]
    if format.block:
        places = (places[:, None] * block + list(np.ndindex(block))).reshape(-1, 2)
    assert tensor.values.shape == (len(places),)
    return places


def checked_entries(tensor):
    return dict(zip(map(tuple, checked_places(tensor).tolist()), tensor.values, strict=True))


def checked_dense(tensor):
    array = np.zeros(tensor.shape, tensor.dtype)
    array[None][(np.zeros(tensor.nnz, int), *checked_places(tensor).T)] = tensor.values
    return array
