"""`tilery.env`: the process's settings."""

from tilery.settings import default_target, disable_cache, enable_cache, is_cache_enabled

__all__ = ["disable_cache", "enable_cache", "get_default_target", "is_cache_enabled"]


def get_default_target() -> str:
    return default_target() or "auto"
