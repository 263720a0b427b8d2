"""Allocations, and the shapes and scopes that they take."""

from __future__ import annotations

from typing import Any

from tilery import ir
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import Buffer, Expr, Scope, build
from tilery.language.buffers import Array, Point, Variable, suggested_name
from tilery.language.diagnostics import builtin, describe, here, mistake, unsupported
from tilery.language.scalars import Scalar, element_dtype, integer, static_int
from tilery.language.tracer import Kind, current

_SCOPES = {**{str(scope): scope for scope in Scope}, "shared.dyn": Scope.SHARED}
_MAX_ALIGN_BYTES = 1024


def sizes(given: object, role: str) -> tuple[Expr, ...]:
    """A shape or strides: a tuple, a list or one integer."""
    return tuple(integer(size, role) for size in (given if isinstance(given, tuple | list) else [given]))


def shape_of(given: object, what: str) -> tuple[Expr, ...]:
    shape = sizes(given, f"a size in the shape of {what}")
    if any((build.as_int(size) or 0) < 0 for size in shape):
        raise mistake(
            f"the shape of {what} has a negative size: {given}", "give each axis a size of 0 or more"
        )
    return shape


def new_buffer(
    name: str,
    shape: tuple[Expr, ...],
    dtype: DType,
    scope: Scope,
    strides: tuple[Expr, ...] | None = None,
    span: Span | None = None,
) -> Buffer:
    span = span or here()
    data = ir.Var(name, ir.PointerType(ir.PrimType(dtype), scope), span=span)
    return Buffer(name, data, dtype, shape, strides, span=span)


def scope_named(name: object) -> Scope:
    if not isinstance(name, str) or name not in _SCOPES:
        raise unsupported(f"the scope {name!r}", f"use one of {', '.join(_SCOPES)}")
    return _SCOPES[name]


def check_strides(extents: tuple[Expr, ...], steps: tuple[Expr, ...] | None, what: str) -> None:
    if steps is not None and len(steps) != len(extents):
        raise mistake(
            f"{what} is given {len(extents)} sizes but {len(steps)} strides", "give one for each axis"
        )


def check_static(shape: tuple[Expr, ...], what: str) -> None:
    for size in shape:
        if build.as_int(size) is None:
            raise mistake(
                f"the shape of {what} must be known at compile time, but holds {describe(Scalar(size))}",
                "after T.device_entry(), `n = 64` is a run-time variable: write `n = T.meta_var(64)`"
                if current(what).scopes
                else "give the tile a constant size and cover the dynamic one with several tiles, "
                "or use T.const",
            )


def _allocate(
    what: str, given_shape: object, dtype: object, scope_name: str, align: object = None
) -> Array | Variable:
    tracer = current(what)
    if dtype is None and not tracer.scopes:
        raise mistake(f"{what}: missing a required argument: 'dtype'", f"call it as {what}(shape, dtype)")
    dtype = "float32" if dtype is None else dtype
    align_bytes = 0 if align is None else max(static_int(align, "align"), 0)
    if align_bytes.bit_count() > 1 or align_bytes > _MAX_ALIGN_BYTES:
        raise mistake(
            f"align cannot be {align_bytes}", f"give a power of two, up to {_MAX_ALIGN_BYTES} bytes"
        )
    shape, scope = shape_of(given_shape, what), scope_named(scope_name)
    if scope is Scope.VAR:
        if any(build.as_int(size) != 1 for size in shape):
            raise mistake(f"a {scope} buffer holds one element", "use T.alloc_var(dtype), or T.alloc_local")
        return alloc_var(dtype)
    if scope is not Scope.GLOBAL:
        check_static(shape, what)
    elif tracer.launch is not None:
        raise mistake(
            f"{what} makes a global tensor, which cannot be inside T.Kernel",
            "move it ahead of T.Kernel, or use T.alloc_shared, T.alloc_fragment or T.alloc_local",
        )
    if scope is not Scope.LOCAL and tracer.innermost(Kind.PARALLEL):
        raise mistake(
            f"{what} is shared by the threads, so it cannot be inside T.Parallel",
            "move it ahead of the loop, or use T.alloc_local",
        )
    buffer = new_buffer(suggested_name("buffer"), shape, element_dtype(dtype), scope)
    tracer.emit(
        ir.Allocate(buffer, align_bytes=align_bytes if scope is Scope.SHARED else 0, span=buffer.span)
    )
    return Array(buffer, scope_name)


@builtin
def alloc_shared(
    shape: object, dtype: object = None, scope: str = "shared.dyn", *, align: object = None
) -> Any:
    """One tile for the block, which any thread may index."""
    return _allocate("T.alloc_shared", shape, dtype, scope, align)


@builtin
def alloc_fragment(shape: object, dtype: object, scope: str = "local.fragment") -> Any:
    """One tile for the block, which the compiler spreads over the threads."""
    return _allocate("T.alloc_fragment", shape, dtype, scope)


@builtin
def alloc_local(shape: object, dtype: object = None, scope: str = "local") -> Any:
    """One array for each thread."""
    return _allocate("T.alloc_local", shape, dtype, scope)


@builtin
def alloc_global(shape: object, dtype: object, scope: str = "global") -> Any:
    """A scratch tensor that the launches of one call share."""
    return _allocate("T.alloc_global", shape, dtype, scope)


@builtin
def alloc_buffer(
    shape: object, dtype: object = "float32", *, scope: str = "global", align: object = None
) -> Any:
    return _allocate("T.alloc_buffer", shape, dtype, scope, align)


@builtin
def alloc_var(dtype: object, *args: object, init: object = None, scope: object = "local.var") -> Variable:
    """A mutable scalar for each thread. Without `init` it is 0 when the block starts.

    `init` and `scope` may also be positional: a string is the scope.
    """
    tracer = current("T.alloc_var")
    tracer.check_unconditional("T.alloc_var")
    for given in args:
        if isinstance(given, str):
            scope = given
        elif init is None:
            init = given
        else:
            raise mistake("T.alloc_var is given two initial values", "write T.alloc_var(dtype, init=value)")
    scope_named(scope)
    buffer = new_buffer(suggested_name("variable"), (), element_dtype(dtype), Scope.VAR)
    if init is None:
        start = tracer.innermost(Kind.PARALLEL, Kind.KERNEL) or tracer.blocks[0]
        tracer.insert(ir.Allocate(buffer, span=buffer.span), start, 0)
        tracer.insert(ir.BufferStore(buffer, (), build.const(0, buffer.dtype), span=buffer.span), start, 0)
    else:
        tracer.emit(ir.Allocate(buffer, span=buffer.span))
        Point(buffer, ()).store(init)
    return Variable(Point(buffer, ()), tracer.tick())
