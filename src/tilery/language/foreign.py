"""Tensors at raw addresses, and calls of a user's own CUDA functions."""

from __future__ import annotations

from dataclasses import replace

from tilery import dtypes, ir
from tilery.ir import Buffer, Expr, PointerType, PrimType, Scope, Var, build
from tilery.ir.externs import EXTERN, PURE_EXTERN, extern_name
from tilery.ir.traversal import free_vars
from tilery.language.allocation import check_strides, new_buffer, shape_of, sizes
from tilery.language.buffers import Array, Memory, suggested_name
from tilery.language.declarations import define_parameter, is_pointer_annotation, signature_sizes
from tilery.language.diagnostics import builtin, describe, here, mistake
from tilery.language.pointers import address_of, decl_buffer
from tilery.language.scalars import Scalar, Symbol, element_dtype, expression
from tilery.language.tracer import Kind, current, is_dynamic_size
from tilery.language.views import make_view


class Handle(Symbol):
    """A `T.ptr` parameter. It stays an address, unless a tensor is made of it, which then takes its place."""

    __slots__ = ("name", "parameters")

    def __init__(self, address: Var, parameters: dict[str, Buffer | Var]) -> None:
        super().__init__(address)
        self.name, self.parameters = address.name, parameters

    @property
    def expr(self) -> Expr:
        if isinstance(self.parameters[self.name], Buffer):
            raise mistake(
                f"{self.name} has become a tensor parameter, so it is no longer an address",
                "use that tensor, or T.address_of one of its elements",
            )
        return self._expr

    def knows(self, extents: tuple[Expr, ...]) -> bool:
        """Whether the arguments of a call decide these sizes."""
        definitions = current("a size").definitions
        return all(
            is_dynamic_size(var)
            or var in self.parameters.values()
            or (var in definitions and self.knows((definitions[var],)))
            for var in free_vars(extents)
        )


@builtin
def make_tensor(ptr: object, shape: object, dtype: object = "float32", strides: object = None) -> Array:
    """A global tensor at an address: a `T.ptr` parameter, or an element of a tensor of dtype `T.ptr`."""
    what = "T.make_tensor"
    tracer, extents, element = current(what), shape_of(shape, what), element_dtype(dtype)
    steps = None if strides is None or strides in ((), []) else sizes(strides, "a stride")
    check_strides(extents, steps, what)
    if isinstance(ptr, Handle):
        declared = ptr.parameters[ptr.name]
        if isinstance(declared, Buffer):
            ptr = Array(declared).data
        elif ptr.knows(extents + (steps or ())):
            steps = steps and signature_sizes(steps)
            buffer = new_buffer(ptr.name, signature_sizes(extents), element, Scope.GLOBAL, steps)
            define_parameter(tracer, buffer)
            ptr.parameters[ptr.name] = buffer
            return Array(buffer)
    if isinstance(ptr, Memory) and steps is None:
        return make_view(what, ptr.array, extents, element, is_whole=False)
    if tracer.scopes:
        return decl_buffer(shape, dtype, ptr, strides)  # type: ignore[no-any-return]
    if not isinstance(ptr, Scalar) or ptr.expr.ty not in (PrimType(dtypes.int64), PrimType(dtypes.uint64)):
        raise mistake(
            f"{what} takes an address, but got {describe(ptr)}",
            "pass a T.ptr parameter or an element of a tensor of dtype T.ptr; for a buffer, use T.view",
        )
    if tracer.launch is None or tracer.innermost(Kind.PARALLEL):
        raise mistake(
            f"{what} of a computed address or shape must be inside T.Kernel, and outside T.Parallel",
            "move it to the start of the kernel",
        )
    name, pointer = suggested_name("tensor"), PointerType(PrimType(element), Scope.GLOBAL)
    extents, steps = _named(extents, f"{name}_size"), steps and _named(steps, f"{name}_stride")
    data = tracer.bind(name, ir.Call("reinterpret", (build.cast(ptr.expr, dtypes.uint64),), pointer))
    buffer = Buffer(name, data, element, extents, steps, span=here())
    tracer.emit(ir.DeclBuffer(buffer, span=buffer.span))
    return Array(buffer)


def _named(given: tuple[Expr, ...], name: str) -> tuple[Expr, ...]:
    """A size is read once."""
    bind = current("a size").bind
    return tuple(size if isinstance(size, ir.Const | Var) else bind(name, size) for size in given)


@builtin
def match_buffer(
    ptr: object, shape: object, dtype: object = "float32", strides: object = None, **hints: object
) -> Array:
    """TVM's name for `make_tensor`."""
    if unknown := hints.keys() - {"align", "offset_factor", "scope", "buffer_type"}:
        raise mistake(f"T.match_buffer does not support {min(unknown)}=", "give a shape, a dtype and strides")
    return make_tensor(ptr, shape, dtype, strides)


@builtin
def import_source(source: str | None = None) -> None:
    """Put text ahead of the kernel's source, as `prelude` does."""
    if source is None:
        return
    tracer = current("T.import_source")
    if not isinstance(source, str) or tracer.launch is None:
        raise mistake(
            "T.import_source takes a string, inside T.Kernel", "pass the text of CUDA functions there"
        )
    if source not in tracer.launch.prelude:
        tracer.launch = replace(tracer.launch, prelude=f"{tracer.launch.prelude}\n{source}".lstrip("\n"))


def _extern_call(prefix: str, args: tuple[object, ...], dtype: object) -> tuple[ir.Call, bool]:
    """The call, and whether it has a value."""
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    if not args or not isinstance(args[0], str) or extern_name(prefix + args[0]) is None:
        raise mistake(
            "T.call_extern needs a dtype and the name of a function",
            'write T.call_extern("float32", "name", x), or T.call_extern("name", x, dtype="float32")',
        )
    has_value = not (is_pointer_annotation(dtype) or dtype in ("", "void", "handle"))
    operands = tuple(
        expression(address_of(arg.array) if isinstance(arg, Memory) else arg, f"an argument of {args[0]}")
        for arg in args[1:]
    )
    result = element_dtype(dtype) if has_value else dtypes.int32
    return ir.Call(prefix + args[0], operands, result, span=here()), has_value


@builtin
def call_extern(*args: object, dtype: object = None) -> Scalar | None:
    """Call, in each thread, a function of the kernel's prelude or one that CUDA has built in."""
    tracer = current("T.call_extern")
    call, has_value = _extern_call(EXTERN, args, dtype)
    if not has_value:
        tracer.emit(ir.Evaluate(call, span=here()))
        return None
    result = Var(suggested_name("result"), call.ty, span=here())
    tracer.emit(ir.Bind(result, call, span=here()))
    return Symbol(result)


@builtin
def call_pure_extern(*args: object, dtype: object = None) -> Scalar:
    """`call_extern` of a function whose arguments alone decide its result."""
    return Scalar(_extern_call(PURE_EXTERN, args, dtype)[0])
