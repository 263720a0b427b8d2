"""What makes a new kernel, and what does not."""

import linecache
import os
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from support.programs import run_python
from tilery import settings
from tilery.abi import KernelSettings
from tilery.cache import identity, machine_fingerprint, program_digest
from tilery.drivers.c_compiler import compiler_identity
from tilery.drivers.processor import host_arch
from tilery.passes import runner
from tilery.targets import cpu

pytestmark = pytest.mark.usefixtures("cache")

SOURCE = """
import tilery.language as T

@T.macro
def combine(x):
    return x * 2

@T.prim_func
def f(X: T.Tensor((8,), "float32"), P: T.Tensor((1,), "int32"), Y: T.Tensor((8,), "float32")):
    with T.Kernel(1, threads=8):
        tile = T.alloc_shared((8,), "float32")
        T.copy(X, tile)  # first
        for i in T.Parallel(8):
            Y[i] = combine(tile[i])
"""
CHECKED = SOURCE.replace("tile[i]", "tile[P[0]]")
ONES, FIRST, OUTSIDE = np.ones(8, np.float32), np.int32([0]), np.int32([99])


@pytest.fixture
def build(tmp_path):
    def build(source, moved_by=0, file="kernel.py", **options):
        path = tmp_path / file
        path.write_text("\n" * moved_by + source)
        linecache.clearcache()
        exec(compile(path.read_text(), str(path), "exec"), names := {})
        return tilery.compile(names["f"], [2], **{"target": "cpu", **options})

    return build


def test_the_same_program_is_a_hit(target):
    first, second = (tilery.compile(programs.scale(), [1]) for _ in range(2))
    assert (first.from_cache, second.from_cache) == (False, True)
    np.testing.assert_array_equal(second(ONES), 2 * ONES)


@pytest.mark.parametrize(
    "options",
    [
        {"out_idx": None},
        {"compile_flags": "-O1"},
        {"pass_configs": {"tl.enable_fast_math": True}},
        {"settings": KernelSettings(kernel_name="other")},
        {"settings": KernelSettings(debug_symbols=True)},
        {"target": "cpu -vector_bytes=16"},
        {"target": "interpreter"},
        {"program": programs.scale(9)},
    ],
    ids=lambda options: str(next(iter(options))),
)
def test_each_option_makes_a_new_kernel(options):
    usual = {"program": programs.scale(), "out_idx": [1], "target": "cpu"}
    tilery.compile(**usual)
    assert [tilery.compile(**usual | options).from_cache for _ in range(2)] == [False, True]


def test_an_edited_macro_or_name_makes_a_new_kernel(build):
    build(SOURCE)
    assert build(SOURCE.replace("x * 2", "x * 3"))(ONES, FIRST)[0] == 3
    assert (
        "renamed"
        in build(
            SOURCE.replace("tile ", "renamed ").replace("tile)", "renamed)").replace("tile[", "renamed[")
        ).kernel_source
    )


def test_constants_differ_by_their_bits(build):
    signs = [
        np.signbit(build(SOURCE.replace("* 2", f"* {zero}"))(ONES, FIRST)[0]) for zero in ("0.0", "-0.0")
    ]
    assert signs == [False, True]


def test_a_moved_kernel_is_a_hit_whose_ir_has_the_new_lines(build):
    first, moved = build(SOURCE), build(SOURCE, moved_by=5, file="elsewhere.py")
    assert moved.from_cache
    old, new = (kernel.definition.body.body[-1].span for kernel in (first, moved))
    assert (Path(new.file).name, new.line) == ("elsewhere.py", old.line + 5)


def test_quoted_lines_are_never_stale(build):
    assert "# first" in build(SOURCE).kernel_source
    assert "# second" in build(SOURCE.replace("first", "second")).kernel_source


def test_a_fault_names_the_present_line(build, target):
    for moved_by, file in [(0, "kernel.py"), (3, "kernel.py"), (3, "kérnel.py"), (4, "kérnel.py")] * 2:
        with pytest.raises(tilery.KernelError) as caught:
            build(CHECKED, moved_by, file, target=target)(ONES, OUTSIDE)
        assert (Path(caught.value.span.file).name, caught.value.span.line) == (file, 14 + moved_by)
    assert build(CHECKED, 3, target=target).from_cache


def test_debug_symbols_name_the_present_lines(build):
    debugged = {"settings": KernelSettings(debug_symbols=True)}
    assert "#line 14 " in build(SOURCE, **debugged).kernel_source
    assert "#line 114 " in build(SOURCE, 100, **debugged).kernel_source


