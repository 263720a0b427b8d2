"""`tilery eval`: one line of index notation on files, or its C when there are none."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilery import notation, sparse
from tilery.arrays.sparse.validation import value_dtype
from tilery.cli.assignments import parse_values, split_assignments
from tilery.cli.npy import check_writable
from tilery.cli.reporting import Report, UsageError
from tilery.errors import CompileError, FormatError, TargetError, TileryError, choices_hint
from tilery.formats import Format
from tilery.kernel import compile
from tilery.sparse.evaluation import kernel_for
from tilery.sparse.files import check_destination
from tilery.sparse.reshaping import without_axes
from tilery.targets import Target

_SHOWN_VALUES = 20


def evaluate_line(
    text: str,
    assignments: Sequence[str],
    format_words: Sequence[str],
    input_files: Sequence[str],
    output_files: Sequence[str],
    dtype: str | None,
    target: str | None,
) -> Report:
    scalars = parse_values(assignments)
    specs = split_assignments(format_words, "-f NAME=FORMAT")
    inputs = split_assignments(input_files, "-i NAME=FILE")
    outputs = split_assignments(output_files, "-o NAME=FILE")
    with _as_wrong_call():
        assignment, chosen = notation.parse(text), Target(target)
        name, ranks = assignment.result.name, assignment.operands
        all_ranks = {name: len(assignment.result.indices), **ranks}
        _check_names(specs, all_ranks, "tensor")
        _check_names([*inputs, *scalars], ranks, "operand")
        _check_names(outputs, [name], "result")
        formats = {key: Format.parse(spec, all_ranks[key]) for key, spec in specs.items()}
        dtype = dtype and str(value_dtype(dtype))
        for path in outputs.values():
            check_writable(Path(path))
            check_destination(path, all_ranks[name])
    data: dict[str, Any] = {"expression": str(assignment), "target": str(chosen)}
    if not (inputs or outputs or (scalars and scalars.keys() == ranks.keys())):
        kernel = compile(text, formats=formats, dtype=dtype, target=chosen)
        return Report(kernel.kernel_source, data | {"text": kernel.kernel_source, "remarks": kernel.remarks})

    _check_operands(ranks, inputs, scalars)
    operands = {key: _read(path, ranks[key], formats.get(key), dtype) for key, path in inputs.items()}
    operands |= scalars
    result = sparse.asarray(kernel_for(text, operands, formats, None, chosen).call_by_name(operands, None))
    lines = [f"{name}: {result.dtype} {list(result.shape)}, {result.format}, {result.nnz} stored"]
    for path in outputs.values():
        try:
            sparse.write(path, result)
        except OSError as error:
            raise TileryError(f"cannot write {path}: {error.strerror or error}") from None
        lines.append(f"wrote {name} to {path}")
    described = {
        "dtype": str(result.dtype),
        "shape": result.shape,
        "format": str(result.format),
        "nnz": result.nnz,
    }
    data |= {"results": {name: described}, "files": outputs}
    if not outputs:
        shown = _first_entries(result)
        data["entries"] = [{"index": index, "value": value} for index, value in shown]
        lines += [f"{notation.Access(name, tuple(map(str, index)))} = {value}" for index, value in shown]
        if result.nnz > len(shown):
            lines.append(f"and {result.nnz - len(shown)} more: save them with -o {name}=FILE")
    return Report("\n".join(lines), data)


@contextlib.contextmanager
def _as_wrong_call() -> Iterator[None]:
    try:
        yield
    except (CompileError, FormatError, TargetError) as error:
        raise UsageError(error.message, hint=error.hint) from None


def _check_names(given: Collection[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise UsageError(f"the expression has no {what} named {name}", hint=choices_hint(name, known))


def _check_operands(ranks: Mapping[str, int], inputs: Collection[str], scalars: Mapping[str, Any]) -> None:
    for name, rank in ranks.items():
        if name in inputs and name in scalars:
            raise UsageError(f"{name} is given twice, as a file and as a value")
        if name not in inputs and (rank or name not in scalars):
            raise UsageError(
                f"{name} needs a {'file' if rank else 'value'}",
                hint=f"add -i {name}=FILE" if rank else f"add {name}=VALUE",
            )
        if name in scalars and type(scalars[name]) not in (int, float, complex):
            raise UsageError(f"{name} must be a number, but is {scalars[name]!r}")


def _read(path: str, rank: int, format: Format | None, dtype: str | None) -> sparse.Tensor:
    with _as_wrong_call():
        try:
            tensor = sparse.read(path, dtype=dtype)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
        # Matrix Market files hold a vector as a matrix of one column or one row.
        unit_axes = tuple(axis for axis, extent in enumerate(tensor.shape) if extent == 1)
        if tensor.ndim == 2 and 0 < 2 - rank <= len(unit_axes):
            tensor = without_axes(tensor, unit_axes[: 2 - rank])
        if tensor.ndim != rank:
            raise UsageError(f"the expression needs {rank} axes, but {path} has the shape {tensor.shape}")
        return sparse.asarray(tensor, format)


def _first_entries(tensor: sparse.Tensor) -> list[tuple[list[int], str]]:
    """The values as text, since JSON has no NaN and no complex numbers."""
    places = np.transpose(tensor.coords[:, :_SHOWN_VALUES]).tolist()
    return list(zip(places, map(str, tensor.values[:_SHOWN_VALUES]), strict=True))
