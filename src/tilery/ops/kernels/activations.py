"""The activation functions, on float32 values."""

import functools
import math

import tilery.language as T

# A minimax fit of log2(erfc(t / sqrt(2)) / 2), from its highest power. That half is then within 1.2e-7.
_LOG2_TAIL = (1.77555812e-05, -0.00064776052, 0.00772404997, -0.0529267453, -0.459082723, -1.15111685, -1.0)
_VANISHED_TAIL = 16.0


def polynomial(coefficients, x):
    """The highest power is first."""
    return functools.reduce(lambda total, each: total * x + each, coefficients)


def _relu(x):
    return T.if_then_else(x < 0, 0.0, x)  # which keeps NaN, unlike T.max


def _gelu(x):
    """`relu(x)`, less `|x|` times the normal distribution's tail, which is half the work of `erf`."""
    size = T.abs(x)
    t = T.if_then_else(size < _VANISHED_TAIL, size, _VANISHED_TAIL)
    return _relu(x) - t * T.exp2(polynomial(_LOG2_TAIL, t))


ACTIVATIONS = {
    None: lambda x: x,
    "relu": _relu,
    "gelu": _gelu,
    # (1 + tanh(u)) / 2 is sigmoid(2 u).
    "gelu_tanh": lambda x: x * T.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "silu": lambda x: x * T.sigmoid(x),
    "sigmoid": T.sigmoid,
    "tanh": T.tanh,
}


def finisher(activation, has_bias):
    """What turns the sum for a column of a layer into its output."""

    def finished(total, bias, column):
        return ACTIVATIONS[activation](total + T.float32(bias[column]) if has_bias else total)

    return finished
