"""One kernel for each program, target and set of compile-time arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

from tilery.arrays import places
from tilery.ir import PrimFunc
from tilery.kernel import Kernel, compile
from tilery.schedules.machine import Machine
from tilery.targets import Target, TargetLike
from tilery.targets.target import is_unchosen


def resolve(target: TargetLike, array: Any) -> str:
    """The spec of `target`. If nobody chose one, it is that of the device which holds `array`."""
    if isinstance(target, str) and target != "auto":
        return target
    is_guess = is_unchosen() if isinstance(target, str) else Target(target).is_guess
    return (places.kind_of(array) or "cpu") if is_guess else str(Target(target))


@functools.cache
def kernel_for(program: Callable[..., PrimFunc], spec: str, *arguments: Hashable) -> Kernel:
    """`program(machine, *arguments)`, whose last parameter is its result."""
    with Target(spec) as target:
        return compile(program(Machine(target), *arguments), out_idx=[-1], target=target)
