"""What a GPU kernel needs in order to run, as an artifact's `binary` holds it.

    tilery-gpu 1\\n  JSON\\n  the parts, one after another

Exports keep this, so it holds no IR, and later releases must go on reading it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from tilery.abi import Artifact, Binding, KernelDefinition, KernelOptions, ScalarBinding
from tilery.abi.definition import Dim3
from tilery.backends.gpu.host.signature import Parameter
from tilery.dtypes import DType
from tilery.errors import MALFORMED, FormatError

_HEADER = b"tilery-gpu 1"


@dataclass(frozen=True, slots=True)
class Entry:
    """The function of one launch."""

    symbol: str
    definition: KernelDefinition  # without its body
    parameters: tuple[Parameter, ...]
    shared_bytes: int
    reports: Any = None  # JSON, if it prints or faults through a buffer
    notes: Any = None  # JSON, for the back end's own use
    is_cooperative: bool = False  # whether all of its blocks must run at once

    @property
    def block(self) -> Dim3:
        return self.definition.block_dim

    @property
    def cluster(self) -> Dim3 | None:
        return self.definition.options.cluster_dim


@dataclass(frozen=True, slots=True)
class Program:
    source: str
    entries: tuple[Entry, ...]
    parts: Mapping[str, bytes]  # what the target's compiler made, such as "cubin"
    alignment: int = 1  # what the code assumes of its arrays' addresses
    index_bits: int = 64
    edited_file: str | None = None
    compile_flags: tuple[str, ...] = ()

    def to_bytes(self) -> bytes:
        fields = {
            "entries": [
                asdict(replace(each, definition=replace(each.definition, body=None))) for each in self.entries
            ],
            "parts": {name: len(data) for name, data in self.parts.items()},
            "alignment": self.alignment,
            "index_bits": self.index_bits,
        }
        return b"\n".join([_HEADER, json.dumps(fields).encode(), b"".join(self.parts.values())])

    @staticmethod
    def of(artifact: Artifact) -> Program:
        header, _, content = artifact.binary.partition(b"\n")
        if header != _HEADER:
            raise FormatError(
                f"the binary of {artifact.plan.name} has the format {header[:40]!r}, and not {_HEADER!r}",
                hint="upgrade Tilery, or compile the kernel again with this release",
            )
        try:
            return Program._read(content, artifact)
        except MALFORMED as error:
            raise FormatError(
                f"the binary of {artifact.plan.name} is damaged ({error!r:.200})",
                hint="compile the kernel again",
            ) from error

    @staticmethod
    def _read(content: bytes, artifact: Artifact) -> Program:
        text, data = content.split(b"\n", 1)
        fields = json.loads(text)
        parts, start = {}, 0
        for name, size in fields["parts"].items():
            parts[name], start = data[start : start + size], start + size
        return Program(
            artifact.kernel_source,
            tuple(map(_entry, fields["entries"])),
            parts,
            fields["alignment"],
            fields["index_bits"],
            artifact.edited_file,
            artifact.options.compile_flags,
        )


def _entry(fields: dict[str, Any]) -> Entry:
    def typed(stored: dict[str, Any]) -> dict[str, Any]:
        return {**stored, "dtype": DType(stored["dtype"])}

    stored = fields["definition"]
    cluster = stored["options"]["cluster_dim"]
    definition = KernelDefinition(
        buffers=tuple(Binding(**typed(each)) for each in stored["buffers"]),
        tensor_maps=tuple(Binding(**typed(each)) for each in stored["tensor_maps"]),
        scalars=tuple(ScalarBinding(**typed(each)) for each in stored["scalars"]),
        block_dim=tuple(stored["block_dim"]),
        body=None,
        options=KernelOptions(**{**stored["options"], "cluster_dim": cluster and tuple(cluster)}),
    )
    parameters = tuple(
        Parameter(kind, name, DType(dtype), position, axis, tuple(box), swizzle)
        for kind, name, dtype, position, axis, box, swizzle in fields["parameters"]
    )
    return Entry(**{**fields, "definition": definition, "parameters": parameters})
