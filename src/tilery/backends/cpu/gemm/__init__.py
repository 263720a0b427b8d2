"""`T.gemm` on the CPU: re-tiling, operand packing, register-blocked micro-kernels and prefetching."""

from tilery.backends.cpu.gemm.lowering import lower_gemms
from tilery.backends.cpu.gemm.merging import merge_products

__all__ = ["lower_gemms", "merge_products"]
