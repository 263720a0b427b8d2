"""Checks the arguments of a call against a plan, the same way for every target, and words what is wrong."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tilery.abi import Plan
from tilery.arrays import dense, dlpack, places, pytorch
from tilery.arrays.dlpack import Unusable
from tilery.arrays.scalars import to_scalar
from tilery.backends.executor import check_sizes
from tilery.backends.gpu.host.views import DeviceView
from tilery.backends.plan_text import sizes_text
from tilery.errors import ArgumentError, TileryWarning, did_you_mean, levels_to_user
from tilery.ir import Buffer
from tilery.kernel.absent import stand_in
from tilery.targets import Target

Aliases = tuple[tuple[int, ...], ...]


class Checked(NamedTuple):
    inputs: list[Any]  # NumPy arrays and `DeviceView`s; scalars are arrays of rank 0
    aliases: Aliases  # positions that received one written array, a written parameter first
    first_array: Any


class ArgumentChecker:
    """One kernel's checks. Each kind of warning comes once."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self._plan = plan
        self._device_kind = target.kind if target.is_gpu else None
        self._positions = plan.inputs
        self._names = [plan.params[position].name for position in self._positions]
        self._warned: set[str] = set()
        self.exporter = pytorch.Exporter()

    def in_order(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The arguments, with those passed by name in their places."""
        rest = self._names[len(args) :]
        try:
            if len(rest) == len(kwargs) and len(args) <= len(self._names):
                return (*args, *map(kwargs.__getitem__, rest))
        except KeyError:
            pass
        raise self._wrong_count(len(args), kwargs)

    def check(self, args: tuple[Any, ...]) -> Checked:
        if len(args) != len(self._names):
            raise self._wrong_count(len(args), {})
        given = dict(zip(self._positions, args, strict=True))
        inputs: dict[int, Any] = {}
        tensors: dict[int, NDArray[Any]] = {}
        copied: dict[int, str] = {}
        spaces: dict[int, int | None] = {}
        for position, value in given.items():
            param = self._plan.params[position]
            try:
                if not isinstance(param, Buffer):
                    inputs[position] = to_scalar(value, param.dtype)
                    continue
                if value is None and position in self._plan.untouched:
                    inputs[position] = stand_in(self._plan, position, given)
                    continue
                view = self._device_view(value, inputs)
                array = tensors[position] = dense.view(value) if view is None else dlpack.phantom(view)
                inputs[position], spaces[position] = (array, None) if view is None else (view, view.space)
                _check_type(param, array)
                flaw = _layout_flaw(param, array)
                if position in self._plan.written:
                    _check_writable(array, flaw)
                elif flaw:
                    inputs[position], copied[position] = (
                        array.copy() if view is None else _packed(view, flaw),
                        flaw,
                    )
            except Unusable as reason:
                raise ArgumentError(f"{self._plan.name}: {param.name} {reason}") from None
        check_sizes(self._plan, list(inputs.values()))
        aliases = self._find_aliases(tensors, copied, spaces)
        self._warn(given, copied)
        return Checked(list(inputs.values()), aliases, next((given[position] for position in tensors), None))

    def _device_view(self, value: Any, earlier: Mapping[int, Any]) -> DeviceView | None:
        view = places.device_view(value) if self._device_kind else None
        if view is None:
            return None
        if view.place.kind != self._device_kind:
            raise Unusable(f"must be on the host or a {self._device_kind} device, but is on {view.place}")
        for position, other in earlier.items():
            if isinstance(other, DeviceView) and other.place.ordinal != view.place.ordinal:
                name = self._plan.params[position].name
                raise Unusable(f"must be on {other.place}, as {name} is, but is on {view.place}")
        return view

    def _find_aliases(
        self, tensors: Mapping[int, NDArray[Any]], copied: Mapping[int, str], spaces: Mapping[int, int | None]
    ) -> Aliases:
        written = [position for position in tensors if position in self._plan.written]
        read = [position for position in tensors if position not in written]
        groups: dict[int, list[int]] = {}
        merged: set[int] = set()
        for first, second in itertools.chain(
            itertools.combinations(written, 2), itertools.product(written, read)
        ):
            if (
                first in merged
                or spaces[first] != spaces[second]
                or not dense.overlap(tensors[first], tensors[second])
            ):
                continue
            writer, other = self._plan.params[first].name, self._plan.params[second].name
            if not dense.is_same_array(tensors[first], tensors[second]):
                raise ArgumentError(
                    f"{self._plan.name}: {writer} is written, so it must not overlap {other}, "
                    "but they share memory",
                    hint="pass a copy of one of them, or the very same array for both",
                )
            if second in copied:
                raise ArgumentError(
                    f"{self._plan.name}: {other} is written through {writer}, so it cannot be copied, "
                    f"but {copied[second]}"
                )
            groups.setdefault(first, [first]).append(second)
            merged.add(second)
        return tuple(map(tuple, groups.values()))

    def _warn(self, given: Mapping[int, Any], copied: Mapping[int, str]) -> None:
        for position, value in given.items():
            name = self._plan.params[position].name
            if position in copied:
                self._warn_once(
                    "copy",
                    f"{name} {copied[position]}, so each call copies it; make it contiguous once, "
                    "or declare it with T.StridedTensor",
                )
            if pytorch.is_tensor(value) and pytorch.loses_gradient(value):
                self._warn_once(
                    "gradient",
                    f"{name} requires grad, but is read as data and no gradient flows through the kernel; "
                    "wrap the kernel with as_torch_op, or pass a detached tensor",
                )
                self.exporter.accepts_gradient = True

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            warnings.warn(f"{self._plan.name}: {message}", TileryWarning, stacklevel=levels_to_user())
            self._warned.add(kind)

    def _wrong_count(self, count: int, kwargs: Mapping[str, Any]) -> ArgumentError:
        kernel, names = self._plan.name, self._names
        takes = f"{kernel} takes {len(names)} argument{'s' * (len(names) != 1)} ({', '.join(names)})"
        outputs = [self._plan.params[position].name for position in self._plan.outputs]
        allocates = f"the kernel allocates and returns {', '.join(outputs)}" if outputs else None
        for name in kwargs:
            if name in names[:count]:
                return ArgumentError(f"{takes}, but got {name} twice")
            if name not in names:
                hint = allocates if name in outputs else did_you_mean(name, names)
                return ArgumentError(f"{takes}, but got one called {name}", hint=hint)
        if count > len(names):
            return ArgumentError(f"{takes}, but got {count}", hint=allocates)
        missing = [name for name in names[count:] if name not in kwargs]
        is_result = not outputs and any(self._plan.params[at].name in missing for at in self._plan.written)
        return ArgumentError(
            f"{takes}, but got {count + len(kwargs)}: {', '.join(missing)} missing",
            hint="to have an output allocated and returned, compile with out_idx" if is_result else None,
        )


def _check_type(param: Buffer, array: NDArray[Any]) -> None:
    if array.dtype != param.dtype.numpy:
        swapped = "" if array.dtype.isnative else ", which is not in this machine's byte order"
        raise Unusable(f"must have dtype {param.dtype}, but has dtype {array.dtype}{swapped}")
    if array.ndim != len(param.shape):
        raise Unusable(
            f"must have rank {len(param.shape)} and shape {sizes_text(param.shape)}, "
            f"but has rank {array.ndim} and shape {array.shape}"
        )


def _layout_flaw(param: Buffer, array: NDArray[Any]) -> str | None:
    """Why the kernel cannot use this memory as it is."""
    if not dense.has_whole_strides(array):
        return f"is not aligned to its {array.itemsize}-byte elements"
    if param.strides is None and not array.flags.c_contiguous:
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return f"is not contiguous (shape {array.shape}, strides {strides})"
    return None


def _packed(view: DeviceView, flaw: str) -> DeviceView:
    copy = view.place.contiguous(view)
    if copy is None:
        raise Unusable(f"must be usable in place, but {flaw}")
    return copy


def _check_writable(array: NDArray[Any], flaw: str | None) -> None:
    if not array.flags.writeable:
        raise Unusable("is written by the kernel, so it must be writable, but is read-only")
    if flaw:
        raise Unusable(f"is written by the kernel, so it must be usable in place, but {flaw}")
    if dense.overlaps_itself(array):
        raise Unusable("is written by the kernel, so its elements must be distinct, but some overlap")
