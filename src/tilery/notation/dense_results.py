"""Stages whose target is dense."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce

from tilery.dtypes import float64, int8
from tilery.notation import numbers
from tilery.notation.chunks import chunk_range, count_chunks
from tilery.notation.code import ONE, ZERO, Code, Scalar, maximum, scalar
from tilery.notation.levels import Storage, Values, values_shape
from tilery.notation.merging import Range
from tilery.notation.nests import Context, Coordinates, Sink, launch_nest
from tilery.notation.numbers import Number
from tilery.notation.planner import Stage
from tilery.notation.terms import Loop, Read, Term, fold_pattern, is_full

# A chunk with a copy of the target does at least this much work for each of its elements.
_TRIPS_PER_COPIED_ELEMENT = 8


def allocate_dense(context: Context, target: Read, *copies: Scalar, suffix: str = "") -> Storage:
    code, tensor = context.code, target.tensor
    name, sizes = tensor.name + suffix, tuple(context.sizes[index] for index in target.by_level)
    array = code.allocate(
        name, values_shape((*copies, *sizes), tensor.dtype), numbers.part_type(tensor.dtype)
    )
    mask = code.allocate(f"{name}_present", (*copies, *sizes), int8) if tensor.is_masked else None
    return Storage(name, tensor.format, sizes, Values(array, tensor.dtype), {}, {}, mask)


def compute_dense(context: Context, stage: Stage, storage: Storage) -> None:
    code = context.code
    if not stage.loops:
        return launch_nest(context, stage, ONE, _InPlace(code, stage, storage))
    work, extent = context.work_of(stage), context.sizes[stage.loops[0]]
    volume = reduce(Scalar.__mul__, storage.sizes, ONE).to(float64)
    if stage.loops[0] in stage.target.free:
        chunks = count_chunks(code, work if _covers(stage) else work + volume / 8, extent)
        return launch_nest(context, stage, chunks, _InPlace(code, stage, storage))
    # The first loop is a sum, so each chunk adds into a copy of its own.
    chunks = count_chunks(code, work, extent, work / (maximum(volume, 1) * _TRIPS_PER_COPIED_ELEMENT))
    copies = allocate_dense(context, stage.target, chunks, suffix="_partial")
    launch_nest(
        context, stage, chunks, (_PerChunk if storage.sizes else _ScalarPerChunk)(code, stage, copies)
    )
    _combine(code, stage.target, copies, chunks, storage, volume)


def _covers(stage: Stage) -> bool:
    """Whether the loops reach every element of the target once, whatever the operands hold."""

    def leaf(node: Term) -> bool | None:
        if isinstance(node, Read):
            is_masked = node.tensor.is_masked and node.free.issubset(stage.loops[:-1])
            return node.sparse_indices.isdisjoint(stage.loops) and not is_masked
        return is_full(node) if isinstance(node, Loop) and node.free.issubset(stage.loops[:-1]) else None

    is_assigned = len(stage.loops) == len(stage.target.indices) and not stage.target.tensor.is_masked
    return is_assigned and fold_pattern(stage.body, leaf, all, any)


@contextmanager
def _each_element(code: Code, target: Read, ranges: Sequence[Range]) -> Iterator[tuple[Scalar, ...]]:
    with ExitStack() as loops:
        yield tuple(
            loops.enter_context(code.loop(index, *bounds, vectorized=index == target.by_level[-1]))
            for index, bounds in zip(target.by_level, ranges, strict=True)
        )


class _InPlace(Sink):
    def __init__(self, code: Code, stage: Stage, storage: Storage) -> None:
        self._code, self._stage, self._storage = code, stage, storage
        self._adds = len(stage.loops) > len(stage.target.indices)
        self.takes_zeros = not self._adds and storage.mask is None

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        target, storage = self._stage.target, self._storage
        if not _covers(self._stage):
            ranges = [
                within if index == self._stage.loops[0] else Range(ZERO, size)
                for index, size in zip(target.by_level, storage.sizes, strict=True)
            ]
            with _each_element(self._code, target, ranges) as element:
                storage.values.store(self._code, element, numbers.constant(0, target.dtype))
            if storage.mask is not None:
                with _each_element(self._code, target, ranges) as element:
                    self._code.set(storage.mask[element], 0)
        yield

    def put(self, coordinates: Coordinates, value: Number) -> None:
        element = tuple(coordinates[index] for index in self._stage.target.by_level)
        self._storage.values.store(self._code, element, value, adds=self._adds)
        if self._storage.mask is not None:
            self._code.set(self._storage.mask[element], 1)


class _PerChunk(_InPlace):
    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        copies = self._storage
        self._storage = replace(
            copies, values=copies.values.within(chunk), mask=copies.mask and copies.mask.within(chunk)
        )
        with super().chunk(chunk, within):
            yield


class _ScalarPerChunk(Sink):
    def __init__(self, code: Code, stage: Stage, copies: Storage) -> None:
        self._code, self._copies = code, copies

    @contextmanager
    def chunk(self, chunk: Scalar, within: Range) -> Iterator[None]:
        code, copies = self._code, self._copies
        self._total = tuple(code.variable("total", zero) for zero in numbers.constant(0, copies.values.dtype))
        self._found = code.variable("found", scalar(0, int8))
        yield
        copies.values.store(code, chunk, self._total)
        if copies.mask is not None:
            code.set(copies.mask[chunk], self._found)

    def put(self, coordinates: Coordinates, value: Number) -> None:
        for place, part in zip(self._total, numbers.convert(value, self._copies.values.dtype), strict=True):
            self._code.add_to(place, part)
        self._code.set(self._found, 1)


def _combine(
    code: Code, target: Read, copies: Storage, count: Scalar, storage: Storage, volume: Scalar
) -> None:
    """Add the copies up in the order of their chunks."""
    chunks = count_chunks(code, volume * count.to(float64) / 8, storage.sizes[0]) if storage.sizes else ONE
    with code.launch(chunks) as chunk:
        ranges = [Range(ZERO, size) for size in storage.sizes]
        ranges[:1] = [chunk_range(code, [], size, chunk, chunks) for size in storage.sizes[:1]]
        with _each_element(code, target, ranges) as element:
            total = tuple(code.variable("total", part) for part in copies.values[0, *element])
            with code.loop("copy", 1, count) as copy:
                for place, part in zip(total, copies.values[copy, *element], strict=True):
                    code.add_to(place, part)
            storage.values.store(code, element, total)
        if storage.mask is not None and copies.mask is not None:
            with _each_element(code, target, ranges) as element:
                found = code.variable("found", scalar(0, int8))
                with code.loop("copy", 0, count) as copy:
                    code.set(found, found | copies.mask[copy, *element])
                code.set(storage.mask[element], found)
