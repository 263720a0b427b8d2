from pathlib import Path

import pytest

from support import editing
from support.editing import inserting, tripling
from support.toolchains import require
from tilery.drivers.c_compiler import system_c_compilers

RUN = f"run {editing.__file__}:doubling"


@pytest.fixture
def source(cli):
    return cli(f"show {editing.__file__}:doubling")


@pytest.fixture
def sanitizer():
    require(any(compiler.family == "gcc" for compiler in system_c_compilers()), "GCC's AddressSanitizer")


def test_check_compares_an_edit_with_the_interpreter(cli, source):
    Path("same.c").write_text(inserting(source, 'printf("hello\\n");')[0])
    report = cli(f"{RUN} --source same.c --check --json")
    assert report["check"]["passed"] and report["source"].endswith("same.c")
    Path("wrong.c").write_text(tripling(source))
    assert "FAILED: Y differs" in cli(f"{RUN} --source wrong.c --check", status=1)


def test_a_source_that_cannot_run_is_refused(cli, source):
    Path("edit.c").write_text(source)
    assert "missing.c" in cli(f"{RUN} --source missing.c", status=2)
    assert "interpreter" in cli(f"{RUN} --source edit.c --target interpreter", status=2)
    assert "another signature" in cli(f"{RUN} n=128 --source edit.c", status=1)


def test_a_kernel_that_its_file_edits_keeps_the_edit(cli):
    Path("mine.py").write_text(
        "from support.editing import compiled, tripling\n"
        "kernel = compiled().with_source(tripling(compiled().kernel_source))\n"
    )
    assert "FAILED" in cli("run mine.py:kernel --check", status=1)


@pytest.mark.parametrize("kernel", ["eager M=5 N=7 step=3", "bare n=9", "plain size=20"])
def test_generated_source_passes_the_sanitizer(cli, sanitizer, kernel):
    report = cli(f"run kernels.py:{kernel} --sanitize --check --json")
    assert report["sanitize"]["passed"] and report["check"]["passed"]


@pytest.mark.parametrize(
    "statement, said",
    [
        ("Y[64 + b] = 1;", "heap-buffer-overflow: a write of 4 bytes at byte 256 of Y, which has 256 bytes"),
        ("Y[0] = X[b - 1];", "a read of 4 bytes at byte -4 of X"),
        ("first[32 + b] = 1;", "of the tile first, which has 128 bytes"),
        ("block->scratch[256 + b] = 1;", "of the block's scratch memory"),
        ("*(volatile int *)(b + 8) = 1;", "SEGV"),
        ("assert(b < 1);", "assertion failed: b < 1"),
    ],
)
def test_the_sanitizer_reports_a_fault_at_the_edited_line(cli, sanitizer, source, statement, said):
    text, line = inserting(source, statement, after="(block->scratch + 0);")
    Path("edit.c").write_text(text)
    error = cli(f"{RUN} --source edit.c --sanitize", status=1)
    assert f"edit.c:{line}: " in error and said in error


def test_the_sanitizer_blames_the_line_that_calls_a_vector_helper(cli, sanitizer, source):
    text = source.replace("&Y[b * 32", "&Y[3 + b * 32")
    Path("edit.c").write_text(text)
    error = cli(f"{RUN} --source edit.c --sanitize --json", status=1)["error"]
    assert "&Y[3 + b" in text.split("\n")[error["line"] - 1] and " of Y," in error["message"]
