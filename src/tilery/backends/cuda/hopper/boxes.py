"""A copy between a tensor and a shared tile, cut into the boxes that a tensor map can describe."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tilery import dtypes
from tilery.arith import Analyzer
from tilery.backends.cuda.tiles.code import repeated, total
from tilery.backends.cuda.tiles.matrix_moves import bounds_checks, is_multiple
from tilery.backends.cuda.tiles.tile_flow import Obstacle
from tilery.backends.gpu.model import GpuModel
from tilery.backends.gpu.swizzle import Swizzle, described_address
from tilery.ir import AddressOf, Body, Buffer, Call, Copy, Expr, PrimFunc, Region, Scope, Var, build
from tilery.ir.ptx.tensor_copies import MAX_RANK
from tilery.ir.storage import element_strides

TILE_ALIGNMENT = 128
UNIT_BYTES = 16  # of addresses, strides and rows in the tensor
_LONGEST_SIDE = 256
# Coordinates have 32 bits, and a box that starts past this lies outside any tensor that is described.
LARGEST_EXTENT = 2**31 - 2 * _LONGEST_SIDE
_ADDABLE = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.int32)


def mappable_arrays(func: PrimFunc, model: GpuModel) -> dict[Buffer, bool]:
    """The arrays of a launch, and whether each is aligned."""
    arrays = (param for param in func.params if isinstance(param, Buffer))
    return {array: place not in model.unaligned for place, array in enumerate(arrays)}


@dataclass(frozen=True, slots=True)
class Boxes:
    tensor: Region
    tile: Region
    is_load: bool
    sides: tuple[int, ...]  # of one box, along the axes that the two regions pair
    swizzle: Swizzle | None

    @classmethod
    def of(
        cls, copy: Copy, arrays: dict[Buffer, bool], undescribable: Collection[Var], known: Analyzer
    ) -> Boxes:
        """Raises `Obstacle`. Strides that are known only at run time are left for the launcher to check."""
        is_load = copy.src.buffer.scope is Scope.GLOBAL
        tensor, tile = (copy.src, copy.dst) if is_load else (copy.dst, copy.src)
        _check_tensor(tensor, arrays, known)
        if not is_load and not all(known.proves(build.call("ge", start, 0)) for start in tensor.starts):
            raise Obstacle(f"the place in {tensor.buffer.name} may be negative")
        if copy.atomic and (copy.atomic != "add" or tile.buffer.dtype not in _ADDABLE):
            raise Obstacle(f"it cannot combine {tile.buffer.dtype} elements by {copy.atomic}")
        extents = [build.as_int(tile.extents[axis]) or 0 for axis in tile.axes]
        if min(extents, default=0) <= 0 or any(build.as_int(each) is None for each in tensor.extents):
            raise Obstacle("it is one element, or its size is known only at run time")
        if (tensor.axes[-1] + 1, tile.axes[-1] + 1) != (len(tensor.starts), len(tile.starts)):
            raise Obstacle("it does not run along the last axis on both sides")
        swizzle = None if tile.buffer.data in undescribable else Swizzle.described(tile.buffer)
        sides = (
            _swizzled_sides(tile, extents, swizzle, known) if swizzle else _plain_sides(tile, extents, known)
        )
        return cls(tensor, tile, is_load, sides, swizzle)

    @property
    def size_bytes(self) -> int:
        return math.prod(build.static_ints(self.tile.extents)) * self.tile.buffer.dtype.bytes

    def each(self, known: Analyzer, issue: Callable[[tuple[Expr, ...]], Body]) -> Body:
        """`issue` is given the tile's address, the map and the coordinates of each box."""

        def nest(offsets: tuple[Expr, ...], known: Analyzer) -> Body:
            if len(offsets) == len(self.sides):
                return issue(self._operands(offsets, known))
            side = self.sides[len(offsets)]
            (extent,) = build.static_ints([self.tile.extents[self.tile.axes[len(offsets)]]])
            return repeated(
                "box", extent // side, known, lambda n, known: nest((*offsets, total((n, side))), known)
            )

        return bounds_checks(self.tile, known) + nest((), known)

    def _operands(self, offsets: tuple[Expr, ...], known: Analyzer) -> tuple[Expr, ...]:
        def corner(region: Region) -> list[Expr]:
            further = dict(zip(region.axes, offsets, strict=True))
            return [
                known.simplify(total(start, further.get(axis, 0))) for axis, start in enumerate(region.starts)
            ]

        tensor, sides = self.tensor.buffer, dict(zip(self.tensor.axes, self.sides, strict=True))
        box = [sides.get(axis, 1) for axis in range(len(tensor.shape))]
        first = AddressOf(tensor, (build.index(0),) * len(box), writes=not self.is_load)
        constants = (
            build.const(each, dtypes.int32) for each in (self.swizzle.span_bytes if self.swizzle else 0, *box)
        )
        address = AddressOf(self.tile.buffer, tuple(corner(self.tile)), writes=self.is_load)
        return (
            described_address(address) if self.swizzle else address,
            Call("tensor_map", (first, *constants), dtypes.uint64),
            *(_coordinate(index, known) for index in reversed(corner(self.tensor))),
        )


