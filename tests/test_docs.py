"""The README and the pages under docs/ say what is true."""

import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from support.toolchains import require, require_module

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_in(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, source = page.read_text(encoding="utf-8"), ""
    for block in PYTHON_BLOCK.finditer(text):
        source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    return source


@pytest.mark.parametrize("page", [page for page in PAGES if python_in(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    if re.search(r"^import torch", python_in(page), re.MULTILINE):
        require(importlib.util.find_spec("torch") is not None, "the package torch")
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_in(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_the_tutorials_gpu_commands_need_no_gpu(tmp_path):
    require_module("cuda")
    page = ROOT / "docs/first-kernel.md"
    (tmp_path / "kernels.py").write_text(python_in(page).partition("def reference")[0], encoding="utf-8")
    show, check = re.findall(r"^tilery (?:show|check) .*", page.read_text(encoding="utf-8"), re.MULTILINE)
    for line, expected in [(show, "__global__"), (check, "softmax on cuda-sim")]:
        command = [sys.executable, "-m", *shlex.split(line, comments=True)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and expected in done.stdout, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    links = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("listing", ["README.md", "mkdocs.yml"])
def test_every_page_can_be_found(listing):
    named = set(re.findall(r"[\w-]+\.md", (ROOT / listing).read_text(encoding="utf-8")))
    assert [page.name for page in PAGES[1:] if page.name not in named] == []


def test_every_example_is_listed():
    listed = (ROOT / "docs/examples.md").read_text(encoding="utf-8")
    assert [path.name for path in ROOT.glob("examples/[!_.]*") if f"/{path.name})" not in listed] == []


def test_the_files_that_the_recipes_name_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/extending.md").read_text(encoding="utf-8"))
    paths = [name for name in named if "/" in name and "NAME" not in name]
    assert (
        paths
        and [n for n in paths if not (ROOT / n).exists() and not (ROOT / "src/tilery" / n).exists()] == []
    )
