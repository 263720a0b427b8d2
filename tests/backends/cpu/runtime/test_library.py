"""The runtime library is built once per machine, and kernels leave no files."""

import shlex

import pytest

from support.programs import finish, run_python, start_python
from tilery.drivers.c_compiler import find_c_compiler

CALL = 'assert tilery.compile(programs.scale(), [1], target="cpu")(np.ones(8, np.float32))[7] == 2'


class Machine:
    """A cache, a temporary directory, and a compiler that logs its runs."""

    def __init__(self, root):
        self.cache, self.temporary, self._log = root / "cache", root / "tmp", root / "log"
        self.temporary.mkdir()
        compiler = find_c_compiler()
        wrapper = root / ("zig" if compiler.family == "zig" else "logged")
        program = compiler.command[:1] if compiler.family == "zig" else compiler.command
        wrapper.write_text(f'#!/bin/sh\necho "$@" >> "{self._log}"\nexec {shlex.join(program)} "$@"\n')
        wrapper.chmod(0o700)
        self.environment = {"TILERY_CACHE_DIR": self.cache, "TMPDIR": self.temporary, "TILERY_CC": wrapper}

    def builds_of(self, file):
        return self._log.read_text().split().count(file)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_a_second_process_reuses_the_library_and_a_damaged_one_is_rebuilt(machine):
    for _ in range(2):
        run_python(CALL, **machine.environment)
    assert (machine.builds_of("pool.c"), machine.builds_of("unit.c")) == (1, 1)
    (library,) = machine.cache.glob("runtime/*")
    library.write_bytes(library.read_bytes()[:1000])
    for _ in range(2):
        run_python(CALL, **machine.environment)
    assert machine.builds_of("pool.c") == 2
    assert list(machine.temporary.iterdir()) == []


def test_processes_may_race_to_build_it(machine):
    for process in [start_python(CALL, **machine.environment) for _ in range(3)]:
        finish(process)
    assert {path.suffix for path in machine.cache.glob("runtime/*")} == {".so"}


@pytest.mark.parametrize("obstacle", ["unwritable", "disabled"])
def test_without_a_cache_it_is_kept_in_a_private_temporary_directory(machine, obstacle):
    if obstacle == "unwritable":
        machine.cache.write_text("a file, where the directory should be")
    for _ in range(2):
        run_python(CALL, **machine.environment, TILERY_DISABLE_CACHE=int(obstacle == "disabled"))
    (directory,) = machine.temporary.iterdir()
    assert machine.builds_of("pool.c") == 1 and not machine.cache.is_dir()
    assert directory.stat().st_mode & 0o777 == 0o700


def test_a_dropped_kernel_is_unloaded_and_leaves_no_file(tmp_path):
    run_python(
        """
        import os, pathlib

        def traces():
            maps = pathlib.Path("/proc/self/maps")
            text = " ".join(os.listdir(os.environ["TMPDIR"])) + (maps.read_text() if maps.exists() else "")
            return "tilery-scale" in text

        settings = tilery.abi.KernelSettings(debug_symbols=True)
        kernel = tilery.compile(programs.scale(), target="cpu", settings=settings)
        x = np.ones(8, np.float32)
        kernel(x, x)
        assert traces()
        del kernel
        assert not traces()
        kept_until_exit = tilery.compile(programs.scale(), target="cpu", settings=settings)
        """,
        TMPDIR=tmp_path,
    )
    assert list(tmp_path.iterdir()) == []
