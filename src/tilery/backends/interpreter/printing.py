"""`Print`, with numbers spelt as the compiled targets spell them."""

from __future__ import annotations

import math
import sys

import numpy as np

from tilery.backends.interpreter.expressions import evaluate
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, Value, collapse, is_uniform, pick
from tilery.dtypes import DType
from tilery.ir import Print


def print_lines(block: Block, node: Print, lanes: Lanes) -> None:
    values = [collapse(evaluate(block, value, lanes), value.dtype, lanes) for value in node.values]
    printers = Lanes(()) if all(map(is_uniform, values)) else lanes
    columns = [_texts(value, expr.dtype, printers) for value, expr in zip(values, node.values, strict=True)]
    for row in zip(*columns, strict=True) if columns else [()]:
        line = node.texts[0] + "".join(
            number + text for number, text in zip(row, node.texts[1:], strict=True)
        )
        print(f"{line}\n", end="", file=sys.stdout, flush=True)


def _texts(value: Value, dtype: DType, lanes: Lanes) -> list[str]:
    numbers = pick(value.array, lanes.mask, lanes.shape)
    taints = pick(np.zeros((), int) if value.taint is None else value.taint, lanes.mask, lanes.shape)
    return [
        "uninitialized" if taint else _float_text(float(number), dtype) if dtype.is_float else str(number)
        for number, taint in zip(numbers, taints, strict=True)
    ]


def _float_text(value: float, dtype: DType) -> str:
    """The fewest digits, from six, that read back as `value`."""
    if not math.isfinite(value):
        return str(value)
    texts = (f"{value:.{digits}g}" for digits in range(6, 18))
    text = next(text for text in texts if float(dtype.numpy.type(float(text))) == value)
    return text if "." in text or "e" in text else f"{text}.0"
