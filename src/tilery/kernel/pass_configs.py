"""The keys of `pass_configs`. Any key is accepted."""

from __future__ import annotations

from enum import EnumType, StrEnum, auto
from typing import Any

from tilery.passes.runner import VERIFY_PASSES


def _key_for(member: str) -> str:
    return member.lower().replace("_", ".", 1)


class _OpenEnum(EnumType):
    """Also answers for the members that other TileLang releases have, all of which are hints."""

    def __getattr__(cls, name: str) -> Any:
        if not name.startswith(("TL_", "TIR_", "CUDA_", "TILERY_")):
            raise AttributeError(f"{cls.__name__} has no member {name}")
        return cls.__members__.get(name, _key_for(name))


class PassConfigKey(StrEnum, metaclass=_OpenEnum):
    @staticmethod
    def _generate_next_value_(name: str, start: int, count: int, last_values: list[Any]) -> str:
        return _key_for(name)

    TILERY_VERIFY_PASSES = VERIFY_PASSES

    TL_ENABLE_FAST_MATH = auto()
    TL_DISABLE_THREAD_STORAGE_SYNC = auto()
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"

    TL_CONFIG_INDEX_BITWIDTH = auto()
    TL_DEVICE_COMPILE_FLAGS = auto()
    TL_DISABLE_DATA_RACE_CHECK = auto()
    TL_DISABLE_TMA_LOWER = auto()
    TL_DISABLE_VECTORIZE_256 = auto()
    TL_DISABLE_WARP_SPECIALIZED = auto()
    TL_DISABLE_WGMMA = auto()
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = auto()
    TL_ENABLE_ASYNC_COPY = auto()
    TL_LAYOUT_VISUALIZATION_ENABLE = auto()
    TL_LAYOUT_VISUALIZATION_FORMATS = auto()
    TL_PTXAS_REGISTER_USAGE_LEVEL = auto()
