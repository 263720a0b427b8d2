import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from support.sparse_layouts import DTYPES, random_array
from tilery import FormatError, sparse
from tilery.sparse.files import matrix_market

SUFFIXES = [".mtx", ".tns", ".npz", ".npy", ".mtx.gz", ".tns.gz", ".npz.gz", ".NPY.GZ"]


def extremes(dtype):
    if np.dtype(dtype).kind == "i":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, -1], dtype)
    limits = np.finfo(dtype)
    reals = [np.nan, np.inf, -np.inf, -0.0, 0.0, 1 / 3, limits.max, limits.smallest_subnormal]
    return np.array(reals, limits.dtype).view(dtype)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_bit_of_every_value_survives(tmp_path, suffix, dtype):
    values = extremes(dtype)
    rows = 123456 - np.arange(len(values))
    tensor = sparse.from_coords([rows, rows % 2], values, (123460, 3), "csr")
    sparse.write(tmp_path / f"a{suffix}", tensor)
    back = sparse.read(tmp_path / f"a{suffix}")
    assert (back.shape, back.dtype) == (tensor.shape, dtype)
    assert back.to_dense().tobytes() == tensor.to_dense().tobytes()
    assert "npy" in suffix.lower() or back.coords.tolist() == tensor.coords.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES[:4])
@pytest.mark.parametrize("shape", [(), (5,), (0,), (1, 1), (4, 1), (3, 4), (0, 3), (2, 3, 4), (2, 0, 1)])
@pytest.mark.parametrize("format", ["dense", "coo", "csf"])
@pytest.mark.parametrize("density", [0, 0.5])
def test_every_shape_survives(tmp_path, rng, suffix, shape, format, density):
    array, path = random_array(rng, shape, density), tmp_path / f"a{suffix}"
    if suffix == ".mtx" and len(shape) > 2:
        with pytest.raises(FormatError, match="rank 3"):
            sparse.write(path, sparse.asarray(array, format))
        assert not list(tmp_path.iterdir())
    else:
        sparse.write(path, sparse.asarray(array, format))
        assert_array_equal(sparse.read(path).to_dense(), array, strict=True)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr:2x2", "dcsr", "sd:1,0"])
def test_scipy_reads_our_files_and_npz_keeps_the_format(tmp_path, format):
    array = np.array([[1, -2], [2, 3]])  # It is not skew-symmetric.
    tensor = sparse.asarray(array, format, index_dtype="int64")
    for name, load in (("a.mtx", scipy.io.mmread), ("a.npz", sp.load_npz)):
        sparse.write(tmp_path / name, tensor)
        assert_array_equal(load(tmp_path / name).toarray(), array, strict=True)
        assert_array_equal(sparse.read(tmp_path / name).to_dense(), array, strict=True)
    back = sparse.read(tmp_path / "a.npz")
    assert (back.format, back.index_dtype) == (format, np.int64)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia"])
def test_we_read_the_npz_files_of_scipy(tmp_path, rng, kind):
    array = random_array(rng, (4, 6)) != 0
    sp.save_npz(tmp_path / "a.npz", sp.coo_array(array).asformat(kind))
    assert_array_equal(sparse.read(tmp_path / "a.npz").to_dense(), array.astype(np.int32), strict=True)


@pytest.mark.parametrize(
    "stored, read", [(">f8", "f8"), ("f2", "f4"), ("u1", "i4"), ("u4", "i8"), ("u8", "i8")]
)
def test_dense_files_of_numpy_are_widened_without_loss(tmp_path, stored, read):
    array = np.arange(6).reshape(2, 3).T.astype(stored)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", x=array)
    for name in ("a.npy", "a.npz"):
        assert_array_equal(sparse.read(tmp_path / name).to_dense(), array.astype(read), strict=True)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def zipped(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("x.npy", member)
    return file.getvalue()


CSR = {"format": b"csr", "shape": [1, 2], "data": [1.0], "indptr": [0, 1], "indices": [1]}
BOASTFUL = saved(
    np.lib.format.write_array_header_1_0, {"descr": "<f8", "fortran_order": False, "shape": (10**14,)}
)


@pytest.mark.parametrize(
    "content, cause",
    [
        (saved(np.save, np.array([{}])), "pickled"),
        (saved(np.savez, **CSR | {"data": np.array([{}])}), "pickled"),
        (saved(np.save, np.array(["a"])), "not supported"),
        (saved(np.save, np.ones(4))[:-1], "only 31"),
        (saved(np.save, np.ones(4)) + b"x", "there are more"),
        (saved(np.save, np.ones(4))[:20], "damaged"),
        (BOASTFUL, "promises 800000000000000 bytes"),
        (gzip.compress(BOASTFUL, mtime=0), "promises"),
        (zipped(BOASTFUL), "promises"),
        (saved(np.savez, **CSR)[:-30], "damaged"),
        (saved(np.savez, **CSR | {"indices": [2]}), "coordinate 2"),
        (saved(np.savez, **CSR | {"shape": [10**12, 2]}), "offsets"),
        (saved(np.savez, **CSR | {"format": "coo"}), "'row' is missing"),
        (saved(np.savez, **CSR, tilery_version=2), "version 2"),
        (saved(np.savez, a=[1], b=[2]), "holds a, b"),
        (b"hello", "not a .npz file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_binary_files(tmp_path, content, cause):
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(FormatError, match=rf"a\.npz: .*{cause}"):
        sparse.read(tmp_path / "a.npz")


@pytest.mark.parametrize("suffix", SUFFIXES[:5])
def test_a_damaged_file_is_a_tensor_or_a_format_error(tmp_path, rng, suffix):
    path, refused = tmp_path / f"a{suffix}", 0
    sparse.write(path, sparse.asarray(random_array(rng, (3, 4)), "csr"))
    whole = path.read_bytes()
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged[: rng.integers(len(whole) * 4)])
        try:
            sparse.read(path)
        except FormatError:
            refused += 1
    assert refused > 50


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    path = tmp_path / "a.mtx"
    path.write_text("old")

    def fill_the_disk(*_):
        raise OSError("no space")

    monkeypatch.setattr(matrix_market, "write_table", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        sparse.write(path, np.eye(2))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_write_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real.npy", tmp_path / "link.npy"
    real.touch(0o600)
    link.symlink_to(real)
    sparse.write(link, np.eye(2))
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600 and np.load(real).trace() == 2
