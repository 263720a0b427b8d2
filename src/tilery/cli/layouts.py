"""`tilery show --stage layout`: which thread holds each element of each fragment."""

from __future__ import annotations

from typing import Any

from tilery.abi import Artifact
from tilery.backends.gpu.tiles import collect_placements
from tilery.backends.gpu.tiles.homes import Placement
from tilery.compiler.driver import lower
from tilery.ir import build
from tilery.layout.drawing import draw, holders


def describe_layouts(artifact: Artifact) -> tuple[str, list[dict[str, Any]]]:
    # An artifact keeps no layouts, and may have come from the cache.
    with collect_placements() as placements:
        lower(artifact.func, artifact.options)
    text = "\n\n".join(map(_describe, placements)) or f"{artifact.func.name} has no fragments"
    return text, [_as_data(placement) for placement in placements]


def _describe(placement: Placement) -> str:
    fragment, (first, count), layout = placement
    title = f"{fragment.name}: {fragment.dtype} {build.static_ints(fragment.shape)}"
    if layout is None:
        return f"{title}, in shared memory"
    registers = f"{layout.register_count} register{'s' * (layout.register_count > 1)}"
    title += f", in {registers} of each of threads {first}:{first + count}"
    if not layout.leaders(count).all():
        title += "; several hold each element, and the first is shown"
    return f"{title}\n{draw(layout, first)}"


def _as_data(placement: Placement) -> dict[str, Any]:
    fragment, group, layout = placement
    data = {"name": fragment.name, "dtype": fragment.dtype, "shape": build.static_ints(fragment.shape)}
    if layout is None:
        return {**data, "threads": None, "registers": None}
    threads, registers = holders(layout)
    return {**data, "threads": (threads + group.first).tolist(), "registers": registers.tolist()}
