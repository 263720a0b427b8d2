"""`tilery.utils.tensor`."""

from typing import Any

from tilery.dtypes import DType
from tilery.profiler import TensorSupplyType, get_tensor_supply, torch_assert_close

__all__ = ["TensorSupplyType", "get_tensor_supply", "map_torch_type", "torch_assert_close"]


def map_torch_type(dtype: object) -> Any:
    """The PyTorch dtype of a dtype or its name."""
    return DType(dtype).as_torch()
