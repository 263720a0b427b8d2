"""`tilery.engine`."""

from .callback import (
    register_c_postproc,
    register_cuda_postproc,
    register_hip_postproc,
    register_metal_postproc,
)

__all__ = [
    "register_c_postproc",
    "register_cuda_postproc",
    "register_hip_postproc",
    "register_metal_postproc",
]
