"""`@tilery.jit`: a function that compiles its kernels when it is called, and keeps them."""

from tilery.jit.function import JITFunction, jit

__all__ = ["JITFunction", "jit"]
