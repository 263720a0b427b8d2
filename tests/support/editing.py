"""A small kernel whose source tests can edit, and a fresh process to run it in."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import tilery
import tilery.language as T

FIRST_STATEMENT = "const int64_t b = block->index[0];"


def doubling(n=64, dtype="float32", tile=32):
    @T.prim_func
    def double_it(X: T.Tensor((n,), dtype), Y: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, tile)) as b:
            first = T.alloc_shared((tile,), dtype)
            second = T.alloc_shared((tile,), dtype)
            T.copy(X[b * tile], first)
            for i in T.Parallel(tile):
                second[i] = first[tile - 1 - i] * 2
            for i in T.Parallel(tile):
                Y[b * tile + i] = second[tile - 1 - i]

    return double_it


def compiled(*arguments, out_idx=(1,), **options):
    return tilery.compile(doubling(*arguments), out_idx, target="cpu", **options)


def tripling(source):
    assert "2.0f" in source
    return source.replace("2.0f", "3.0f")


def inserting(source, statement, after=FIRST_STATEMENT):
    """The source with `statement` on a line of its own, and that line's number."""
    assert source.count(after) == 1
    line = source[: source.index(after)].count("\n") + 2
    return source.replace(after, f"{after}\n    {statement}"), line


def in_new_process(code, **environment):
    """What `code` prints to a pipe, where C's and Python's buffers are apart."""
    setup = "import numpy as np, tilery\nfrom support.editing import *\nx = np.ones(64, np.float32)\n"
    done = subprocess.run(
        [sys.executable, "-c", setup + textwrap.dedent(code)],
        env={
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[1]),
            "PYTHONUNBUFFERED": "",
            **environment,
        },
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
