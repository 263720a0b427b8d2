"""Runs a launch plan through a driver. Host arrays are copied to the device and back, where it needs that."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.abi import Artifact, Plan
from tilery.abi.plan import Dispatch
from tilery.backends import ForeignArrays, NewArray
from tilery.backends.executor import Sizes, execute
from tilery.backends.gpu.host import views
from tilery.backends.gpu.host.driver import Call, Driver, Module, TensorMapArgument, activity
from tilery.backends.gpu.host.limits import check_entry, check_grid
from tilery.backends.gpu.host.program import Entry, Program
from tilery.backends.gpu.host.signature import Parameter
from tilery.backends.gpu.host.views import DeviceView, DriverPlace, Place
from tilery.errors import ArgumentError, KernelError, Span
from tilery.ir import Buffer, Expr, Node, Var, build
from tilery.ir.traversal import rewrite, walk

_MAX_INT32 = 2**31 - 1
_MAP_UNIT_BYTES = 16
_MAX_TRACED_LAUNCHES = 16  # A trace keeps every scratch tensor alive.


@dataclass(slots=True)
class Trace:
    """What a call did. It is repeatable if the layouts and scalars that it was given decided all of it."""

    allocations: list[DeviceView] = field(default_factory=list)
    # Each call, with its arrays by position.
    launches: list[tuple[Call, dict[int, DeviceView]]] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    is_repeatable: bool = True


class GpuExecutable:
    def __init__(self, artifact: Artifact, find_driver: Callable[[Place | None], Driver]) -> None:
        self.program = program = Program.of(artifact)
        self.plan = _with_flat_arguments(artifact.plan, program.entries)
        self.kind = artifact.options.target.kind
        self.find_driver = find_driver
        self.spans: dict[int, Span | None] = {
            step.launch: step.span for step in walk(self.plan.body) if isinstance(step, Dispatch)
        }
        self.reports: list[Any] = []  # of the last call's launches
        self._merged = {position for group in artifact.options.aliases for position in group[1:]}
        self._modules: dict[Hashable, Module] = {}
        self._loading = threading.Lock()

    def direct_call(self, foreign: ForeignArrays) -> None:
        return None

    def unaligned(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        """The positions of the arrays that do not start where the code assumes."""
        found = []
        for position, array in zip(self.plan.inputs, inputs, strict=True):
            if self._is_used(position) and array.size:
                is_on_device = isinstance(array, DeviceView)
                if (array.address if is_on_device else array.ctypes.data) % self.program.alignment:
                    if is_on_device or self.driver_for(inputs).works_in_place:
                        found.append(position)
        return tuple(found)

    def driver_for(self, inputs: Sequence[Any]) -> Driver:
        return self.find_driver(_place_of(inputs))

    def module(self, driver: Driver) -> Module:
        with self._loading:
            if driver.device not in self._modules:
                for entry in self.program.entries:
                    check_entry(entry, driver)
                self._modules[driver.device] = driver.load(self.program)
            return self._modules[driver.device]

    def run(
        self,
        inputs: Sequence[Any],
        new_array: NewArray,
        trace: Trace | None = None,
        *,
        is_filled: bool = False,
    ) -> list[Any]:
        """Outputs are `DeviceView`s if the first array is one. `is_filled` uploads what `new_array` gives."""
        trace = trace or Trace(is_repeatable=False)
        place = _place_of(inputs)
        driver = activity.driver = self.find_driver(place)
        given = dict(zip(self.plan.inputs, inputs, strict=True))
        tensors = {at: array for at, array in given.items() if isinstance(self.plan.params[at], Buffer)}
        # A host array that nothing touches may stand in for None.
        homes = (
            isinstance(array, DeviceView)
            for at, array in tensors.items()
            if isinstance(array, DeviceView) or at not in self.plan.untouched
        )
        stays = next(homes, False)
        streams = {each.place.stream() for each in tensors.values() if isinstance(each, DeviceView)}
        with driver, _after(streams, driver):
            self.reports = []
            call = _Call(
                self,
                driver,
                place or DriverPlace(self.kind, driver),
                None if stays else new_array,
                is_filled,
                trace,
            )
            moved = {
                at: call.take(self.plan.params[at].name, array, self._is_used(at))
                for at, array in tensors.items()
            }
            trace.outputs = outputs = execute(self.plan, list((given | moved).values()), call)
            for position in self.plan.written.intersection(tensors):
                call.copy_back(moved[position], tensors[position])
            return outputs if stays else [call.to_host(output) for output in outputs]

    def _is_used(self, position: int) -> bool:
        is_idle = position in self.plan.untouched or position in self._merged
        return isinstance(self.plan.params[position], Buffer) and not is_idle


@contextmanager
def _after(streams: set[int], driver: Driver) -> Iterator[None]:
    """Libraries have current streams of their own. Put a call in its place on each."""
    others = streams - {driver.stream()}
    for stream in others:
        driver.order(stream, driver.stream())
    try:
        yield
    finally:
        for stream in others:
            driver.order(driver.stream(), stream)


def _with_mappable_strides(view: DeviceView) -> DeviceView:
    """Libraries give an axis of one element any stride, such as the 0 of `x[None]`."""
    strides, reach = list(view.strides), view.itemsize
    for axis, extent in reversed(list(enumerate(view.shape))):
        if extent == 1:
            strides[axis] = reach
        reach = -(-extent * strides[axis] // _MAP_UNIT_BYTES) * _MAP_UNIT_BYTES
    return replace(view, strides=tuple(strides))


def _place_of(inputs: Sequence[Any]) -> Place | None:
    return next((each.place for each in inputs if isinstance(each, DeviceView)), None)


def _with_flat_arguments(plan: Plan, entries: Sequence[Entry]) -> Plan:
    """Have each `Dispatch` compute one argument for each parameter of its entry."""

    def flatten(node: Node) -> Node:
        if not isinstance(node, Dispatch):
            return node
        buffers = [each for each in node.arguments if isinstance(each, Buffer)]
        scalars = [each for each in node.arguments if isinstance(each, Var)]

        def source(parameter: Parameter) -> Buffer | Expr:
            kind, position = parameter.kind, parameter.position
            if kind in ("shape", "strides"):
                size: Expr = getattr(buffers[position], kind)[parameter.axis]
                return size
            return (
                build.index(0)
                if kind == "extra"
                else scalars[position]
                if kind == "scalar"
                else buffers[position]
            )

        return replace(node, arguments=tuple(map(source, entries[node.launch].parameters)))

    return replace(plan, body=rewrite(plan.body, flatten))


class _Call:
    """The executor's `Device` for one call. With `new_array`, the outputs end on the host."""

    def __init__(
        self,
        executable: GpuExecutable,
        driver: Driver,
        place: Place,
        new_array: NewArray | None,
        is_filled: bool,
        trace: Trace,
    ) -> None:
        self._is_filled, self._trace = is_filled, trace
        self._executable, self._program = executable, executable.program
        self._driver, self._place, self._new_array = driver, place, new_array
        self._module = executable.module(driver)

    def take(self, name: str, array: DeviceView | NDArray[Any], is_used: bool) -> DeviceView:
        if not is_used:
            # Its sizes are still read. Some APIs would refuse one buffer that is bound twice.
            spare = self._place.new(self._driver, (4,), array.dtype, None)
            return replace(spare, shape=array.shape, strides=array.strides, dtype=array.dtype)
        self._check_reach(name, array)
        if isinstance(array, DeviceView):
            return array
        if self._driver.works_in_place:
            return views.in_place(self._place, array)
        try:
            return views.upload(DriverPlace(self._place.kind, self._driver), self._driver, array)
        except MemoryError as error:
            raise ArgumentError(
                f"{self._executable.plan.name}: {name} does not fit the device: {error}"
            ) from None

    def copy_back(self, view: DeviceView, array: DeviceView | NDArray[Any]) -> None:
        if isinstance(array, np.ndarray) and view.memory is not array:
            array[...] = views.download(self._driver, view)

    def to_host(self, view: DeviceView) -> NDArray[Any]:
        array: NDArray[Any] = view.owner
        self.copy_back(view, array)
        return array

    def _check_reach(self, name: str, array: DeviceView | NDArray[Any]) -> None:
        if self._program.index_bits == 32:
            low, high = views.span_of(array)
            if (count := max((high - low) // array.itemsize, array.size)) > _MAX_INT32:
                raise ArgumentError(
                    f"{self._executable.plan.name}: {name} spans {count} elements, "
                    f"but the {self._executable.kind} target has 32-bit indices",
                    hint="pass it in parts of fewer than 2**31 elements",
                )

    # The executor's calls

    def allocate(self, buffer: Buffer, shape: Sizes, strides: Sizes | None, *, is_output: bool) -> DeviceView:
        dtype = buffer.dtype.numpy
        array = self._new_array(shape, dtype, strides) if is_output and self._new_array else None
        if (
            array is not None
            and self._driver.works_in_place
            and array.ctypes.data % self._program.alignment == 0
        ):
            view = views.in_place(self._place, array)
        else:
            try:
                if array is not None and self._is_filled:
                    view = views.upload(self._place, self._driver, array)
                else:
                    view = self._place.new(self._driver, shape, dtype, strides)
            except (MemoryError, ValueError) as error:
                role = "output" if is_output else "scratch tensor"
                message = f"there is not enough memory for the {role} {buffer.name}"
                raise KernelError(f"{message}: {error}", kind="out_of_memory", span=buffer.span) from None
        self._check_reach(buffer.name, view)
        if self._trace.is_repeatable:
            self._trace.allocations.append(view)
        # The copy holds on to the library's array, which owns the memory.
        return view if array is None else replace(view, owner=array, keeps=view)

    def read(self, array: DeviceView, buffer: Buffer, offset: int) -> NDArray[Any]:
        self._trace.is_repeatable = False
        size = buffer.dtype.bytes
        data = self._driver.download(array.memory, array.origin * array.itemsize + offset * size, size)
        return data.view(buffer.dtype.numpy).reshape(())

    def launch(self, index: int, arguments: list[Any], grid: Sizes) -> None:
        entry = self._program.entries[index]
        x, y, z = (*grid, 1, 1)[:3]
        check_grid(entry, (x, y, z), self._driver, self._executable.spans[index])
        shifted = {each.position for each in entry.parameters if each.kind == "origin"}
        values = [
            self._argument(parameter, value, parameter.position in shifted)
            for parameter, value in zip(entry.parameters, arguments, strict=True)
        ]
        call = Call(entry, (x, y, z), values)
        self._note(call, arguments)
        report = self._launch_reporting(call) if entry.reports else self._module.launch(self._driver, call)
        if report is not None:
            self._executable.reports.append(report)

    def _note(self, call: Call, arguments: list[Any]) -> None:
        trace, entry = self._trace, call.entry
        arrays = {at: each for at, each in enumerate(arguments) if isinstance(each, DeviceView)}
        maps_nothing = entry.definition.tensor_maps and not all(each.size for each in arrays.values())
        if entry.reports or maps_nothing or len(trace.launches) >= _MAX_TRACED_LAUNCHES:
            trace.is_repeatable = False
        if trace.is_repeatable:
            trace.launches.append((call, arrays))

    def _launch_reporting(self, call: Call) -> object:
        """A kernel that prints or faults through a buffer has to be waited for."""
        from tilery.backends.gpu.report_reader import Reports
        from tilery.backends.gpu.reports import HEADER_WORDS

        driver, reports = self._driver, Reports.from_json(call.entry.reports)
        memory = driver.allocate(4 * reports.words)
        driver.upload(memory, np.zeros(4 * HEADER_WORDS, np.uint8))
        call.arguments[[each.kind for each in call.entry.parameters].index("extra")] = memory
        report = self._module.launch(driver, call)
        reports.deliver(lambda words: driver.download(memory, 0, 4 * words).view(np.int32))
        return report

    def _describable(self, parameter: Parameter, view: DeviceView) -> DeviceView:
        """A tensor map cannot be empty, but to a kernel one row of zeros is the same."""
        if not view.size:
            shape = (*[1] * (len(view.shape) - 1), _MAP_UNIT_BYTES // view.itemsize)
            return views.upload(self._place, self._driver, np.zeros(shape, view.dtype))
        view = _with_mappable_strides(view)
        if max(view.shape) > _MAX_INT32 - 512 or any(
            stride <= 0 or stride % _MAP_UNIT_BYTES for stride in view.strides[:-1]
        ):
            raise ArgumentError(
                f"{self._executable.plan.name}: TMA copies {parameter.name.removesuffix('_map')}, so its "
                f"strides must be positive multiples of {_MAP_UNIT_BYTES} bytes and its extents below 2**31, "
                f"but it has strides of {view.strides} bytes and the shape {view.shape}",
                hint="pad its rows, or use T.copy in place of T.tma_copy",
            )
        return view

    def _argument(self, parameter: Parameter, value: Any, has_origin: bool) -> Any:
        match parameter.kind:
            case "buffer" if value.origin and not has_origin:
                return self._driver.moved(value.memory, value.origin * value.itemsize)
            case "buffer":
                return value.memory
            case "tensor_map":
                return TensorMapArgument(
                    self._describable(parameter, value), parameter.box, parameter.swizzle
                )
            case "extra":
                return None
            case "origin":
                value = value.origin
        dtype = parameter.dtype
        if dtype.is_integer and not dtype.min_value <= int(value) <= dtype.max_value:
            raise ArgumentError(
                f"{self._executable.plan.name}: {parameter.name} is {int(value)}, "
                f"but on the {self._executable.kind} target it must fit {dtype}"
            )
        return np.asarray(value).astype(dtype.numpy)[()]
