"""TILERY_DUMP_DIR and TILERY_OVERRIDE_DIR, which may be one directory.

NAME-DIGEST.c                   the source, which the user may edit
NAME-DIGEST/00_traced.py ...    the IR after each pass
NAME-DIGEST/source.sha256       of the source as it was dumped, which tells an edit from an old dump
"""

from __future__ import annotations

import hashlib
import re
import warnings
from pathlib import Path

from tilery.abi import Artifact
from tilery.backends.cfamily.text import identifier
from tilery.backends.registry import backend_for
from tilery.cache import program_digest, write_atomically
from tilery.cache.identity import digest_of
from tilery.compiler.editing.edits import Edit, read_edit
from tilery.errors import FormatError, TileryWarning
from tilery.ir import PrimFunc
from tilery.passes.runner import watching_passes

_RECORD = "source.sha256"
_STAGE_NAME = re.compile(r"\d{2,}_\w+\.py")
_ORDINARY_MODE = 0o666


def dump(generated: Artifact, source: str, directory: Path) -> None:
    path = directory / _file_name(generated)
    folder = path.with_suffix("")
    stages = _stages(generated)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in stages.items():
            _write(folder / name, text)
        for old in folder.iterdir():
            if _STAGE_NAME.fullmatch(old.name) and old.name not in stages:
                old.unlink(missing_ok=True)
        if not _is_edited(path, source):
            _write(path, source)
            _write(folder / _RECORD, _digest(_encoded(source)))
    except OSError as error:
        raise FormatError(
            f"cannot write to TILERY_DUMP_DIR, which is {directory}: {error.strerror}",
            hint="set it to a directory that can be written, or unset it",
        ) from None


def find_override(generated: Artifact, source: str, directory: Path) -> Edit | None:
    """The kernel's file in `directory`, unless it is as it was dumped. Finding one is announced."""
    if not directory.is_dir():
        raise FormatError(
            f"TILERY_OVERRIDE_DIR is {directory}, which is not a directory",
            hint="set it to the directory that TILERY_DUMP_DIR filled, or unset it",
        )
    path = directory / _file_name(generated)
    if not _is_edited(path, source):
        return None
    edit = read_edit(path)
    warnings.warn(
        f"{generated.func.name} runs the override {path} from TILERY_OVERRIDE_DIR, not its generated source",
        TileryWarning,
        stacklevel=1,
    )
    return edit


def _file_name(artifact: Artifact) -> str:
    """It depends on neither the source lines nor Tilery's version, so that an edit outlives both."""
    options = artifact.options
    configs = sorted((key, repr(value)) for key, value in options.pass_configs.items())
    digest = digest_of(
        program_digest(artifact.func),
        str(options.target),
        (options.out_idx, options.settings, configs, options.compile_flags),
    )
    name = options.settings.kernel_name or artifact.func.name
    stem = name if re.fullmatch(r"\w+", name, re.ASCII) else identifier(name)
    return f"{stem[:80]}-{digest[:12]}{backend_for(options).source_suffix}"


def _is_edited(path: Path, source: str) -> bool:
    """A file that cannot be read counts, so that it is neither replaced nor passed over."""
    try:
        contents = path.read_bytes()
    except OSError:
        return path.is_symlink() or path.exists()
    try:
        dumped = (path.with_suffix("") / _RECORD).read_text(errors="replace")
    except OSError:
        dumped = None
    return contents != _encoded(source) and _digest(contents) != dumped


def _stages(artifact: Artifact) -> dict[str, str]:
    """Lowers the program again, since the cache keeps only the last stage."""
    from tilery.compiler.driver import lower

    seen: list[tuple[str, PrimFunc]] = [("traced", artifact.func)]
    with watching_passes(lambda name, func: seen.append((name, func))):
        lower(artifact.func, artifact.options)
    width = max(2, len(str(len(seen))))
    return {f"{number:0{width}}_{name}.py": func.script() for number, (name, func) in enumerate(seen)}


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest() + "\n"


def _write(path: Path, text: str) -> None:
    """An unchanged file is left alone, since an editor may have it open."""
    if not path.is_file() or path.read_bytes() != _encoded(text):
        write_atomically(path, _encoded(text), mode=_ORDINARY_MODE)
