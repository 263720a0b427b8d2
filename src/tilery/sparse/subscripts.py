"""`einsum`: NumPy's subscripts, translated to index notation."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilery import notation
from tilery.arrays.sparse import as_storage, is_sparse
from tilery.arrays.sparse.levels import Shape
from tilery.arrays.sparse.operands import dense_array
from tilery.errors import ArgumentError
from tilery.formats import FormatLike
from tilery.sparse.evaluation import RESULT, kernel_for, operand_name
from tilery.sparse.reshaping import without_axes
from tilery.targets import TargetLike

_EXAMPLE = 'write them as in NumPy, such as "ij,jk->ik"'
_ELLIPSIS = "..."
_MISPLACED = re.compile(r"[^A-Za-z,. >-]|-(?!>)|(?<!-)>")

Term = tuple[str, ...]


class _Translation(NamedTuple):
    text: str
    names: list[str]
    stretched: dict[str, tuple[int, ...]]  # the axes of extent 1 that broadcast, by operand


def einsum(
    subscripts: str,
    /,
    *operands: Any,
    format: FormatLike | None = None,
    formats: Mapping[str, FormatLike] | None = None,
    out: Any = None,
    target: TargetLike = "auto",
    optimize: object = None,
) -> Any:
    """As `numpy.einsum`, on sparse and dense operands. The result is dense unless it is given a `format`.

    In `formats` and in messages the operands are A, B, C and so on, and the result is "out". The order of
    the loops is always chosen by cost, so `optimize` has no effect.
    """
    if not isinstance(subscripts, str):
        raise ArgumentError(
            f"the subscripts must be a string, not {type(subscripts).__name__}", hint=_EXAMPLE
        )
    shapes = tuple([getattr(operand, "shape", None) or _shape_of(operand) for operand in operands])
    text, names, stretched = _translate(subscripts, shapes)
    named = dict(zip(names, operands, strict=True))
    for name, axes in stretched.items():
        named[name] = _without_axes(named[name], axes)
    if format is not None:
        formats = {**(formats or {}), RESULT: format}
    return kernel_for(text, named, formats, out, target).call_by_name(named, out)


def _shape_of(operand: Any) -> Shape:
    return () if hasattr(operand, "shape") else dense_array(operand).shape


@functools.lru_cache(maxsize=1024)
def _translate(subscripts: str, shapes: tuple[Shape, ...]) -> _Translation:
    terms, result = _parse(subscripts, [len(shape) for shape in shapes])
    pairs = [list(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    names = [operand_name(position) for position in range(len(terms))]
    factors, stretched = [], {}
    for name, own in zip(names, pairs, strict=True):
        long = {index for other in pairs for index, extent in other if extent != 1}
        long -= {index for index, extent in own if extent != 1}  # A diagonal does not broadcast.
        if axes := tuple(axis for axis, (index, _) in enumerate(own) if index in long):
            stretched[name] = axes
        factors.append(notation.Access(name, tuple(index for index, _ in own if index not in long)))
    text = f"{notation.Access(RESULT, result)} = {' * '.join(map(str, factors))}"
    return _Translation(text, names, stretched)


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[Term], Term]:
    def refuse(message: str) -> ArgumentError:
        return ArgumentError(f"in the subscripts {subscripts[:100]!r}, {message}", hint=_EXAMPLE)

    if wrong := _MISPLACED.search(subscripts):
        raise refuse(f"column {wrong.start() + 1} has {wrong[0]!r}, which is not a letter")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    written = inputs.split(",")
    for term in (*written, output):
        if not re.fullmatch("[A-Za-z]*", term.replace(_ELLIPSIS, "", 1)):
            raise refuse(f"{term!r} must be letters, with at most one '...'")
    if len(written) != len(ranks):
        raise refuse(f"there are {len(written)} terms, but {len(ranks)} operands were given")

    spares = [rank - len(term.replace(_ELLIPSIS, "")) for term, rank in zip(written, ranks, strict=True)]
    for position, (term, spare) in enumerate(zip(written, spares, strict=True)):
        if spare < 0 or (spare and _ELLIPSIS not in term):
            raise refuse(f"{term!r} does not suit operand {position}, which has {ranks[position]} axes")
    terms = [_expanded(term, spare) for term, spare in zip(written, spares, strict=True)]

    if not arrow:
        output = _ELLIPSIS + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    for letter in output.replace(_ELLIPSIS, ""):
        if letter not in inputs or output.count(letter) > 1:
            raise refuse(
                f"the result {'repeats' if letter in inputs else 'has the unknown index'} {letter!r}"
            )
    if max(spares) and _ELLIPSIS not in output:
        raise refuse("the operands have axes under '...', so the result needs '...' too")
    return terms, _expanded(output, max(spares))


def _expanded(term: str, count: int) -> Term:
    """The axes under an ellipsis are numbered from the right, as they broadcast."""
    before, _, after = term.partition(_ELLIPSIS)
    return (*before, *(f"axis{k}" for k in range(count, 0, -1)), *after)


def _without_axes(operand: Any, axes: tuple[int, ...]) -> Any:
    if is_sparse(operand):
        return without_axes(as_storage(operand), axes)
    return (operand if hasattr(operand, "squeeze") else dense_array(operand)).squeeze(axes)
