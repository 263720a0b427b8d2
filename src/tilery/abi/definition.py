"""The interface of one launch. Emitters print signatures from it, and launchers pack arguments by it."""

from __future__ import annotations

import math
import numbers
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tilery.dtypes import DType
from tilery.errors import CompileError
from tilery.ir.build import as_int
from tilery.ir.effects import memory_written
from tilery.ir.nodes import Buffer, Node, Scope
from tilery.ir.traversal import walk

Visibility = Literal["read", "read_write"]
Dim3 = tuple[int, int, int]


@dataclass(frozen=True, slots=True)
class BufferInfo:
    """A buffer that a body uses. A write in the body overrides a `visibility` of "read"."""

    id: int
    name: str
    dtype: DType | str
    visibility: Visibility = "read"
    has_extended_meta: bool = False


@dataclass(frozen=True, slots=True)
class ScalarInfo:
    dtype: DType | str
    count: int = 1


@dataclass(frozen=True, slots=True)
class KernelExpansion:
    """A kernel's body, and everything that it takes from outside."""

    buffers: Sequence[BufferInfo] = ()
    scalars: Sequence[ScalarInfo] = ()
    tensor_maps: Sequence[BufferInfo] = ()
    body: Any = ()


@dataclass(frozen=True, slots=True)
class KernelSettings:
    """The user's choices. A dimension is an int or up to three, and is padded with ones."""

    block_dim: int | Sequence[int] | None = None
    kernel_name: str | None = None
    debug_symbols: bool = False
    cluster_dim: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "block_dim", _dim3("block_dim", self.block_dim))
        object.__setattr__(self, "cluster_dim", _dim3("cluster_dim", self.cluster_dim))
        name = self.kernel_name
        if name is not None and not (isinstance(name, str) and name.isidentifier()):
            raise CompileError(
                f"kernel_name must be an identifier, but is {name!r}",
                hint="use letters, digits and underscores, and do not start with a digit",
            )


@dataclass(frozen=True, slots=True)
class Binding:
    """A buffer argument. With extended meta, its rank, shape and strides are passed at run time."""

    id: int
    name: str
    dtype: DType
    visibility: Visibility
    location: str = "storage"
    has_extended_meta: bool = False
    size: int | None = None  # in elements, if static


@dataclass(frozen=True, slots=True)
class ScalarBinding:
    """All the scalar arguments of one type, which are passed together."""

    dtype: DType
    count: int


@dataclass(frozen=True, slots=True)
class KernelOptions:
    kernel_name: str = "kernel"
    debug_symbols: bool = False
    cluster_dim: Dim3 | None = None


@dataclass(frozen=True, slots=True)
class KernelDefinition:
    buffers: tuple[Binding, ...]
    tensor_maps: tuple[Binding, ...]
    scalars: tuple[ScalarBinding, ...]
    block_dim: Dim3
    body: Any  # from the compiler, a `PrimFunc` that holds one lowered launch
    options: KernelOptions


def integrate(expansion: KernelExpansion, settings: KernelSettings | None = None) -> KernelDefinition:
    """Join what a kernel uses with what the user chose. The body's buffers are matched by name."""
    settings = settings or KernelSettings()
    written, sizes = _survey(expansion.body)

    def bind(info: BufferInfo) -> Binding:
        if info.visibility not in ("read", "read_write"):
            raise CompileError(
                f"the buffer {info.name} has the visibility {info.visibility!r}",
                hint='use "read" or "read_write"',
            )
        visibility: Visibility = "read_write" if info.name in written else info.visibility
        size = sizes.get(info.name)
        return Binding(
            info.id, info.name, DType(info.dtype), visibility, "storage", info.has_extended_meta, size
        )

    counts: Counter[DType] = Counter()
    for scalar in expansion.scalars:
        counts[DType(scalar.dtype)] += scalar.count
    return KernelDefinition(
        buffers=tuple(map(bind, expansion.buffers)),
        tensor_maps=tuple(map(bind, expansion.tensor_maps)),
        scalars=tuple(ScalarBinding(dtype, count) for dtype, count in sorted(counts.items()) if count),
        block_dim=_dim3("block_dim", settings.block_dim) or (1, 1, 1),
        body=expansion.body,
        options=KernelOptions(
            settings.kernel_name or "kernel",
            bool(settings.debug_symbols),
            _dim3("cluster_dim", settings.cluster_dim),
        ),
    )


def _survey(body: Any) -> tuple[set[str], dict[str, int | None]]:
    """The names of the global buffers that `body` writes, through views too, and each one's size."""
    parts = body if isinstance(body, tuple | list) else [body]
    tree = tuple(part for part in parts if isinstance(part, Node))
    memory = memory_written(tree)
    written: set[str] = set()
    sizes: dict[str, int | None] = {}
    for node in walk(tree):
        if isinstance(node, Buffer) and node.scope is Scope.GLOBAL:
            if node.data in memory:
                written.update((node.name, node.data.name))
            extents = [extent for extent in map(as_int, node.shape) if extent is not None]
            sizes.setdefault(node.name, math.prod(extents) if len(extents) == len(node.shape) else None)
    return written, sizes


def _dim3(name: str, value: int | Sequence[int] | None) -> Dim3 | None:
    if value is None:
        return None
    sizes: list[Any] = list(value) if isinstance(value, Sequence) else [value]
    if not 1 <= len(sizes) <= 3 or not all(
        isinstance(size, numbers.Integral) and int(size) >= 1 for size in sizes
    ):
        raise CompileError(
            f"{name} must be one to three positive integers, but is {value!r}",
            hint=f"pass one such as {name}=(128, 1, 1)",
        )
    x, y, z = (*map(int, sizes), 1, 1)[:3]
    return x, y, z
