"""The kernel of one line of index notation, which is called with tensors in place of their arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilery.abi import Artifact, CompileOptions
from tilery.abi.signature import Signature
from tilery.arrays import dense
from tilery.arrays.sparse import Tensor, is_sparse
from tilery.compiler.editing import compile_with_edits
from tilery.errors import ArgumentError, KernelError, TargetError
from tilery.kernel.kernel import Kernel
from tilery.kernel.notation import operands
from tilery.kernel.notation.layouts import Layout
from tilery.kernel.notation.operands import NUMBER_TYPES, Bound, Shape
from tilery.kernel.notation.signatures import with_operands
from tilery.notation import parse
from tilery.notation.assembly import OTHER_PATTERN, TOO_MANY_ENTRIES
from tilery.notation.lowering import lower

_TARGETS = ("cpu", "interpreter")
_MAX_REMEMBERED_SHAPES = 64


def compile_signature(signature: Signature, options: CompileOptions) -> NotationKernel:
    if options.target.kind not in _TARGETS:
        raise TargetError(
            f"index notation and sparse operands cannot run on the target {options.target}",
            hint='use target="cpu" or target="interpreter"',
        )
    func, remarks = lower(signature)
    options = replace(options, signature=replace(signature, remarks=remarks))
    artifact, from_cache = compile_with_edits(func, options)
    return NotationKernel(artifact, from_cache=from_cache)


class NotationKernel(Kernel):
    """Call it with the operands, by name or in order of appearance, and optionally `out=`.

    `+=` adds to the array or tensor that is passed for the result, in place, and returns it.
    """

    def __init__(self, artifact: Artifact, *, from_cache: bool = False) -> None:
        super().__init__(artifact, from_cache=from_cache)
        assert artifact.options.signature is not None
        self.signature = signature = replace(artifact.options.signature, remarks=())
        self._assignment = parse(signature.text)
        self._names = tuple(operand.name for operand in signature.operands)
        self._layouts = tuple(map(Layout, signature.operands))
        self._result = Layout(signature.result)
        self._is_simple = not self._assignment.accumulates and "out" not in self._names
        self._extents: dict[tuple[Shape, ...], Shape] = {}
        self._others: dict[Signature, NotationKernel] = {}
        self._latest: NotationKernel | None = None  # the variant that the last call used
        self._refiller: NotationKernel | None = None
        # The Python numbers that would be given the very dtypes that the scalars have here.
        dtypes = [layout.dtype for layout in self._layouts if layout.rank]
        scalars = {layout.dtype for layout in self._layouts if not layout.rank}
        self._number_types = [
            kind for kind in NUMBER_TYPES if scalars == {operands.number_dtype(kind(), dtypes)}
        ]

    @property
    def remarks(self) -> list[str]:
        assert self.artifact.options.signature is not None
        return [*self.artifact.options.signature.remarks, *super().remarks]

    def __repr__(self) -> str:
        return f"<Kernel {self.signature.text} on {self.target}>"

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        values: Sequence[Any] = args
        if self._is_simple and not args and len(named) == len(self._names):
            try:
                values = [named[name] for name in self._names]
            except KeyError:
                values, out = operands.in_order(self._assignment, args, named, out)
        elif named or len(args) != len(self._names) or not self._is_simple:
            values, out = operands.in_order(self._assignment, args, named, out)
        result = (self._latest or self)._call_directly(values, out)
        return self._call_converting(values, out) if result is NotImplemented else result

    # The usual call, which takes a few microseconds

    def _call_directly(self, values: Sequence[Any], out: Any) -> Any:
        """NotImplemented, before anything has run, unless all is as this very kernel takes it."""
        arrays: list[Any] = []
        shapes = []
        for value, layout in zip(values, self._layouts, strict=True):
            kind = type(value)
            if kind is Tensor:
                shape, format, _, _, array = value.levels
                if (format is not layout.format and format != layout.format) or array.dtype != layout.dtype:
                    return NotImplemented
                arrays += layout.of_tensor(value)
            elif kind is np.ndarray and layout.is_plain:
                shape = value.shape
                if layout.part is not None:
                    if value.dtype != layout.dtype:
                        return NotImplemented
                    value = layout.of_array(value)
                arrays.append(value)
            elif kind in self._number_types and (kind is not int or abs(value) < 2**31):
                shape = ()
                arrays.append(layout.of_array(np.array(value, layout.dtype)))
            else:
                return NotImplemented
            shapes.append(shape)
        extents, layout = self._extents.get(tuple(shapes)), self._result
        if extents is None:
            return NotImplemented
        shape = extents[: layout.rank]
        if not self.signature.gives_tensor:
            if out is None:
                out = np.empty(shape, layout.dtype)
            elif type(out) is not np.ndarray or out.dtype != layout.dtype:
                return NotImplemented
            return (
                out if self._direct_call(*arrays, layout.of_array(out), *extents) is None else NotImplemented
            )
        try:
            if out is None and not layout.is_dense:
                made = self._direct_call(*arrays, *extents)
                return made if made is NotImplemented else layout.to_tensor(shape, made)
            if (
                self._refiller
                and type(out) is Tensor
                and (out.shape, out.format, out.dtype) == (shape, layout.format, layout.dtype)
            ):
                return (
                    out
                    if self._refiller._direct_call(*arrays, *layout.of_tensor(out), *extents) is None
                    else NotImplemented
                )
        except KernelError as error:
            if not error.message.endswith((OTHER_PATTERN, TOO_MANY_ENTRIES)):
                raise
        return NotImplemented

    # Any other

    def _call_converting(self, values: Sequence[Any], out: Any) -> Any:
        signature = self.signature
        bound = operands.bind(signature, values)
        target = None if out is None else operands.bind_out(out, signature.result.rank)
        shapes = tuple(each.shape for each in bound)
        extents = operands.extents_of(self._assignment, shapes, None if target is None else target.shape)
        kernel = self._for(self._signature_for(bound, target, extents))
        shape, layout = extents[: signature.result.rank], kernel._result
        if layout.format.block and any(
            size % block for size, block in zip(shape, layout.format.block, strict=True)
        ):
            raise ArgumentError(
                f"{signature.result.name} has the shape {shape}, which is not whole blocks of {layout.format}"
            )
        if target is not None and target.dtype != layout.dtype:
            raise ArgumentError(
                f"out must have the result's dtype {layout.dtype}, but has dtype {target.dtype}"
            )
        result = kernel._compute(bound, target, extents)
        if len(kernel._extents) > _MAX_REMEMBERED_SHAPES:
            kernel._extents.clear()
        is_implied = all(
            any(index in each.indices for each in self._assignment.accesses)
            for index in self._assignment.result.indices
        )
        # Some extents come from `out`, and a variant that `out` or the sizes chose is not for every call.
        if is_implied and (target is None or kernel.signature == self._signature_for(bound, None, extents)):
            kernel._extents[shapes] = extents
        self._latest = None if kernel is self else kernel
        if out is not None:
            return out
        arrays = [
            each
            for each in values
            if not is_sparse(each) and not isinstance(each, (*NUMBER_TYPES, list, tuple))
        ]
        return result if isinstance(result, Tensor) else dense.adopt(result, arrays[0] if arrays else None)

    def _signature_for(self, bound: Sequence[Bound], out: Bound | None, extents: Shape) -> Signature:
        signature, result = self.signature, self.signature.result
        described = tuple(
            operands.describe(*pair, signature) for pair in zip(signature.operands, bound, strict=True)
        )
        like = out
        if out is None and self._assignment.accumulates:
            like = bound[self._names.index(result.name)]
        gives_tensor = (
            signature.gives_tensor
            if like is None
            else isinstance(like, Tensor) or (out is None and signature.gives_tensor)
        )
        if like is not None:
            format = str(like.format) if isinstance(like, Tensor) else "dense"
            if result.name not in signature.stated_formats:
                result = replace(result, format=format)
            elif out is not None and format != result.format:
                raise ArgumentError(f"out must have the format {result.format}, but has the format {format}")
        if operands.needs_wide_indices(extents) and result.index_dtype != "int64":
            if result.name in signature.stated_index_dtypes:
                raise ArgumentError(f"the extent {max(extents)} does not fit int32 indices", hint="use int64")
            result = replace(result, index_dtype="int64")
        return with_operands(signature, described, result, gives_tensor)

    def _for(self, signature: Signature) -> NotationKernel:
        if signature == self.signature:
            return self
        if self.is_edited:
            raise ArgumentError(
                f"{self.signature.text} runs edited source, but these operands need another kernel",
                hint="state their formats and dtypes to tilery.compile, and edit that kernel",
            )
        if signature not in self._others:
            self._others[signature] = compile_signature(signature, self.artifact.options)
        return self._others[signature]

    def _compute(self, bound: Sequence[Bound], out: Bound | None, extents: Shape) -> Bound:
        arrays = [
            array
            for layout, each in zip(self._layouts, bound, strict=True)
            for array in (layout.of_tensor(each) if isinstance(each, Tensor) else [layout.of_array(each)])
        ]
        layout, shape = self._result, extents[: self._result.rank]
        held = out.values if isinstance(out, Tensor) else out
        is_in_place = held is not None and held.flags.c_contiguous and held.flags.aligned
        is_in_place = is_in_place and not any(np.may_share_memory(held, array) for array in arrays)
        if not layout.is_dense:
            assert not isinstance(out, np.ndarray)
            if out is not None and is_in_place and self._refill(arrays, out, extents):
                return out
            result = self._assemble(arrays, extents)
            return result if out is None else _take_over(out, result)
        if out is not None and is_in_place:
            fresh = out
        else:
            fresh = layout.new_dense(shape) if self.signature.gives_tensor else np.empty(shape, layout.dtype)
        self._run(
            *arrays,
            *(layout.of_tensor(fresh) if isinstance(fresh, Tensor) else [layout.of_array(fresh)]),
            *extents,
        )
        if held is not None and fresh is not out:
            held[...] = fresh.values if isinstance(fresh, Tensor) else fresh
        return fresh

    def _run(self, *arguments: Any) -> Any:
        return Kernel.__call__(self, *arguments)

    def _assemble(self, arrays: Sequence[Any], extents: Shape) -> Tensor:
        try:
            return self._result.to_tensor(extents[: self._result.rank], self._run(*arrays, *extents))
        except KernelError as error:
            result = self.signature.result
            if (
                not error.message.endswith(TOO_MANY_ENTRIES)
                or result.name in self.signature.stated_index_dtypes
            ):
                raise
        return self._for(replace(self.signature, result=replace(result, index_dtype="int64")))._assemble(
            arrays, extents
        )

    def _refill(self, arrays: Sequence[Any], out: Tensor, extents: Shape) -> bool:
        """Compute only the values, unless the result has another pattern than `out`."""
        if out.index_dtype != self.signature.result.index_dtype or self.is_edited:
            return False
        self._refiller = self._for(replace(self.signature, refills=True))
        try:
            self._refiller._run(*arrays, *self._result.of_tensor(out), *extents)
        except KernelError as error:
            if OTHER_PATTERN not in error.message:
                raise
            return False
        return True


def _take_over(out: Tensor, result: Tensor) -> Tensor:
    """`out` keeps its arrays if the pattern is the same, so that views of its values see the new ones."""
    pairs = zip(out.pos + out.crd, result.pos + result.crd, strict=True)
    if all(old is None or np.array_equal(old, new) for old, new in pairs):  # type: ignore[arg-type]
        out.values = result.values
    else:
        out._become(result)
    return out
