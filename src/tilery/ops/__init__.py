"""Ready-made kernels for neural networks, written in Tilery's own language.

Each takes NumPy arrays, PyTorch tensors or `DeviceArray`s, and returns a new array like its first.
"""

from tilery.ops.packed import PackedWeight, pack
from tilery.ops.products import linear, matmul, quantized_linear
from tilery.ops.quantization import QuantizedWeight, quantize
from tilery.ops.rows import gated, layer_norm, rms_norm, softmax
from tilery.ops.sequences import attention, rope, rope_tables

__all__ = [
    "PackedWeight",
    "QuantizedWeight",
    "attention",
    "gated",
    "layer_norm",
    "linear",
    "matmul",
    "pack",
    "quantize",
    "quantized_linear",
    "rms_norm",
    "rope",
    "rope_tables",
    "softmax",
]