def test_an_aliased_variant_has_an_entry_of_its_own(cache):
    for _ in range(2):
        x = ONES.copy()
        tilery.compile(programs.scale(), target="cpu")(x, x)
        assert x[0] == 2 and len(list(cache.glob("kernels/*"))) == 2


def test_a_kernel_that_includes_the_users_header_follows_it(tmp_path):
    header = tmp_path / "mine.h"

    @T.prim_func
    def f(Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1, prelude=f'#include "{header}"'):
            Y[0] = 1

    header.write_text("")
    tilery.compile(f, target="cpu")
    header.write_text("#error changed")
    with pytest.raises(tilery.CompileError, match="changed"):
        tilery.compile(f, target="cpu")


def test_other_cpu_features_make_a_new_kernel(monkeypatch):
    tilery.compile(programs.scale(), target="cpu")
    monkeypatch.setattr(cpu, "host_features", frozenset)
    assert not tilery.compile(programs.scale(), target="cpu").from_cache


def test_unverified_passes_do_not_stand_in_for_verified_ones(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runner, "verify_by_default", False)
        tilery.compile(programs.scale(), target="interpreter")
    assert not tilery.compile(programs.scale(), target="interpreter").from_cache


def test_a_replaced_compiler_has_another_identity(tmp_path, monkeypatch):
    program = tmp_path / "cc"
    monkeypatch.setenv("TILERY_CC", str(program))
    identities = []
    for text in ("one", "two", "x" * 100_000, "x" * 100_001, "one"):
        program.write_text(text)
        program.chmod(0o700)
        identities.append(repr(compiler_identity(host_arch())))
    assert len(set(identities)) == 4 and identities[0] == identities[-1]


def test_tilerys_code_counts_by_its_contents(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(tilery.__file__).parent / "passes", tmp_path / "copy")
    monkeypatch.setattr(identity, "_PACKAGE", str(copy))
    before = identity.code_digest.__wrapped__()
    os.utime(copy / "runner.py", (1, 1))
    assert identity.code_digest.__wrapped__() == before
    (copy / "runner.py").write_text("")
    assert identity.code_digest.__wrapped__() != before


def test_a_hit_in_a_new_process_neither_lowers_nor_runs_a_program():
    run_python(
        "tilery.compile(programs.softmax(4, 4), target='cpu')\n"
        "tilery.compile(programs.matmul(8, 8, 8), [2], target='cpu')",
        PYTHONHASHSEED=1,
    )
    code = """
        import sys
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("a program ran"))
        kernel = tilery.compile(programs.matmul(8, 8, 8), [2], target="cpu")
        assert kernel.from_cache and kernel(*np.ones((2, 8, 8), np.float32))[7, 7] == 8
        assert not {"tilery.compiler.driver", "tilery.backends.cpu.pipeline"} & sys.modules.keys()
        print(tilery.cache.program_digest(kernel.prim_func))
    """
    assert run_python(textwrap.dedent(code), PYTHONHASHSEED=2) == program_digest(programs.matmul(8, 8, 8))


@pytest.mark.parametrize("switch", ["TILERY_DISABLE_CACHE", "TILELANG_DISABLE_CACHE", "call"])
def test_a_cache_that_is_off_is_neither_read_nor_written(switch, cache, monkeypatch):
    tilery.compile(programs.scale(), target="interpreter")
    monkeypatch.setattr(settings, "_cache_switch", None)
    tilery.disable_cache() if switch == "call" else monkeypatch.setenv(switch, "1")
    assert not any(tilery.compile(programs.scale(n), target="interpreter").from_cache for n in (8, 9))
    assert len(list(cache.glob("kernels/*"))) == 1
    tilery.enable_cache()
    assert tilery.compile(programs.scale(), target="interpreter").from_cache


def test_tilelangs_name_for_the_directory_serves_when_ours_is_unset(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path / "theirs"))
    assert settings.cache_dir() == cache
    monkeypatch.delenv("TILERY_CACHE_DIR")
    assert settings.cache_dir() == tmp_path / "theirs"


def test_machines_with_other_thread_counts_are_unlike(monkeypatch):
    before = machine_fingerprint("cpu")
    assert machine_fingerprint("cpu") == before != machine_fingerprint("interpreter")
    monkeypatch.setenv("TILERY_NUM_THREADS", str(settings.num_threads() + 1))
    assert machine_fingerprint("cpu") != before
