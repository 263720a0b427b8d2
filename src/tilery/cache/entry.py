"""One kernel's entry: its key, and its `Artifact` as bytes.

    tilery-kernel 1\\n  SHA-256 of the key and all that follows\\n  JSON\\n  JSON\\n  binary

The two lines of JSON continue the table of the program, which the caller has just traced. So a hit
shares that program's variables and its present source lines. The second holds the lowered IR.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
from dataclasses import replace

from tilery.abi import Artifact, CompileOptions, KernelDefinition
from tilery.abi.artifact import LazyDefinitions
from tilery.cache import directory
from tilery.cache.codec import Encoder, decode
from tilery.cache.identity import code_digest, digest_of
from tilery.errors import Span
from tilery.ir import PrimFunc

_HEADER = b"tilery-kernel 1"
_STORED_APART = ("func", "options", "definitions", "binary")


class Entry:
    """The place in the cache of one program, with its options and whatever else decides its `Artifact`."""

    def __init__(self, func: PrimFunc, options: CompileOptions, *context: object) -> None:
        self._func, self._options = func, options
        self._encoder = Encoder()
        self._encoder.add(func)
        configs = {key: repr(value) for key, value in sorted(options.pass_configs.items())}
        self._encoder.add(replace(options, pass_configs=configs))
        self._given = list(self._encoder.values)
        self._spans = [value for value in self._given if isinstance(value, Span)]
        # Generated comments quote the text of a line.
        rows = [Span(*row[1:]).text if row[0] == "span" else row for row in self._encoder.rows]
        self._key_anywhere = digest_of(_HEADER, code_digest(), context, rows)
        self._key_in_place = digest_of(self._key_anywhere, self._spans)

    def load(self) -> Artifact | None:
        """None unless the entry is there and whole."""
        for key in (self._key_anywhere, self._key_in_place):
            header, _, rest = (directory.read(key) or b"").partition(b"\n")
            digest, _, payload = rest.partition(b"\n")
            if header == _HEADER and digest == _seal(key, payload):
                return self._decoded(*payload.split(b"\n", 2))
        return None

    def store(self, artifact: Artifact) -> None:
        names = [field.name for field in dataclasses.fields(artifact) if field.name not in _STORED_APART]
        parts = ({name: getattr(artifact, name) for name in names}, tuple(artifact.definitions))
        payload = b"\n".join([*map(self._encoded, parts), artifact.binary])
        key = self._key_in_place if self._names_a_line(artifact) else self._key_anywhere
        directory.write(key, b"\n".join([_HEADER, _seal(key, payload), payload]))

    def _encoded(self, value: object) -> bytes:
        start = len(self._encoder.rows)
        root = self._encoder.add(value)
        return json.dumps([root, self._encoder.rows[start:]], separators=(",", ":")).encode()

    def _decoded(self, fields: bytes, lowered: bytes, binary: bytes) -> Artifact:
        values = list(self._given)
        root, rows = json.loads(fields)
        decode(rows, values)

        def definitions() -> tuple[KernelDefinition, ...]:
            root, rows = json.loads(lowered)
            decode(rows, all_values := list(values))
            return tuple(all_values[root])

        lazy = LazyDefinitions(definitions)
        return Artifact(self._func, self._options, definitions=lazy, binary=binary, **values[root])

    def _names_a_line(self, artifact: Artifact) -> bool:
        """Whether moving the program would change the artifact: it then spells out one of its files."""
        from tilery.backends.cfamily.text import string_literal

        files = {os.path.basename(span.file) for span in self._spans}
        spellings = files | {string_literal(file)[1:-1] for file in files}
        texts = (artifact.kernel_source, artifact.host_source, *artifact.remarks)
        if artifact.options.target.is_gpu and any(
            json.dumps(file)[1:-1].encode() in artifact.binary for file in files
        ):
            return True
        return any(spelling in text for spelling in spellings for text in texts)


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).hexdigest().encode()
