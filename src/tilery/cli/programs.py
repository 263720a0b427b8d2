"""From FILE[:KERNEL] and NAME=VALUE to one traced program, whatever style it is written in."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilery.abi import Param
from tilery.autotuner import TunedFunction
from tilery.cli.arguments import (
    DEFAULT_SIZE,
    InputFile,
    check_size,
    choose_scalars,
    choose_sizes,
    run_time_names,
)
from tilery.cli.assignments import as_words, parse_values, split_assignments
from tilery.cli.npy import read_array
from tilery.cli.reporting import UsageError
from tilery.cli.user_files import load_kernel, running_user_code
from tilery.compiler.editing import Edit, with_edit
from tilery.errors import TargetError, choices_hint
from tilery.ir import PrimFunc
from tilery.jit import JITFunction
from tilery.kernel import IRModule, Kernel, compile
from tilery.language.eager import Source, find_sources
from tilery.language.program import TracedFunction
from tilery.profiler.supply import packed_strides
from tilery.targets import Target, TargetLike


@dataclass(frozen=True, slots=True)
class Program:
    name: str
    func: PrimFunc
    target: Target
    options: Mapping[str, Any]  # for `compile`
    values: Mapping[str, Any]  # of the dynamic sizes and the scalar parameters
    assumed: Mapping[str, Any]  # the sizes and scalars that nobody gave
    files: Mapping[str, InputFile]
    arguments: Mapping[str, Any]  # the compile-time ones, and the constants
    edit: Edit | None = None  # of a kernel that the user's file has edited already

    def heading(self, kernel: Kernel) -> str:
        return f"{self.name} on {kernel.target}" + f", assuming {as_words(self.assumed)}" * bool(self.assumed)

    def compile(self, target: TargetLike) -> Kernel:
        kernel = compile(self.func, target=target, **self.options)
        if self.edit is None or kernel.target.kind == "interpreter":
            return kernel
        return Kernel(with_edit(kernel.artifact, self.edit))


class _Traced(NamedTuple):
    func: PrimFunc
    target: TargetLike = None
    options: Mapping[str, Any] = {}
    arguments: Mapping[str, Any] = {}
    assumed: Mapping[str, int] = {}
    edit: Edit | None = None


class Loaded(NamedTuple):
    """A kernel of the user's file, with what the command line says about it besides values."""

    path: Path
    name: str
    kernel: Any
    files: Mapping[str, InputFile]
    target: str | None


def prepare(
    reference: str, assignments: Sequence[str], input_files: Sequence[str], target: str | None
) -> Program:
    from tilery.cli.tuned_programs import as_recorded  # It builds on this module.

    given = parse_values(assignments)
    loaded = load(reference, input_files, target)
    return as_recorded(loaded, given) or program_of(loaded, given)


def load(reference: str, input_files: Sequence[str], target: str | None) -> Loaded:
    paths = split_assignments(input_files, "-i NAME=FILE")
    files = {name: InputFile(Path(path), read_array(Path(path))) for name, path in paths.items()}
    try:
        default_target = Target(target)
    except TargetError as error:
        raise UsageError(error.message, hint=error.hint) from None
    with default_target:
        return Loaded(*load_kernel(reference), files, target)


def program_of(loaded: Loaded, given: Mapping[str, Any]) -> Program:
    path, name, kernel, files, target = loaded
    with Target(target), running_user_code(path):
        traced = _trace(name, kernel, given, files)
        chosen_target = Target(target or traced.target)

    params = [Param.of(param) for param in traced.func.params]
    _check_names(name, params, traced.arguments, given, files)
    sizes, made_up_sizes = choose_sizes(params, given, files)
    scalars, made_up_scalars = choose_scalars(params, {**given, **sizes})
    values = sizes | scalars
    assumed = {**traced.assumed, **{key: values[key] for key in made_up_sizes + made_up_scalars}}
    return Program(
        name,
        traced.func,
        chosen_target,
        traced.options,
        values,
        assumed,
        files,
        traced.arguments,
        traced.edit,
    )


def _trace(name: str, kernel: Any, given: Mapping[str, Any], files: Mapping[str, InputFile]) -> _Traced:
    if isinstance(kernel, TunedFunction):
        kernel = kernel.jit_function
    if isinstance(kernel, JITFunction):
        return _trace_jit(name, kernel, given, files)
    if traced := _as_traced(kernel):
        return traced
    arguments = _compile_time_arguments(name, inspect.signature(kernel), (), given)
    result = kernel(**arguments)
    if traced := _as_traced(result):
        return traced._replace(arguments=arguments)
    raise UsageError(f"{name} is not a kernel: it returned a {type(result).__name__}, and not a prim_func")


