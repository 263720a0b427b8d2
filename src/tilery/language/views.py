"""Other views of memory that exists: `T.reshape` and `T.view`."""

from __future__ import annotations

import math
from typing import Any

from tilery import dtypes, ir
from tilery.dtypes import DType
from tilery.ir import Buffer, Expr, Scope, build
from tilery.language.allocation import check_static, shape_of
from tilery.language.buffers import Array, suggested_name
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.functions import floordiv
from tilery.language.scalars import as_int, element_dtype, integer, plain
from tilery.language.tracer import current


def _size_bits(shape: tuple[Expr, ...], dtype: DType) -> Any:
    factors = [plain(build.cast(size, dtypes.int64)) for size in shape]
    return math.prod(factors, start=dtype.bits * dtype.lanes)


def _require_whole_bytes(what: str, shape: tuple[Expr, ...], dtype: DType) -> None:
    is_even = build.call("eq", build.call("floormod", shape[-1], 2), 0) if shape else build.FALSE
    problem = f"{what} needs rows of whole bytes, but one has an odd number of {dtype} elements"
    if is_even == build.FALSE:
        raise mistake(problem, "make the last axis even")
    if is_even != build.TRUE:
        current(what).emit(ir.Assert(is_even, problem, span=here()))


def make_view(what: str, array: Array, shape: tuple[Expr, ...], dtype: DType, *, is_whole: bool) -> Array:
    """Another buffer over the memory of `array`: over all of it, or else over its start."""
    tracer, source = current(what), array.buffer
    if source.strides is not None:
        raise mistake(
            f"{what} needs contiguous memory, but {source.name} is a T.StridedTensor",
            f"declare {source.name} with T.Tensor, or compute its indices by hand",
        )
    if source.scope is not Scope.GLOBAL:
        check_static(shape, f"a view of {source.name}")
    for rows, element in ((shape, dtype), (source.shape, source.dtype)):
        if element.bits < 8:
            _require_whole_bytes(what, rows, element)
    needed, available = _size_bits(shape, dtype), _size_bits(source.shape, source.dtype)
    low, high = tracer.facts.difference(integer(needed, "a size"), integer(available, "a size"))
    relation = "differs in size from" if is_whole else "is larger than"
    problem = f"a {dtype} view of shape {tuple(map(plain, shape))} {relation} {array.describe()}"
    if low > 0 or (is_whole and high < 0):
        raise mistake(f"{problem} and dtype {source.dtype}", "give the view the same total number of bits")
    if high > 0 or (is_whole and low < 0):
        fits = needed == available if is_whole else needed <= available
        tracer.emit(ir.Assert(fits.expr, problem, span=here()))
    buffer = Buffer(suggested_name(f"{source.name}_view"), source.data, dtype, shape, span=here())
    tracer.emit(ir.DeclBuffer(buffer, span=buffer.span))
    return Array(buffer, array.scope())


def _view(what: str, src: object, shape: object, dtype: object) -> Array:
    if not isinstance(src, Array):
        raise mistake(
            f"{what} takes a whole buffer, but got {describe(src)}", "take the view first, then slice it"
        )
    element = src.dtype if dtype is None else element_dtype(dtype)
    given = list(shape) if isinstance(shape, tuple | list) else list(src.shape) if shape is None else [shape]
    open_axes = [axis for axis, size in enumerate(given) if as_int(size) == -1]
    if len(open_axes) == 1:
        others = shape_of([size for size in given if as_int(size) != -1], what)
        given[open_axes[0]] = floordiv(_size_bits(src.buffer.shape, src.dtype), _size_bits(others, element))
    return make_view(what, src, shape_of(given, what), element, is_whole=True)


@builtin
def reshape(src: object, shape: object) -> Array:
    return _view("T.reshape", src, shape, None)


@builtin
def view(src: object, shape: object = None, dtype: object = None) -> Array:
    return _view("T.view", src, shape, dtype)
