import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal

from support.sparse_layouts import all_formats, checked_dense, random_array
from tilery import FormatError, TileryWarning, sparse
from tilery.arrays.sparse import as_storage, format_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* beta", "ignore:Sparse invariant checks")


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("density", [0, 0.4])
def test_every_scipy_format_comes_in(rng, kind, flavour, density):
    array = random_array(rng, (4, 6), density, "complex64")
    matrix = getattr(sp, f"{kind}_{flavour}")(array)
    assert_array_equal(checked_dense(sparse.asarray(matrix)), array, strict=True)
    assert as_storage(matrix).format == format_of(matrix)


@pytest.mark.parametrize(
    "make, shape", [(sp.csr_array, (7,)), (sp.coo_array, (7,)), (sp.coo_array, (3, 4, 2))]
)
def test_scipy_arrays_of_other_ranks(rng, make, shape):
    array = random_array(rng, shape)
    tensor = sparse.asarray(make(array))
    assert_array_equal(checked_dense(tensor), array)
    assert_array_equal(tensor.to_scipy().toarray(), array)


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr"])
def test_canonical_arrays_are_not_copied_but_a_tensor_owns_its_indices(rng, kind):
    matrix = sp.csr_array(random_array(rng, (4, 6))).asformat(kind)
    indices = matrix.coords[1] if kind == "coo" else matrix.indices
    borrowed, owned = as_storage(matrix), sparse.asarray(matrix)
    assert np.shares_memory(borrowed.crd[1], indices) and np.shares_memory(borrowed.values, matrix.data)
    assert not np.shares_memory(owned.crd[1], indices) and np.shares_memory(owned.values, matrix.data)
    assert indices.flags.writeable


@pytest.mark.parametrize("format", [*all_formats(2), "bsr:2x3"])
@pytest.mark.parametrize("density", [0, 0.4])
def test_results_convert_back_with_the_same_values(rng, torch, format, density):
    array = random_array(rng, (4, 6), density)
    tensor = sparse.asarray(array.copy(), format)
    matrix, theirs = tensor.to_scipy(), tensor.to_torch()
    tensor.values *= 2
    assert_array_equal(matrix.toarray(), 2 * array)
    assert_array_equal(theirs.to_dense().numpy(), 2 * array)
    matrix.data[...] = 0
    matrix.eliminate_zeros()
    assert not checked_dense(tensor).any()


def test_unsorted_repeats_are_summed_whatever_the_flags_say():
    matrix = sp.csr_array(([1.0, 5.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    matrix.has_canonical_format = True
    tensor = as_storage(matrix)
    assert (tensor.crd[1].tolist(), tensor.values.tolist()) == ([0, 2], [5, 4])
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([2, 0, 2], [1, 5, 3])


@pytest.mark.parametrize("at", [0, 2**16 - 1, 2**16, 2**17 - 2])
def test_one_repeat_is_found_anywhere_in_a_long_row(at):
    indices = np.arange(2**17)
    indices[at + 1] = at
    assert as_storage(sp.csr_array((np.ones(2**17), indices, [0, 2**17]))).nnz == 2**17 - 1


def test_odd_but_valid_arrays(rng):
    matrix = sp.csr_array(np.eye(2))
    matrix.indptr = np.array([0, 1, 2], np.uint8)
    matrix.indices = np.array([0, 7, 1, 7, 99, 7], ">i8")[::2]
    matrix.data = np.array([1, 2, 99], ">f4")
    assert checked_dense(sparse.asarray(matrix)).tolist() == [[1, 0], [0, 2]]


@pytest.mark.parametrize(
    "field, wrong, message",
    [
        ("indices", [0, 3, 1], "coordinate 3 is out of range for axis 1"),
        ("indices", [0, -1, 1], "coordinate -1"),
        ("indices", [0, 1], "3 coordinates"),
        ("indices", [0.0, 1.0, 2.0], "must be integers"),
        ("indices", [[0, 1, 2]], "must be a vector"),
        ("indptr", [0, 2, 1, 3], "1 follows 2"),
        ("indptr", [1, 1, 2, 3], "start at 0"),
        ("indptr", [0, 1, 2, 10**9], "1000000000 coordinates"),
        ("indptr", [0, 1, 3], "4 offsets"),
        ("indptr", [], "4 offsets"),
        ("data", [1.0], "3 values"),
        ("data", [[1.0], [1.0], [1.0]], "values of the shape"),
    ],
)
def test_malformed_csr_is_refused(field, wrong, message):
    matrix = sp.csr_array(np.eye(3))
    setattr(matrix, field, np.array(wrong))
    with pytest.raises(FormatError, match=message):
        as_storage(matrix)


def test_malformed_arrays_of_other_formats_are_refused():
    coo, lil, dia, bsr = (
        make(np.eye(4)) for make in (sp.coo_array, sp.lil_array, sp.dia_array, sp.bsr_array)
    )
    coo.coords[0][1] = 4
    lil.rows[0].append(1)
    dia.offsets = np.array([0, 1])
    bsr.data = np.ones((4, 3, 3))
    for matrix in (coo, lil, dia, bsr):
        with pytest.raises(FormatError):
            as_storage(matrix)


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.parametrize("batch, inner", [((), ()), ((2,), ()), ((), (3,)), ((2, 1), (2,))])
@pytest.mark.parametrize("density", [0, 0.4])
def test_every_torch_layout_comes_in(rng, torch, layout, batch, inner, density):
    pattern = (rng.random((4, 6)) < density).reshape(4, 6, *[1] * len(inner))
    array = random_array(rng, (*batch, 4, 6, *inner), 1, "float32") * pattern
    theirs = torch.from_numpy(array).to_sparse(
        layout=getattr(torch, f"sparse_{layout}"),
        blocksize=(2, 3) if layout[0] == "b" else None,
        dense_dim=len(inner),
    )
    tensor = as_storage(theirs)
    assert_array_equal(checked_dense(tensor), array, strict=True)
    assert tensor.format == format_of(theirs)
    if density and (layout == "coo" or not (batch or inner or layout == "bsc")):
        assert tensor.values.ctypes.data == theirs.values().data_ptr()


def test_torch_is_not_trusted(torch):
    repeated = torch.sparse_coo_tensor([[1, 0, 1]], [1.0, 5.0, 3.0], (2,), is_coalesced=True)
    assert as_storage(repeated).values.tolist() == [5, 4]
    assert repeated._values().tolist() == [1, 5, 3]
    with pytest.raises(FormatError, match="coordinate 7"):
        as_storage(torch.sparse_csr_tensor([0, 1], [7], [1.0], (1, 2), check_invariants=False))
    with pytest.warns(TileryWarning, match="requires grad"):
        assert as_storage(torch.eye(2).to_sparse_csr().requires_grad_()).nnz == 2
