"""The commands and their options."""

import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from tilery.cli.doctor import doctor
from tilery.cli.reporting import Report, UsageError, conclude
from tilery.cli.run import run
from tilery.cli.show import Stage, show
from tilery.cli.store import CacheAction, cache, export

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Reference = Annotated[
    str,
    typer.Argument(metavar="FILE[:KERNEL]", help="A Python file, and the kernel's name if it has several."),
]
Assignments = Annotated[
    list[str] | None,
    typer.Argument(metavar="NAME=VALUE", help="Compile-time arguments, sizes and scalars."),
]
TargetOption = Annotated[
    str | None, typer.Option("--target", "-t", metavar="TARGET", help='Such as "cpu" or "interpreter".')
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilery {version('tilery')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile, run and inspect tile programs."""


@app.command("run")
def _run(
    reference: Reference,
    assignments: Assignments = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="NAME=FILE", help="Read a tensor from a .npy file."),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", "-o", metavar="NAME=FILE", help="Write a result to a .npy file."),
    ] = None,
    target: TargetOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare the results with the interpreter's.")
    ] = False,
    bench: Annotated[bool, typer.Option("--bench", help="Print the time, and GFLOP/s or GB/s.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are made up.")] = 0,
    source: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run this edited source in place of the generated one.")
    ] = None,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Run under AddressSanitizer.")] = False,
    as_json: Json = False,
) -> None:
    """Run a kernel on .npy files or on made-up inputs."""
    given = (reference, assignments or [], inputs or [], outputs or [])
    raise typer.Exit(conclude(lambda: run(*given, target, check, bench, seed, source, sanitize), as_json))


@app.command("show")
def _show(
    reference: Reference,
    assignments: Assignments = None,
    stage: Annotated[Stage, typer.Option(help="What to print.")] = Stage.SOURCE,
    target: TargetOption = None,
    as_json: Json = False,
) -> None:
    """Print a kernel's IR, source or definition."""
    raise typer.Exit(conclude(lambda: show(reference, assignments or [], stage, target), as_json))


@app.command("check")
def _check(
    reference: Annotated[str, typer.Argument(metavar="FILE[:KERNEL]", help="A .py, .ptx or .cu file.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="ARGUMENT",
            help="For Python, NAME=VALUE. Else in order: 5, 0.5, null, a.npy, float16[64,32], int32[8]=0.",
        ),
    ] = None,
    target: Annotated[
        str | None, typer.Option("--target", "-t", metavar="TARGET", help='Such as "cuda -arch=sm_90a".')
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="NAME=FILE", help="Read a tensor from a .npy file."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run this edited source in place of the generated one.")
    ] = None,
    grid: Annotated[str | None, typer.Option(metavar="X[,Y[,Z]]", help="The number of blocks.")] = None,
    block: Annotated[str | None, typer.Option(metavar="X[,Y[,Z]]", help="The threads of a block.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="X[,Y[,Z]]", help="The blocks of a cluster.")] = None,
    shared_bytes: Annotated[int | None, typer.Option(min=0, help="Dynamic shared memory.")] = None,
    macros: Annotated[list[str] | None, typer.Option("-D", metavar="NAME=VALUE", help="A macro.")] = None,
    folders: Annotated[
        list[str] | None, typer.Option("-I", metavar="DIR", help="A folder of headers.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the inputs that are made up.")] = 0,
    as_json: Json = False,
) -> None:
    """Find races, bad addresses and bank conflicts in a tile program, PTX or CUDA, with no GPU."""
    from tilery.cli.check_program import check_program, simulator_for
    from tilery.cli.simulate import simulate

    options = [f"-D{macro}" for macro in macros or []] + [f"-I{folder}" for folder in folders or []]

    def check() -> Report:
        if re.fullmatch(r".+\.py(:.*)?", reference):
            if grid or block or cluster or options or shared_bytes is not None:
                raise UsageError(
                    "--grid, --block, --cluster, --shared-bytes, -D and -I are for .ptx and .cu files"
                )
            return check_program(reference, arguments or [], inputs or [], target, source, seed)
        if inputs or source:
            raise UsageError("--input and --source are for tile programs")
        arch = simulator_for(target or ("sm_90a" if cluster else None)).arch or ""
        return simulate(reference, arguments or [], grid, block, cluster, shared_bytes, options, seed, arch)

    raise typer.Exit(conclude(check, as_json))


@app.command("eval")
def _eval(
    expression: Annotated[str, typer.Argument(metavar="EXPRESSION", help='Such as "y(i) = A(i,j) * x(j)".')],
    scalars: Annotated[
        list[str] | None, typer.Argument(metavar="NAME=VALUE", help="Scalar operands.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format", "-f", metavar="NAME=FORMAT", help="Store a tensor as csr, coo, sss:2,0,1, ..."
        ),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="NAME=FILE", help="Read a .mtx, .tns, .npz or .npy file."),
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--output", "-o", metavar="NAME=FILE", help="Write the result.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="DTYPE", help="Convert every operand to this type.")
    ] = None,
    target: TargetOption = None,
    as_json: Json = False,
) -> None:
    """Compute one line of index notation, or print its C."""
    from tilery.cli.evaluate import evaluate_line

    lists = (scalars or [], formats or [], inputs or [], outputs or [])
    raise typer.Exit(conclude(lambda: evaluate_line(expression, *lists, dtype, target), as_json))


@app.command("tune")
def _tune(
    reference: Reference,
    assignments: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME=VALUE", help="As for run. NAME=A,B,C gives values to try."),
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", "-i", metavar="NAME=FILE", help="Read a tensor from a .npy file."),
    ] = None,
    target: TargetOption = None,
    check: Annotated[
        bool, typer.Option("--check", help="Compare each candidate with the interpreter.")
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="Stop a candidate after this long.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Search even if there is a record.")] = False,
    as_json: Json = False,
) -> None:
    """Find a kernel's fastest config, and record it."""
    from tilery.cli.tune import tune

    given = (reference, assignments or [], inputs or [], target, check, timeout, again)
    raise typer.Exit(conclude(lambda: tune(*given, shows_table=as_json), as_json))


@app.command("export")
def _export(
    reference: Reference,
    folder: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    assignments: Assignments = None,
    target: TargetOption = None,
    as_json: Json = False,
) -> None:
    """Write a kernel as a shared library with a C header."""
    raise typer.Exit(conclude(lambda: export(reference, assignments or [], folder, target), as_json))


@app.command("cache")
def _cache(
    action: Annotated[CacheAction, typer.Argument(metavar="info|clear")],
    tuning: Annotated[bool, typer.Option("--tuning", help="Clear the tuning records too.")] = False,
    as_json: Json = False,
) -> None:
    """Show what the disk cache holds, or empty it."""
    raise typer.Exit(conclude(lambda: cache(action, tuning), as_json))


@app.command("doctor")
def _doctor(as_json: Json = False) -> None:
    """Say what works on this machine, and how to get the rest."""
    raise typer.Exit(conclude(doctor, as_json))


def main() -> None:
    app(prog_name="tilery")
