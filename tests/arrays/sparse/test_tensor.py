import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.sparse_layouts import DTYPES, all_formats, checked_dense, checked_entries, random_array
from tilery import ArgumentError, FormatError, sparse


@pytest.mark.parametrize("shape", [(), (5,), (0,), (4, 6), (0, 3), (3, 0), (1, 1), (3, 2, 4), (2, 0, 2)])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_every_format_holds_the_array(rng, shape, density):
    array = random_array(rng, shape, density)
    previous = sparse.asarray(array)
    for format in all_formats(len(shape)):
        for tensor in (sparse.asarray(array, format), previous.to_format(format)):
            assert (tensor.shape, tensor.format, tensor.ndim) == (shape, format, len(shape))
            assert_array_equal(checked_dense(tensor), array, strict=True)
            assert_array_equal(tensor.to_dense(), array, strict=True)
        previous = sparse.asarray(array, format)


@pytest.mark.parametrize("format", ["uqus", "ucds:3,1,0,2", "sucq", "coo", "csf", "duqd"])
def test_rank_four(rng, format):
    array = random_array(rng, (3, 2, 4, 3), 0.2)
    assert_array_equal(checked_dense(sparse.asarray(array, format)), array)


@pytest.mark.parametrize("format", [*all_formats(2), "bsr:2x3", "bsr:1x1", "bsr:4x6"])
def test_elements_transposes_and_pickles(rng, format):
    array = random_array(rng, (4, 6))
    tensor = sparse.asarray(array, format, index_dtype="int64")
    assert [[tensor[i, j] for j in range(-6, 0)] for i in range(4)] == array.tolist()
    assert_array_equal(checked_dense(tensor.T), array.T)
    assert_array_equal(array[tuple(tensor.coords)], tensor.values)
    for restored in (pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor), tensor.copy()):
        assert checked_entries(restored) == checked_entries(tensor)
        assert (restored.format, restored.index_dtype) == (format, tensor.index_dtype)
        assert not np.shares_memory(restored.values, tensor.values)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extent", [3, 2**30, 2**31, 2**62])
def test_coordinates_are_sorted_repeats_summed_and_zeros_kept(dtype, extent):
    last = extent - 1
    coords, values = np.array([[last, 0, last, 1], [1, last, 1, 0]]), np.array([1, 5, 3, 0], dtype)
    tensor = sparse.from_coords(coords, values, (extent, extent), "dcsr")
    assert checked_entries(tensor) == {(0, last): 5, (1, 0): 0, (last, 1): 4}
    assert (tensor.dtype, tensor.index_dtype) == (dtype, "int32" if extent < 2**31 else "int64")
    assert tensor.to_format("uq:1,0").nnz == 3
    assert values.tolist() == [1, 5, 3, 0]


def test_memory_follows_the_entries():
    tracemalloc.start()
    tensor = sparse.from_coords([[0, 5], [7, 10**9 - 1], [2, 2]], [1.0, 2.0], (10**9,) * 3, "csf")
    assert tensor.to_format("coo").to_format("sss:2,0,1").T[2, 7, 0] == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    with pytest.raises(FormatError, match="dense positions"):
        tensor.to_format("dds")


def test_it_owns_its_index_arrays_and_lends_its_values():
    coords = np.array([[0, 1], [1, 0]], np.int32)
    tensor = sparse.from_coords(coords, [1.0, 2.0], (2, 2), "coo")
    coords[:] = 99
    tensor.values *= 2
    assert tensor.to_dense().tolist() == [[0, 2], [4, 0]]
    with pytest.raises(ValueError, match="read-only"):
        tensor.crd[0][0] = 99
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.crd[0].flags.writeable = True
    with pytest.raises(AttributeError):
        tensor.shape = (1, 1)
    with pytest.raises(ArgumentError, match="2 float64 values"):
        tensor.values = np.ones(3)
    assert repr(tensor) == "<Tensor float64 [2, 2], coo, 2 stored>"


def test_a_dense_tensor_wraps_the_array_and_a_sparse_one_is_not_densified_by_accident():
    array = np.eye(2)
    sparse.asarray(array)[0, 1] = 5
    assert np.asarray(sparse.asarray(array)).tolist() == array.tolist() == [[1, 5], [0, 1]]
    with pytest.raises(ArgumentError, match="to_dense"):
        np.asarray(sparse.asarray(array, "csr"))


@pytest.mark.parametrize(
    "coords, values, shape, format, message",
    [
        ([[0], [2]], [1.0], (2, 2), "csr", "coordinate 2 is out of range for axis 1"),
        ([[-1], [0]], [1.0], (2, 2), "csr", "coordinate -1 is out of range"),
        (np.array([[-5]], np.int32), [1.0], (2**40,), "s", "coordinate -5 is out of range"),
        ([[0.5], [0]], [1.0], (2, 2), "csr", "must be integers"),
        ([[0, 0]], [1.0], (2, 2), "csr", "needs 2 rows"),
        ([[0, 1], [0]], [1.0, 2.0], (2, 2), "csr", "axis 1 has 1 coordinates"),
        ([[0], [0]], [1.0], (2, -2), "csr", "each extent"),
        ([[0], [0]], [1.0], (2, 3), "bsr:2x2", "do not divide"),
        ([[0], [0]], [1.0], (2, 2), "sq", "singleton"),
        ([[0], [0]], [1.0], (2, 2), "sss", "3 modes"),
    ],
)
def test_malformed_coordinates_are_refused(coords, values, shape, format, message):
    with pytest.raises(FormatError, match=message):
        sparse.from_coords(coords, values, shape, format)


@pytest.mark.parametrize("dtype", ["bool", "float16", "uint8", "object"])
def test_other_dtypes_are_refused_by_name_unless_converted(dtype):
    with pytest.raises(ArgumentError, match=dtype):
        sparse.asarray(np.ones((2, 2), dtype), "csr")
    assert sparse.asarray(np.ones((2, 2), dtype), "csr", dtype="float32").dtype == np.float32


@pytest.mark.parametrize(
    "value, dtype", [(1j, "float64"), (0.5, "int64"), (np.nan, "int32"), (2**31, "int32")]
)
def test_a_conversion_never_truncates(value, dtype):
    with pytest.raises(ArgumentError, match=dtype):
        sparse.asarray([value], "s").astype(dtype)


def test_no_entries_and_no_shape():
    assert sparse.from_coords([[], []], [], (2, 3), "csr").pos[1].tolist() == [0, 0, 0]
    assert sparse.from_coords([[0, 2], [4, 1]], 1.0).shape == (3, 5)
    assert sparse.zeros((2, 3), "sd", "int32").nnz == 0
    assert float(sparse.from_coords(np.empty((0, 2), int), [1.0, 2.0], ())) == 3