def _coordinate(index: Expr, known: Analyzer) -> Expr:
    low, high = known.bounds(index)
    index = build.call("max", index, -LARGEST_EXTENT) if low < -LARGEST_EXTENT else index
    return build.cast(
        build.call("min", index, LARGEST_EXTENT) if high > LARGEST_EXTENT else index, dtypes.int32
    )


def _check_tensor(region: Region, arrays: dict[Buffer, bool], known: Analyzer) -> None:
    tensor, name = region.buffer, region.buffer.name
    if tensor not in arrays:
        raise Obstacle(f"{name} is a view of another tensor")
    if not arrays[tensor]:
        raise Obstacle(f"{name} is not aligned to {UNIT_BYTES} bytes")
    if not 1 <= len(tensor.shape) <= MAX_RANK:
        raise Obstacle(f"{name} does not have 1 to {MAX_RANK} axes")
    if any(
        extent is not None and not 0 < extent <= LARGEST_EXTENT for extent in map(build.as_int, tensor.shape)
    ):
        raise Obstacle(f"{name} is empty, or too long")
    *outer, inner = map(build.as_int, element_strides(tensor))
    unit = UNIT_BYTES // tensor.dtype.bytes
    if inner != 1 or any(stride is not None and (stride <= 0 or stride % unit) for stride in outer):
        raise Obstacle(
            f"the rows of {name} are not contiguous, or not a multiple of {UNIT_BYTES} bytes apart"
        )
    if not is_multiple(region.starts[-1], unit, known):
        raise Obstacle(f"the slice of {name} may not start at a multiple of {UNIT_BYTES} bytes in its row")


def _side(extent: int, multiple: int) -> int:
    """The longest that divides `extent`. Where it takes several, each is a `multiple`."""
    if extent <= _LONGEST_SIDE:
        return extent
    fitting = [side for side in range(multiple, _LONGEST_SIDE + 1, multiple) if extent % side == 0]
    if not fitting:
        raise Obstacle(f"its extent of {extent} does not divide into boxes")
    return fitting[-1]


def _swizzled_sides(
    tile: Region, extents: Sequence[int], swizzle: Swizzle, known: Analyzer
) -> tuple[int, ...]:
    span = swizzle.span_bytes // tile.buffer.dtype.bytes
    row, column = tile.starts[-2:]
    if extents[-1] % span or not (is_multiple(row, 8, known) and is_multiple(column, span, known)):
        raise Obstacle(f"the slice of {tile.buffer.name} does not start and end on boundaries of its swizzle")
    if len(tile.starts) - 2 not in tile.axes:
        return (*[1] * len(extents[:-1]), span)
    return (*[1] * len(extents[:-2]), _side(extents[-2], 8), span)


def _plain_sides(tile: Region, extents: Sequence[int], known: Analyzer) -> tuple[int, ...]:
    """A box lands as one run of bytes, so it spans an axis only if it is all of those after it."""
    shape, size = build.static_ints(tile.buffer.shape), tile.buffer.dtype.bytes
    strides, unit = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], TILE_ALIGNMENT // size
    sides: list[int] = []
    run = 1
    for axis, extent in zip(reversed(tile.axes), reversed(extents), strict=True):
        sides.insert(0, _side(extent, unit // math.gcd(run, unit)) if run == strides[axis] else 1)
        run = run * extent if sides[0] == extent and run == strides[axis] else 0
    steps = [
        side * strides[axis]
        for axis, side, extent in zip(tile.axes, sides, extents, strict=True)
        if side < extent
    ]
    first = total(*zip(tile.starts, strides, strict=True))
    if sides[-1] * size % UNIT_BYTES:
        raise Obstacle(f"its rows are not a multiple of {UNIT_BYTES} bytes")
    if any(step % unit for step in steps) or not is_multiple(first, unit, known):
        raise Obstacle(
            f"its pieces do not start at multiples of {TILE_ALIGNMENT} bytes in {tile.buffer.name}"
        )
    return tuple(sides)
