"""`--replay`: each launch that the simulator passes runs again on a CUDA device, whose results a test sees.

Where the two differ, as approximate instructions and the order of atomics may, there is a warning.
"""

import warnings
from array import array
from contextlib import contextmanager
from unittest import mock

import numpy as np

from tilery import ptxsim
from tilery.backends.registry import gpu_driver
from tilery.drivers.host_memory import bytes_at

_ALIGNMENT = 256


@contextmanager
def replaying():
    simulate = ptxsim.run

    def run(ptx, entry, grid, block, args, shared_bytes=0, cluster=None, **options):
        arrays = [each for each in map(_array_of, args) if each is not None and each.size]
        spans = _spans(arrays)
        before = [span.copy() for span in spans]
        report = simulate(ptx, entry, grid, block, args, shared_bytes, cluster, **options)
        if not options.get("host_memory") and all(map(_has_device_form, args)):
            simulated = [each.copy() for each in arrays]
            with (driver := gpu_driver("cuda")):
                copy = _DeviceCopy(driver, spans, before)
                _launch(copy, ptx, entry, grid, block, args, shared_bytes, cluster)
                copy.fetch()
            _warn_of_differences(entry, simulated, arrays)
        return report

    with mock.patch.object(ptxsim, "run", run):
        yield


def _array_of(argument):
    held = argument.array if isinstance(argument, ptxsim.TensorMap) else argument
    return held if isinstance(held, np.ndarray) else None


def _has_device_form(argument):
    if isinstance(argument, ptxsim.TensorMap):
        return argument.fill == "zero" and set(argument.element_strides) == {1}
    return argument is None or isinstance(argument, np.ndarray | np.generic)


def _spans(arrays):
    """The bytes that the arrays cover, with those that overlap as one."""
    merged = []
    for low, high in sorted(map(np.lib.array_utils.byte_bounds, arrays)):
        if merged and low < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return [bytes_at(low, high - low) for low, high in merged]


class _DeviceCopy:
    def __init__(self, driver, spans, contents):
        self.driver, self.spans = driver, spans
        self._memories = [driver.allocate(len(span) + 2 * _ALIGNMENT) for span in spans]
        self._starts = [
            memory + (span.ctypes.data - memory) % _ALIGNMENT
            for memory, span in zip(self._memories, spans, strict=True)
        ]
        for start, data in zip(self._starts, contents, strict=True):
            driver.upload(start, data)

    def address(self, host_array):
        for span, start in zip(self.spans, self._starts, strict=True):
            if 0 <= (offset := host_array.ctypes.data - span.ctypes.data) < len(span):
                return start + offset
        return 0

    def fetch(self):
        for span, start in zip(self.spans, self._starts, strict=True):
            if ((found := self.driver.download(start, 0, len(span))) != span).any():
                span[:] = found


def _launch(copy, ptx, entry, grid, block, args, shared_bytes, cluster):
    api = copy.driver.api

    def encode(argument):
        if isinstance(argument, np.generic):
            return argument.tobytes()
        if not isinstance(argument, ptxsim.TensorMap):
            return array("Q", [0 if argument is None else copy.address(argument)]).tobytes()
        held = argument.array
        dtype = (
            held.dtype.name if held.itemsize > 1 and held.dtype != np.int16 else f"uint{8 * held.itemsize}"
        )
        return api.tensor_map(
            dtype, copy.address(held), held.shape, held.strides, argument.box, argument.swizzle
        )

    def in_3d(sizes):
        return (*np.atleast_1d(sizes).tolist(), 1, 1)[:3]

    cluster = cluster and in_3d(cluster)
    values = [np.frombuffer(encode(each), np.uint8) for each in args]
    pointers = array("Q", [each.ctypes.data for each in values])
    function = api.function(api.load(ptx.encode()), entry, shared_bytes, cluster)
    api.launch(function, in_3d(grid), in_3d(block), shared_bytes, cluster, 0, pointers.buffer_info()[0])


def _warn_of_differences(entry, simulated, arrays):
    for expected, found in zip(simulated, arrays, strict=True):
        if expected.tobytes() != found.tobytes():
            with np.errstate(all="ignore"):
                one, other = (each.astype(np.float64).ravel() for each in (expected, found))
            differing = np.flatnonzero((one != other) & ~(np.isnan(one) & np.isnan(other)))
            if len(differing):
                with np.errstate(all="ignore"):
                    worst = differing[np.nan_to_num(abs(one - other)[differing], nan=np.inf).argmax()]
                warnings.warn(
                    f"{entry}: {len(differing)} of {found.size} {found.dtype} differ from the simulator's, "
                    f"such as {other[worst]!r} for {one[worst]!r} at {worst}",
                    stacklevel=1,
                )
