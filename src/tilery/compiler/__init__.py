"""From a front-end function to an `Artifact`."""

from tilery.compiler.backends import backend_for
from tilery.compiler.driver import compile_artifact

__all__ = ["backend_for", "compile_artifact"]
