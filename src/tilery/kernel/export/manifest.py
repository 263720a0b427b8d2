"""An export's `manifest.json`. Every later release reads it, so it holds nothing of today's internals."""

from __future__ import annotations

import hashlib
import json
import math
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilery.errors import FormatError

NAME = "manifest.json"
FORMAT = "tilery-export"
VERSION = 1

Manifest = dict[str, Any]


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def to_bytes(fields: Manifest) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, **fields}
    return json.dumps({**manifest, "digest": digest_of(manifest)}, indent=2, allow_nan=False).encode() + b"\n"


def digest_of(manifest: Manifest) -> str:
    fields = {key: value for key, value in manifest.items() if key != "digest"}
    return sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def read(folder: Path) -> Manifest:
    """The manifest of an export of any version."""
    if not (folder / NAME).is_file():
        reason = f"it has no {NAME}" if folder.is_dir() else "there is no such folder"
        raise FormatError(
            f"{folder} is not an exported kernel: {reason}", hint="name the folder that kernel.export wrote"
        )
    try:
        manifest = json.loads((folder / NAME).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{NAME} cannot be read ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise FormatError(f"{folder} is not an exported kernel: Tilery did not write its {NAME}")
    return manifest


def damaged(folder: Path, reason: str) -> FormatError:
    return FormatError(f"the export {folder} is damaged: {reason}", hint="copy it again, or export it again")


def value_to_json(value: Any) -> Any:
    """A user's option or tuned value. What JSON lacks is tagged, and an object is kept as its text."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, list):
        return [value_to_json(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": value_to_json(list(value))}
    if isinstance(value, Mapping):
        return {"dict": [value_to_json(list(pair)) for pair in value.items()]}
    return str(value)


def value_from_json(value: Any) -> Any:
    match value:
        case list():
            return [value_from_json(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(value_from_json(items))
        case {"dict": pairs}:
            return dict(value_from_json(pairs))
    return value
