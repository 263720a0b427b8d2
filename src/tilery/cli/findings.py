"""What a run in the simulator found or cost, beside the source."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tilery import ptxsim
from tilery.cli.reporting import Report
from tilery.errors import Span

_LISTED_LINES = 10


def simulated(title: str, data: dict[str, Any], run: Callable[[], Sequence[ptxsim.Report]]) -> Report:
    """`run` gives the report of each launch."""
    try:
        report = ptxsim.Report()
        for launch in run():
            report.add(launch)
    except ptxsim.SimulationError as error:
        related = [{**span._asdict(), "message": part} for span, part in error.related]
        place = error.span._asdict() if error.span else {}
        finding = {"kind": error.kind, "message": error.message, "hint": error.hint, **place}
        return Report(f"{title}\n{error}", {**data, "findings": [{**finding, "related": related}]}, ok=False)
    lines = [{**span._asdict(), **vars(counts)} for span, counts in sorted(report.by_line.items())]
    return Report(f"{title}\n{_describe(report)}", {**data, "findings": [], **vars(report), "by_line": lines})


def _describe(report: ptxsim.Report) -> str:
    def row(span: Span, counts: ptxsim.Counts) -> str:
        figures = f"{counts.instructions.total():12} {counts.bank_conflicts:14} {counts.global_sectors:14}"
        return f"{figures}  {Path(span.file).name}:{span.line}  {span.text}".rstrip()

    def cost(span: Span) -> tuple[int, int]:
        counts = report.by_line[span]
        return counts.bank_conflicts, counts.global_sectors + counts.instructions.total()

    costliest = sorted(sorted(report.by_line, key=cost)[-_LISTED_LINES:])
    return "\n".join(
        [
            f"no findings: {report.instructions.total()} warp instructions, "
            f"{report.bank_conflicts} bank conflicts, {report.global_sectors} global sectors",
            "instructions bank conflicts global sectors  costliest lines",
            *(row(span, report.by_line[span]) for span in costliest),
        ]
    )
