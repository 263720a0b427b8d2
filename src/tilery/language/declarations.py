"""What a function's signature is written with: tensor annotations, sizes and outputs."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from tilery import ir
from tilery.dtypes import DType
from tilery.errors import Span
from tilery.ir import Expr, Scope, build
from tilery.ir.traversal import rewrite
from tilery.language.allocation import new_buffer, shape_of, sizes
from tilery.language.buffers import Array, Memory, suggested_name
from tilery.language.diagnostics import Traced, builtin, describe, mistake
from tilery.language.scalars import Scalar, Symbol, as_number, element_dtype, static_int
from tilery.language.tracer import Tracer, active, current, dynamic_sizes
from tilery.language.views import make_view


@dataclass(frozen=True, eq=False)
class TensorType(Traced):
    """The annotation of a tensor parameter. `given` is its shape and its strides as they were written."""

    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...] | None
    dtype: DType
    given: tuple[tuple[object, ...], tuple[object, ...]]

    def describe(self) -> str:
        return "the annotation T.Tensor(...)"

    def measure(self, is_stride: bool, axis: int) -> int:
        array = Array(new_buffer("tensor", self.shape, self.dtype, Scope.GLOBAL, self.strides))
        return static_int((array.strides if is_stride else array.shape)[axis], "a size that gives a T.const")

    def _refuse(self, *others: object) -> NoReturn:
        raise mistake(
            "T.Tensor(...) describes a parameter, and has no memory of its own",
            "write `A: T.Tensor(...)` for a parameter, or make a tensor with T.empty or T.alloc_global",
        )

    __getitem__ = __setitem__ = _refuse


class Annotation:
    """A name that works with parentheses, with square brackets, and bare."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = function.__name__
        self._function = builtin(function)
        self.__doc__ = function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        is_bare_shape = not isinstance(key, tuple) or all(isinstance(each, int | Scalar) for each in key)
        return self(key) if is_bare_shape else self(*key)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Array)

    def __repr__(self) -> str:
        return f"T.{self.name}"


