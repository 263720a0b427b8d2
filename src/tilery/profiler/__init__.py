"""Timing any callable, and checking a kernel against a reference on generated inputs."""

from tilery.profiler.bench import do_bench
from tilery.profiler.compare import torch_assert_close
from tilery.profiler.kernel_profiler import Profiler
from tilery.profiler.supply import TensorSupplyType, get_tensor_supply

__all__ = ["Profiler", "TensorSupplyType", "do_bench", "get_tensor_supply", "torch_assert_close"]
