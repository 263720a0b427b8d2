"""`tilery run`: call a kernel once, and then check it, time it and save its results as asked."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from tilery.cli.arguments import make_inputs
from tilery.cli.assignments import split_assignments
from tilery.cli.check import Comparison, compare, tolerance_for
from tilery.cli.npy import check_writable, write_array
from tilery.cli.programs import Program, prepare
from tilery.cli.reporting import Report, UsageError
from tilery.compiler.editing import read_edit, with_edit
from tilery.dtypes import DType
from tilery.errors import FormatError, choices_hint
from tilery.ir import Buffer
from tilery.ir.effects import memory_written
from tilery.ir.evaluate import Array
from tilery.kernel import Kernel
from tilery.kernel.arguments import ArgumentChecker
from tilery.profiler import do_bench
from tilery.profiler.supply import copy_of
from tilery.profiler.work import bytes_moved, gemm_flops
from tilery.settings import num_threads

_WARMUP_MS = 100
_TIMED_MS = 500


def run(
    reference: str,
    assignments: Sequence[str],
    input_files: Sequence[str],
    output_files: Sequence[str],
    target: str | None,
    check: bool,
    bench: bool,
    seed: int,
    source: str | None,
    sanitize: bool,
) -> Report:
    outputs = {name: Path(path) for name, path in split_assignments(output_files, "-o NAME=FILE").items()}
    program = prepare(reference, assignments, input_files, target)
    kernel = compile_edited(program, source, sanitize)
    _check_files(program, kernel, outputs)
    positions = [position for position in range(len(kernel.params)) if position not in kernel.out_idx]
    inputs = make_inputs(program.func, positions, program.values, program.files, seed)
    results = _call(kernel, inputs, sanitize=sanitize)

    lines = [f"ran {program.heading(kernel)}"]
    lines += [f"{name}: {array.dtype} {list(array.shape)}" for name, array in results.items()]
    lines += [f"remark: {remark}" for remark in kernel.remarks]
    data: dict[str, Any] = {
        "kernel": program.name,
        "target": str(kernel.target),
        "assumed": program.assumed,
        "results": {
            name: {"dtype": str(array.dtype), "shape": array.shape} for name, array in results.items()
        },
        "remarks": kernel.remarks,
    }
    if kernel.is_edited:
        data["source"] = kernel.artifact.edited_file
        lines.insert(1, f"source: {data['source']}")
    if sanitize:
        data["sanitize"] = {"passed": True}
        lines.append("sanitize passed: every access is in range")
    passed = True
    if check:
        comparisons = _check(program, inputs, results)
        passed = not any(comparison.mismatches for comparison in comparisons)
        lines += [f"check {comparison}" for comparison in comparisons] or ["check passed: nothing is written"]
        data["check"] = {"passed": passed, "results": [asdict(comparison) for comparison in comparisons]}
    if bench:
        data["bench"] = _bench(program, kernel, inputs, results)
        lines.append(_describe_speed(**data["bench"]))
    if passed:
        for name, path in outputs.items():
            write_array(path, results[name])
            lines.append(f"wrote {name} to {path}")
        data["files"] = {name: str(path) for name, path in outputs.items()}
    return Report("\n".join(lines), data, passed)


def compile_edited(program: Program, source: str | None, sanitize: bool = False) -> Kernel:
    if (source is not None or sanitize) and program.target.kind == "interpreter":
        raise UsageError(
            f"{'--sanitize' if source is None else '--source'} is for compiled kernels, "
            "and the interpreter has no C source",
            hint="use --target cpu, and --check to compare with the interpreter",
        )
    if sanitize and program.target.is_gpu:
        raise UsageError("--sanitize is for CPU kernels", hint="to check a GPU kernel, use tilery check")
    try:
        edit = None if source is None else read_edit(source)
    except FormatError as error:
        raise UsageError(error.message, hint=error.hint) from None
    kernel = program.compile(program.target)
    return kernel if edit is None else Kernel(with_edit(kernel.artifact, edit))


def _result_names(kernel: Kernel) -> list[str]:
    """The tensors that the kernel returns, and then the arguments that it writes."""
    params, written = kernel.prim_func.params, memory_written(kernel.prim_func.body)
    changed = [param.name for param in params if isinstance(param, Buffer) and param.data in written]
    return list(dict.fromkeys([params[position].name for position in kernel.out_idx] + changed))


def _check_files(program: Program, kernel: Kernel, outputs: Mapping[str, Path]) -> None:
    for position in kernel.out_idx:
        if (name := kernel.params[position].name) in program.files:
            raise UsageError(f"{name} is an output of {program.name}", hint=f"to save it, use -o {name}=FILE")
    names = _result_names(kernel)
    for name, path in outputs.items():
        if name not in names:
            raise UsageError(f"{program.name} writes no tensor named {name}", hint=choices_hint(name, names))
        check_writable(path)
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise UsageError("two results would be written to one file", hint="give each -o a file of its own")


def _call(kernel: Kernel, inputs: Mapping[str, Any], *, sanitize: bool = False) -> dict[str, Array]:
    """The results by name. `inputs` stay as they are."""
    arguments = _fresh(kernel, inputs)
    if sanitize:
        from tilery.backends.cpu.sanitizer import run_sanitized

        checked = ArgumentChecker(kernel.artifact.plan, kernel.target).check(tuple(arguments.values()))
        outputs = run_sanitized(kernel.artifact, checked.inputs)
    else:
        returned = kernel(*arguments.values())
        outputs = [returned] if len(kernel.out_idx) == 1 else returned or []
    arguments.update(zip((kernel.params[position].name for position in kernel.out_idx), outputs, strict=True))
    return {name: arguments[name] for name in _result_names(kernel)}


def _fresh(kernel: Kernel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    written = _result_names(kernel)
    return {name: copy_of(value) if name in written else value for name, value in inputs.items()}


def _check(program: Program, inputs: Mapping[str, Any], results: Mapping[str, Array]) -> list[Comparison]:
    with contextlib.redirect_stdout(io.StringIO()):  # The first run has printed the kernel's lines.
        expected = _call(program.compile("interpreter"), inputs)
    return [
        compare(name, result, expected[name], tolerance_for(program.func, DType(result.dtype)))
        for name, result in results.items()
    ]


def _bench(
    program: Program, kernel: Kernel, inputs: Mapping[str, Any], results: Mapping[str, Array]
) -> dict[str, Any]:
    arguments = list(_fresh(kernel, inputs).values())
    time_ms = do_bench(lambda: kernel(*arguments), _WARMUP_MS, _TIMED_MS, return_mode="median")
    everything = {**program.values, **results, **inputs}
    flops, size_bytes = gemm_flops(program.func, everything), bytes_moved(program.func, everything)
    return {
        "time_ms": time_ms,
        "threads": num_threads() if kernel.target.kind == "cpu" else 1,
        "flops": flops,
        "bytes": size_bytes,
        "gflops": flops / time_ms / 1e6 if flops else None,
        "gb_per_s": size_bytes / time_ms / 1e6,
    }


def _describe_speed(time_ms: float, threads: int, gflops: float | None, gb_per_s: float, **_: Any) -> str:
    rate = f"{_digits(gflops)} GFLOP/s" if gflops else f"{_digits(gb_per_s)} GB/s"
    return f"bench: {_digits(time_ms)} ms, {rate} on {threads} thread{'s' * (threads != 1)}"


def _digits(value: float) -> str:
    return np.format_float_positional(value, precision=4, fractional=False, trim="-")
