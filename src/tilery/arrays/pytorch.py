"""PyTorch's tensors. Nothing here imports PyTorch: whoever has a tensor has imported it already."""

from __future__ import annotations

import functools
import sys
from typing import Any

from numpy.typing import NDArray

from tilery.arrays.dlpack import Unusable, view_capsule
from tilery.dtypes import DType


def is_tensor(value: object) -> bool:
    tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
    return tensor_type is not None and isinstance(value, tensor_type)


def loses_gradient(tensor: Any) -> bool:
    return bool(tensor.requires_grad and sys.modules["torch"].is_grad_enabled())


def view_tensor(tensor: Any) -> NDArray[Any]:
    """Unlike `tensor.numpy()`, this takes bfloat16 and leaves the tensor resizable."""
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise Unusable(f"must be in the CPU's memory, but is on the device {tensor.device}")
    check_dense(tensor)
    try:
        plain = tensor.detach().resolve_conj().resolve_neg()
        if plain.numel() and not _has_memory(plain):
            raise Unusable("has no memory behind it")
        view = view_capsule(torch.utils.dlpack.to_dlpack(plain))
    except (BufferError, RuntimeError, TypeError) as error:
        raise Unusable(f"is a {tensor.dtype} tensor whose memory cannot be read: {error}") from None
    if tensor.is_neg():  # then `plain` is a copy
        view.flags.writeable = False
    return view


def check_dense(tensor: Any) -> None:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else tensor.layout
        raise Unusable(f"must be a dense tensor, but is {kind}")


def _has_memory(tensor: Any) -> bool:
    """False for the placeholders of tracing, and for a tensor whose storage has been freed."""
    storage = tensor.untyped_storage()
    return bool(storage.device.type == "cpu" and storage.nbytes())


class Exporter:
    """Gives a DLPack capsule of an ordinary tensor, and None for anything else. It runs at every call."""

    def __init__(self) -> None:
        self.accepts_gradient = False
        self._types: tuple[type, ...] = ()
        self._to_dlpack: Any = None

    def export(self, value: Any) -> object | None:
        if type(value) not in self._types and not self._recognises(value):
            return None
        if value.is_neg() or (value.requires_grad and not self.accepts_gradient and loses_gradient(value)):
            return None
        try:
            capsule: object = self._to_dlpack(value)
        except (BufferError, RuntimeError, TypeError):
            return None
        return capsule

    def _recognises(self, value: object) -> bool:
        if is_tensor(value):
            torch = sys.modules["torch"]
            self._to_dlpack = torch.utils.dlpack.to_dlpack
            self._types = torch.Tensor, torch.nn.Parameter
        return type(value) in self._types


def new_tensor(shape: tuple[int, ...], dtype: DType) -> Any:
    empty, torch_dtype, cpu = _allocator(dtype)
    return empty(size=shape, dtype=torch_dtype, device=cpu)  # a third quicker than a positional tuple


@functools.cache
def _allocator(dtype: DType) -> tuple[Any, Any, Any]:
    torch = sys.modules["torch"]
    return torch.empty, dtype.as_torch(), torch.device("cpu")


def as_tensor(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.size == 0:
        return new_tensor(array.shape, DType(array.dtype))
    if array.dtype.isbuiltin == 2:  # a type of ml_dtypes, which `from_numpy` does not know
        return torch.from_numpy(array.view(f"int{array.itemsize * 8}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)