def _as_traced(value: object) -> _Traced | None:
    if isinstance(value, Kernel):
        out_idx = None if value.prim_func.outputs else value.out_idx
        options: dict[str, Any] = {
            "out_idx": out_idx,
            "pass_configs": value.pass_configs,
            "compile_flags": value.compile_flags,
        }
        options["settings"] = value.artifact.options.settings
        edit = Edit(value.kernel_source, value.artifact.edited_file) if value.is_edited else None
        return _Traced(value.prim_func, value.target, options, edit=edit)
    if isinstance(value, IRModule):
        return _Traced(value.entry())
    return _Traced(value) if isinstance(value, PrimFunc) else None


def _trace_jit(
    name: str, function: JITFunction, given: Mapping[str, Any], files: Mapping[str, InputFile]
) -> _Traced:
    arguments = _compile_time_arguments(name, function.signature, function.run_time_parameters, given)
    sources = (
        find_sources(TracedFunction(function.func, "tilery.jit"), arguments) if function.is_eager else {}
    )
    constants, assumed = {}, {}
    for constant, source in sources.items():
        file = files.get(source.parameter)
        if constant in given:
            constants[constant] = check_size(constant, given[constant])
        elif file and file.array.ndim == source.rank and not source.is_stride:
            constants[constant] = int(file.array.shape[source.axis] * source.scale)
        else:
            constants[constant] = assumed[constant] = DEFAULT_SIZE
    func = function.get_tir(**arguments, **constants)
    if free := {constant: sources[constant] for constant in assumed if sources[constant].is_stride}:
        # Only now are the shapes known that these strides should pack.
        assumed |= _packing(func, free)
        func = function.get_tir(**arguments, **constants | assumed)
    return _Traced(func, function.target, function.options, arguments | constants | assumed, assumed)


def _packing(func: PrimFunc, free: Mapping[str, Source]) -> dict[str, int]:
    params = {param.name: Param.of(param) for param in func.params}
    values = {}
    for constant, source in free.items():
        param = params[source.parameter]
        open_axes = {other.axis for other in free.values() if other.parameter == param.name}
        strides = enumerate(param.strides or ())
        fixed = {
            axis: stride for axis, stride in strides if isinstance(stride, int) and axis not in open_axes
        }
        shape = [size if isinstance(size, int) else DEFAULT_SIZE for size in param.shape]
        values[constant] = packed_strides(shape, fixed)[source.axis]
    return values


def _compile_time_arguments(
    name: str, signature: inspect.Signature, run_time: Collection[str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """By keyword, defaults included."""
    arguments: dict[str, Any] = {}
    missing = []
    for key, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= {other: given[other] for other in given if other not in signature.parameters}
        elif key in run_time or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        elif key in given:
            arguments[key] = _checked(parameter, given[key])
        elif parameter.default is parameter.empty:
            missing.append(key)
        else:
            arguments[key] = parameter.default
    if missing:
        raise UsageError(
            f"{name} needs a value for {', '.join(missing)}",
            hint=f"add {' '.join(f'{key}=...' for key in missing)} to the command",
        )
    return arguments


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    """Text where a number belongs is a slip, and `causal=no` would quietly count as true."""
    kinds = (type(parameter.default), parameter.annotation)
    if isinstance(value, str) and any(kind in (bool, "bool") for kind in kinds):
        raise UsageError(f"{parameter.name} must be true or false, but is {value!r}")
    if isinstance(value, str) and any(kind in (int, float, "int", "float") for kind in kinds):
        raise UsageError(f"{parameter.name} must be a number, but is {value!r}")
    return value


def _check_names(
    name: str,
    params: Sequence[Param],
    compile_time: Collection[str],
    given: Collection[str],
    files: Collection[str],
) -> None:
    tensors = [param.name for param in params if not param.is_scalar]
    known = [*compile_time, *run_time_names(params)]
    for key in given:
        if key in tensors and key not in known:
            raise UsageError(f"{key} is a tensor", hint=f"read it from a .npy file with -i {key}=FILE")
        if key not in known:
            raise UsageError(
                f"{name} has no argument, size or scalar named {key}", hint=choices_hint(key, known)
            )
    for key in files:
        if key not in tensors:
            raise UsageError(f"{name} has no tensor named {key}", hint=choices_hint(key, tensors))
