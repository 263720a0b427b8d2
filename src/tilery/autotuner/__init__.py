"""`@autotune` and `AutoTuner`. A call that gives a tuned value compiles directly; searching is refused."""

from tilery.autotuner.inputs import get_autotune_inputs, set_autotune_inputs
from tilery.autotuner.tuner import AutoTuner, TunedFunction, autotune

__all__ = ["AutoTuner", "TunedFunction", "autotune", "get_autotune_inputs", "set_autotune_inputs"]
