"""Writing an export, and `tilery.load`."""

import errno
import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from support.programs import run_python
from tilery.backends.cpu.export import calling
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.processor import host_arch
from tilery.kernel.export import loading


@pytest.fixture
def folder(exports, tmp_path):
    return shutil.copytree(exports / "axpy", tmp_path / "axpy")


@pytest.fixture(params=["shim", "ctypes"])
def load(request, monkeypatch):
    if request.param == "ctypes":
        monkeypatch.setattr(calling, "has_runtime_library", lambda: False)
    return tilery.load


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_runs_with_no_compiler_and_an_empty_cache(exports, tmp_path):
    run_python(
        f"""
        import sys
        sys.modules["ziglang"] = None
        sys.addaudithook(lambda event, _: event == "subprocess.Popen" and sys.exit("a program ran"))
        kernel = tilery.load({str(exports / "matmul")!r})
        a, b = np.ones((70, 33), np.float32), np.ones((33, 40), np.float32)
        np.testing.assert_array_equal(kernel(a, b), a @ b, strict=True)
        assert kernel.from_cache and "tilery.backends.cpu.pipeline" not in sys.modules
        assert kernel.definition.buffers[2].visibility == "read_write"
        """,
        PATH="",
        TILERY_CC="",
        TILERY_CACHE_DIR=tmp_path / "cache",
        TMPDIR=tmp_path,
    )


def test_scalars_outputs_and_faults(exports, load):
    kernel = load(exports / "mixed")
    halves, shifted = kernel(np.float32([1, 2]), 0.5, -3)
    assert (halves.tolist(), shifted.tolist()) == ([0.5], [-3, -2, -1])
    assert kernel(np.float32([]), 0.5, 1)[1].tolist() == [1]
    with pytest.raises(tilery.KernelError, match=r"conftest.py:\d+: assertion failed: unlucky"):
        kernel(np.float32([1]), 0.5, 13)


def test_strided_arguments_and_outputs(tmp_path, load):
    x = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, ::2]
    kernel = load(tilery.compile(programs.strided_copy(), [1], target="cpu").export(tmp_path))
    np.testing.assert_array_equal(kernel(x), x, strict=True)


def test_one_array_for_two_parameters_is_refused(folder, load):
    x = np.ones(100, np.float32)
    with pytest.raises(tilery.ArgumentError, match="Y and X are one array, but an export"):
        load(folder)(1.0, x, 0, x)
    assert (x == 1).all()


def test_an_edit_is_exported_and_an_export_can_be_edited(tmp_path, load):
    kernel = tilery.compile(programs.scale(1, block=1), [1], target="cpu")
    tripled = load(kernel.with_source(kernel.kernel_source.replace("2.0f", "3.0f")).export(tmp_path))
    assert tripled.is_edited and tripled(np.float32([1])) == 3
    assert tripled.with_source(kernel.kernel_source)(np.float32([1])) == 2


def rewrite_manifest(folder, **changes):
    path = folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "damage, message",
    [
        (shutil.rmtree, "no such folder"),
        (lambda folder: (folder / "manifest.json").unlink(), "has no manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json cannot be read"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "Tilery did not write"),
        (lambda folder: rewrite_manifest(folder, version=2), "(?s)format version 2.*upgrade"),
        (lambda folder: rewrite_manifest(folder, out_idx=[3]), "manifest.json has changed"),
        (lambda folder: rewrite_manifest(folder, cpu=None), "which processor"),
        (lambda folder: os.truncate(folder / "libaxpy.so", 5000), "libaxpy.so has changed"),
        (lambda folder: (folder / "src/program.py").unlink(), "cannot read src/program.py"),
    ],
)
def test_a_damaged_foreign_or_newer_export_is_a_clear_error(folder, damage, message):
    damage(folder)
    with pytest.raises(tilery.FormatError, match=message):
        tilery.load(folder)


def test_another_kind_of_machine_is_a_clear_error(folder, monkeypatch):
    if features := tilery.Target("cpu").cpu.features:
        monkeypatch.setattr(loading, "host_features", frozenset)
        with pytest.raises(tilery.TargetError, match=f"{min(features)}.*which this processor lacks"):
            tilery.load(folder)
    monkeypatch.setattr(loading, "host_arch", lambda: "riscv64")
    with pytest.raises(tilery.TargetError, match="but this is riscv64"):
        tilery.load(folder)


def test_a_new_export_replaces_an_old_one_and_keeps_the_users_files(folder):
    (folder / "main.c").write_text("mine")
    tilery.compile(programs.scale(), target="cpu").export(folder)
    assert sorted(os.listdir(folder)) == ["libscale.so", "main.c", "manifest.json", "scale.h", "src"]
    assert tilery.load(folder).name == "scale" and os.listdir(folder.parent) == ["axpy"]


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json"])
def test_what_is_not_an_export_is_never_replaced(folder, tmp_path, name):
    (tmp_path / name).write_text('{"files": {}}')
    before = contents(tmp_path)
    for destination in (tmp_path, tmp_path / name):
        with pytest.raises(tilery.ArgumentError, match="exists and is not an export"):
            tilery.load(folder).export(destination)
    assert contents(tmp_path) == before


