"""Compiled kernels, and the calls that make them."""

from tilery.kernel.compiling import compile, par_compile
from tilery.kernel.kernel import Kernel
from tilery.kernel.module import IRModule
from tilery.kernel.pass_configs import PassConfigKey

JITKernel = Kernel

__all__ = ["IRModule", "JITKernel", "Kernel", "PassConfigKey", "compile", "par_compile"]
