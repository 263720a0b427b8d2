"""Float weights, laid out once as the kernels of a target read them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from tilery import dtypes
from tilery.dtypes import DType
from tilery.errors import ArgumentError
from tilery.kernel.transfer import to_device
from tilery.ops.compiling import resolve
from tilery.ops.kernels.panels import depth_steps
from tilery.ops.operands import aligned_zeros, describe, on_host
from tilery.targets import Target, TargetLike


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """The result of `pack`. The layout is not a stored format.

    For a CPU it is `values[panel, input, output]`, with a micro-kernel's outputs in each panel, and zeros
    up to whole steps of inputs. Other targets tile a matrix as they read it, so it stays as it is.
    """

    shape: tuple[int, int]
    dtype: DType
    target: str
    values: Any = field(repr=False)

    @property
    def nbytes(self) -> int:
        return int(self.values.size) * self.dtype.bytes


def pack(weight: Any, *, target: TargetLike = "auto") -> PackedWeight:
    """A copy of an (outputs, inputs) matrix on `target`'s device, which `linear` need not rearrange."""
    (n, k), dtype = describe("pack", "weight", weight, 2)
    if not n * k:
        raise ArgumentError(f"pack: weight must not be empty, but has the shape {(n, k)}")
    spec, source = resolve(target, weight), on_host("pack", "weight", weight)
    chosen = Target(spec)
    if chosen.kind != "cpu":
        return PackedWeight(
            (n, k), dtype, spec, to_device(source, chosen) if chosen.is_gpu else source.copy()
        )
    width, (steps, depth) = chosen.cpu.panel_lanes(dtypes.float32), depth_steps(k, chosen.cpu)
    values = aligned_zeros((-(-n // width), steps * depth, width), dtype)
    for panel, first in zip(values, range(0, n, width), strict=True):
        rows = source[first : first + width]
        panel[:k, : len(rows)] = rows.T
    return PackedWeight((n, k), dtype, spec, values)
