"""`Print`, with numbers spelt as the compiled targets spell them."""

from __future__ import annotations

import sys

import numpy as np

from tilery.backends.interpreter.expressions import evaluate
from tilery.backends.interpreter.state import Block
from tilery.backends.interpreter.values import Lanes, Value, collapse, is_uniform, pick
from tilery.backends.number_text import float_text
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
        "uninitialized" if taint else float_text(float(number), dtype) if dtype.is_float else str(number)
        for number, taint in zip(numbers, taints, strict=True)
    ]
