"""Where a kernel runs, and what that place can do."""

from tilery.targets.cpu import CpuModel
from tilery.targets.target import Target, TargetLike

__all__ = ["CpuModel", "Target", "TargetLike"]
