"""`@autotune` and `AutoTuner`: the search for a kernel's fastest config, and its records."""

from tilery.autotuner.decorator import TunedFunction, autotune
from tilery.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from tilery.autotuner.problem import TuningError
from tilery.autotuner.tuner import AutoTuner, AutotuneResult

__all__ = [
    "AutoTuner",
    "AutotuneResult",
    "TunedFunction",
    "TuningError",
    "autotune",
    "get_autotune_inputs",
    "set_autotune_inputs",
]
