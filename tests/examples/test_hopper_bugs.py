"""Each bug of the tutorial, planted as it says, gives the report that it shows."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.toolchains import require_module

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/hopper-bugs.md").read_text(encoding="utf-8")
BUGS = re.findall(r"```diff\n(.*?)```\n\n```text\n\$ tilery (.*?)\n(.*?)```", PAGE, re.DOTALL)


@pytest.mark.parametrize("number", range(3))
def test_the_bug_is_found(tmp_path, number):
    require_module("cuda")
    diff, command, report = BUGS[number]
    old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    arguments = shlex.split(command)
    source = (ROOT / "examples/hopper" / arguments[1]).read_text(encoding="utf-8")
    assert source.count(old) == 1
    (tmp_path / arguments[1]).write_text(source.replace(old, new), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "tilery", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert [line for line in report.splitlines() if line not in done.stdout + done.stderr] == []
