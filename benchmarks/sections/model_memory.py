"""Runs in a new process, and imports little, so that the process's size is the example's own."""

import contextlib
import importlib
import io
import sys

import psutil


def growth(folder, arguments):
    """The most resident bytes, above those after its imports, as `generate.py` streams each token."""
    sys.path.insert(0, folder)
    generate, process, sizes = importlib.import_module("generate"), psutil.Process(), []

    class Sampler(io.StringIO):
        def flush(self):
            sizes.append(process.memory_info().rss)

    before = process.memory_info().rss
    with contextlib.redirect_stdout(Sampler()), contextlib.redirect_stderr(io.StringIO()):
        generate.main(arguments)
    return max(sizes) - before
