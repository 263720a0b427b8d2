"""The rules, in the order in which they are tried. Each gives a `Choice`, or None if the work is not its."""

from __future__ import annotations

from tilery.schedules.machine import Machine
from tilery.schedules.normalize.forms import Fused
from tilery.schedules.rules.elementwise import elementwise
from tilery.schedules.rules.gemv import gemv
from tilery.schedules.rules.low_batch_gemv import low_batch_gemv
from tilery.schedules.rules.matmul import matmul
from tilery.schedules.rules.reduction import reduction
from tilery.schedules.rules.transpose import transpose
from tilery.schedules.tiling import Choice

RULES = (matmul, gemv, low_batch_gemv, reduction, transpose, elementwise)


def choose(work: Fused, machine: Machine) -> Choice | None:
    return next(filter(None, (rule(work, machine) for rule in RULES)), None)
