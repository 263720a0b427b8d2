import pickle

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.editing import compiled, doubling, in_new_process, inserting, tripling
from tilery import sparse
from tilery.abi import KernelSettings

X = np.arange(64, dtype=np.float32)

with_and_without_symbols = pytest.mark.parametrize(
    "settings", [KernelSettings(), KernelSettings(debug_symbols=True)], ids=["plain", "symbols"]
)


def test_an_edit_runs_and_leaves_the_original_and_the_cache_alone():
    kernel = compiled()
    kernel.config, kernel.latency = {"tile": 32}, 0.5
    source = kernel.kernel_source
    edited = kernel.with_source(tripling(source))
    np.testing.assert_array_equal(edited(X), 3 * X)
    assert edited.kernel_source == edited.adapter.kernel_global_source == tripling(source)
    assert (edited.is_edited, edited.from_cache, kernel.is_edited) == (True, False, False)
    for name in ("host_source", "params", "out_idx", "target", "config", "latency", "definitions", "remarks"):
        assert getattr(edited, name) == getattr(kernel, name)
    again = compiled()
    assert again.from_cache and again.kernel_source == kernel.kernel_source == source
    for unedited in (kernel, again, edited.with_source(source)):
        np.testing.assert_array_equal(unedited(X), 2 * X)


def test_an_edit_survives_a_pickle_and_an_export(tmp_path):
    kernel = compiled()
    text, line = inserting(tripling(kernel.kernel_source), "assert(X[0] == 0);")
    edited = kernel.with_source(text)
    edited.export(tmp_path / "out")
    for copy in (pickle.loads(pickle.dumps(edited)), tilery.load(tmp_path / "out")):
        assert copy.is_edited and copy.kernel_source == text
        np.testing.assert_array_equal(copy(X), 3 * X)
        with pytest.raises(tilery.KernelError) as caught:
            copy(X + 1)
        assert caught.value.span.line == line
        np.testing.assert_array_equal(copy.with_source(kernel.kernel_source)(X), 2 * X)


def test_an_edit_is_built_again_for_another_system(monkeypatch):
    kernel = compiled()
    sent = pickle.dumps(kernel.with_source(tripling(kernel.kernel_source)))
    monkeypatch.setattr("tilery.kernel.pickling.host_system", lambda: "another")
    arrived = pickle.loads(sent)
    assert not arrived.from_cache
    np.testing.assert_array_equal(arrived(X), 3 * X)


def test_an_edit_refuses_aliased_arguments():
    kernel, x = compiled(out_idx=None), X.copy()
    with pytest.raises(tilery.ArgumentError, match="Y and X are one array"):
        kernel.with_source(tripling(kernel.kernel_source))(x, x)
    np.testing.assert_array_equal(x, X)


def test_printf_needs_no_include_and_comes_in_order():
    output = in_new_process(
        r"""
        kernel = compiled(4096)
        edited = kernel.with_source(inserting(kernel.kernel_source, 'printf("%d\\n", (int)b);')[0])
        print("before")
        edited(np.ones(4096, np.float32))
        print("after")
        """
    )
    assert output.split() == ["before", *map(str, range(128)), "after"]


@with_and_without_symbols
@pytest.mark.parametrize(
    "header", ["", "#include <assert.h>\n#include <stdio.h>\n"], ids=["bare", "included"]
)
def test_a_failed_assert_is_an_error_at_its_line(tmp_path, settings, header):
    kernel = compiled(settings=settings)
    source = header + kernel.kernel_source
    helper = next(line for line in source.split("\n") if line.startswith("static void") and "copy_X" in line)
    text, line = inserting(source, "assert(!isnan(X[b * 32]));", after=helper)
    (tmp_path / "edit.c").write_text(text)
    edited = kernel.with_source_file(tmp_path / "edit.c")
    with pytest.raises(tilery.KernelError, match=r"assertion failed: !isnan\(X") as caught:
        edited(np.where(X == 32, np.nan, X))
    assert (caught.value.kind, caught.value.span) == ("assertion", (str(tmp_path / "edit.c"), line))
    np.testing.assert_array_equal(edited(X), 2 * X)


@with_and_without_symbols
@pytest.mark.parametrize(
    "statement, named",
    [
        ("int broken = ;", "expected"),
        ("nowhere(1);", "nowhere"),
        ("void declared(int); if (b) declared(1);", "declared"),
        ("assert(unknown);", "unknown"),
        ("X[0] = 1;", "read-only"),
    ],
)
def test_a_mistake_is_reported_at_the_edited_file_s_line(tmp_path, settings, statement, named):
    kernel = compiled(settings=settings)
    text, line = inserting(kernel.kernel_source, statement)
    path = tmp_path / 'an "edit".c'
    path.write_text(text)
    with pytest.raises(tilery.CompileError, match=named) as caught:
        kernel.with_source_file(path)
    assert (caught.value.span, caught.value.source_text) == ((str(path), line), statement)


@pytest.mark.parametrize("other", [(128,), (64, "float64"), (64, "float32", 16), (T.dynamic("n"),)])
def test_an_edit_for_another_signature_is_refused(other):
    with pytest.raises(tilery.CompileError, match="made for another signature"):
        compiled().with_source(compiled(*other).kernel_source)


def test_hand_written_source_needs_only_the_right_c_signature(tmp_path):
    kernel = compiled()
    (tmp_path / "factor.h").write_text("#define FACTOR 5\n")
    text = """#include "factor.h"
    void double_it(const float *x, float *y, const tl_block *block) {
        for (int i = 0; i < 32; i++) y[block->index[0] * 32 + i] = FACTOR * x[block->index[0] * 32 + i];
    }"""
    path = tmp_path / "mine.c"
    path.write_text(text)
    np.testing.assert_array_equal(kernel.with_source_file(str(path))(X), 5 * X)
    for old, new, problem in [
        ("float *y", "double *y", "another signature"),
        ("_it", "_", "does not define"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(tilery.CompileError, match=rf"{problem}.*void double_it\(const float \*"):
            kernel.with_source_file(path)


def test_what_cannot_be_an_edit_is_refused(tmp_path):
    kernel = compiled()
    (tmp_path / "binary.c").write_bytes(b"\xff\xfe")
    for path in (tmp_path / "missing.c", tmp_path, tmp_path / "binary.c"):
        with pytest.raises(tilery.FormatError, match=path.name):
            kernel.with_source_file(path)
    with pytest.raises(tilery.ArgumentError, match="with_source_file"):
        kernel.with_source(tmp_path)
    with pytest.raises(tilery.TargetError, match="interpreter"):
        tilery.compile(doubling(), target="interpreter").with_source(kernel.kernel_source)


def test_an_edit_of_index_notation_is_never_passed_over():
    kernel = tilery.compile("y(i) = 2 * A(i,j) * x(j)", formats={"A": "csr"}, dtype="float32", target="cpu")
    edited = kernel.with_source(tripling(kernel.kernel_source))
    matrix, x = sparse.asarray(np.eye(3, dtype=np.float32), "csr"), np.ones(3, np.float32)
    assert (edited(matrix, x).tolist(), kernel(matrix, x).tolist()) == ([3] * 3, [2] * 3)
    open_ended = tilery.compile("y(i) = 2 * x(i)", target="cpu")
    with pytest.raises(tilery.ArgumentError, match="edited source"):
        open_ended.with_source(open_ended.kernel_source)(np.ones(3, np.int64))
