"""The limits of GPUs, by architecture and by kind, and the one order in which they are looked up."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import NamedTuple

from tilery.drivers.devices import attached
from tilery.errors import TileryWarning, levels_to_user


class Limits(NamedTuple):
    max_shared_memory_per_block: int
    max_threads_per_block: int
    warp_size: int


def _rows(names: str, shared_kib: int, warp_size: int) -> dict[str, Limits]:
    return dict.fromkeys(names.split(), Limits(shared_kib * 1024, 1024, warp_size))


# NVIDIA's shared memory is the most that a block can opt in to.
ARCHITECTURES = {
    **_rows("sm_50 sm_52 sm_53 sm_60 sm_61 sm_62", 48, 32),
    **_rows("sm_70 sm_72", 96, 32),
    **_rows("sm_75", 64, 32),
    **_rows("sm_80 sm_87", 163, 32),
    **_rows("sm_86 sm_89 sm_120 sm_120a sm_120f sm_121 sm_121a sm_121f", 99, 32),
    **_rows("sm_90 sm_90a sm_100 sm_100a sm_100f sm_103 sm_103a sm_103f", 227, 32),
    **_rows("gfx900 gfx906 gfx908 gfx90a gfx940 gfx941 gfx942", 64, 64),
    **_rows("gfx950", 160, 64),
    **_rows("gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201", 64, 32),
}

# What is safe to assume of any device of a kind.
_ASSUMED = {
    "cuda": Limits(49152, 1024, 32),
    "cuda-sim": Limits(49152, 1024, 32),
    "hip": Limits(65536, 1024, 64),
    "metal": Limits(32768, 256, 32),
}
_ASSUMED_OF_ANY_GPU = Limits(16384, 128, 1)

_warned: set[tuple[str, str]] = set()


def known_limit(name: str, kind: str, options: Mapping[str, int | str]) -> int | None:
    """The spec's value, else the attached device's, else the architecture's."""
    if name in options:
        return int(options[name])
    if (device := attached(kind)) is not None:
        return int(getattr(device.limits, name))
    return getattr(ARCHITECTURES.get(str(options.get("arch"))), name, None)


def safe_limit(name: str, kind: str, options: Mapping[str, int | str]) -> int:
    """The known value, or else one that any device of the kind has."""
    return known_limit(name, kind, options) or int(getattr(_ASSUMED.get(kind, _ASSUMED_OF_ANY_GPU), name))


def resolve_limit(name: str, kind: str, options: Mapping[str, int | str]) -> int:
    """The known value, or else a safe one with a warning."""
    value = safe_limit(name, kind, options)
    if known_limit(name, kind, options) is None and (kind, name) not in _warned:
        _warned.add((kind, name))
        warnings.warn(
            f"the {kind} target does not give {name}, so {value} is assumed; "
            f'set it with "{kind} -{name}=VALUE"',
            TileryWarning,
            stacklevel=levels_to_user(),
        )
    return value
