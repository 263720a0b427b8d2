"""Runs PTX with no GPU, and finds races, bad addresses, undefined data and deadlocks in it.

It shares no code with the compiler, so that it can judge it.
"""

from tilery.ptxsim.faults import SimulationError
from tilery.ptxsim.launch import run
from tilery.ptxsim.report import Counts, Report
from tilery.ptxsim.tensor_maps import TensorMap

__all__ = ["Counts", "Report", "SimulationError", "TensorMap", "run"]
