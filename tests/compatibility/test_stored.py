"""The second promise of docs/compatibility.md: what a release stored opens in every later one.

Nothing in stored/, and no value here, may change. A new version of a format gets samples of its own.
No machine code is kept: the CUDA export has only its PTX, and the CPU's library is built from C.
Two more samples are in kernel/export/test_folder.py and autotuner/test_records.py.
"""

import hashlib
import json
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tilery
from support.arrays import assert_same
from tilery import sparse
from tilery.cache import identity
from tilery.drivers.c_compiler import find_c_compiler
from tilery.drivers.processor import host_arch

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("target", ["cuda-sim", "opencl", "vulkan"], indirect=True)
def test_a_gpu_export(target):
    kernel, x = tilery.load(STORED / target), np.arange(300 * 4, dtype=np.float32).reshape(300, 4)
    assert_same(kernel(x, 0.5), x + 0.5)
    with pytest.raises(tilery.KernelError, match="assertion failed: no step"):
        kernel(x, 0)
    assert_same(tilery.compile(kernel.prim_func, [2], target="interpreter")(x[:20], 2), x[:20] + 2)


def test_an_export_of_sparse_index_notation(tmp_path):
    folder = shutil.copytree(STORED / "cpu", tmp_path / "cpu")
    fields = json.loads((folder / "manifest.json").read_text())
    source = {"library.c": (folder / "src/library.c").read_text()}
    library = find_c_compiler().build(source, ["-shared", "-fPIC", "library.c"])
    (folder / fields["library"]).write_bytes(library)
    fields["files"][fields["library"]] = hashlib.sha256(library).hexdigest()
    fields["system"], fields["cpu"]["arch"] = sys.platform, host_arch()
    del fields["digest"]
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    (folder / "manifest.json").write_text(json.dumps(fields | {"digest": digest}))

    a = np.array([[0, 1.5, 0], [0, 0, 0], [4, 0, 5]])
    result = tilery.load(folder)(A=sparse.asarray(a, "csr"))
    assert result.format == "csr"
    assert_same(result.to_dense(), 2 * a)


def test_a_script(rng):
    a, b = rng.integers(-3, 4, (20, 16)).astype(np.float16), rng.integers(-3, 4, (16, 16)).astype(np.int8)
    program, count = tilery.from_source((STORED / "script.py").read_text()), np.zeros(1, np.int32)
    sums, scans, lanes = tilery.compile(program, [2, 3, 4], target="interpreter")(a, b.T, count)

    product, column, lane = 2 * a.astype(np.float32) @ b, np.arange(16), np.arange(32)
    expected = np.where(column % 2, abs(product) * 2 ** (column // 8), np.maximum(product, 0))
    assert (sums == expected.sum(1)).all() and (scans == expected.cumsum(1)).all()
    assert (lanes == [lane ^ 1, [7] * 32, np.ceil(np.sqrt(lane))]).all() and count[0] == 32


def assert_is_the_matrix(tensor):
    """Its stored zero, its empty last row and column, and its dtype are all kept."""
    assert (tensor.shape, tensor.dtype, tensor.format) == ((4, 3), np.float32, "csr")
    assert (tensor.coords.tolist(), tensor.values.tolist()) == ([[0, 2], [1, 0]], [1.5, 0])


POS, CRD, VALUES = np.int32([0, 1, 1, 2, 2]), np.int32([1, 0]), np.float32([1.5, 0])


@pytest.mark.parametrize("name", ["matrix.mtx", "matrix.tns"])
def test_a_text_file(name):
    assert_is_the_matrix(sparse.read(STORED / name))


def test_npz_files(tmp_path):
    file, common = tmp_path / "a.npz", {"tilery_version": 1, "_is_array": True, "data": VALUES}
    np.savez(file, **common, tilery_format="csr", format=b"csr", shape=[4, 3], indptr=POS, indices=CRD)
    assert_is_the_matrix(sparse.read(file))
    coords = np.int32([[0, 2], [1, 0], [1, 1]])
    np.savez(file, **common, tilery_format="sss:2,0,1", format=b"coo", shape=[4, 3, 2], coords=coords)
    tensor = sparse.read(file)
    assert (tensor.format, tensor.nnz, tensor[0, 1, 1]) == ("sss:2,0,1", 2, 1.5)


def test_a_pickled_tensor():
    rebuild = pickle.loads(b"ctilery.arrays.sparse.tensor\n_unpickle\n.")
    assert_is_the_matrix(rebuild(1, (4, 3), "csr", (None, POS), (None, CRD), VALUES))


def test_tuning_records_still_belong_to_their_machine(monkeypatch):
    monkeypatch.setattr(identity, "host_arch", lambda: "x86_64")
    monkeypatch.setattr(identity, "host_model", lambda: "a model")
    monkeypatch.setattr(identity, "host_features", lambda: {"fma", "avx2", "one that a later release uses"})
    monkeypatch.setattr("tilery.settings.usable_cores", lambda: 8)
    monkeypatch.setenv("TILERY_NUM_THREADS", "4")
    assert identity.machine_fingerprint("cpu") == "c03b2800933a58f8a2aa92342245d725"
