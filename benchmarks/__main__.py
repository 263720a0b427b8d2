"""Check and time Tilery against its peers, write the figures as JSON, draw their chart and print tables."""

import argparse
import contextlib
import datetime
import importlib.util
import math
import sys
import time
import traceback
from pathlib import Path

import tilery
from benchmarks import ROOT, chart, goals, machine, peaks, results, sections, tables
from benchmarks.bench import Bench, Missing, Options, WrongResult


def show(progress):
    print(progress, file=sys.stderr, flush=True)


def parse(argv):
    def positive(kind):
        def number(text):
            if not 0 < kind(text) < math.inf:
                raise ValueError(text)
            return kind(text)

        number.__name__ = f"positive {kind.__name__}"
        return number

    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=sections.listing(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="SECTION",
        help="such as ops or ops.matmul; only their figures are replaced",
    )
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--check", action="store_true", help="only check the results, which also fills the kernel cache")
    mode("--redraw", action="store_true", help="measure nothing: draw and print what the JSON holds")
    add("--json", type=Path, default=ROOT / "docs/speed.json", metavar="FILE",
        help="the chart goes beside it, as .svg (docs/speed.json)")  # fmt: skip
    add("--seconds", type=positive(float), default=Options.seconds, help="of a race (%(default)s)")
    add("--model", metavar="NAME", help="a language model's name or folder (that of examples/llm)")
    add("--data", type=Path, metavar="FOLDER", help="real sparse inputs: matrices/*.mtx[.gz], tns/*.tns.gz")
    add("--entries", type=positive(int), default=Options.entries, metavar="N",
        help="of a generated sparse input (%(default)s)")  # fmt: skip
    add("--sparse-dtype", choices=["float32", "float64"], default=Options.sparse_dtype)
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.names if not sections.select([name])]:
        parser.error(f"there is no section {', '.join(unknown)}\n\n{sections.listing()}")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data must be a folder, but is {arguments.data}")
    if arguments.entries < 1000:
        parser.error("--entries must be at least 1000")
    if not arguments.check:
        if arguments.json.suffix != ".json" or not arguments.json.parent.is_dir():
            parser.error(f"--json must end in .json, in a folder that exists, but is {arguments.json}")
        if importlib.util.find_spec("matplotlib") is None:
            parser.error('the chart needs matplotlib: pip install ".[bench]"')
    return arguments


def run_sections(chosen, options):
    """A section that fails keeps no figure, and the others still run. An interrupt keeps those that ended."""
    done, start = {}, time.perf_counter()
    for name, function in chosen.items():
        show(f"{name} (at {time.perf_counter() - start:.0f} s)")
        bench = Bench(options, show)
        try:
            function(bench)
        except Missing as missing:
            bench.skip(*missing.args)
        except KeyboardInterrupt:
            break
        except Exception as error:
            traceback.print_exc()
            # Another error's text may hold paths, which do not belong in the report.
            failure = str(error) if isinstance(error, WrongResult) else f"it raised {type(error).__name__}"
            bench.section = results.Section(failure=failure)
        done[name] = bench.section
    return done


def measure(chosen, options):
    variables = machine.speed_variables()
    if variables:
        show(f"These variables may change a library's speed: {', '.join(variables)}")
    settings = {"seconds": options.seconds, "entries": options.entries, "sparse_dtype": options.sparse_dtype}
    run = results.Run(datetime.date.today().isoformat(), machine.versions(), settings | variables)
    show("peaks")
    run.peaks = peaks.measure(options)
    run.sections = run_sections(chosen, options)
    with contextlib.suppress(KeyboardInterrupt):  # A shared machine may have been slow the first time.
        run.peaks = {bound: max(peak, run.peaks[bound]) for bound, peak in peaks.measure(options).items()}
    for section in run.sections.values():
        section.results = [peaks.with_share(each, run.peaks) for each in section.results]
    return run


def report_to_update(path):
    here = machine.describe()
    if path.exists():
        if (report := results.read(path)).machine == here:
            return report
        show(
            f"{path} is from another machine, so none of its figures will be kept. --json names another file."
        )
    return results.Report(here)


def publish(report, path, names):
    chart.draw(report, path.with_suffix(".svg"))
    held = report.sections
    shown = {name: held[name] for name in sections.catalogue() if name in held and name in names}
    summary = tables.of_verdicts(goals.verdicts(report))
    print(*tables.of_sections(shown), tables.setting(report), summary, *tables.omissions(held), sep="\n\n")


def main(argv=None):
    """Gives the exit status: 1 if a section failed or was not reached. A missed goal is no failure."""
    arguments = parse(argv)
    chosen, path = sections.select(arguments.names), arguments.json
    options = Options(
        not arguments.check, arguments.seconds, arguments.model, arguments.data,
        arguments.entries, arguments.sparse_dtype,
    )  # fmt: skip
    if arguments.redraw:
        publish(results.read(path), path, chosen if arguments.names else sections.catalogue())
        return 0
    with tilery.Target("cpu"):
        if arguments.check:
            done = run_sections(chosen, options)
            print(f"Sections checked: {len(done)}.", *tables.omissions(done), sep="\n")
        else:
            report = report_to_update(path).updated(run := measure(chosen, options))
            results.write(report, goals.verdicts(report), path)
            publish(results.read(path), path, done := run.sections)
    return int(len(done) < len(chosen) or any(each.failure for each in done.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except results.ReportError as error:
        sys.exit(f"error: {error}")
