"""Make a variant of a function for calls that pass one array for several parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tilery.ir import Buffer, DeclBuffer, PrimFunc
from tilery.ir.traversal import substitute
from tilery.passes.apply_annotations import annotated_tensors


def merge_aliases(func: PrimFunc, groups: Iterable[Sequence[int]]) -> PrimFunc:
    """Use the first parameter of each group in place of the others, which stay in the signature unused.

    Before:  def f(X, Y): Y[0] = 5; Y[1] = X[0]       with the group (1, 0)
    After:   def f(X, Y): Y[0] = 5; Y[1] = Y[0]
    """
    replacements: dict[Any, Any] = {}
    views: list[DeclBuffer] = []
    for first, *others in groups:
        kept, annotated = func.params[first], annotated_tensors(func)
        for merged in (func.params[position] for position in others):
            assert isinstance(kept, Buffer) and isinstance(merged, Buffer)
            # One array of bytes can be passed as two dtypes, if one of them is packed. And a layout or a
            # safe value belongs to its own parameter.
            is_alike = merged.dtype == kept.dtype and annotated.isdisjoint((kept, merged))
            same = kept if is_alike else replace(merged, data=kept.data)
            views += [DeclBuffer(same)] * (same is not kept)
            replacements |= {merged: same, merged.data: kept.data}
    return replace(func, body=(*views, *substitute(func.body, replacements)))
