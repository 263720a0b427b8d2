"""The figures that Tilery aims for, and whether a report meets them."""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import geometric_mean


@dataclass(frozen=True)
class Goal:
    """`work`, `variant` and `peer` are patterns that pick results of the section."""

    title: str
    section: str
    limit: float
    work: str = "*"
    variant: str = "*"
    peer: str = "*"
    combine: Callable = geometric_mean
    is_ceiling: bool = False
    is_charted: bool = True


@dataclass(frozen=True)
class Verdict:
    work: str
    goal: str
    peer: str = ""
    value: float | None = None
    is_met: bool | None = None  # None if it was not measured
    note: str = ""


_GPU_TILE = "tile 128x128x32"


def _sparse_product(title, section, limit, limit_against_mkl):
    return (
        Goal(title, section, limit, peer="*SciPy*"),
        Goal(title, section, limit_against_mkl, peer="MKL", is_charted=False),
    )


def _memory(variant):
    title = f"memory while decoding, {variant}"
    return Goal(title, "model.memory", 1.3, variant=variant, is_ceiling=True, is_charted=False)


GOALS = {
    "Dense kernels": (
        Goal("matmul, geometric mean", "ops.matmul", 1.0),
        Goal("matmul, slowest shape", "ops.matmul", 0.85, combine=min, is_charted=False),
        Goal("your matmul, GPU-style tile", "dense.matmul", 0.85, variant=_GPU_TILE),
        Goal(
            "the same, slowest shape", "dense.matmul", 0.85, variant=_GPU_TILE, combine=min, is_charted=False
        ),
        Goal("matmul of 4 rows", "ops.matmul", 2.0, "matmul 4x4096x4096"),
        Goal("linear, bias and GELU", "ops.linear", 1.1),
        Goal("causal attention, 1024 tokens", "ops.attention", 1.4, "*x1024x*"),
        Goal("causal attention, 4096 tokens", "ops.attention", 1.15, "*x4096x*"),
        Goal("softmax", "ops.rows", 1.5, "softmax *"),
        Goal("RMS norm", "ops.rows", 2.0, "RMS norm *"),
        Goal("layer norm", "ops.rows", 1.0, "layer norm *"),
        Goal("int4 gemv", "ops.quantized", 4.0, variant="int4"),
    ),
    "Language model": (
        Goal("decoding, float32", "model.decoding", 1.5, variant="float32"),
        Goal("decoding, int4", "model.decoding", 4.0, variant="int4"),
        Goal("prefill, 512 tokens", "model.prefill", 1.1, variant="float32"),
        *map(_memory, ("float32", "int4")),
    ),
    "Sparse kernels": (
        *_sparse_product("SpMV", "sparse.spmv", 1.0, 0.8),
        *_sparse_product("SpMM, 32 columns", "sparse.spmm32", 1.2, 0.95),
        *_sparse_product("SpMM, 128 columns", "sparse.spmm128", 1.2, 0.95),
        Goal("SpGEMM", "sparse.spgemm", 1.5),
        Goal("addition", "sparse.add", 1.0),
        Goal("SDDMM", "sparse.sddmm", 1.3),
        Goal("MTTKRP", "sparse.mttkrp", 1.0),
    ),
}


def judge(goal, report):
    aim = f"{'under' if goal.is_ceiling else 'at least'} {goal.limit}"
    if (section := report.sections.get(goal.section)) is None:
        return Verdict(goal.title, aim)
    if section.failure:
        return Verdict(goal.title, aim, is_met=False, note=section.failure)
    note = f"without {', '.join(section.skipped)}" if section.skipped else ""
    patterns = goal.work, goal.variant, goal.peer
    results = [
        each
        for each in section.results
        if all(map(fnmatchcase, (each.work, each.variant, each.peer), patterns))
    ]
    if not results:
        return Verdict(goal.title, aim, note=note)
    if any(each.was_crowded for each in results):
        note = f"on a crowded machine {note}".strip()
    value = goal.combine([each.value for each in results])
    is_met = value < goal.limit if goal.is_ceiling else value >= goal.limit
    return Verdict(goal.title, aim, results[0].peer, value, is_met, note)


def verdicts(report):
    return [judge(goal, report) for goals in GOALS.values() for goal in goals]
