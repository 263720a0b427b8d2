"""The activation functions, on float32 values."""

import math

import tilery.language as T

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: T.if_then_else(x < 0, 0.0, x),  # which keeps NaN, unlike T.max
    "gelu": lambda x: 0.5 * x * (1 + T.erf(x * math.sqrt(0.5))),
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    "gelu_tanh": lambda x: x * T.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "silu": lambda x: x * T.sigmoid(x),
    "sigmoid": T.sigmoid,
    "tanh": T.tanh,
}
