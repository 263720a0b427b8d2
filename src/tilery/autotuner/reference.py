"""Judges candidates by the user's reference program, which only ever runs in the caller's process."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilery.arrays import places, pytorch
from tilery.autotuner.measuring import host_lock
from tilery.autotuner.measuring.snapshot import Snapshot
from tilery.autotuner.measuring.trial import Results, median_ms
from tilery.autotuner.options import TuningOptions
from tilery.autotuner.workload import Workload
from tilery.errors import ArgumentError
from tilery.profiler import torch_assert_close
from tilery.profiler.libraries import for_user, to_numpy
from tilery.targets import Target


class _Run(NamedTuple):
    returned: list[Any]
    arguments: list[Any]  # as the reference left them
    like: Any  # an array of the library that it works in


class Reference:
    """The reference on one workload. `written` names, by position, the inputs that some candidate writes."""

    def __init__(
        self,
        options: TuningOptions,
        workload: Workload,
        inputs: Snapshot,
        written: Mapping[int, str],
        target: Target,
    ) -> None:
        assert options.ref_prog is not None
        self._options, self._target = options, target
        self._program = options.ref_prog
        self._workload = workload
        self._inputs = inputs
        self._written = dict(sorted(written.items()))
        self._omitted = _omitted(self._program, len(workload.arguments), written)
        self._takes_numpy = False

    @functools.cached_property
    def run(self) -> _Run:
        try:
            return self._call()
        except (AttributeError, TypeError) as refusal:
            if self._workload.originals is not None or not pytorch.is_tensor(for_user(np.empty(0))):
                raise
            # Something else may have imported PyTorch into a program that is written with NumPy.
            self._takes_numpy = True
            try:
                return self._call()
            except (AttributeError, TypeError):
                raise refusal from None

    @functools.cached_property
    def _changed(self) -> list[int]:
        """The positions of the arrays that the reference writes to."""
        pairs = enumerate(zip(self.run.arguments, self._workload.arguments, strict=True))
        return [
            slot
            for slot, (new, old) in pairs
            if isinstance(new, np.ndarray) and new.tobytes() != old.tobytes()
        ]

    def _call(self) -> _Run:
        arrays = self._inputs.thaw()
        converted = self._for_user(arrays)
        returned = self._program(*(arguments := self._taken(converted)))
        arrays = [
            to_numpy(new) if places.kind_of(new) else old for new, old in zip(converted, arrays, strict=True)
        ]
        listed = [] if returned is None else returned if isinstance(returned, list | tuple) else [returned]
        like = next((each for each in (*arguments, *listed) if hasattr(each, "__dlpack__")), None)
        return _Run(list(listed), arrays, like)

    def _for_user(self, arrays: list[Any]) -> list[Any]:
        originals = self._workload.originals
        if originals is None:
            converted = arrays if self._takes_numpy else [for_user(each, self._target) for each in arrays]
        else:
            pairs = zip(arrays, originals, strict=True)
            converted = [
                places.moved_like(new, old) if isinstance(new, np.ndarray) else old for new, old in pairs
            ]
        return converted

    def _taken(self, arguments: list[Any]) -> list[Any]:
        return [each for slot, each in enumerate(arguments) if slot not in self._omitted]

    def latency_ms(self) -> float | None:
        """A reference that checks nothing is only a yardstick, and its failure loses no search."""
        try:
            changed = self._changed  # Its first call may tune kernels of its own, so not under the lock.
            arrays = self._for_user(self._inputs.thaw())
            originals = [(arrays[slot], self._workload.arguments[slot]) for slot in changed]
            budget = self._options.warmup, self._options.rep
            with host_lock.timing():
                return median_ms(self._program, self._taken(arrays), originals, *budget, self._target.is_gpu)
        except Exception:
            return None

    def objection(self, results: Results) -> str | None:
        """What is wrong with a candidate's results, if anything."""
        options, compared = self._options, self._compared(results)
        try:
            if options.manual_check_prog is not None:
                like = self.run.like
                ours = [places.moved_like(np.array(result), like) for _, result, _ in compared]
                theirs = [_copy_like(expected, like) for _, _, expected in compared]
                verdict = options.manual_check_prog(ours, theirs)
                is_false = getattr(verdict, "shape", None) == () and not verdict
                return "manual_check_prog returned False" if verdict is False or is_false else None
            with host_lock.working():
                for name, result, expected in compared:
                    if expected is not None:
                        tolerances = options.rtol, options.atol, options.max_mismatched_ratio
                        torch_assert_close(
                            result,
                            expected,
                            *tolerances,
                            check_dtype=False,
                            base_name=name,
                            ref_name="the reference",
                        )
        except Exception as error:
            detail = " ".join(str(error).split()) or type(error).__name__
            return f"wrong result, a mismatch with the reference: {detail}"
        return None

    def _compared(self, results: Results) -> list[tuple[str, Any, Any]]:
        """The name of each result, with the candidate's value and the reference's."""
        run, before = self.run, self._workload.arguments
        outputs = [(f"result {number}", array) for number, array in enumerate(results.returned)]
        in_place = {
            slot: (name, results.written.get(slot, before[slot])) for slot, name in self._written.items()
        }
        everything = outputs + list(in_place.values())
        if run.returned and len(run.returned) == len(everything):
            return [(*ours, theirs) for ours, theirs in zip(everything, run.returned, strict=True)]
        if len(run.returned) != len(outputs):
            raise ArgumentError(
                f"ref_prog returns {len(run.returned)} results, but the kernel returns {len(outputs)} "
                f"and writes {len(in_place)} of its arguments",
                hint="return what the kernel returns, and then perhaps each argument that it writes; "
                "a None is not compared",
            )
        # Beside outputs, an argument that the reference leaves alone is the kernel's workspace.
        return [(*ours, theirs) for ours, theirs in zip(outputs, run.returned, strict=True)] + [
            (*ours, run.arguments[slot])
            for slot, ours in in_place.items()
            if not outputs or slot in self._changed
        ]


def _omitted(program: Callable[..., Any], count: int, written: Collection[int]) -> Collection[int]:
    """A reference may take only the inputs that the kernel does not write, and return the others."""

    def takes(arguments: int) -> bool:
        try:
            inspect.signature(program).bind(*range(arguments))
        except TypeError:
            return False
        except ValueError:  # It has no signature.
            pass
        return True

    return written if not takes(count) and takes(count - len(written)) else ()


def _copy_like(value: Any, like: Any) -> Any:
    return places.moved_like(np.array(to_numpy(value)), like) if hasattr(value, "__dlpack__") else value
