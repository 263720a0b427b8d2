"""A stage as a launch: its chunks, its loops, and a sink that takes its entries."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from tilery.dtypes import DType
from tilery.notation.chunks import chunk_range, estimate_work
from tilery.notation.code import ONE, ZERO, Code, Scalar
from tilery.notation.iteration import Point, Walker
from tilery.notation.levels import Storage
from tilery.notation.merging import Range
from tilery.notation.numbers import Number
from tilery.notation.planner import Stage
from tilery.notation.terms import Tensor, reads_of

Coordinates = Mapping[str, Scalar]


@dataclass(frozen=True)
class Context:
    """What the stages of one function share."""

    code: Code
    storages: dict[Tensor, Storage]
    sizes: dict[str, Scalar]
    index_dtype: DType  # of the result and the temporaries

    def work_of(self, stage: Stage) -> Scalar:
        return estimate_work(self.code, stage.loops, stage.body, self.storages, self.sizes)


class Sink:
    """Generates what is done with the entries of one chunk."""

    takes_zeros = False  # whether an absent entry should be put as 0

    def chunk(self, chunk: Scalar, within: Range) -> AbstractContextManager[None]:
        return nullcontext()

    def enter(self, index: str, coordinates: Coordinates) -> AbstractContextManager[None]:
        """Around the body of the loop over `index`."""
        return nullcontext()

    def versions(self, depth: int) -> Iterator[None]:
        """Yields for each copy that is wanted of the loops from `depth` inwards."""
        yield

    def put(self, coordinates: Coordinates, value: Number) -> None:
        raise NotImplementedError


def launch_nest(context: Context, stage: Stage, chunks: Scalar, sink: Sink) -> None:
    code, body = context.code, stage.body
    walker = Walker(code, context.storages, context.sizes)

    def descend(point: Point, within: Range | None = None) -> None:
        depth = len(point.coordinates)
        if depth < len(stage.loops):

            def visit(inner: Point) -> None:
                with sink.enter(stage.loops[depth], inner.coordinates):
                    descend(inner)

            for _ in sink.versions(depth):
                walker.iterate(stage.loops[depth], body, point, visit, within)
        elif sink.takes_zeros:
            sink.put(point.coordinates, walker.value(body, walker.run_sums(body, point)))
        else:
            with walker.where_present(body, point) as here:
                sink.put(here.coordinates, walker.value(body, here, is_present=True))

    with _each_chunk(context, stage, chunks) as (chunk, within), sink.chunk(chunk, within):
        descend(Point(), within if chunks != ONE else None)


@contextmanager
def _each_chunk(context: Context, stage: Stage, chunks: Scalar) -> Iterator[tuple[Scalar, Range]]:
    first = stage.loops[:1]
    tensors = [
        read.tensor for read in reads_of(stage.body) if read.sparse_indices and read.by_level[:1] == first
    ]
    drivers = [context.storages[tensor] for tensor in dict.fromkeys(tensors)]
    with context.code.launch(chunks) as chunk:
        size = context.sizes[first[0]] if first else ZERO
        yield chunk, chunk_range(context.code, drivers, size, chunk, chunks)
