"""`T.gemm` on the CPU: operand packing, register-blocked micro-kernels and prefetching."""

from tilery.backends.cpu.gemm.lowering import lower_gemms

__all__ = ["lower_gemms"]
