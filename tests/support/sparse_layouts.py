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


def checked_entries(tensor):
    """The stored values by coordinate, after checking that the arrays are valid, sorted and unique."""
    format = tensor.format
    block = format.block or (1,) * tensor.ndim
    paths = [()]
    for level, (letter, mode) in enumerate(zip(format.levels, format.order, strict=True)):
        size, pos, crd = tensor.shape[mode] // block[mode], tensor.pos[level], tensor.crd[level]
        assert (pos is not None, crd is not None) == (letter in "su", letter != "d")
        for array in (pos, crd):
            assert array is None or (array.dtype == tensor.index_dtype and not array.flags.writeable)
        if letter == "d":
            paths = [(*path, k) for path in paths for k in range(size)]
            continue
        if pos is not None:
            assert len(pos) == len(paths) + 1 and pos[0] == 0 and (np.diff(pos) >= 0).all()
            paths = [path for path, count in zip(paths, np.diff(pos), strict=True) for _ in range(count)]
        assert ((crd >= 0) & (crd < size)).all()
        paths = [(*path, k) for path, k in zip(paths, crd.tolist(), strict=True)]
        if format.levels[level + 1 : level + 2] not in ("c", "q"):
            assert paths == sorted(set(paths)), f"level {level} is not sorted and unique"
    places = [
        tuple(path[format.order.index(mode)] * block[mode] + within[mode] for mode in range(tensor.ndim))
        for path in paths
        for within in np.ndindex(block)
    ]
    return dict(zip(places, tensor.values, strict=True))


def checked_dense(tensor):
    array = np.zeros(tensor.shape, tensor.dtype)
    for place, value in checked_entries(tensor).items():
        array[place] = value
    return array
