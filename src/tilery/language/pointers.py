"""Typed pointers, and buffers over them."""

from __future__ import annotations

from typing import Any, NoReturn

from tilery import dtypes, ir
from tilery.ir import Expr, PointerType, PrimType, Scope, build
from tilery.language import allocation, functions
from tilery.language.buffers import Array, Memory, Point, suggested_name
from tilery.language.diagnostics import builtin, describe, here, mistake, unsupported
from tilery.language.regions import region_of
from tilery.language.scalars import Scalar, as_int, element_dtype, expression, integer
from tilery.language.tracer import current
from tilery.language.views import make_view


class Pointer(Scalar):
    """An address that knows its element type and scope. `target` is the element, if it names one."""

    __slots__ = ("target",)

    def __init__(self, expr: Expr, target: Point | None = None) -> None:
        super().__init__(expr)
        self.target = target

    @property
    def ty(self) -> PointerType:
        ty = self._expr.ty
        assert isinstance(ty, PointerType)
        return ty

    def describe(self) -> str:
        return f"a pointer to {self.ty.storage_scope} {self.ty.element.dtype}"

    def _refuse(self, *others: object) -> NoReturn:
        raise mistake(
            f"{self.describe()} has neither arithmetic nor elements",
            "take buffer.ptr_to([i]) of the element that you want, or index a T.decl_buffer over it",
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __getitem__ = __setitem__ = _refuse


def pointer_to(point: Point, writes: bool = True) -> Pointer:
    return Pointer(ir.AddressOf(point.buffer, point.index_exprs(), writes, span=here()), point)


def _first_element(value: object, role: str) -> Point:
    region = region_of(value, role)
    if region.buffer.scope in (Scope.FRAGMENT, Scope.VAR):
        raise mistake(
            f"{region.buffer.name} lives in registers, so it has no address",
            "keep the data in T.alloc_shared or T.alloc_local",
        )
    return Point(region.buffer, tuple(map(Scalar, region.starts)))


@builtin
def address_of(element: object) -> Pointer:
    return pointer_to(_first_element(element, "what a pointer points at"))


@builtin
def access_ptr(
    base: object, access_type: object = "r", *extents: object, offset: object = 0, extent: object = None
) -> Pointer:
    """A pointer to the first element of `base`, or to the one `offset` further along its last axis."""
    point = _first_element(base, "the base of T.access_ptr")
    if as_int(offset) != 0:
        last = point.indices[-1] + Scalar(integer(offset, "offset"))
        point = Point(point.buffer, (*point.indices[:-1], last))
    return pointer_to(point, writes=access_type not in ("r", 1))


def _as_pointer(address: Expr, ty: PointerType) -> Pointer:
    ty = PointerType(
        PrimType(element_dtype(ty.element.dtype)), allocation.scope_named(ty.storage_scope or "global")
    )
    given = address.ty
    if isinstance(given, PointerType) and given.storage_scope != ty.storage_scope:
        raise mistake(
            f"a pointer to {given.storage_scope} memory cannot become one to {ty.storage_scope} memory",
            f'give it the scope "{given.storage_scope}"',
        )
    if address.dtype.bits != 64 or not address.dtype.is_integer:
        raise mistake(
            f"only a 64-bit address can become a pointer, not {describe(Scalar(address))}",
            "pass buffer.ptr_to([i]), or what T.ptx.map_shared_rank gave",
        )
    return Pointer(ir.Call("reinterpret", (build.cast(address, dtypes.uint64),), ty, span=here()))


def _as_number(address: Expr) -> Expr:
    is_pointer = isinstance(address.ty, PointerType)
    return ir.Call("reinterpret", (address,), dtypes.uint64, span=here()) if is_pointer else address


@builtin
def reinterpret(value: object, dtype: object) -> Scalar:
    """Keep the bits. The type may come first, and may be a `PointerType`."""
    if isinstance(value, PointerType | PrimType) or isinstance(dtype, Pointer):
        value, dtype = dtype, value
    if isinstance(dtype, str) and dtype == "handle":
        dtype = dtypes.uint64
    if isinstance(dtype, PointerType):
        return _as_pointer(expression(value, "the value of T.reinterpret"), dtype)
    number = Scalar(_as_number(value.expr)) if isinstance(value, Pointer) else value
    return functions.reinterpret(number, dtype.dtype if isinstance(dtype, PrimType) else dtype)


@builtin
def decl_buffer(
    shape: object,
    dtype: object = "float32",
    data: object = None,
    strides: object = None,
    elem_offset: object = None,
    scope: str = "global",
    align: object = None,
) -> Any:
    """A view of the memory at the pointer `data`, whose scope it takes. Without `data`, new memory."""
    what = "T.decl_buffer"
    tracer = current(what)
    extents, element = allocation.shape_of(shape, what), element_dtype(dtype)
    steps = None if strides is None or strides in ((), []) else allocation.sizes(strides, "a stride")
    has_offset = elem_offset is not None and as_int(elem_offset) != 0
    if steps is None and not has_offset:
        if data is None:
            return allocation.alloc_buffer(shape, dtype, scope=scope, align=align)
        if isinstance(data, Memory):
            return make_view(what, data.array, extents, element, is_whole=False)
    if not tracer.scopes:
        raise unsupported(
            f"{what} over a pointer, or with strides or an offset, outside a thread-level kernel",
            "take a view with T.view or T.reshape, or begin the function with T.device_entry()",
        )
    name = suggested_name("view")
    pointer = _pointer_for(data, element, scope).expr
    ty = pointer.ty
    assert isinstance(ty, PointerType)
    if has_offset:
        distance = build.call(
            "mul", build.cast(integer(elem_offset, "elem_offset"), dtypes.int64), element.bytes
        )
        moved = build.call("add", _as_number(pointer), build.cast(distance, dtypes.uint64))
        pointer = _as_pointer(moved, PointerType(PrimType(element), ty.storage_scope)).expr
    if ty.storage_scope != Scope.GLOBAL:
        allocation.check_static(extents, what)
    allocation.check_strides(extents, steps, what)
    memory = pointer if isinstance(pointer, ir.Var) else tracer.bind(f"{name}_data", pointer)
    buffer = ir.Buffer(name, memory, element, extents, steps, span=here())
    tracer.emit(ir.DeclBuffer(buffer, span=buffer.span))
    tracer.pointer_views.add(memory)
    return Array(buffer)


def _pointer_for(data: object, element: dtypes.DType, scope: str) -> Pointer:
    wanted = allocation.scope_named(scope)
    if isinstance(data, Memory):
        data = address_of(data.array)
    if not isinstance(data, Scalar):
        raise mistake(
            f"the data of T.decl_buffer must be a pointer, but is {describe(data)}",
            "pass X.data, X.ptr_to([i]), or a T.reinterpret to a PointerType",
        )
    if isinstance(data, Pointer):
        # "global" is the default, so it says nothing.
        return (
            data
            if wanted in (Scope.GLOBAL, data.ty.storage_scope)
            else _as_pointer(data.expr, PointerType(data.ty.element, wanted))
        )
    return _as_pointer(data.expr, PointerType(PrimType(element), wanted))
