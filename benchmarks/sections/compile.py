"""How long the first kernel of a new process takes to trace and compile for the CPU."""

import shutil
import tempfile
from pathlib import Path

from benchmarks import processes
from benchmarks.results import SECONDS

_TERMS = [f"{name}(i,j)" for name in "ABDEFGHK"]
EXPRESSIONS = {
    "SpMV": ("y(i) = A(i,j) * x(j)", {"A": "csr"}),
    "SpMM": ("Y(i,k) = A(i,j) * X(j,k)", {"A": "csr"}),
    "SpGEMM": ("C(i,j) = A(i,k) * B(k,j)", dict.fromkeys("ABC", "csr")),
    "CSR plus a transposed CSR": ("C(i,j) = A(i,j) + B(j,i)", dict.fromkeys("ABC", "csr")),
    "MTTKRP": ("A(i,r) = B(i,k,l) * C(k,r) * D(l,r)", {"B": "csf"}),
    "a sum of eight DCSR matrices": (f"C(i,j) = {' + '.join(_TERMS)}", dict.fromkeys("ABCDEFGHK", "dcsr")),
    "a sum of eight in CSR, CSC and COO": (
        f"C(i,j) = {' + '.join(reversed(_TERMS))}",
        dict(zip("ABCDEFGHK", ["csr", "csc", "coo"] * 3, strict=True)),
    ),
}


def _time_each(bench, programs):
    """`programs` maps names to a statement and its setup. Only the first builds the runtime library."""
    if not bench.options.is_timing:
        return
    with tempfile.TemporaryDirectory() as cache:
        environment = {"TILERY_CACHE_DIR": cache, "TILERY_DISABLE_CACHE": "0", "TILERY_TARGET": "cpu"}

        def record(work, variant):
            bench.record(work, processes.seconds(*programs[work], **environment), SECONDS, variant=variant)

        record(next(iter(programs)), "the first on a machine")
        shutil.rmtree(Path(cache, "kernels"))
        for work in programs:
            record(work, "cold")
            record(work, "from the disk cache")


def dense(bench):
    names = "matmul", "attention"
    _time_each(bench, {name: (f"{name}()", f"from examples.{name} import {name}") for name in names})


def sparse(bench):
    programs = {
        name: (f"tilery.compile({text!r}, formats={formats})", "import tilery; tilery.compile")
        for name, (text, formats) in EXPRESSIONS.items()
    }
    _time_each(bench, programs)


SECTIONS = dense, sparse
