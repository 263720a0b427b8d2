"""The way of a kernel: shared passes, the split, each launch's lowering, then source and binary."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from tilery.abi import (
    Artifact,
    BufferInfo,
    CompileOptions,
    KernelDefinition,
    KernelExpansion,
    KernelSettings,
    Plan,
    ScalarInfo,
    integrate,
)
from tilery.backends.gpu.host.signature import tensor_maps
from tilery.backends.registry import backend_for
from tilery.compiler.foreign import check_foreign
from tilery.compiler.split import split_host
from tilery.errors import CompileError
from tilery.ir import Buffer, Const, Launch, PrimFunc, Var
from tilery.ir.traversal import walk
from tilery.ir.verifier import verify
from tilery.passes.apply_annotations import apply_annotations, guard_by_memory
from tilery.passes.check_instructions import check_instructions
from tilery.passes.check_tile_bounds import check_tile_bounds
from tilery.passes.emulate_warps import emulate_warps
from tilery.passes.erase_tfloat32 import erase_tfloat32
from tilery.passes.fold_updates import fold_updates
from tilery.passes.label_prints import label_prints
from tilery.passes.limits import check_limits
from tilery.passes.localize_fragments import localize_fragments
from tilery.passes.merge_aliases import merge_aliases
from tilery.passes.nibbles import pack_nibbles
from tilery.passes.remarks import collect_remarks
from tilery.passes.runner import VERIFY_PASSES, Pass, bound, refusing_deep_nests, run_passes
from tilery.passes.split_vectors import split_vectors
from tilery.passes.widen_indices import widen_indices

SHARED_PIPELINE: list[Pass] = [
    check_limits,
    erase_tfloat32,
    label_prints,
    fold_updates,
    localize_fragments,
    widen_indices,
    check_tile_bounds,  # Its proofs rely on exact index arithmetic.
    apply_annotations,
    split_vectors,
]


def shared_passes(options: CompileOptions) -> list[Pass]:
    """`SHARED_PIPELINE`, and the passes that depend on the options."""
    steps: list[Pass] = [*SHARED_PIPELINE, functools.partial(pack_nibbles, outputs=options.out_idx)]
    if options.pass_configs.get("tl.disable_safe_memory_legalize"):
        steps.insert(steps.index(apply_annotations), guard_by_memory)
    return steps


def target_passes(options: CompileOptions) -> list[Pass]:
    """Those of one kind of target that run before the plan is made, and so may change it."""
    kind = options.target.kind
    if "cuda" in kind:
        from tilery.backends.cuda.grid_barriers import lower_grid_barriers

        return [lower_grid_barriers]
    if kind == "cpu" and not options.settings.debug_symbols:
        from tilery.backends.cpu.gemm import merge_products

        return [bound(merge_products, cpu=options.target.cpu), emulate_warps]
    return [] if kind == "interpreter" else [emulate_warps]


def compile_artifact(func: PrimFunc, options: CompileOptions) -> Artifact:
    backend = backend_for(options)
    with collect_remarks() as remarks:
        plan, definitions = lower(func, options)
        with refusing_deep_nests(func, "its source to be printed"):
            sources = backend.emit(plan, definitions)
        binary = backend.build(sources, definitions)
    cpu = options.target.cpu if options.target.kind == "cpu" else None
    return Artifact(
        func, options, plan, definitions, sources.kernel, sources.host, binary, cpu, tuple(remarks)
    )


def lower(func: PrimFunc, options: CompileOptions) -> tuple[Plan, tuple[KernelDefinition, ...]]:
    run = functools.partial(run_passes, verify_each=options.pass_configs.get(VERIFY_PASSES))
    kind, backend = options.target.kind, backend_for(options)
    func = check_instructions(verify(func), kind, getattr(backend, "arch", None) if "cuda" in kind else None)
    whole = run(merge_aliases(check_foreign(func, kind), options.aliases), shared_passes(options))
    if not any(isinstance(node, Launch) for node in walk(whole)):
        from tilery.schedules.applying import apply_default_schedule

        whole = run(whole, [functools.partial(apply_default_schedule, target=options.target)])
    plan, launches = split_host(run(whole, target_passes(options)), options.out_idx)
    return plan, tuple(
        _define(run(launch, backend.pipeline(launch)), settings)
        for launch, settings in zip(launches, _settings_of(launches, options.settings), strict=True)
    )


def _settings_of(launches: Sequence[PrimFunc], chosen: KernelSettings) -> list[KernelSettings]:
    each = []
    for index, func in enumerate(launches):
        launch = func.body[-1]
        assert isinstance(launch, Launch)
        if chosen.block_dim not in (None, launch.threads):
            raise CompileError(
                f"block_dim={chosen.block_dim} in the settings contradicts threads={launch.threads}",
                hint="leave block_dim out, or pass the same value as threads= to T.Kernel",
                span=launch.span,
            )
        cluster = chosen.cluster_dim if launch.cluster == (1, 1, 1) else launch.cluster
        if chosen.cluster_dim not in (None, cluster):
            raise CompileError(
                f"cluster_dim={chosen.cluster_dim} in the settings contradicts the kernel's {cluster}",
                hint="leave cluster_dim out, or pass the kernel's own value",
                span=launch.span,
            )
        name = (chosen.kernel_name or func.name) + (f"_{index}" if len(launches) > 1 else "")
        each.append(replace(chosen, cluster_dim=cluster, kernel_name=name))
    return each


def _define(lowered: PrimFunc, settings: KernelSettings) -> KernelDefinition:
    buffers = [param for param in lowered.params if isinstance(param, Buffer)]
    expansion = KernelExpansion(
        buffers=[
            BufferInfo(index, buffer.name, buffer.dtype, has_extended_meta=_is_dynamic(buffer))
            for index, buffer in enumerate(buffers)
        ],
        tensor_maps=[
            BufferInfo(len(buffers) + index, parameter.name, parameter.dtype)
            for index, (parameter, _) in enumerate(tensor_maps(lowered))
        ],
        scalars=[ScalarInfo(param.dtype) for param in lowered.params if isinstance(param, Var)],
        body=lowered,
    )
    launch = lowered.body[-1]
    assert isinstance(launch, Launch)
    return integrate(expansion, replace(settings, block_dim=launch.threads))  # A pass may add warps.


def _is_dynamic(buffer: Buffer) -> bool:
    return not all(isinstance(size, Const) for size in buffer.shape + (buffer.strides or ()))
