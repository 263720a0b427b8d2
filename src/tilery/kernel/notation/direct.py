"""The usual call, as straight-line Python made for one signature, since loops would take microseconds.

The function takes the operands in a dict, and `out`. Unless all is as the kernel takes it, it gives
NotImplemented before anything has run. The compiled code itself checks dtypes, strides and overlap.
No name of the user's appears in its source.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tilery.abi.signature import Signature
from tilery.arrays.sparse import Tensor
from tilery.arrays.sparse.levels import MAX_INT32
from tilery.kernel.notation.layouts import Layout
from tilery.kernel.notation.operands import NUMBER_TYPES, number_dtype
from tilery.notation import parse
from tilery.notation.dense import LEAST_WORK_FOR_A_VARIANT, is_dense, short_extents
from tilery.notation.lowering import indices_of

DirectCall = Callable[..., Any]


def make_direct_call(signature: Signature, run: DirectCall) -> DirectCall:
    """`run` takes the arrays and extents, and may decline too."""
    return _Writer(signature, run).function()


class _Writer:
    def __init__(self, signature: Signature, run: DirectCall) -> None:
        self._signature, self._assignment = signature, parse(signature.text)
        self._extents = {index: f"n{k}" for k, index in enumerate(indices_of(self._assignment))}
        self._known: set[str] = set()
        self._lines: list[str] = []
        self._scope: dict[str, Any] = {
            "run": run,
            "Tensor": Tensor,
            "ndarray": np.ndarray,
            "empty": np.empty,
            "as_plain": self._as_plain,
        }
        # The Python numbers that would be given the very dtypes that the scalars have here.
        arrays = [np.dtype(operand.dtype) for operand in signature.operands if operand.rank]
        scalars = {np.dtype(operand.dtype) for operand in signature.operands if not operand.rank}
        self._number_types = [kind for kind in NUMBER_TYPES if scalars == {number_dtype(kind(), arrays)}]

    def function(self) -> DirectCall:
        signature, arrays = self._signature, []
        names = {operand.name: f"a{k}" for k, operand in enumerate(signature.operands)}
        for operand in signature.operands:
            self._scope[f"{names[operand.name]}_name"] = sys.intern(operand.name)
            self._lines.append(f"{names[operand.name]} = named.get({names[operand.name]}_name)")
            arrays += self._unpack(names[operand.name], Layout(operand))
        for access in dict.fromkeys(self._assignment.accesses):
            self._read_extents(names[access.name], access.indices)
        self._finish(arrays)
        exec("\n    ".join(["def call(named, out):", *self._lines]), self._scope)
        call: DirectCall = self._scope["call"]
        return call

    def _decline_if(self, condition: str) -> None:
        self._lines.append(f"if {condition}: return NotImplemented")

    def _as_plain(self, value: Any, dtype: np.dtype[Any]) -> Any:
        if type(value) is Tensor:
            return np.asarray(value) if value.format == "dense" else None
        if type(value) in self._number_types and (type(value) is not int or abs(value) <= MAX_INT32):
            return np.array(value, dtype)
        return np.asarray(value) if isinstance(value, np.generic) else None

    def _unpack(self, name: str, layout: Layout) -> list[str]:
        """The arguments for one tensor, whose shape is then in `{name}_shape`."""
        self._scope |= {
            f"{name}_layout": layout,
            f"{name}_format": layout.format,
            f"{name}_dtype": layout.dtype,
        }
        if layout.is_plain:
            self._decline_if(
                f"type({name}) is not ndarray and ({name} := as_plain({name}, {name}_dtype)) is None"
            )
            self._decline_if(f"len({name}_shape := {name}.shape) != {layout.rank}")
            arrays = [name]
        else:
            self._decline_if(f"type({name}) is not Tensor")
            self._lines.append(
                f"{name}_shape, format, {name}_pos, {name}_crd, {name}_values = {name}._levels"
            )
            self._decline_if(f"format is not {name}_format and format != {name}_format")
            arrays = [f"{name}_{kind}[{level}]" for kind, level in layout.index_arrays] + [f"{name}_values"]
            if layout.is_dense:
                self._lines.append(f"{name}_values = {name}_layout.by_level({name}_values, {name}_shape)")
        if layout.part is not None:
            self._decline_if(f"{arrays[-1]}.dtype != {name}_dtype")
            arrays[-1] = f"{name}_layout.of_array({arrays[-1]})"
        return arrays

    def _read_extents(self, name: str, indices: tuple[str, ...]) -> None:
        for axis, index in enumerate(indices):
            if index in self._known:
                self._decline_if(f"{name}_shape[{axis}] != {self._extents[index]}")
            else:
                self._lines.append(f"{self._extents[index]} = {name}_shape[{axis}]")
                self._known.add(index)
                if self._signature.result.index_dtype == "int32":
                    self._decline_if(f"{self._extents[index]} > {MAX_INT32}")

    def _decline_other_extents(self, extents: list[str]) -> None:
        self._scope |= {"short_extents": short_extents, "own_extents": self._signature.short_extents}
        differs = f"short_extents(({', '.join(extents)},)) != own_extents"
        is_large = f"{' * '.join(extents)} >= {LEAST_WORK_FOR_A_VARIANT}"
        self._decline_if(differs if self._signature.short_extents else f"{is_large} and {differs}")

    def _finish(self, arrays: list[str]) -> None:
        signature, indices = self._signature, self._assignment.result.indices
        layout = self._scope["layout"] = Layout(signature.result)
        self._scope["dtype"] = layout.dtype
        shape = f"({''.join(f'{self._extents[index]}, ' for index in indices)})"
        if not self._known.issuperset(indices):
            return self._decline_if("True")
        if is_dense(signature) and self._extents:
            self._decline_other_extents(list(self._extents.values()))
        for index, block in zip(indices, layout.format.block or (), strict=False):
            self._decline_if(f"{self._extents[index]} % {block}")

        def run(*result: str) -> str:
            return f"run({', '.join([*arrays, *result, *self._extents.values()])})"

        if not layout.is_dense and not signature.refills:
            self._decline_if(f"out is not None or (made := {run()}) is NotImplemented")
            self._lines.append(f"return layout.to_tensor({shape}, made)")
            return None
        kind = "Tensor" if signature.gives_tensor else "ndarray"
        fresh = f"layout.new_dense({shape})" if signature.gives_tensor else f"empty({shape}, dtype)"
        is_other = f"type(out) is not {kind} or out.shape != {shape}"
        if layout.is_dense:
            self._lines += [f"if out is None: out = {fresh}", f"elif {is_other}: return NotImplemented"]
        else:
            self._decline_if(is_other)
        if self._assignment.accumulates and not signature.gives_tensor:
            # The result is an operand too, and the compiled code takes no overlap.
            self._decline_if("out.dtype != dtype or not out.flags.carray")
            self._decline_if(f"{run(f'layout.of_array(total := {fresh})')} is not None")
            self._lines.append("out[...] = total")
        elif not signature.gives_tensor and layout.part is None:
            self._decline_if(f"{run('out')} is not None")
        else:
            self._lines.append("result = out")
            self._decline_if(f"{run(*self._unpack('result', layout))} is not None")
        self._lines.append("return out")
        return None
