"""`Scalar`: the run-time number that a traced body holds, with Python's operators."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tilery import dtypes
from tilery.dtypes import DType
from tilery.errors import CompileError, Span
from tilery.ir import BufferLoad, Call, Const, Expr, Scope, Var, build
from tilery.ir.build import Operand
from tilery.language import promotion
from tilery.language.diagnostics import Traced, describe, here, mistake, unsupported
from tilery.language.tracer import Moment, active, is_dynamic_size

if TYPE_CHECKING:
    from tilery.language.buffers import Point

_Method = Callable[["Scalar", object], "Scalar"]


def _operators(op: str) -> tuple[_Method, _Method]:
    def forward(self: Scalar, other: object) -> Scalar:
        return Scalar(promotion.operate(op, self.expr, operand(other)))

    def reflected(self: Scalar, other: object) -> Scalar:
        return Scalar(promotion.operate(op, operand(other), self.expr))

    return forward, reflected


def _equality(op: str) -> Callable[[Scalar, object], Any]:
    def compare(self: Scalar, other: object) -> Any:
        if not isinstance(other, Traced) and as_number(other) is None:
            return NotImplemented
        return Scalar(promotion.operate(op, self.expr, operand(other)))

    return compare


class Scalar(Traced):
    """An expression. `origin` is the element that it was loaded from, which tile operations can use."""

    __slots__ = ("_expr", "_moment", "origin")
    __array_ufunc__ = None  # Makes NumPy's scalars use the reflected operators.

    def __init__(self, expr: Expr, origin: Point | None = None) -> None:
        tracer = active.get()
        if tracer and type(self) is Scalar:
            tracer.growth.check(expr)
            expr = tracer.manageable(expr) if origin is None else expr
        self._expr = expr
        self.origin = origin
        self._moment: Moment | None = tracer.now() if tracer and not isinstance(expr, Var | Const) else None

    @property
    def expr(self) -> Expr:
        """The value, for a statement that is emitted now."""
        tracer = active.get()
        if self._moment is not None and tracer is not None:
            self._expr = tracer.as_of(self._moment, self._expr)
        return self._expr

    @property
    def dtype(self) -> DType:
        return self._expr.dtype

    @property
    def constant(self) -> bool | int | float | None:
        return self._expr.value if isinstance(self._expr, Const) else None

    def astype(self, dtype: object) -> Scalar:
        return Scalar(promotion.convert(self.expr, element_dtype(dtype)))

    def describe(self) -> str:
        if self.constant is not None:
            return f"the {self.dtype} constant {self.constant}"
        if isinstance(self._expr, Var):
            return f"the run-time {self.dtype} {self._expr.name}"
        if isinstance(self._expr, BufferLoad) and self._expr.buffer.scope is not Scope.VAR:
            return f"a {self.dtype} element of {self._expr.buffer.name}"
        return f"a run-time {self.dtype}"

    def __repr__(self) -> str:
        if self.constant is not None:
            return f"T.{self.dtype}({self.constant})"
        return self._expr.name if isinstance(self._expr, Var) else f"<run-time {self.dtype}>"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __floordiv__, __rfloordiv__ = _operators("floordiv")
    __mod__, __rmod__ = _operators("floormod")
    __lshift__, __rlshift__ = _operators("shl")
    __rshift__, __rrshift__ = _operators("shr")
    __and__, __rand__ = _operators("bit_and")
    __or__, __ror__ = _operators("bit_or")
    __xor__, __rxor__ = _operators("bit_xor")
    __lt__, __le__, __gt__, __ge__ = (_operators(op)[0] for op in ("lt", "le", "gt", "ge"))
    __eq__ = _equality("eq")
    __ne__ = _equality("ne")

    def __hash__(self) -> int:
        is_size = isinstance(self._expr, Var) and is_dynamic_size(self._expr)
        if self.constant is None and active.get() is not None and not is_size:
            raise mistake(
                f"{self.describe()} cannot be a key of a Python dict or set, which is searched while tracing",
                "choose with `if` or T.if_then_else, or keep the table in a buffer",
            )
        return object.__hash__(self)

    def __format__(self, specification: str) -> str:
        return (
            repr(self) if self.constant is None or not specification else format(self.constant, specification)
        )

    def __pow__(self, exponent: object) -> Scalar:
        return _power(self.expr, operand(exponent))

    def __rpow__(self, base: object) -> Scalar:
        return _power(operand(base), self.expr)

    def __divmod__(self, other: object) -> tuple[Scalar, Scalar]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple[Scalar, Scalar]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __neg__(self) -> Scalar:
        return Scalar(promotion.operate("neg", self.expr))

    def __pos__(self) -> Scalar:
        return Scalar(self.expr)

    def __abs__(self) -> Scalar:
        return Scalar(promotion.operate("abs", self.expr))

    def __invert__(self) -> Scalar:
        return Scalar(promotion.operate("bit_not", self.expr))

    def __round__(self) -> Scalar:
        return Scalar(build.call("round", self.expr)) if self.dtype.is_float else self

    def _known(self, use: str, hint: str) -> bool | int | float:
        if self.constant is None:
            raise mistake(f"Python needs {use} here while tracing, but got {self.describe()}", hint)
        return self.constant

    def __bool__(self) -> bool:
        match self._expr:
            # Python asks this of each size in `A.shape == B.shape`.
            case Call("eq" | "ne" as op, (a, b)) if a == b and a.dtype.is_integer:
                return op == "eq"
        hint = (
            "in an undecorated function `if`, `and`, `or`, `min` and `max` are plain Python: "
            "decorate it with @T.macro, or use T.if_then_else, &, |, T.min and T.max"
        )
        return bool(self._known("True or False", hint))

    def __index__(self) -> int:
        hint = (
            "a run-time value cannot index a Python list, and `for i in range(n)` makes `i` one: "
            "use a buffer, or unroll the loop with `for i in list(range(n))`"
        )
        value = self._known("an int", hint)
        if isinstance(value, float):
            raise mistake(f"Python needs an int here, but got {self.describe()}", "convert it with int()")
        return int(value)

    def __int__(self) -> int:
        return int(self._known("an int", "convert a run-time value with T.cast(x, T.int32)"))

    def __float__(self) -> float:
        return float(self._known("a float", "use T's functions on run-time values: T.sqrt, not math.sqrt"))

    def __iter__(self) -> Iterator[NoReturn]:
        raise mistake(f"{self.describe()} is not a sequence", "use one name for it; to loop, use T.serial(n)")

    def _variable(self, index: object) -> Point:
        """`v[0]` is an older way to write the T.alloc_var `v`."""
        if self.origin is None or self.origin.indices or (index != () and as_int(index) != 0):
            raise mistake(f"{self.describe()} cannot be indexed", "it is one number, so use it as it is")
        return self.origin

    def __getitem__(self, index: object) -> Scalar:
        return self._variable(index).load()

    def __setitem__(self, index: object, value: object) -> None:
        self._variable(index).store(value)


class Symbol(Scalar):
    """A variable that exists already, so that assigning it to a name computes nothing."""

    __slots__ = ()


class Alias(Symbol):
    """An expression that is evaluated afresh wherever it is used."""

    __slots__ = ()

    @property
    def expr(self) -> Expr:
        return self._expr


def _power(base: Operand, exponent: Operand) -> Scalar:
    result = promotion.power(base, exponent)
    if not result.dtype.is_float or promotion.promoted((base, exponent)).is_float:
        return Scalar(result)
    if base == 2:
        return Scalar(promotion.operate("shl", build.const(1, dtypes.int32), exponent))
    raise mistake(
        "an integer power needs a constant exponent from 0 to 64, or the base 2",
        "use T.pow, which gives a float",
    )


def as_number(value: object) -> bool | int | float | None:
    """The Python number that a compile-time value stands for."""
    if type(value) in (bool, int, float):
        return value  # type: ignore[return-value]
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def as_int(value: object) -> int | None:
    """The value of an integer that is known while tracing."""
    number = value.constant if isinstance(value, Scalar) else as_number(value)
    return int(number) if isinstance(number, int) else None


def is_run_time(value: object) -> bool:
    return isinstance(value, Scalar) and value.constant is None


def operand(value: object, role: str = "an operand") -> Operand:
    """An expression, or a Python number whose dtype is still open."""
    if isinstance(value, Scalar):
        return value.expr
    if isinstance(value, Expr):
        return value
    number = as_number(value)
    if number is not None:
        return number
    if isinstance(value, Traced):
        hint = "operators work on single elements: index it, in a `for i, j in T.Parallel(m, n)` loop"
    elif hasattr(value, "__dlpack__"):
        hint = "pass the array as a parameter annotated with T.Tensor"
    else:
        hint = "pass a number or a run-time scalar"
    raise mistake(f"{role} must be a number, but is {describe(value)}", hint)


def expression(value: object, role: str = "an operand") -> Expr:
    return promotion.typed(operand(value, role))


def converted(value: object, dtype: DType, role: str) -> Expr:
    return promotion.convert(operand(value, role), dtype)


def integer(value: object, role: str) -> Expr:
    """An index, a bound or a size."""
    expr = expression(value, role)
    if expr.dtype.is_float:
        raise mistake(
            f"{role} must be an integer, but is {describe(value)}",
            "divide with // or T.ceildiv instead of /, or convert with T.cast(x, T.int32)",
        )
    if expr.dtype.lanes > 1:
        raise mistake(
            f"{role} must be one integer, but is {describe(value)}", "take a lane with T.extract_lane"
        )
    return build.cast(expr, dtypes.int32) if expr.dtype.kind == "bool" else expr


def static_int(value: object, role: str) -> int:
    known = build.as_int(integer(value, role))
    if known is None:
        raise mistake(
            f"{role} must be known at compile time, but is {describe(value)}",
            "use a Python int, such as an argument of the factory or a T.const",
        )
    return known


def static_flag(value: object, role: str) -> bool:
    if is_run_time(value) or not (value is None or isinstance(value, Scalar) or as_number(value) is not None):
        raise mistake(f"{role} must be True or False, but is {describe(value)}", "pass a Python bool")
    return bool(value)


def plain(expr: Expr) -> int | Scalar:
    """A size as users see it: a Python int where it is constant."""
    known = build.as_int(expr)
    return Scalar(expr) if known is None else known


def element_dtype(spec: object, span: Span | None = None) -> DType:
    """The dtype that a user named."""
    try:
        dtype = DType(spec)
    except CompileError as error:
        error.locate(span or here())
        raise
    if dtype.lanes > 1 and (dtype.bits < 8 or dtype.element == dtypes.tfloat32):
        raise unsupported(f"the vector dtype {dtype}", f"use {dtype.element}; the compiler vectorises loops")
    return dtype


def _call_dtype(values: tuple[object, ...], dtype: DType) -> Scalar:
    if len(values) not in (1, dtype.lanes):
        hint = "pass one" + ", or one for each lane" * (dtype.lanes > 1)
        raise mistake(f"T.{dtype} is given {len(values)} values", hint)
    if len(values) > 1:
        lanes = tuple(_call_dtype((each,), dtype.element).expr for each in values)
        return Scalar(Call("vector", lanes, element_dtype(dtype), span=here()))
    (value,) = values
    if isinstance(value, str) and value in ("inf", "-inf", "nan"):
        value = float(value)
    return Scalar(converted(value, element_dtype(dtype), f"the argument of T.{dtype}"))


DType.convert = staticmethod(_call_dtype)
