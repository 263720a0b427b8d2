"""What a section measures with: contenders are checked, then raced, and what is missing is named."""

import importlib
import importlib.util
import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import tables, timing
from benchmarks.results import COST, SECONDS, SPEED, Result, Section

_LIBRARY_NAMES = {"torch": "PyTorch", "numba": "Numba", "triton": "Triton", "tilelang": "TileLang"}
# The part of a race's time for one of many small ones, none of which decides a goal alone.
BRIEF = 0.4


@dataclass(frozen=True)
class Options:
    is_timing: bool = True
    seconds: float = 2.5
    model: str | None = None
    data: Path | None = None
    entries: int = 10**7
    sparse_dtype: str = "float64"


class WrongResult(Exception):
    pass


class Missing(Exception):
    """Ends a section that cannot go on. Its arguments are what is missing, and why."""


def check(name, result, expected, tolerance):
    """No element may be off by more than `tolerance` times the largest expected one."""
    result, expected = np.asarray(result), np.asarray(expected)
    if result.shape != expected.shape:
        raise WrongResult(f"{name} has the shape {result.shape}, not {expected.shape}")
    error, allowed = np.abs(result.astype(np.float64) - expected).max(), tolerance * np.abs(expected).max()
    if not error <= allowed < np.inf:
        raise WrongResult(f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed")


class Bench:
    """Collects one section's results."""

    def __init__(self, options, show=print):
        self.options, self.section, self._show = options, Section(), show

    def skip(self, what, reason):
        if what not in self.section.skipped:
            self.section.skipped[what] = reason
            self._show(f"  skipped: {what} ({reason})")

    def require(self, module):
        if importlib.util.find_spec(module) is None:
            raise Missing(_LIBRARY_NAMES.get(module, module), "not installed")
        return importlib.import_module(module)

    def optional(self, module):
        """The module, or None for a section that can go on without it."""
        try:
            return self.require(module)
        except Missing as missing:
            self.skip(*missing.args)
            return None

    def record(self, work, value, unit, **fields):
        result = Result(work, float(value), unit, **fields)
        self.section.results.append(result)
        self._show(f"  {tables.line(result)}")

    def race(
        self, work, ours, *peer_groups, expected=None, tolerance=1e-4, view=np.asarray,
        flops=None, bytes=None, input="", unit=SPEED, effort=1,
    ):  # fmt: skip
        """Check every function, then time each of `ours` against the fastest of each group of peers.

        `ours` and the groups map names to functions of no arguments. `view` makes an array of a result, to
        compare with `expected`: by default the first peer's. `expected`, `tolerance`, `flops` and `bytes` may
        be dicts by name, where None stands for all other names.
        """
        peers = {name: function for group in peer_groups for name, function in group.items()}
        assert not ours.keys() & peers.keys()
        for name, function in (peers | ours).items():
            result = view(function())
            if expected is None:
                expected = np.array(result)
            title = ", ".join(filter(None, (work, input, name)))
            check(title, result, _for(name, expected), _for(name, tolerance))
        if not self.options.is_timing:
            self._show(f"  checked: {', '.join(filter(None, (work, input)))}")
            return
        turns = timing.take_turns(ours | peers, effort * self.options.seconds)
        # The best turn counts, since a noisy machine only ever adds time.
        best = {name: min(turns[name]).seconds for name in turns}
        crowded = {name for name in turns if all(each.was_crowded for each in turns[name])}
        for name in ours:
            facts = {"variant": name, "input": input, "seconds": best[name]}
            facts |= {"flops": _for(name, flops), "bytes": _for(name, bytes)}
            if not peers:
                self.record(work, best[name], SECONDS, **facts, was_crowded=name in crowded)
            for group in filter(None, peer_groups):
                fastest, power = min(group, key=best.get), {SPEED: 1, COST: -1}[unit]
                rounds = zip(turns[fastest], turns[name], strict=True)
                self.record(
                    work, (best[fastest] / best[name]) ** power, unit, **facts,
                    peer="the faster of " * (len(group) > 1) + " and ".join(group),
                    fastest_peer=fastest, peer_seconds=best[fastest],
                    median_of_rounds=statistics.median(a.seconds / b.seconds for a, b in rounds) ** power,
                    was_crowded=bool(crowded & {name, *group}),
                )  # fmt: skip


def _for(name, value):
    return value.get(name, value.get(None)) if isinstance(value, dict) else value
