"""The elementwise functions of index notation."""

from __future__ import annotations

from typing import NamedTuple


class Traits(NamedTuple):
    keeps_zero: bool  # f(0) == 0, so an absent entry stays absent
    keeps_integers: bool = False  # otherwise integers become float64
    takes_complex: bool = True
    gives_real: bool = False


def _rows(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


FUNCTIONS: dict[str, Traits] = {
    **_rows("abs real imag", Traits(True, keeps_integers=True, gives_real=True)),
    **_rows("conj square sign", Traits(True, keeps_integers=True)),
    **_rows("floor ceil trunc round relu", Traits(True, keeps_integers=True, takes_complex=False)),
    **_rows("sqrt sin tan sinh tanh", Traits(True)),
    **_rows("exp log cos cosh", Traits(False)),
    **_rows("asin atan log1p erf", Traits(True, takes_complex=False)),
    **_rows("acos exp2 log2 log10 rsqrt sigmoid", Traits(False, takes_complex=False)),
}

NUMPY_NAMES = {"arcsin": "asin", "arccos": "acos", "arctan": "atan", "conjugate": "conj", "absolute": "abs"}
