"""Digests that say when two programs, two copies of Tilery or two machines are the same."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterator

from tilery import settings
from tilery.cache.codec import Encoder
from tilery.drivers.devices import attached
from tilery.drivers.processor import host_arch, host_features, host_model
from tilery.ir import PrimFunc
from tilery.targets import Target, TargetLike

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# Fixed for good, since a release that learnt of another feature would otherwise orphan every tuning record.
_FINGERPRINTED = frozenset(
    ["neon", "sse4.1", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"]
)


def digest_of(*parts: object) -> str:
    """For values whose `ascii` is the same in every process."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def program_digest(func: PrimFunc) -> str:
    """Covers the structure and the names, but not where the source is."""
    encoder = Encoder(with_spans=False)
    encoder.add(func)
    return digest_of(encoder.rows)


def machine_fingerprint(target: TargetLike = "auto") -> str:
    """Equal only where timings on `target` can be compared."""
    processor = host_arch(), host_model(), sorted(host_features() & _FINGERPRINTED)
    resolved = Target(target)
    gpu = [device.name] if (device := attached(resolved.kind)) else []
    return digest_of(str(resolved), processor, settings.usable_cores(), settings.num_threads(), *gpu)[:32]


@functools.cache
def code_digest() -> str:
    """Covers the contents of Tilery's own files, but neither their times nor where they are."""
    digest = hashlib.sha256()
    for path in sorted(_files_under(_PACKAGE)):
        contents = _read(path)
        digest.update(f"{path.removeprefix(_PACKAGE)} {len(contents)}\n".encode())
        digest.update(contents)
    return digest.hexdigest()


def _read(path: str) -> bytes:
    """Makes half the system calls that `open` would, which shows over hundreds of files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return b"".join(iter(lambda: os.read(descriptor, 1 << 16), b""))
    finally:
        os.close(descriptor)


def _files_under(directory: str) -> Iterator[str]:
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):
                continue
            if entry.is_dir():
                yield from _files_under(entry.path)
            elif not entry.name.endswith(("~", ".pyc")):
                yield entry.path
