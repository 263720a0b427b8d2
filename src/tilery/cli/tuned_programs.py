"""From a kernel of the user's file and NAME=VALUE to the problem that a call in Python would pose."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from numpy.random import default_rng

from tilery.autotuner import TunedFunction
from tilery.autotuner.building import attempt_each
from tilery.autotuner.configs import (
    PASS_CONFIGS,
    Config,
    config_text,
    configs_for_call,
    keywords_of,
    tuned_names,
)
from tilery.autotuner.measuring.trial import Outcome
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.problem import Problem, all_failed
from tilery.autotuner.solving import recall
from tilery.autotuner.workload import Supply
from tilery.cli.arguments import make_inputs
from tilery.cli.programs import Loaded, Program, program_of
from tilery.cli.reporting import UsageError
from tilery.cli.user_files import running_user_code
from tilery.errors import TileryError
from tilery.ir import PrimFunc
from tilery.jit import JITFunction, jit
from tilery.profiler.supply import TensorSupplyType, make_arguments


def own_configs(function: TunedFunction, given: Mapping[str, Any]) -> list[Config]:
    signature = function.jit_function.signature
    positional = itertools.takewhile(given.__contains__, signature.parameters)
    args = {name: given[name] for name in positional}
    kwargs = {name: given[name] for name in given if name in signature.parameters and name not in args}
    return configs_for_call(function.configs, signature, tuple(args.values()), kwargs)


def tuning_problem(
    loaded: Loaded, given: Mapping[str, Any], configs: Sequence[Config], options: TuningOptions
) -> tuple[Problem, Program]:
    """The problem of a call with these values, and the program of its first config that traces."""
    kernel = loaded.kernel.jit_function if isinstance(loaded.kernel, TunedFunction) else loaded.kernel
    function = kernel if isinstance(kernel, JITFunction) else jit(kernel)

    def program_for(config: Config) -> Program:
        return program_of(loaded._replace(kernel=function), {**given, **keywords_of(config)})

    errors = []
    for config in configs:
        ((_, program),) = attempt_each(program_for, [config], "tracing", options.trace_timeout_s)
        if isinstance(program, Program):
            break
        if isinstance(program, UsageError):
            raise program
        errors.append(program)
    else:
        raise all_failed(loaded.name, configs, errors, map(Outcome.of_error, errors))
    arguments = {name: value for name, value in program.arguments.items() if name not in tuned_names(configs)}
    if loaded.files:
        options = replace(options, supply_prog=None)

    def make_up(func: PrimFunc, positions: Sequence[int]) -> list[Any]:
        if not (loaded.files or options.supply_type is TensorSupplyType.Auto):
            return make_arguments(func, positions, program.values, options.supply_type, default_rng(0))
        return list(make_inputs(func, positions, program.values, loaded.files, seed=0).values())

    supply = Supply(options, None, make_up)
    return Problem(
        function, (), arguments, configs, options, program.target, program.options, supply
    ), program


def as_recorded(loaded: Loaded, given: Mapping[str, Any]) -> Program | None:
    """A tuned function with the config that won on this machine, if none is given and there is a record."""
    if not isinstance(loaded.kernel, TunedFunction):
        return None
    with suppress(TileryError), running_user_code(loaded.path):  # Without a record, it is raised again.
        configs = own_configs(loaded.kernel, given)
        if tuned_names(configs).isdisjoint(given):
            if solution := recall(tuning_problem(loaded, given, configs, loaded.kernel.options)[0]):
                tuned = keywords_of(solution.kernel.config or {})
                program = program_of(loaded, {**given, **tuned})
                print(f"using the tuned config {config_text(tuned)}", file=sys.stderr)
                return replace(
                    program, options={**program.options, PASS_CONFIGS: solution.kernel.pass_configs}
                )
    return None
