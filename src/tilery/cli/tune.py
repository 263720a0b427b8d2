"""`tilery tune`: search a kernel's own configs, or those that the command line gives."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilery.autotuner import TunedFunction
from tilery.autotuner.configs import Config, config_text, tuned_names
from tilery.autotuner.identity import digest, identify
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.problem import Problem
from tilery.autotuner.report import table_text, time_text
from tilery.autotuner.solving import Solution, solve
from tilery.cli.assignments import parse_choices
from tilery.cli.programs import Loaded, Program, load
from tilery.cli.reporting import Report, UsageError
from tilery.cli.tuned_programs import own_configs, tuning_problem
from tilery.cli.user_files import running_user_code
from tilery.jit import JITFunction
from tilery.kernel import Kernel


def tune(
    reference: str,
    assignments: Sequence[str],
    input_files: Sequence[str],
    target: str | None,
    check: bool,
    timeout_s: float | None,
    again: bool,
    *,
    shows_table: bool,
) -> Report:
    choices = parse_choices(assignments)
    loaded = load(reference, input_files, target)
    if not callable(loaded.kernel) or isinstance(loaded.kernel, Kernel):
        raise UsageError(
            f"{loaded.name} has no compile-time arguments to tune",
            hint="name a @tilery.jit function, or a function that returns a prim_func",
        )
    options = loaded.kernel.options if isinstance(loaded.kernel, TunedFunction) else TuningOptions()
    if timeout_s is not None:
        options = replace(options, timeout=timeout_s)
    with running_user_code(loaded.path):
        given, configs = _configs(loaded, choices)
        problem, program = tuning_problem(loaded, given, configs, options)
        if tried := tuned_names(configs) & choices.keys() - program.arguments.keys():
            raise UsageError(
                f"{min(tried)} is chosen at run time, so it cannot be tuned", hint="give it one value"
            )
        if check:
            problem.options = replace(
                problem.options, ref_prog=program.compile("interpreter"), skip_check=False
            )
        solution = solve(problem, again=again, shows_table=shows_table)
    return _report(problem, program, solution)


def _configs(loaded: Loaded, choices: Mapping[str, list[Any]]) -> tuple[dict[str, Any], list[Config]]:
    """The fixed values, and the configs. A name on the command line loses the configs' own values."""
    given = {name: values[0] for name, values in choices.items() if len(values) == 1}
    own = own_configs(loaded.kernel, given) if isinstance(loaded.kernel, TunedFunction) else [{}]
    tried = {
        name: values for name, values in choices.items() if name not in given or name in tuned_names(own)
    }
    if not tried and not isinstance(loaded.kernel, TunedFunction):
        raise UsageError(
            f"{loaded.name} is not under @autotune, and no argument has several values to try",
            hint=f"list some, as in {_some_argument(loaded.kernel)}=64,128",
        )
    configs = [
        {**config, **dict(zip(tried, values, strict=True))}
        for config in own
        for values in itertools.product(*tried.values())
    ]
    if tried:
        configs = list({digest(identify(config)): config for config in configs}.values())
    return {name: value for name, value in given.items() if name not in tried}, list(configs)


def _some_argument(kernel: object) -> str:
    names = kernel.signature.parameters if isinstance(kernel, JITFunction) else ()
    return next((name for name in names if name.lower().startswith(("block", "tile"))), "NAME")


def _report(problem: Problem, program: Program, solution: Solution) -> Report:
    kernel, record, is_recalled = solution
    assumed = f", assuming {config_text(program.assumed)}" if program.assumed else ""
    heading = f"tuned {program.name} on {kernel.target}{assumed}" + " (from its record)" * is_recalled
    best = f"best: {config_text(kernel.config or {})} ({time_text(kernel.latency or 0)} ms)"
    candidates = [
        {"config": _plain(each.config), **record.rows[each.name].outcome._asdict()}
        for each in problem.candidates
        if each.name in record.rows
    ]
    data = {
        "kernel": program.name,
        "target": str(kernel.target),
        "assumed": program.assumed,
        "from_record": is_recalled,
        "config": _plain(kernel.config),
        "latency_ms": kernel.latency,
        "ref_latency_ms": kernel.ref_latency,
        "candidates": candidates,
    }
    return Report("\n".join([heading, table_text(record), best]), data)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return getattr(value, "__name__", None) or identify(value)
