"""`compile` and `par_compile`: from what users pass to checked options, and on to a `Kernel`."""

from __future__ import annotations

import contextvars
import numbers
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilery.abi import CompileOptions, KernelSettings
from tilery.compiler.editing import compile_with_edits
from tilery.errors import CompileError, TargetError, TileryError
from tilery.ir import Buffer, PrimFunc
from tilery.kernel.kernel import Kernel
from tilery.kernel.module import IRModule
from tilery.settings import usable_cores
from tilery.targets import Target, TargetLike

Program = PrimFunc | IRModule
OutIdx = int | Sequence[int] | None


def compile(
    program: Program | str | None = None,
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: TargetLike = "auto",
    target_host: object = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    compile_flags: str | Sequence[str] | None = None,
    *,
    settings: KernelSettings | None = None,
    func: Program | None = None,
    formats: Mapping[str, Any] | None = None,
    dtype: Any = None,
    index_dtype: Any = None,
) -> Kernel:
    """Compile a `@T.prim_func`, an `IRModule` or a line of index notation.

    `formats`, `dtype` and `index_dtype` describe the tensors of index notation: each dtype is one for all,
    or a dict by name. What is left out is taken from the operands of each call.

    `out_idx` gives the positions of the tensors that each call allocates and returns. `func` is
    TileLang's name for `program`; its `execution_backend`, `target_host` and `verbose` have no effect.
    """
    _refuse_misplaced_target(execution_backend)
    if settings is not None and not isinstance(settings, KernelSettings):
        raise CompileError(
            f"settings must be a KernelSettings, but is of type {type(settings).__name__}",
            hint="pass one such as tilery.abi.KernelSettings(debug_symbols=True)",
        )
    if pass_configs is not None and not isinstance(pass_configs, Mapping):
        raise CompileError(
            f"pass_configs must be a dict, but is of type {type(pass_configs).__name__}",
            hint="pass one such as {tilery.PassConfigKey.TL_ENABLE_FAST_MATH: True}",
        )
    options = CompileOptions(
        target=Target(target),
        settings=settings or KernelSettings(),
        pass_configs={str(key): value for key, value in (pass_configs or {}).items()},
        compile_flags=_split_flags(compile_flags),
    )
    if isinstance(program, str):
        from tilery.kernel.notation.kernel import compile_signature
        from tilery.kernel.notation.signatures import stated_signature

        if out_idx is not None:
            raise CompileError("index notation takes no out_idx", hint="pass formats by keyword: formats=...")
        return compile_signature(stated_signature(program, formats, dtype, index_dtype), options)
    if any(option is not None for option in (formats, dtype, index_dtype)):
        raise CompileError(
            "formats, dtype and index_dtype are for index notation", hint="declare a prim_func's types in it"
        )
    function = _function_of(func if program is None else program)
    options = replace(
        options,
        out_idx=output_positions(function, out_idx),
        pass_configs={**dict(function.pass_configs), **options.pass_configs},
        compile_flags=_split_flags(function.compile_flags) + options.compile_flags,
    )
    artifact, from_cache = compile_with_edits(function, options)
    return Kernel(artifact, from_cache=from_cache)


def par_compile(
    funcs: Iterable[Program],
    out_idx: OutIdx = None,
    execution_backend: str | None = None,
    target: TargetLike = "auto",
    *arguments: Any,
    num_workers: int | None = None,
    ignore_error: bool = False,
    **options: Any,
) -> list[Any]:
    """`compile` each program, on several threads. With `ignore_error`, one that fails gives None."""

    def compile_one(program: Program) -> Kernel:
        return compile(program, out_idx, execution_backend, resolved, *arguments, **options)

    resolved = Target(target)  # here, so that a wrong one is an error even with `ignore_error`
    return compile_on_threads(compile_one, funcs, num_workers, (TileryError,) if ignore_error else ())


def compile_on_threads(
    compile_one: Callable[[Any], Kernel],
    items: Iterable[Any],
    num_workers: int | None,
    ignored: tuple[type[Exception], ...],
) -> list[Any]:
    """A kernel for each item, or None where compiling raises one of `ignored`."""
    from concurrent.futures import ThreadPoolExecutor

    from tilery.drivers.supervision import Supervisor, supervisor

    def attempt(item: Any) -> Kernel | None:
        supervisor.set(tools)
        try:
            return compile_one(item)
        except ignored:
            return None

    tools, pool = Supervisor(), ThreadPoolExecutor(num_workers or usable_cores(), "tilery-compile")
    try:
        # The enclosing target belongs to this thread's context.
        futures = [pool.submit(contextvars.copy_context().run, attempt, item) for item in items]
        return [future.result() for future in futures]
    finally:  # After an error or an interrupt, the others need not finish.
        tools.stop()
        pool.shutdown(wait=False, cancel_futures=True)


def _function_of(program: object) -> PrimFunc:
    if isinstance(program, IRModule):
        return program.entry()
    if isinstance(program, PrimFunc):
        return program
    hint = "pass a function decorated with @T.prim_func"
    if hasattr(program, "get_tir"):
        hint = "a @tilery.jit function compiles itself: call its .compile(...)"
    elif callable(program):
        hint += "; if this function returns one, call it first"
    came = "None" if program is None else f"one of type {type(program).__name__}"
    raise CompileError(f"the program must be a prim_func or an IRModule, not {came}", hint=hint)


def _refuse_misplaced_target(execution_backend: Any) -> None:
    if execution_backend is None or execution_backend == "auto":
        return
    try:
        Target(execution_backend)
    except TargetError:
        return
    raise TargetError(
        f"{execution_backend!r} is a target, but was passed as the execution_backend",
        hint=f"pass it by keyword: target={execution_backend!r}",
    )


def output_positions(func: PrimFunc, out_idx: Any) -> tuple[int, ...]:
    def refuse(message: str, hint: str) -> CompileError:
        return CompileError(message, hint=hint, span=func.span)

    given = [] if out_idx is None else list(out_idx) if isinstance(out_idx, Iterable) else [out_idx]
    if given and func.outputs:
        raise refuse(
            f"{func.name} declares its outputs with T.empty, so it takes no out_idx", "leave out_idx out"
        )
    count = len(func.params)
    positions: list[int] = []
    for index in given:
        if not isinstance(index, numbers.Integral) or isinstance(index, bool):
            raise refuse(
                f"out_idx must be an int or a list of ints, but is {out_idx!r}", "pass one such as [-1]"
            )
        if not -count <= int(index) < count:
            raise refuse(
                f"out_idx names position {index}, but {func.name} has {count} parameters",
                "count from 0, or from -1 at the end",
            )
        position = int(index) % count
        param = func.params[position]
        if not isinstance(param, Buffer):
            raise refuse(
                f"out_idx names {param.name}, which is a scalar", "name tensors only; scalars count too"
            )
        if position in positions:
            raise refuse(f"out_idx names {param.name} twice", "name each output once")
        positions.append(position)
    return tuple(positions) or func.outputs


def _split_flags(flags: Any) -> tuple[str, ...]:
    try:
        texts = [flags] if isinstance(flags, str) else list(flags or ())
        if all(isinstance(text, str) for text in texts):
            return tuple(word for text in texts for word in shlex.split(text))
    except (TypeError, ValueError):
        pass
    raise CompileError(
        f"cannot read compile_flags={flags!r}", hint='pass a string or a list of them, such as ["-DSCALE=2"]'
    )
