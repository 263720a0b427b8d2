"""`DeviceArray`: Tilery's own array in a device's memory, for targets that no array library covers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilery.arrays import dlpack
from tilery.backends.gpu.host import views
from tilery.backends.gpu.host.views import DeviceView
from tilery.errors import ArgumentError

_LEGACY_STREAM = 1


class DeviceArray:
    """Made by `tilery.to_device`, and by kernels whose first array argument is one."""

    __slots__ = ("__weakref__", "_view")

    def __init__(self, view: DeviceView) -> None:
        if not isinstance(view, DeviceView):
            raise ArgumentError(
                "a DeviceArray is not made directly", hint="use tilery.to_device(array, target)"
            )
        self._view = view

    @property
    def shape(self) -> tuple[int, ...]:
        return self._view.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        return self._view.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._view.dtype

    @property
    def ndim(self) -> int:
        return self._view.ndim

    @property
    def size(self) -> int:
        return self._view.size

    @property
    def device(self) -> str:
        """The kind of target and the number of its device, as in "opencl:0"."""
        return str(self._view.place)

    def numpy(self) -> NDArray[Any]:
        """A copy in the host's memory. It waits for the kernels that were launched before."""
        driver = self._view.place.driver
        assert driver is not None
        with driver:
            return views.download(driver, self._view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array of rank 0 has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<DeviceArray of shape {self.shape} and dtype {self.dtype} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"an array on {self.device} cannot be pickled; pickle its .numpy()")

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.DEVICE_TYPES.get(self._view.place.kind, dlpack.OTHER_DEVICE), self._view.place.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        view, device = self._view, self.__dlpack_device__()
        if view.place.kind not in ("cpu", "interpreter", "cuda", "hip"):
            raise BufferError(f"an array on {self.device} has no address to share; use .numpy()")
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError(f"an array on {self.device} is shared only as it is; use .numpy() for a copy")
        driver = view.place.driver
        if driver is not None and stream is not None and stream > _LEGACY_STREAM:
            with driver:
                driver.order(view.place.stream(), stream)
        return dlpack.capsule_of(view, device, max_version)


def view_of(array: DeviceArray) -> DeviceView:
    return array._view
