"""Kernels whose annotations are postponed, or whose source is not in a file."""

from __future__ import annotations

import linecache

import numpy as np

import tilery
import tilery.language as T

CELL = """
@T.prim_func
def fill(A: T.Tensor(2, T.int32)):
    with T.Kernel(1):
        for i in T.Parallel(2):
            A[i] = {value}
"""


def test_a_factory_argument_used_only_in_an_annotation_resolves():
    @tilery.jit(out_idx=[0])
    def ones(n, dtype):
        @T.prim_func
        def kernel(A: T.Tensor((n,), dtype)):
            with T.Kernel(1):
                T.fill(A, 1)

        return kernel

    np.testing.assert_array_equal(ones(3, "int16")(), np.ones(3, np.int16), strict=True)


def test_editing_a_notebook_cell_takes_effect(monkeypatch):
    for value in (1, 2):
        source = CELL.format(value=value)
        # As IPython registers a cell.
        monkeypatch.setitem(linecache.cache, "<cell>", (len(source), None, source.splitlines(True), "<cell>"))
        scope = {"T": T}
        exec(compile(source, "<cell>", "exec"), scope)
        assert tilery.compile(scope["fill"], out_idx=[0])().tolist() == [value, value]


def test_a_kernel_with_no_source_works_or_says_why_not():
    scope = {"T": T}
    try:
        exec(CELL.format(value=3), scope)
    except tilery.CompileError as error:
        assert "source" in error.message
        assert error.hint
    else:
        assert tilery.compile(scope["fill"], out_idx=[0])().tolist() == [3, 3]


def test_a_printed_kernel_reads_back_and_runs():
    @T.prim_func
    def row_sums(A: T.Tensor((3, 5), T.float32), S: T.Tensor((3,), T.float32)):
        with T.Kernel(1):
            tile = T.alloc_fragment((3, 5), T.float32)
            sums = T.alloc_fragment((3,), T.float32)
            T.copy(A, tile)
            T.reduce_sum(tile, sums)
            T.copy(sums, S)

    a = np.arange(15, dtype=np.float32).reshape(3, 5)
    assert tilery.compile(tilery.from_source(row_sums.script()), out_idx=[1])(a).tolist() == [10, 35, 60]
