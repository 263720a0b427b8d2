"""Builds an `Artifact` again around device source that the user supplies."""

from __future__ import annotations

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilery.abi import Artifact
from tilery.backends import Sources
from tilery.backends.registry import backend_for
from tilery.backends.stamps import check_stamps
from tilery.errors import ArgumentError, FormatError, TargetError, remember_lines


class Edit(NamedTuple):
    text: str
    file: str | None = None


def read_edit(path: str | os.PathLike[str]) -> Edit:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"the path of a source file cannot be of type {type(path).__name__}")
    file = os.path.abspath(os.path.expanduser(path))
    try:
        return Edit(Path(file).read_text(encoding="utf-8-sig"), file)
    except (OSError, ValueError) as error:
        reason = (
            "it is not UTF-8 text" if isinstance(error, UnicodeError) else getattr(error, "strerror", error)
        )
        if "\n" in file:
            raise FormatError("this is source text, not a path", hint="pass it to with_source") from None
        raise FormatError(
            f"cannot read the source file {file}: {reason}",
            hint="save kernel.kernel_source or the output of `tilery show` to a file, and edit that",
        ) from None


def with_edit(artifact: Artifact, edit: Edit) -> Artifact:
    """`artifact` with another device source. Its host source stays, so the two must still fit."""
    name, target = artifact.func.name, artifact.options.target
    if not isinstance(edit.text, str):
        raise ArgumentError(
            f"the source of {name} must be a str, but is of type {type(edit.text).__name__}",
            hint="to read it from a file, use with_source_file",
        )
    if target.kind == "interpreter":
        raise TargetError(
            f"{name} is for the interpreter, which runs the program itself and has no source to edit",
            hint='compile it with target="cpu", or edit kernel.prim_func.script() and use tilery.from_source',
        )
    digest = hashlib.sha256(edit.text.encode(errors="backslashreplace")).hexdigest()[:8]
    file = edit.file or f"<edited {name} {digest}>"
    remember_lines(file, edit.text)
    backend = backend_for(artifact.options)
    generated = artifact.kernel_source
    if artifact.edited_file is not None:
        generated = backend.emit(artifact.plan, artifact.definitions).kernel
    check_stamps(edit.text, file, generated, name)
    binary = backend.build(Sources(edit.text, artifact.host_source, file), artifact.definitions)
    cpu = artifact.cpu and target.cpu
    edited = replace(
        artifact, kernel_source=edit.text, edited_file=file, binary=binary, cpu=cpu, is_exported=False
    )
    # An export's definitions are made again, maybe by another release or for another device.
    if artifact.is_exported and target.is_gpu and _launches(edited) != _launches(artifact):
        raise TargetError(
            f"{name} was exported with other launches than it would have here, so it cannot be edited",
            hint="edit tilery.compile(kernel.prim_func, ...) instead",
        )
    return edited


def _launches(artifact: Artifact) -> list[object]:
    from tilery.backends.gpu.host.program import Program

    entries = Program.of(artifact).entries
    return [(each.symbol, each.block, each.parameters, each.shared_bytes) for each in entries]