def _as_tuple(given: object) -> tuple[object, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


@Annotation
def Tensor(shape: object, dtype: object = "float32", data: object = None, scope: object = None) -> Any:
    """A contiguous row-major tensor; with `data=X.data`, another view of X's memory."""
    extents = shape_of(shape, "T.Tensor")
    element = element_dtype("int64" if is_pointer_annotation(dtype) else dtype)
    if isinstance(data, Memory):
        return make_view("T.Tensor", data.array, extents, element, is_whole=False)
    if data is not None:
        raise mistake(f"data must be a buffer's memory, but is {describe(data)}", "pass X.data")
    return TensorType(extents, None, element, (_as_tuple(shape), ()))


@Annotation
def StridedTensor(shape: object, strides: object, dtype: object = "float32", scope: object = None) -> Any:
    """A tensor whose strides, counted in elements, are given."""
    extents, steps = shape_of(shape, "T.StridedTensor"), sizes(strides, "a stride")
    if len(extents) != len(steps):
        raise mistake(
            f"T.StridedTensor is given {len(extents)} sizes but {len(steps)} strides",
            "give one stride for each axis",
        )
    return TensorType(extents, steps, element_dtype(dtype), (_as_tuple(shape), _as_tuple(strides)))


class Marker:
    """An annotation that says the same whatever arguments it is given."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, *args: object, **kwargs: object) -> Marker:
        return self

    def __getitem__(self, key: object) -> Marker:
        return self

    def __repr__(self) -> str:
        return f"T.{self.name}"


Ref, ptr, handle, let = map(Marker, ("Ref", "ptr", "handle", "let"))
SharedBuffer, FragmentBuffer, LocalBuffer = map(Marker, ("SharedBuffer", "FragmentBuffer", "LocalBuffer"))


def is_pointer_annotation(annotation: object) -> bool:
    return annotation is ptr or annotation is handle


def is_run_time_annotation(annotation: object) -> bool:
    return is_pointer_annotation(annotation) or isinstance(
        annotation, TensorType | Annotation | DType | Symbol
    )


def _each_name(what: str, names: object, make: Callable[[str], Any]) -> Any:
    parts = re.findall(r"[^,\s]+", names) if isinstance(names, str) else []
    if not parts:
        raise mistake(
            f"{what} takes names, but got {describe(names)}", f'write {what}("n") or {what}("m, n")'
        )
    return make(parts[0]) if len(parts) == 1 else tuple(map(make, parts))


def _size_dtype(what: str, dtype: object) -> DType:
    element = element_dtype(dtype)
    if not element.is_integer:
        raise mistake(f"{what} is a size, so it cannot be {element}", "use int32 or int64")
    return element


@builtin
def dynamic(name: str, dtype: object = "int32") -> Any:
    """A size that is read from the arguments at each call."""
    element = _size_dtype("T.dynamic", dtype)
    return _each_name(
        "T.dynamic",
        name,
        lambda each: Symbol(dynamic_sizes.setdefault((each, element), build.var(each, element))),
    )


@builtin
def const(names: str, dtype: object = "int32") -> Any:
    """A size that is read from the arguments of an eager function, and compiled in."""
    _size_dtype("T.const", dtype)
    constant = current("T.const").constant
    if constant is None:
        raise mistake(
            "T.const works only in an eager @tilery.jit function",
            "here, use a Python int, or T.dynamic for a size that changes between calls",
        )
    return _each_name("T.const", names, constant)


@builtin
def empty(*args: object, shape: object = None, dtype: object = None) -> Array:
    """An output of the function, which must return it."""
    tracer = current("T.empty")
    if len(args) > 1 and dtype is None and not isinstance(args[-1], Scalar) and as_number(args[-1]) is None:
        args, dtype = args[:-1], args[-1]
    if (shape is None) == (not args):
        raise mistake("T.empty takes one shape", "write T.empty((m, n), dtype) or T.empty(m, n, dtype=dtype)")
    extents = shape_of(args[0] if len(args) == 1 else args or shape, "T.empty")
    element = element_dtype("float32" if dtype is None else dtype)
    buffer = new_buffer(suggested_name("output"), signature_sizes(extents), element, Scope.GLOBAL)
    tracer.outputs.append(buffer)
    define_parameter(tracer, buffer)
    return Array(buffer)


def signature_sizes(given: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """Sizes with their bound names written out, since they are needed before the body runs."""
    tracer = active.get()
    definitions = tracer.definitions if tracer else {}

    def expand(node: ir.Node) -> ir.Node:
        if isinstance(node, ir.BufferLoad):
            raise mistake(
                f"the shape of a parameter or an output cannot depend on the contents of {node.buffer.name}",
                "use T.dynamic sizes and scalar parameters",
            )
        return (
            rewrite(definitions[node], expand) if isinstance(node, ir.Var) and node in definitions else node
        )

    return rewrite(given, expand)


def define_parameter(tracer: Tracer, parameter: ir.Buffer | ir.Var) -> None:
    tracer.define(parameter, tracer.blocks[0])
    if isinstance(parameter, ir.Buffer):
        tracer.define(parameter.data, tracer.blocks[0])


def make_parameter(name: str, annotation: object, span: Span | None) -> ir.Buffer | ir.Var:
    if isinstance(annotation, TensorType):
        strides = None if annotation.strides is None else signature_sizes(annotation.strides)
        shape = signature_sizes(annotation.shape)
        return new_buffer(name, shape, annotation.dtype, Scope.GLOBAL, strides, span)
    if isinstance(annotation, Symbol) and isinstance(annotation.expr, ir.Var):
        return annotation.expr
    if is_pointer_annotation(annotation):
        return ir.Var(name, ir.PrimType(DType("uint64")), span=span)
    if isinstance(annotation, str) or any(annotation is kind for kind in (int, float, bool)):
        return ir.Var(name, ir.PrimType(element_dtype(annotation, span)), span=span)
    given = "has no annotation" if annotation is None else f"is annotated with {annotation!r}"
    raise mistake(
        f"the parameter {name} {given}, so its shape and dtype are unknown",
        f"write `{name}: T.Tensor(shape, dtype)` for a tensor, or `{name}: T.float32` for a scalar",
        span,
    )
