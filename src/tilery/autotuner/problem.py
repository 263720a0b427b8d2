"""One call that is to be tuned: its candidates, how each is built, and the key of its record."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilery.abi import Param
from tilery.autotuner.building import attempt_each
from tilery.autotuner.configs import PASS_CONFIGS, Config, config_text, keywords_of, tuned_names
from tilery.autotuner.identity import digest, identify
from tilery.autotuner.measuring import host_lock
from tilery.autotuner.measuring.trial import Outcome
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.workload import Supply
from tilery.cache import program_digest
from tilery.errors import ArgumentError, TargetError, TileryError
from tilery.ir import PrimFunc
from tilery.jit import JITFunction
from tilery.jit.styles import Request
from tilery.kernel import Kernel, compile
from tilery.kernel.compiling import output_positions
from tilery.language.scalars import Scalar
from tilery.profiler.values import size_names
from tilery.targets import Target


class TuningError(TileryError, RuntimeError):
    """No candidate worked."""


@dataclass(eq=False)
class Candidate:
    name: str  # the same in every process, in whatever order the configs come
    config: Config
    func: PrimFunc | None = None
    kernel: Kernel | None = None
    error: Exception | None = None  # of tracing or compiling

    @functools.cached_property
    def program(self) -> str | None:
        return None if self.func is None else program_digest(self.func)


@dataclass(eq=False)
class Problem:
    function: JITFunction
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    configs: Sequence[Config]
    options: TuningOptions
    target: Target
    compile_options: Mapping[str, Any]
    supply: Supply
    runs: bool = False  # whether the call must have its run-time arguments
    _requests: dict[Candidate, Request] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "kernel")

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        seen: collections.Counter[str] = collections.Counter()
        candidates = []
        for config in self.configs:
            name = digest(identify(config))[:16]
            candidates.append(Candidate(f"{name}-{seen[name]}", config))
            seen[name] += 1
        return candidates

    # Building

    def trace(self, candidates: Iterable[Candidate]) -> None:
        pending = [each for each in candidates if each.func is None and each.error is None]
        with contextlib.closing(
            attempt_each(self._trace, pending, "tracing", self.options.trace_timeout_s)
        ) as done:
            for candidate, result in done:
                if isinstance(result, Exception):
                    candidate.error = result
                else:
                    self._requests[candidate], candidate.func = result

    def compile(self, candidates: Iterable[Candidate]) -> Generator[Candidate, None, None]:
        """Gives each traced candidate once it has a kernel or an error."""
        pending = [each for each in candidates if each.kernel is None and each.error is None]
        limit_s = self.options.compile_timeout_s
        with contextlib.closing(
            attempt_each(self.kernel_of, pending, "compiling", limit_s, host_lock.working)
        ) as done:
            for candidate, result in done:
                if isinstance(result, Exception):
                    candidate.error = result
                else:
                    candidate.kernel = result
                yield candidate

    def _trace(self, candidate: Candidate) -> tuple[Request, PrimFunc]:
        kwargs = {**self.kwargs, **keywords_of(candidate.config)}
        with self.target:
            request, func = self.function.with_request(
                lambda request: (request, request.trace()), self.args, kwargs, runs=self.runs
            )
        return request, func

    def kernel_of(self, candidate: Candidate) -> Kernel:
        options = dict(self.compile_options)
        if own := candidate.config.get(PASS_CONFIGS):
            options[PASS_CONFIGS] = {**(options.get(PASS_CONFIGS) or {}), **own}
        return compile(candidate.func, target=self.target, **options)

    def input_positions(self, func: PrimFunc) -> list[int]:
        outputs = output_positions(func, self.compile_options.get("out_idx"))
        return [position for position in range(len(func.params)) if position not in outputs]

    def failure(self, outcomes: Mapping[str, Outcome]) -> Exception:
        failed = [outcomes.get(each.name) or _outcome_of(each) for each in self.candidates]
        return all_failed(self.name, self.configs, [each.error for each in self.candidates], failed)

    # Identity

    @functools.cached_property
    def sample(self) -> Candidate:
        """The first candidate that traces. It shows what the kernel's parameters are."""
        for candidate in self.candidates:
            self.trace([candidate])
            if candidate.func is not None:
                return candidate
        raise self.failure({})

    @property
    def request(self) -> Request:
        return self._requests[self.sample]

    @functools.cached_property
    def static_arguments(self) -> dict[str, Any]:
        """The compile-time arguments and the constants that no config sets."""
        parameters = self.function.signature.parameters
        own = {name: value for name, value in self.kwargs.items() if name not in self.request.constants}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        bound = self.function.signature.bind_partial(
            *self.args, **{name: own[name] for name in own if takes_any or name in parameters}
        )
        bound.apply_defaults()
        arguments = {**bound.arguments, **self.request.constants}
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name)
        left_out = {*self.function.run_time_parameters, *tuned_names(self.configs)}
        return {name: value for name, value in arguments.items() if name not in left_out}

    @functools.cached_property
    def key(self) -> dict[str, Any]:
        """Everything but the machine that decides whether a record answers this call."""
        options, exempt = self.options, self.options.do_not_specialize
        checks = (options.ref_prog, options.manual_check_prog, options.rtol, options.atol)
        compile_options = {name: self.compile_options.get(name) for name in (PASS_CONFIGS, "compile_flags")}
        return {
            "kernel": self.name,
            "source": digest(identify(self.function, home=self.function.__module__)),
            "configs": digest(sorted(each.name for each in self.candidates)),
            "options": identify({name: value for name, value in compile_options.items() if value}),
            "checks": digest(identify((*checks, options.max_mismatched_ratio))) if options.checks else None,
            "supply": digest(identify((options.supply_prog, options.supply_type))),
            "target": str(self.target),
            **self._size(exempt),
        }

    @functools.cached_property
    def exact_size(self) -> dict[str, Any]:
        """With what `do_not_specialize` leaves out of the key."""
        return self._size(frozenset())

    def _size(self, exempt: frozenset[str]) -> dict[str, Any]:
        func, arguments = self.sample.func, self.static_arguments
        assert func is not None
        params = [Param.of(param) for param in func.params]
        dynamic = {name for param in params for size in param.shape for name in size_names(size)}
        known = {*self.function.signature.parameters, *arguments, *dynamic, *(each.name for each in params)}
        if unknown := exempt - known:
            raise ArgumentError(
                f"do_not_specialize names {min(unknown)}, which is no argument or size of {self.name}",
                hint=f"the choices are {', '.join(sorted(known))}",
            )
        exempt_arguments = [arguments[name] for name in exempt if name in arguments]
        free = exempt.union(*(size_names(each.expr) for each in exempt_arguments if isinstance(each, Scalar)))
        # An exempt number may stand behind any static extent. Otherwise, those say what the constants do.
        has_static_shapes = not exempt_arguments
        left_out = exempt.union(self.request.constants) if has_static_shapes else exempt
        shapes = {}
        for slot, position in enumerate(positions := self.input_positions(func)):
            param = params[position]
            if param.is_scalar or param.name in exempt:
                continue
            shape: list[int | None] = []
            for axis, size in enumerate(param.shape):
                if isinstance(size, int):
                    shape.append(size if has_static_shapes else None)
                elif free.issuperset(size_names(size)):
                    shape.append(None)
                else:
                    shape.append(self.supply.extent(func, positions, self.request.arguments, slot, axis))
            strides = [each for each in param.strides or () if isinstance(each, int) and has_static_shapes]
            dtype = param.dtype if has_static_shapes else ""
            shapes[param.name] = f"{dtype}{shape}" + (f" by {strides}" if strides else "")
        kept = {name: value for name, value in arguments.items() if name not in left_out}
        return {"arguments": identify(kept), "shapes": shapes}


def all_failed(
    name: str, configs: Sequence[Config], errors: Sequence[Exception | None], outcomes: Iterable[Outcome]
) -> Exception:
    """The error for when no candidate is left. A wrong call or a missing toolchain keeps its own."""
    failed = list(outcomes)
    if len(set(failed)) == 1 and (failed[0].status == "refused" or isinstance(errors[0], TargetError)):
        return errors[0] or ArgumentError(failed[0].reason or "")
    lines = [f"  {config_text(config)}: {each.reason}" for config, each in zip(configs, failed, strict=True)]
    error = TuningError("\n".join([f"every config of {name} failed:", *lines]))
    error.__cause__ = next(filter(None, errors), None)
    return error


def _outcome_of(candidate: Candidate) -> Outcome:
    assert candidate.error is not None
    return Outcome.of_error(candidate.error)
