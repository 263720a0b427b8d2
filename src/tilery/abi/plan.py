"""The launch plan: what the host does in one call, as data.

A plan is IR. Besides the steps defined here, it holds `Bind`, `Assert`, `If`, loops, and `Allocate` and
`DeclBuffer` of global buffers. A `BufferLoad` in it reads a scalar back from the device. It never
stores: whatever writes memory is a launch.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilery.dtypes import DType
from tilery.ir.build import as_int
from tilery.ir.nodes import Body, Buffer, Expr, Stmt, Var, _node
from tilery.ir.storage import as_stored

Measure = Literal["shape", "strides"]


@dataclass(frozen=True, slots=True)
class Param:
    """A parameter as the caller passes it. Sizes are ints, or IR expressions where they are dynamic."""

    name: str
    dtype: DType
    shape: tuple[int | Expr, ...] = ()
    strides: tuple[int | Expr, ...] | None = None
    is_scalar: bool = False

    @staticmethod
    def of(param: Buffer | Var) -> Param:
        if isinstance(param, Var):
            return Param(param.name, param.dtype.stored_as, is_scalar=True)
        param = as_stored(param)
        strides = None if param.strides is None else _plain(param.strides)
        return Param(param.name, param.dtype, _plain(param.shape), strides)


def _plain(sizes: tuple[Expr, ...]) -> tuple[int | Expr, ...]:
    return tuple(size if (value := as_int(size)) is None else value for size in sizes)


@_node
class ReadSize(Stmt):
    """Bind `var` to an extent or a stride, in elements, of the argument at `position`."""

    var: Var
    position: int
    measure: Measure
    axis: int


@_node
class CheckSize(Stmt):
    """Refuse the call unless an extent or a stride is `expected`.

    A stride counts only where it is used: along an axis longer than 1, of an array that is not empty.
    """

    position: int
    measure: Measure
    axis: int
    expected: Expr


@_node
class Require(Stmt):
    """Refuse the call unless `condition` holds, and blame the argument at `position`."""

    condition: Expr
    position: int
    message: str


@_node
class AllocateOutput(Stmt):
    """Have the caller's array library allocate the parameter at `position`."""

    buffer: Buffer
    position: int


@_node
class Dispatch(Stmt):
    """Run the `launch`-th definition over `grid`, with one argument for each parameter of its body."""

    launch: int
    arguments: tuple[Buffer | Expr, ...]
    grid: tuple[Expr, ...]


@dataclass(frozen=True, slots=True)
class Plan:
    """An executor checks each input's dtype, rank and layout, and then runs `checks` and `body`."""

    name: str
    params: tuple[Buffer | Var, ...]
    outputs: tuple[int, ...]  # positions that the plan allocates, in the order in which they are returned
    written: frozenset[int]  # positions of the tensors that some launch writes
    checks: Body  # binds the dynamic sizes, and touches no memory
    body: Body
    untouched: frozenset[int] = frozenset()  # positions of the contiguous tensors that nothing uses

    @property
    def inputs(self) -> tuple[int, ...]:
        """The positions of the parameters that the caller passes."""
        return tuple(position for position in range(len(self.params)) if position not in self.outputs)
