"""Writes an export beside its destination, and then puts it in place in one step."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tilery.abi import Param
from tilery.backends import Package
from tilery.backends.plan_text import expression_text
from tilery.compiler import backend_for
from tilery.drivers.private_files import write_atomically
from tilery.errors import ArgumentError, FormatError, TargetError, TileryError
from tilery.kernel.export import manifest, plans
from tilery.kernel.kernel import Kernel
from tilery.kernel.pickling import TUNED_ATTRIBUTES

_PROGRAM = "src/program.py"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def export_folder(kernel: Kernel, path: str | os.PathLike[str]) -> Path:
    folder = _destination(path)
    try:
        replaced = _files_to_replace(folder)
        package = backend_for(kernel.artifact.options).package(kernel.artifact)
        texts = {**package.files, _PROGRAM: kernel.prim_func.script()}
        if kernel.target.is_gpu:
            texts[plans.NAME] = plans.to_text(kernel.artifact.plan)
        files = {name: text.encode(errors="surrogateescape") for name, text in texts.items()}
        files[package.library_name] = package.library
        files[manifest.NAME] = manifest.to_bytes(_describe(kernel, package, files))
        _publish(folder, files, replaced)
    except OSError as error:
        raise TileryError(f"cannot export to {path}: {error.strerror or error}") from None
    return Path(path)


def export_library(kernel: Kernel, path: str | os.PathLike[str]) -> None:
    file = _destination(path)
    if kernel.target.is_gpu:
        raise TargetError(
            f"{kernel.name} is for the {kernel.target.kind} target, which makes no shared library",
            hint="use kernel.export(folder) and tilery.load",
        )
    library = backend_for(kernel.artifact.options).package(kernel.artifact).library
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, library, mode=0o777)
    except OSError as error:
        raise TileryError(f"cannot write {path}: {error.strerror or error}") from None


def _destination(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"an export needs a path, but got {path!r}")
    return Path(os.path.realpath(path))


def _describe(kernel: Kernel, package: Package, files: Mapping[str, bytes]) -> manifest.Manifest:
    artifact = kernel.artifact
    options, cpu = artifact.options, artifact.cpu
    return {
        "name": kernel.name,
        "target": str(options.target),
        "system": sys.platform,
        "cpu": cpu and {**asdict(cpu), "features": sorted(cpu.features)},
        "library": package.library_name,
        "program": _PROGRAM,
        "kernel_source": package.kernel_file,
        "host_source": package.host_file,
        "edited_file": artifact.edited_file,
        "parameters": [_parameter(Param.of(param)) for param in artifact.plan.params],
        "out_idx": options.out_idx,
        "settings": asdict(options.settings),
        "pass_configs": manifest.value_to_json(options.pass_configs),
        "compile_flags": options.compile_flags,
        "notation": options.signature and asdict(options.signature),
        "remarks": artifact.remarks,
        **{name: manifest.value_to_json(getattr(kernel, name)) for name in TUNED_ATTRIBUTES},
        "files": {name: manifest.sha256(data) for name, data in sorted(files.items())},
    }


def _parameter(param: Param) -> dict[str, Any]:
    """For other tools to read. Tilery reads the program."""
    sizes = {"shape": None if param.is_scalar else param.shape, "strides": param.strides}
    return {"name": param.name, "dtype": param.dtype} | {
        key: [size if isinstance(size, int) else expression_text(size) for size in value]
        for key, value in sizes.items()
        if value is not None
    }


def _files_to_replace(folder: Path) -> set[str]:
    """Those of the export that is there now. Any other thing in the way is an error."""
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return set()
    try:
        listed = manifest.read(folder).get("files")
    except FormatError:
        listed = None
    if not isinstance(listed, dict):
        raise ArgumentError(
            f"cannot export to {folder}, which exists and is not an export",
            hint="name a new folder, an empty one or an earlier export",
        )
    return {manifest.NAME, *listed}


def _publish(folder: Path, files: Mapping[str, bytes], replaced: set[str]) -> None:
    """What the user added to an earlier export is kept."""

    def ours(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if str(Path(directory, name).relative_to(folder)) in replaced]

    folder.parent.mkdir(parents=True, exist_ok=True)
    is_current = folder.exists() and folder.samefile(".")
    draft = folder.with_name(f".tilery-export-{os.urandom(8).hex()}")
    try:
        if folder.exists():
            shutil.copytree(folder, draft, symlinks=True, ignore=ours)
        for name, data in files.items():
            if os.path.lexists(draft / name) or (draft / name).parent.is_symlink():
                raise ArgumentError(f"cannot export to {folder}, where {name} is not the earlier export's")
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(data)
        if replaced:
            _exchange(draft, folder)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    if is_current:
        os.chdir(folder)


def _exchange(new: Path, old: Path) -> None:
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap and swap(_AT_FDCWD, bytes(new), _AT_FDCWD, bytes(old), _RENAME_EXCHANGE) == 0:
        return
    aside = old.rename(new.with_name(f"{new.name}-old"))
    try:
        new.rename(old)
    except BaseException:
        aside.rename(old)
        raise
    aside.rename(new)
