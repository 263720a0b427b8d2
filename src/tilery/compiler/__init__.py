"""From a front-end function to an `Artifact`. The passes, in `driver`, are imported on a cache miss."""

from tilery.backends.registry import backend_for
from tilery.compiler.cached import compile_cached

__all__ = ["backend_for", "compile_cached"]