def test_a_failed_export_leaves_the_old_one(folder, monkeypatch):
    kernel, before, write = tilery.load(folder), contents(folder.parent), Path.write_bytes

    def fill_up(path, data):
        if path.name == "manifest.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(tilery.TileryError, match="No space left"):
        kernel.export(folder)
    assert contents(folder.parent) == before


def test_the_interpreter_has_nothing_to_export(tmp_path):
    with pytest.raises(tilery.TargetError, match="no library to export"):
        tilery.compile(programs.scale(), target="interpreter").export(tmp_path / "out")
    assert not any(tmp_path.iterdir())


# Written by hand, and never to be changed: every release must open this.
FORMAT_1_LIBRARY = """
#include <stdint.h>
typedef struct {
  void *data; int32_t device, id, ndim; uint8_t code, bits; uint16_t lanes; int64_t *shape, *strides, offset;
} tensor;
typedef struct { int32_t status, line; const char *file, *message; } fault;
const char *tilery_export_missing_features(void) { return MISSING; }
typedef void *allocator(void *, int32_t, tensor *);
void tilery_export_run(void *const *in, allocator *allocate, int32_t threads, fault *f) {
  const tensor *x = in[0];
  const float factor = *(float *)in[1];
  tensor wanted = {0, 1, 0, 1, 2, 32, 1, x->shape, 0, 0};
  float *y = allocate(0, 2, &wanted);
  for (int64_t i = 0; i < x->shape[0]; i++) y[i] = ((float *)x->data)[i] * factor;
  *f = factor ? (fault){0} : (fault){2, 7, "old.py", "zero"};
}
"""
FORMAT_1_PROGRAM = """# Tilery script, version 1
import tilery.language as T

n = T.dynamic("n")


@T.prim_func
def old(
    X: T.Tensor((n,), T.float32),
    factor: T.float32,
    Y: T.Tensor((n,), T.float32),
):
    with T.Kernel(n, threads=1) as i:
        Y[i] = X[i] * factor
"""


def write_format_1(folder, missing=""):
    arguments = ["-shared", "-fPIC", f'-DMISSING="{missing}"', "old.c"]
    library = find_c_compiler().build({"old.c": FORMAT_1_LIBRARY}, arguments)
    files = {"old.so": library, "p.py": FORMAT_1_PROGRAM.encode(), "k.c": b"device", "h.c": b"host"}
    manifest = {
        **{"format": "tilery-export", "version": 1, "name": "old", "target": "cpu", "system": sys.platform},
        "cpu": {"arch": host_arch(), "features": [], "vector_bytes": 16, "vector_registers": 16},
        **{"library": "old.so", "program": "p.py", "kernel_source": "k.c", "host_source": "h.c"},
        **{"edited_file": None, "out_idx": [2], "compile_flags": [], "notation": None, "remarks": ["slow"]},
        "settings": {"block_dim": None, "kernel_name": None, "debug_symbols": False, "cluster_dim": None},
        "pass_configs": {"dict": []},
        **{
            "config": {"dict": [["tile", {"tuple": [4, 8]}]]},
            "latency": 0.5,
            "ref_latency": {"float": "inf"},
        },
        "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
    }
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    for name, data in {**files, "manifest.json": json.dumps(manifest | {"digest": digest}).encode()}.items():
        (folder / name).write_bytes(data)
    return manifest


def test_format_1_opens(tmp_path, folder):
    fields = write_format_1(tmp_path)
    kernel = tilery.load(tmp_path)
    assert kernel(np.float32([1, 2]), 3).tolist() == [3, 6]
    assert (kernel.kernel_source, kernel.remarks) == ("device", ["slow"])
    assert (kernel.config, kernel.latency, kernel.ref_latency) == ({"tile": (4, 8)}, 0.5, np.inf)
    with pytest.raises(tilery.KernelError, match=r"old\.py:7: assertion failed: zero"):
        kernel(np.float32([1]), 0)
    written = json.loads((folder / "manifest.json").read_text())
    assert all(written[key].keys() == fields[key].keys() for key in ("cpu", "settings"))


def test_the_library_has_the_last_word_on_the_processor(tmp_path):
    write_format_1(tmp_path, missing="avx9")
    with pytest.raises(tilery.TargetError, match="avx9, which this processor lacks"):
        tilery.load(tmp_path)


def test_a_kernel_may_have_no_parameters_and_a_name_that_is_not_ascii(tmp_path):
    @T.prim_func
    def größe():
        with T.Kernel(1):
            pass

    kernel = tilery.load(tilery.compile(größe, target="cpu").export(tmp_path))
    assert kernel.name == "größe" and kernel() is None
