"""Made-up values for integer tensors that a program uses as indices.

Arbitrary integers would leave a gather with nothing to read and make a scatter race with itself.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilery.dtypes import DType
from tilery.ir.build import as_int
from tilery.ir.effects import accesses
from tilery.ir.evaluate import Array
from tilery.ir.nodes import Bind, BufferLoad, BufferStore, Call, Cast, Copy, Expr, Fill, PrimFunc, Region, Var
from tilery.ir.traversal import walk
from tilery.profiler.values import UnknownValue, concrete_size, size_names


@dataclass
class IndexUse:
    """How a tensor's elements pick places in other buffers."""

    # The extent of each axis that they index, and the factor by which they are scaled there.
    axes: list[tuple[Expr, int]] = field(default_factory=list)
    scatters: bool = False
    # Read at `[b]` and at `[b + 1]`: the starts of consecutive segments.
    are_offsets: bool = False

    def generate(
        self, shape: tuple[int, ...], dtype: DType, sizes: Mapping[str, Any], rng: np.random.Generator
    ) -> Array:
        limits = [
            concrete_size(extent, sizes) // factor
            for extent, factor in self.axes
            if all(name in sizes for name in size_names(extent))
        ]
        if not limits:
            raise UnknownValue
        limit, count = min(*limits, int(dtype.max_value)), math.prod(shape)
        if self.are_offsets:
            values = np.sort(rng.integers(0, limit + 1, count))
            values[-1:], values[:1] = limit, 0
        elif self.scatters and count <= limit:
            values = rng.choice(limit, count, replace=False)
        else:
            values = rng.integers(0, max(limit, 1), count)
        return values.astype(dtype.numpy).reshape(shape)


def index_uses(func: PrimFunc) -> dict[Var, IndexUse]:
    """By the tensor's `data`."""
    definitions = {node.var: node.value for node in walk(func.body) if isinstance(node, Bind)}

    def loads_in(index: Expr, factor: int) -> Iterator[tuple[BufferLoad, int]]:
        match index:
            case BufferLoad() if index.dtype.is_integer:
                yield index, factor
            case Var() if index in definitions:
                yield from loads_in(definitions[index], factor)
            case Cast(value):
                yield from loads_in(value, factor)
            case Call("add", args):
                for arg in args:
                    yield from loads_in(arg, factor)
            case Call("mul", (left, right)):
                for term, scale in ((left, as_int(right)), (right, as_int(left))):
                    if scale is not None and scale > 0:
                        yield from loads_in(term, factor * scale)

    uses: dict[Var, IndexUse] = {}
    for access in accesses(func.body):
        node = access.node
        regions = [
            part for part in node.fields() if isinstance(part, Region) and part.buffer == access.buffer
        ]
        indices = access.indices or (regions[0].starts if regions else ())
        for index, extent in zip(indices, access.buffer.shape, strict=False):
            for load, factor in loads_in(index, 1):
                use = uses.setdefault(load.buffer.data, IndexUse())
                use.axes.append((extent, factor))
                use.scatters |= (
                    access.writes and not access.reads and isinstance(node, BufferStore | Copy | Fill)
                )

    loads = {node for node in walk(func.body) if isinstance(node, BufferLoad)}
    for load in loads:
        match load.indices:
            case (Call("add", (place, one)),) if as_int(one) == 1 and load.buffer.data in uses:
                uses[load.buffer.data].are_offsets |= BufferLoad(load.buffer, (place,)) in loads
    return uses
