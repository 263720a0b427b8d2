"""Results as text: a line for each as it comes, and the Markdown tables that the manual holds."""

from collections import defaultdict
from statistics import geometric_mean

from benchmarks.results import SECONDS, SPEED


def line(result):
    name = ", ".join(filter(None, (result.work, result.input or result.variant)))
    if result.unit == SPEED:
        rest = f"of {result.fastest_peer:24}{_duration(result.seconds):>10}"
    else:
        rest = "" if result.unit == SECONDS else f"{result.unit}, {result.peer}".strip(", ")
    return (
        f"{name:62} {_figure(result.value, result.unit):>8} {rest}{' crowded' * result.was_crowded}".rstrip()
    )


def setting(report):
    machine, lines = report.machine, []
    cache = machine.get("last_level_cache_bytes")
    lines.append(
        f"{machine['processor']}, {machine['threads']} threads, {machine['vector_bytes']}-byte vectors"
        + (f", {cache / 2**20:.0f} MiB of last-level cache." if cache else ".")
    )
    for run in report.runs:
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        peaks = f"{run.peaks['FMA'] / 1e9:.0f} GFLOP/s and {run.peaks['memory'] / 1e9:.1f} GB/s"
        scope = f" ({', '.join(run.sections)})" * (run is not report.runs[0])
        lines.append(f"Measured on {run.date}{scope}: {versions}. The peaks were {peaks}.")
    return "\n".join(lines)


def of_verdicts(verdicts):
    rows = []
    for each in verdicts:
        status = {True: "met", False: "**missed**", None: "not measured"}[each.is_met]
        value = "" if each.value is None else _figure(each.value)
        rows.append([each.work, each.peer, value, each.goal, ", ".join(filter(None, (status, each.note)))])
    return _table(["work", "peer", "measured", "goal", "verdict"], rows)


def of_sections(sections):
    """Neighbouring results of one module and unit share a table, if their columns allow."""
    groups = []
    for name, section in sections.items():
        by_unit = defaultdict(list)
        for result in section.results:
            by_unit[name.partition(".")[0], result.unit].append(result)
        for key, results in by_unit.items():
            if groups and groups[-1][0] == key and {*_variants(results)} <= {*_variants(groups[-1][1])}:
                groups[-1][1].extend(results)
            else:
                groups.append((key, results))
    return [f"{module}: {unit}\n\n{_of_results(results)}" for (module, unit), results in groups]


def omissions(sections):
    skipped = defaultdict(list)
    for name, section in sections.items():
        for omission in section.skipped.items():
            skipped[omission].append(name)
    return [f"Skipped in {', '.join(names)}: {what} ({why})." for (what, why), names in skipped.items()] + [
        f"FAILED in {name}: {section.failure}." for name, section in sections.items() if section.failure
    ]


def _variants(results):
    return list(dict.fromkeys(each.variant for each in results))


def _of_results(results):
    rows, variants = defaultdict(lambda: defaultdict(list)), _variants(results)
    for each in results:
        rows[each.work, each.peer][each.variant].append(each)
    has_peers = any(peer for _, peer in rows)
    return _table(
        ["work", *["peer"] * has_peers, *(variant or "figure" for variant in variants)],
        [
            [work, *[peer] * has_peers, *(_cell(cells[variant]) for variant in variants)]
            for (work, peer), cells in rows.items()
        ],
    )


def _cell(results):
    if not results:
        return ""
    text = _figure(geometric_mean(each.value for each in results), results[0].unit)
    text += ", crowded" * any(each.was_crowded for each in results)
    if results[0].bound and all(each.bound == results[0].bound for each in results):
        text += f" ({geometric_mean(each.share for each in results):.0%} of {results[0].bound})"
    return text


def _table(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _figure(value, unit=SPEED):
    return _duration(value) if unit == SECONDS else f"{value:.2f}".removesuffix(".00" * (value >= 10))


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
