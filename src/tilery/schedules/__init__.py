"""Default schedules: a plain loop nest becomes a tile program for the target, with no tuning."""

from tilery.schedules.explanation import Schedule, explain

__all__ = ["Schedule", "explain"]
