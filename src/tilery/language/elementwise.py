"""Small operations on buffers that are written out as loops over their elements."""

from __future__ import annotations

from tilery import dtypes, ir
from tilery.ir import Scope, build
from tilery.language import promotion
from tilery.language.allocation import new_buffer
from tilery.language.buffers import Array, Point, Slice
from tilery.language.diagnostics import builtin, describe, here, mistake, unsupported
from tilery.language.regions import elements, point_of, region_of, shape_text
from tilery.language.scalars import Scalar, as_int, plain
from tilery.language.tile_ops import is_within_one_iteration
from tilery.language.tracer import current


def consecutive(value: object, count: int, role: str) -> list[Point]:
    """`count` elements along the last axis, from an element or from the start of a buffer or a slice."""
    region = region_of(value, role)
    if not region.starts:
        raise mistake(f"{role} must be in an array, but is {describe(value)}", "pass an element such as A[i]")
    *outer, last = map(Scalar, region.starts)
    return [Point(region.buffer, (*outer, last + step if step else last)) for step in range(count)]


@builtin
def dp4a(A: object, B: object, C: object) -> None:
    """Add to the element `C` the dot product of the four bytes from `A` on with those from `B` on."""
    left, right = (consecutive(each, 4, "an operand of T.dp4a") for each in (A, B))
    (total,) = consecutive(C, 1, "the sum of T.dp4a") if isinstance(C, Array) else [point_of(C, "the sum")]
    given = [point.buffer.dtype for point in (left[0], right[0], total)]
    if not all(dtype.is_integer for dtype in given) or [dtype.bits for dtype in given] != [8, 8, 32]:
        raise mistake(f"T.dp4a cannot take {', '.join(given)}", "pass two int8 elements and an int32")
    dtype = total.buffer.dtype
    products = (a.load().astype(dtype) * b.load().astype(dtype) for a, b in zip(left, right, strict=True))
    total.store(sum(products, total.load()))


@builtin
def transpose(src: object, dst: object) -> None:
    """`dst[j, i] = src[i, j]`, over the last two axes."""
    tracer = current("T.transpose")
    source, target = region_of(src, "the source of T.transpose"), region_of(dst, "the result of T.transpose")
    # The axes as they were written come first: without one of extent 1, two others would be the last.
    for old, new in [(_written_axes(src, source), _written_axes(dst, target)), (source.axes, target.axes)]:
        order = [*old[:-2], *old[-2:][::-1]]
        swapped, given = [source.extents[axis] for axis in order], [target.extents[axis] for axis in new]
        if len(given) == len(swapped) and all(map(tracer.facts.are_equal, given, swapped)):
            break
    else:
        raise mistake(
            f"T.transpose of {source.buffer.name} {shape_text(source)} does not fit "
            f"{target.buffer.name} {shape_text(target)}",
            f"give the result the shape {tuple(map(plain, swapped))}",
        )
    is_shared = not is_within_one_iteration(tracer, source, target)
    if source.buffer.data is target.buffer.data:
        scope = Scope.FRAGMENT if is_shared else Scope.LOCAL
        staged = new_buffer(f"{source.buffer.name}_staged", source.extents, source.buffer.dtype, scope)
        tracer.emit(ir.Allocate(staged, span=here()))
        for element, copy in elements(tracer, source, build.whole(staged), is_shared=is_shared):
            copy.store(element.load())
        source = build.whole(staged)
    counted = ir.Region(target.buffer, build.whole(target.buffer).starts, target.extents)
    for to_point, offsets in elements(tracer, target, counted, is_shared=is_shared):
        indices = list(map(Scalar, source.starts))
        for axis, along in zip(order, new, strict=True):
            step = offsets.indices[along]
            indices[axis] = step if as_int(indices[axis]) == 0 else indices[axis] + step
        to_point.store(Point(source.buffer, tuple(indices)).load())


def _written_axes(operand: object, region: ir.Region) -> tuple[int, ...]:
    return operand.sliced if isinstance(operand, Slice) else tuple(range(len(region.extents)))


def _truth_of(what: str, op: str, buffer: object) -> Scalar:
    tracer = current(what)
    tracer.check_unconditional(what)
    region = region_of(buffer, f"the operand of {what}")
    if region.buffer.dtype.lanes > 1:
        raise unsupported(f"{what} of vectors", "pass a T.view of their elements")
    found = Point(new_buffer(what.removeprefix("T."), (), dtypes.bool_, Scope.VAR), ())
    tracer.emit(ir.Allocate(found.buffer, span=here()))
    found.store(op == "bit_and")
    for (point,) in elements(tracer, region, is_shared=False):
        found.store(Scalar(build.call(op, found.load().expr, promotion.truth(point.load().expr))))
    return Scalar(tracer.bind(found.buffer.name, found.load().expr))


@builtin
def any_of(buffer: object) -> Scalar:
    """Whether any element of a buffer or a slice is not 0."""
    return _truth_of("T.any_of", "bit_or", buffer)


@builtin
def all_of(buffer: object) -> Scalar:
    """Whether no element of a buffer or a slice is 0."""
    return _truth_of("T.all_of", "bit_and", buffer)
