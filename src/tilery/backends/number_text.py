"""Numbers as `T.print` spells them."""

from __future__ import annotations

import math

from tilery.dtypes import DType


def float_text(value: float, dtype: DType) -> str:
    """The fewest digits, from six, that read back as `value`."""
    if not math.isfinite(value):
        return str(value)
    texts = (f"{value:.{digits}g}" for digits in range(6, 18))
    text = next(text for text in texts if float(dtype.numpy.type(float(text))) == value)
    return text if "." in text or "e" in text else f"{text}.0"
