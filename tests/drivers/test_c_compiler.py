import importlib.util
import shutil

import pytest

from support.toolchains import require
from tilery import TargetError
from tilery.drivers import c_compiler
from tilery.drivers.c_compiler import BuildError, find_c_compiler


@pytest.fixture(autouse=True)
def _no_compiler_chosen(monkeypatch):
    monkeypatch.delenv("TILERY_CC", raising=False)


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return str(path)


def test_the_wheel_serves_when_the_path_has_no_compiler(monkeypatch, tmp_path):
    require(importlib.util.find_spec("ziglang") is not None, "the package ziglang")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_c_compiler().family == find_c_compiler("aarch64").family == "zig"


def test_with_no_compiler_at_all_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(c_compiler, "_zig_wheel", list)
    with pytest.raises(TargetError, match=r"(?s)needs a C compiler.*pip install ziglang"):
        find_c_compiler()


def test_a_stub_that_does_not_work_is_passed_over(monkeypatch, tmp_path):
    for name in ("gcc", "cc"):
        script(tmp_path / name, "exit 1")
    script(tmp_path / "clang", "echo clang version 99")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_c_compiler().version == "clang version 99"


@pytest.mark.parametrize("chosen", ["no-such-compiler", "false", "'gcc"])
def test_a_chosen_compiler_that_does_not_run_is_an_error(monkeypatch, chosen):
    monkeypatch.setenv("TILERY_CC", chosen)
    with pytest.raises(TargetError, match=r"TILERY_CC is .* does not run"):
        find_c_compiler()


def test_a_chosen_compiler_is_probed_once_and_may_have_spaces_in_its_path(monkeypatch, tmp_path):
    require(shutil.which("cc") is not None, "cc")
    log = tmp_path / "log"
    monkeypatch.setenv("TILERY_CC", script(tmp_path / "my cc", f'echo run >> "{log}"; exec cc "$@"'))
    assert find_c_compiler() is find_c_compiler()
    assert find_c_compiler().build({"a.c": "int answer = 42;"}, ["-c", "a.c"])
    assert log.read_text().split() == ["run", "run"]


def test_a_compiler_that_cannot_build_is_a_target_error(monkeypatch, tmp_path):
    body = '[ "$1" = --version ] && echo clang && exit; echo "a.c:1:9: fatal error: no headers"; exit 1'
    monkeypatch.setenv("TILERY_CC", script(tmp_path / "broken", body))
    with pytest.raises(TargetError, match="cannot build even an empty library: no headers"):
        find_c_compiler().check_works()


def test_a_failed_build_gives_its_first_error():
    with pytest.raises(BuildError) as caught:
        find_c_compiler().build({"a.c": "int a;\nint b = missing;\n"}, ["-c", "a.c"])
    file, line, message = caught.value.first
    assert (file, line) == ("a.c", 2) and "missing" in message
