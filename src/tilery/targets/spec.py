"""Reads a target's spec, a string or a dict, into a kind and checked options."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilery.errors import TargetError, choices_hint
from tilery.targets.cpu import INSTRUCTION_SETS
from tilery.targets.limits import Limits


class Spec(NamedTuple):
    kind: str
    options: dict[str, int | str]
    is_gpu: bool


class _Choice(NamedTuple):
    """An option whose value is text."""

    pattern: str
    described: str


_COUNT = None  # an option whose value is a positive integer

_Options = Mapping[str, _Choice | None]
_GPU: _Options = {"arch": _Choice(r"[\w.:+-]+", "a name"), **dict.fromkeys(Limits._fields, _COUNT)}
_CUDA: _Options = {**_GPU, "arch": _Choice(r"sm_\d{2,3}[af]?", "a name such as sm_80 or sm_90a")}
_HOST_KINDS: dict[str, _Options] = {
    "cpu": {
        "isa": _Choice("|".join(map(re.escape, INSTRUCTION_SETS)), f"one of {', '.join(INSTRUCTION_SETS)}"),
        "vector_bytes": _Choice("16|32|64", "16, 32 or 64"),
    },
    "interpreter": {},
}
_GPU_KINDS: dict[str, _Options] = {
    "cuda": _CUDA,
    "cuda-sim": _CUDA,
    "hip": {**_GPU, "arch": _Choice(r"gfx[0-9a-f]{3,4}", "a name such as gfx90a or gfx942")},
    **dict.fromkeys(("metal", "opencl", "vulkan", "webgpu"), _GPU),
}
_KINDS = _HOST_KINDS | _GPU_KINDS
_KIND_ALIASES = {"c": "cpu", "llvm": "cpu", "rocm": "hip"}
# TVM's spellings.
_GPU_OPTION_ALIASES = {
    "mcpu": "arch",
    "max_num_threads": "max_threads_per_block",
    "thread_warp_size": "warp_size",
}


def parse_spec(spec: object) -> Spec:
    if isinstance(spec, str):
        given = _split(spec)
    elif isinstance(spec, Mapping):
        given = dict(spec)
    else:
        raise TargetError(
            f"a target is a string or a dict, not {spec!r}",
            hint='pass one such as "cpu" or {"kind": "cuda", "arch": "sm_90a"}',
        )
    kind = given.pop("kind", None)
    if not isinstance(kind, str) or not kind:
        raise TargetError(f"the target {spec!r} names no kind", hint=choices_hint("", _KINDS))
    kind = _KIND_ALIASES.get(kind, kind)
    is_gpu = given.pop("gpu", kind in _GPU_KINDS) in (True, "true", "1")
    if kind not in _KINDS and not is_gpu:
        raise TargetError(f"unknown target {kind!r}", hint=choices_hint(kind.lower(), _KINDS))
    if kind in _KINDS and is_gpu != (kind in _GPU_KINDS):
        raise TargetError(f"the {kind} target is {'no' if is_gpu else 'a'} GPU", hint='leave out "gpu"')
    options: dict[str, int | str] = {"arch": "sm_80"} if kind == "cuda-sim" else {}
    for key, value in given.items():
        name = _GPU_OPTION_ALIASES.get(key, key) if is_gpu else key
        options[name] = _checked(kind, name, value)
    return Spec(kind, dict(sorted(options.items())), is_gpu)


def format_spec(spec: Spec) -> str:
    unknown_gpu = [] if spec.kind in _KINDS else ["-gpu=true"]
    return " ".join([spec.kind, *unknown_gpu, *(f"-{name}={value}" for name, value in spec.options.items())])


def _split(text: str) -> dict[Any, Any]:
    kind, *words = text.split() or [""]
    given = {"kind": kind}
    for word in words:
        option = re.fullmatch(r"--?([\w-]+)=(.+)", word)
        if option is None:
            raise TargetError(
                f"cannot read {word!r} in the target {text!r}",
                hint='write an option as -name=value, as in "cuda -arch=sm_90a"',
            )
        given[option[1].replace("-", "_")] = option[2]
    return given


def _checked(kind: str, name: str, value: object) -> int | str:
    known = _KINDS.get(kind, _GPU)
    if name not in known:
        hint = choices_hint(str(name).lower(), known) if known else "it takes none"
        raise TargetError(f"the {kind} target has no option {name!r}", hint=hint)
    pattern, described = known[name] or (r"[1-9]\d{0,17}", "a positive integer")
    text = str(value)
    if not isinstance(value, str | numbers.Integral) or not re.fullmatch(pattern, text):
        raise TargetError(f"{name} of the {kind} target must be {described}, but is {value!r}")
    return int(text) if text.isdecimal() else text
