import numpy as np
import pytest

import tilery
from support.editing import compiled, doubling, in_new_process, inserting, tripling
from tilery.engine.callback import register_c_postproc

pytestmark = pytest.mark.filterwarnings("error")

X = np.arange(64, dtype=np.float32)


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """A directory that is both dumped to and read from."""
    for name in ("TILERY_DUMP_DIR", "TILERY_OVERRIDE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "dumps"))
    return tmp_path / "dumps"


def test_a_cached_kernel_is_dumped_with_its_ir_after_each_pass(tmp_path, monkeypatch):
    compiled()
    monkeypatch.setenv("TILERY_DUMP_DIR", str(tmp_path))
    kernel = compiled()
    (path,) = tmp_path.glob("double_it-*.c")
    assert kernel.from_cache and path.read_text() == kernel.kernel_source
    stages = sorted(path.with_suffix("").glob("*.py"))
    assert stages[0].read_text() == doubling().script()
    assert any(stage.name.endswith("_vectorize.py") for stage in stages) and len(stages) > 10
    assert stages[-1].read_text() == kernel.definition.body.script()


def test_names_are_the_same_in_each_run_and_differ_between_kernels(dumps):
    compiled(), compiled(128), compiled(out_idx=None)
    names = sorted(dumps.glob("*.c"))
    in_new_process("compiled(128); compiled()")
    assert len(names) == 3 and sorted(dumps.glob("*.c")) == names


def test_an_edited_dump_is_kept_run_and_announced(dumps, monkeypatch):
    assert not compiled().is_edited
    (path,) = dumps.glob("*.c")
    edit = tripling(path.read_text())
    path.write_text(edit)
    for _ in range(2):
        with pytest.warns(tilery.TileryWarning, match=f"override {path}"):
            np.testing.assert_array_equal(compiled()(X), 3 * X)
    assert path.read_text() == edit and not compiled(128).is_edited
    monkeypatch.delenv("TILERY_OVERRIDE_DIR")
    np.testing.assert_array_equal(compiled()(X), 2 * X)
    assert path.read_text() == edit


def test_an_old_dump_is_no_edit_and_is_renewed(dumps):
    register_c_postproc(lambda code, target: tripling(code))
    try:
        compiled()
    finally:
        register_c_postproc(None)
    (path,) = dumps.glob("*.c")
    assert "3.0f" in path.read_text()
    kernel = compiled()
    assert not kernel.is_edited and path.read_text() == kernel.kernel_source


def test_a_wrong_override_is_refused_at_its_line(dumps):
    compiled()
    (path,) = dumps.glob("*.c")
    text, line = inserting(path.read_text(), "nonsense;")
    path.write_text(text)
    with pytest.warns(tilery.TileryWarning), pytest.raises(tilery.CompileError, match=f"{path}:{line}: "):
        compiled()
    path.write_text(compiled(128).kernel_source)
    with pytest.warns(tilery.TileryWarning), pytest.raises(tilery.CompileError, match="another signature"):
        compiled()


@pytest.mark.parametrize("variable", ["TILERY_DUMP_DIR", "TILERY_OVERRIDE_DIR"])
def test_a_directory_that_cannot_be_used_is_refused(tmp_path, monkeypatch, variable):
    (tmp_path / "file").touch()
    monkeypatch.setenv(variable, str(tmp_path / "file" / "below"))
    with pytest.raises(tilery.FormatError, match=variable):
        compiled()
