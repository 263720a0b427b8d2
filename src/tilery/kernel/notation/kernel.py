"""The kernel of one line of index notation, which is called with tensors in place of their arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tilery.abi import Artifact, CompileOptions
from tilery.abi.signature import Signature
from tilery.arrays import dense, places
from tilery.arrays.sparse import Tensor
from tilery.compiler.editing import compile_with_edits
from tilery.errors import ArgumentError, KernelError, TargetError, TileryError
from tilery.kernel.kernel import Kernel
from tilery.kernel.notation import operands
from tilery.kernel.notation.devices import DeviceCalls
from tilery.kernel.notation.direct import DirectCall, make_direct_call
from tilery.kernel.notation.layouts import Layout
from tilery.kernel.notation.operands import Bound, Shape
from tilery.kernel.notation.signatures import with_operands
from tilery.notation import parse
from tilery.notation.assembly import OTHER_PATTERN, TOO_MANY_ENTRIES
from tilery.notation.dense import HALVES, is_dense, loop_nest, short_extents
from tilery.notation.lowering import lower
from tilery.targets import Target

_SPARSE_TARGETS = ("cpu", "interpreter")
_MAX_LATEST = 4  # so that operands which take turns, such as A and its transpose, stay on the direct path


def compile_signature(signature: Signature, options: CompileOptions) -> NotationKernel:
    if is_guess := options.target.is_guess:  # Operands on a device get a variant of their own.
        options = replace(options, target=Target("cpu"))
    if options.target.kind not in _SPARSE_TARGETS and not is_dense(signature):
        raise TargetError(
            f"sparse operands and results cannot run on the target {options.target}",
            hint='use target="cpu" or target="interpreter", or make them dense',
        )
    halves = [each for each in signature.operands if each.dtype in HALVES]
    if halves and (signature.gives_tensor or not is_dense(signature)):
        raise ArgumentError(
            f"{halves[0].name}: values of type {halves[0].dtype} are supported only where every tensor "
            "is a dense array",
            hint="convert them to float32",
        )
    if halves or _is_scheduled(signature, options.target):
        func, remarks = loop_nest(signature), tuple[str, ...]()
    else:
        func, remarks = lower(signature)
    options = replace(options, signature=replace(signature, remarks=remarks))
    artifact, from_cache = compile_with_edits(func, options)
    kernel = NotationKernel(artifact, from_cache=from_cache)
    kernel._follows_arrays = is_guess
    return kernel


def _is_scheduled(signature: Signature, target: Target) -> bool:
    # No rule tiles a complex product, which the planner's loops do well enough on a CPU.
    is_complex = any(each.dtype.startswith("complex") for each in signature.operands)
    return is_dense(signature) and (target.is_gpu or (target.kind == "cpu" and not is_complex))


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
        is_simple = not self._assignment.accumulates and "out" not in self._names
        self._keyword_count = len(self._names) if is_simple else -1
        self._others: dict[Signature, NotationKernel] = {}
        self._follows_arrays, self._device_calls = False, DeviceCalls()
        self._own_call = make_direct_call(signature, self._direct_call)
        # Those of the variants that the last calls took, without `out` and with it.
        self._latest: list[tuple[DirectCall, ...]] = [(self._own_call,)] * 2

    @property
    def remarks(self) -> list[str]:
        assert self.artifact.options.signature is not None
        return [*self.artifact.options.signature.remarks, *super().remarks]

    def __repr__(self) -> str:
        return f"<Kernel {self.signature.text} on {self.target}>"

    # It would hand the compiled code index arrays that nothing has validated.
    def get_profiler(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TileryError(
            "the profiler cannot generate operands for a kernel of index notation",
            hint="time a call with tilery.profiler.do_bench(lambda: kernel(...))",
        )

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if args and not named and len(args) == self._keyword_count:
            named = dict(zip(self._names, args, strict=True))
        elif args or len(named) != self._keyword_count:
            named, out = self._by_name(args, named, out)
        result = self._call_directly(named, out)
        return self._call_converting(named, out) if result is NotImplemented else result

    def call_by_name(self, named: Mapping[str, Any], out: Any) -> Any:
        if len(named) != self._keyword_count:
            named, out = self._by_name((), named, out)
        result = self._call_directly(named, out)
        return self._call_converting(named, out) if result is NotImplemented else result

    def _by_name(self, args: Sequence[Any], named: Mapping[str, Any], out: Any) -> tuple[dict[str, Any], Any]:
        values, out = operands.in_order(self._assignment, args, named, out)
        return dict(zip(self._names, values, strict=True)), out

    def _call_directly(self, named: Mapping[str, Any], out: Any) -> Any:
        try:
            for call in self._latest[out is not None]:
                if (result := call(named, out)) is not NotImplemented:
                    return result
        except KernelError as error:
            return _declined(error)
        return NotImplemented

    def _call_converting(self, named: Mapping[str, Any], out: Any) -> Any:
        if any(name not in named for name in self._names):
            named, out = self._by_name((), named, out)
        values = [named[name] for name in self._names]
        bound = operands.bind(self.signature, values)
        target = None if out is None else operands.bind_out(out, self.signature.result.rank)
        if kind := next(filter(None, map(places.kind_of, [*values, out])), None):
            return self._call_on_device(kind, values, bound, out, target)
        result = self._call_directly(dict(zip(self._names, bound, strict=True)), target)
        if result is NotImplemented:
            result = self._call_variant(bound, target)
        if out is not None or isinstance(result, Tensor):
            return result if out is None else out
        arrays = (each for each in values if hasattr(each, "__dlpack__"))
        return dense.adopt(result, next(arrays, None))

    def _call_on_device(
        self, kind: str, values: Sequence[Any], bound: Sequence[Bound], out: Any, like: Bound | None
    ) -> Any:
        if self._is_fixed or (kind != self.target.kind and not self._follows_arrays):
            built = "edited or exported" if self._is_fixed else f"compiled for {self.target}"
            raise ArgumentError(
                f"{self.signature.text} was {built}, so it cannot take arrays on a {kind} device",
                hint=f'pass host arrays, or compile it with target="{kind}"',
            )
        shapes = [each.shape for each in bound]
        extents = operands.extents_of(self._assignment, shapes, None if like is None else like.shape)
        options = self.artifact.options
        options = options if kind == self.target.kind else replace(options, target=Target(kind))
        arrays = [value if places.kind_of(value) else held for value, held in zip(values, bound, strict=True)]
        return self._device_calls.run(
            self._signature_for(bound, like, extents), options, arrays, out, extents
        )

    def _call_variant(self, bound: Sequence[Bound], out: Bound | None) -> Bound:
        shapes = [each.shape for each in bound]
        extents = operands.extents_of(self._assignment, shapes, None if out is None else out.shape)
        kernel = self._for(self._signature_for(bound, out, extents))
        layout = kernel._result
        shape = extents[: layout.rank]
        if any(size % block for size, block in zip(shape, layout.format.block or (), strict=False)):
            name = self.signature.result.name
            raise ArgumentError(f"{name} has the shape {shape}, which is not whole blocks of {layout.format}")
        if out is not None and out.dtype != layout.dtype:
            raise ArgumentError(f"out must have the result's dtype {layout.dtype}, but has dtype {out.dtype}")
        result = kernel._compute(bound, out, extents)
        if out is not None:
            kernel = kernel._others.get(replace(kernel.signature, refills=True), kernel)
        if not operands.needs_wide_indices(extents):
            calls = dict.fromkeys([kernel._own_call, *self._latest[out is not None]])
            self._latest[out is not None] = tuple(calls)[:_MAX_LATEST]
        return result

    def _signature_for(self, bound: Sequence[Bound], out: Bound | None, extents: Shape) -> Signature:
        signature, result = self.signature, self.signature.result
        described = tuple(
            operands.describe(*pair, signature) for pair in zip(signature.operands, bound, strict=True)
        )
        if result.name not in signature.stated_index_dtypes:
            result = replace(result, index_dtype="int32")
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
        signature = with_operands(signature, described, result, gives_tensor)
        if self._is_fixed or not _is_scheduled(signature, self.target):
            return signature
        return replace(signature, short_extents=short_extents(extents))

    def _for(self, signature: Signature) -> NotationKernel:
        if signature == self.signature:
            return self
        if self._is_fixed:
            built = "edited source" if self.is_edited else "an export"
            takes = ", ".join(
                f"{each.name} as {each.format} {each.dtype}" for each in self.signature.operands
            )
            raise ArgumentError(
                f"{self.signature.text} runs {built}, which takes only {takes}",
                hint="state the formats, dtypes and index dtypes of these operands to tilery.compile",
            )
        if signature not in self._others:
            self._others[signature] = compile_signature(signature, self.artifact.options)
        return self._others[signature]

    def _compute(self, bound: Sequence[Bound], out: Bound | None, extents: Shape) -> Bound:
        arrays = [array for pair in zip(self._layouts, bound, strict=True) for array in Layout.arrays(*pair)]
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
        self._run(*arrays, *layout.arrays(fresh), *extents)
        if held is not None and fresh is not out:
            held[...] = fresh.values if isinstance(fresh, Tensor) else fresh
        return fresh

    def _run(self, *arguments: Any) -> Any:
        return Kernel.__call__(self, *arguments)

    def _assemble(self, arrays: Sequence[Any], extents: Shape) -> Tensor:
        result = self.signature.result
        try:
            return self._result.to_tensor(extents[: result.rank], self._run(*arrays, *extents))
        except KernelError as error:
            if TOO_MANY_ENTRIES not in error.message or result.name in self.signature.stated_index_dtypes:
                raise
        wider = replace(self.signature, result=replace(result, index_dtype="int64"))
        return self._for(wider)._assemble(arrays, extents)

    def _refill(self, arrays: Sequence[Any], out: Tensor, extents: Shape) -> bool:
        """Compute only the values, unless the result has another pattern than `out`."""
        if out.index_dtype != self.signature.result.index_dtype or self._is_fixed:
            return False
        refiller = self._for(replace(self.signature, refills=True))
        try:
            return refiller._run(*arrays, *self._result.arrays(out), *extents) is None
        except KernelError as error:
            return _declined(error) is None


def _take_over(out: Tensor, result: Tensor) -> Tensor:
    """`out` keeps its arrays if the pattern is the same, so that views of its values see the new ones."""
    pairs = zip(out.pos + out.crd, result.pos + result.crd, strict=True)
    if all(old is None or np.array_equal(old, new) for old, new in pairs):  # type: ignore[arg-type]
        out.values = result.values
    else:
        out._become(result)
    return out


def _declined(error: KernelError) -> Any:
    """NotImplemented, if `error` only says that another variant must run."""
    if OTHER_PATTERN not in error.message and TOO_MANY_ENTRIES not in error.message:
        raise error
    return NotImplemented
