"""Makes a `Kernel` from an export. Its binary does the work; its script gives the signature."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilery.abi import Artifact, CompileOptions, KernelDefinition, KernelSettings
from tilery.abi.artifact import LazyDefinitions
from tilery.abi.signature import Operand, Signature
from tilery.compiler.driver import lower, shared_passes, target_passes
from tilery.compiler.split import split_host
from tilery.drivers.processor import host_arch, host_features
from tilery.errors import MALFORMED, ArgumentError, FormatError, TargetError, TileryError
from tilery.ir import PrimFunc
from tilery.kernel.export import manifest, plans
from tilery.kernel.export.manifest import Manifest, damaged, value_from_json
from tilery.kernel.kernel import Kernel
from tilery.kernel.pickling import TUNED_ATTRIBUTES
from tilery.language.script import from_source
from tilery.passes.runner import run_passes
from tilery.targets import CpuModel, Target
from tilery.targets.cpu import INSTRUCTION_SETS


def load(path: str | os.PathLike[str]) -> Kernel:
    """The kernel that `kernel.export(path)` wrote. An export is code: load only what you trust."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of an export, not an object of type {type(path).__name__}")
    folder = Path(path)
    fields = manifest.read(folder)
    _check_version(folder, fields.get("version"))
    try:
        cpu = None  # A GPU is looked for at the first call.
        if not Target(fields["target"]).is_gpu:
            cpu = CpuModel(**{**fields["cpu"], "features": frozenset(fields["cpu"]["features"])})
            _check_machine(folder, fields["system"], cpu)
    except (KeyError, TypeError):
        raise damaged(folder, f"{manifest.NAME} does not say which processor it needs") from None
    if fields.get("digest") != manifest.digest_of(fields):
        raise damaged(folder, f"{manifest.NAME} has changed since it was written")
    try:
        files = {name: _read(folder, name, digest) for name, digest in fields["files"].items()}
        kernel = Kernel(_artifact(fields, files, cpu), from_cache=True)
        for name in TUNED_ATTRIBUTES:
            setattr(kernel, name, value_from_json(fields[name]))
    except TileryError:
        raise
    except MALFORMED as error:
        raise damaged(folder, f"{manifest.NAME} has a missing or wrong field ({error!r:.200})") from error
    return kernel


def _check_version(folder: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise damaged(folder, f"its format version is {version!r}")
    if version > manifest.VERSION:
        raise FormatError(
            f"the export {folder} has format version {version}, "
            f"but this Tilery reads up to version {manifest.VERSION}",
            hint="upgrade Tilery, or export the kernel again with this release",
        )


def _check_machine(folder: Path, system: str, cpu: CpuModel) -> None:
    if (system, cpu.arch) != (sys.platform, host_arch()):
        raise TargetError(
            f"{folder} was exported for {cpu.arch} {system}, but this is {host_arch()} {sys.platform}",
            hint="export the kernel again for this kind of machine",
        )
    if missing := sorted(cpu.features - host_features()):
        raise TargetError(
            f"{folder} was compiled for the instructions {', '.join(missing)}, which this processor lacks",
            hint='export it again for an older processor, such as target="cpu -isa=sse2"',
        )


def _read(folder: Path, name: str, digest: str) -> bytes:
    try:
        data = (folder / name).read_bytes()
    except OSError as error:
        raise damaged(folder, f"cannot read {name} ({error.strerror})") from None
    if manifest.sha256(data) != digest:
        raise damaged(folder, f"{name} has changed since it was written")
    return data


def _artifact(fields: Manifest, files: dict[str, bytes], cpu: CpuModel | None) -> Artifact:
    script, kernel_source, host_source = (
        files[fields[role]].decode(errors="surrogateescape")
        for role in ("program", "kernel_source", "host_source")
    )
    func = from_source(script)
    options = CompileOptions(
        target=Target(fields["target"]),
        out_idx=tuple(fields["out_idx"]),
        settings=KernelSettings(**fields["settings"]),
        pass_configs=value_from_json(fields["pass_configs"]),
        compile_flags=tuple(fields["compile_flags"]),
        signature=fields["notation"] and _signature(fields["notation"]),
    )
    if options.target.is_gpu:
        plan = plans.from_text(files[plans.NAME].decode())
    else:  # The library runs its own plan, so this one only checks arguments.
        lowered = run_passes(func, shared_passes(options) + target_passes(options))
        plan, _ = split_host(lowered, options.out_idx)
    return Artifact(
        func=func,
        options=options,
        plan=plan,
        definitions=LazyDefinitions(lambda: _lowered(func, options, cpu)),
        kernel_source=kernel_source,
        host_source=host_source,
        binary=files[fields["library"]],
        cpu=cpu,
        remarks=tuple(fields["remarks"]),
        edited_file=fields["edited_file"],
        is_exported=True,
    )


def _signature(stored: dict[str, Any]) -> Signature:
    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
    }
    operands = tuple(Operand(**operand) for operand in fields["operands"])
    return Signature(**{**fields, "operands": operands, "result": Operand(**fields["result"])})


def _lowered(func: PrimFunc, options: CompileOptions, cpu: CpuModel | None) -> tuple[KernelDefinition, ...]:
    """Lowered IR is no stored format, so it is made again for whoever asks to see it."""
    isa = [name for name, model in INSTRUCTION_SETS.items() if cpu and model.features == cpu.features][:1]
    if cpu and isa and options.target.cpu != cpu:
        options = replace(options, target=Target(f"cpu -isa={isa[0]} -vector_bytes={cpu.vector_bytes}"))
    return lower(func, options)[1]
