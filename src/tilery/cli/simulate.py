"""`tilery check`: run a .ptx or .cu file in the simulator, and print what it finds beside the source."""

from __future__ import annotations

import codecs
import linecache
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilery.cli.findings import simulated
from tilery.cli.reporting import Report, UsageError
from tilery.drivers.nvrtc import compile_to_ptx, header_options
from tilery.errors import choices_hint
from tilery.ptxsim import TensorMap
from tilery.ptxsim.launch import run_entry
from tilery.ptxsim.parser import Entry, Variable, parse

_ASSUMED_ARRAY, _ASSUMED_INTEGER, _ASSUMED_FLOAT = "float32[1048576]", "256", "1.0"
_ASSUMED_BLOCK, _ASSUMED_SHARED_BYTES = (128,), 48 * 1024
_ARGUMENT_HINT = (
    "an argument is a number, null, a .npy file, an array such as float16[64,32] or int32[8]=0, "
    "or a tensor map as ARRAY@BOX/SWIZZLE, such as float16[256,64]@64,64/128"
)


def simulate(
    reference: str,
    arguments: Sequence[str],
    grid: str | None,
    block: str | None,
    cluster: str | None,
    shared_bytes: int | None,
    options: Sequence[str],
    seed: int,
    arch: str,
) -> Report:
    entry = _load_entry(reference, options, arch)
    if len(arguments) > len(entry.parameters):
        raise UsageError(f"{entry.name} takes {len(entry.parameters)} arguments, but got {len(arguments)}")
    assumed = [_assume(parameter) for parameter in entry.parameters[len(arguments) :]]
    texts, rng = [*arguments, *assumed], np.random.default_rng(seed)
    values = [
        _argument(text, parameter, rng) for text, parameter in zip(texts, entry.parameters, strict=True)
    ]
    together = _sizes(cluster) if cluster else entry.required_cluster
    blocks = _sizes(grid) if grid else together or (1,)
    threads = _sizes(block) if block else entry.required_block or entry.largest_block or _ASSUMED_BLOCK
    title = f"{entry.name}: grid {blocks}, block {threads}" + f", cluster {together}" * bool(together)
    title = title.replace(",)", ")")
    if assumed:
        title += f"; assumed the arguments {' '.join(assumed)}"
    if shared_bytes is None:
        shared_bytes = _ASSUMED_SHARED_BYTES * entry.uses_dynamic_shared
        title += f"; assumed --shared-bytes {shared_bytes}" * entry.uses_dynamic_shared
    data = {"kernel": entry.name, "grid": blocks, "block": threads, "cluster": together, "arguments": texts}
    return simulated(title, data, lambda: [run_entry(entry, blocks, threads, values, shared_bytes, together)])


def _load_entry(reference: str, options: Sequence[str], arch: str) -> Entry:
    match = re.fullmatch(r"(.+\.(ptx|cu))(?::(.+))?", reference, re.IGNORECASE)
    if not match:
        raise UsageError(f"{reference} is not a .py, .ptx or .cu file")
    file, suffix, name = match[1], match[2].lower(), match[3]
    try:
        text = _text_of(Path(file))
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    linecache.checkcache()
    if suffix == "cu":
        text = compile_to_ptx(text, file, arch, [f"-I{Path(file).parent}", *options, *header_options()])
    elif options:
        raise UsageError("-D and -I are for .cu files")
    entries = parse(text, file if suffix == "ptx" else f"<PTX of {file}>")
    # A C++ kernel also answers to the name that it has in the source.
    names = [key for key in entries if name in (None, key) or key.startswith(f"_Z{len(name)}{name}")]
    if len(names) != 1:
        problem = f"has no kernel {name}" if name and not names else f"has {len(names)} kernels"
        raise UsageError(
            f"{file} {problem}", hint=f"name one as {file}:KERNEL; {choices_hint(name or '', entries)}"
        )
    return entries[names[0]]


def _text_of(path: Path) -> str:
    """Windows tools begin a file with a byte-order mark, and PowerShell writes UTF-16."""
    is_wide = path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return path.read_text(encoding="utf-16" if is_wide else "utf-8-sig", errors="replace")


def _sizes(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(,\d+)*", text, re.ASCII):
        raise UsageError(f"{text!r} is not a list of sizes", hint="write them as 128 or 16,16")
    return tuple(map(int, text.split(",")))


def _assume(parameter: Variable) -> str:
    if parameter.size_bytes > 8:
        raise UsageError(
            f"{parameter.name} has {parameter.size_bytes} bytes, and must be given", hint=_ARGUMENT_HINT
        )
    if parameter.type.precision:
        return _ASSUMED_FLOAT
    return _ASSUMED_ARRAY if parameter.size_bytes == 8 else _ASSUMED_INTEGER


def _argument(text: str, parameter: Variable, rng: np.random.Generator) -> Any:
    try:
        if text == "null":
            return None
        if match := re.fullmatch(r"(.+)@([\d,]+)(?:/(\d+))?", text):
            return TensorMap(_argument(match[1], parameter, rng), _sizes(match[2]), int(match[3] or 0))
        if text.endswith(".npy"):
            return np.ascontiguousarray(np.load(text))
        if match := re.fullmatch(r"(\w+)\[(.*)\](?:=(.+))?", text):
            return _array(match[1], _sizes(match[2]), match[3], rng)
        if parameter.type.precision or not re.fullmatch(r"-?\d+", text):
            return np.dtype(f"f{parameter.size_bytes}").type(float(text))
        return np.dtype(f"{'i' if text[0] == '-' else 'u'}{parameter.size_bytes}").type(int(text))
    except (OSError, EOFError, OverflowError, TypeError, ValueError) as error:
        raise UsageError(f"cannot pass {text!r} as {parameter.name}: {error}", hint=_ARGUMENT_HINT) from None


def _array(name: str, shape: tuple[int, ...], fill: str | None, rng: np.random.Generator) -> Any:
    import ml_dtypes  # noqa: F401  (gives NumPy the name bfloat16)

    dtype = np.dtype(name)
    if fill is not None:
        return np.full(shape, int(fill) if dtype.kind in "iub" else float(fill), dtype)
    # Stores of equal values are no race, so made-up data varies.
    return (rng.integers(0, 8, shape) if dtype.kind in "iub" else rng.standard_normal(shape)).astype(dtype)
