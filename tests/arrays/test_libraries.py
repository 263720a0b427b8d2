"""Arrays of other libraries go in with no copy, and outputs come back in the first one's library."""

import gc
import types
import warnings
import weakref

import numpy as np
import pytest

import tilery
from support import programs
from tilery import ArgumentError, TileryWarning

pytestmark = pytest.mark.usefixtures("target")


class Foreign:
    """An array that speaks only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Unversioned(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class WithNamespace(Foreign):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda array: WithNamespace(np.from_dlpack(array)))


class OnGpu(Foreign):
    def __dlpack_device__(self):
        return 2, 0


@pytest.mark.parametrize("wrap", [Foreign, Unversioned])
def test_a_dlpack_array_is_used_in_place_and_let_go(wrap):
    x, y = np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((4, 3), np.float32)
    tilery.compile(programs.strided_copy())(wrap(x), wrap(y.T))
    assert (x == y.T).all()
    gone = weakref.ref(y)
    del y
    gc.collect()
    assert gone() is None


def test_outputs_are_of_the_first_array_s_library_if_it_can_import_them():
    kernel, x = tilery.compile(programs.scale(), [1]), np.ones(8, np.float32)
    assert kernel(WithNamespace(x)).array.tolist() == [2] * 8
    assert type(kernel(Foreign(x))) is np.ndarray


def test_dlpack_mistakes_are_named():
    kernel, x = tilery.compile(programs.scale()), np.ones(8, np.float32)
    with pytest.raises(ArgumentError, match="X must be in the CPU's memory, but is on a CUDA device"):
        kernel(OnGpu(x), x)
    with pytest.raises(ArgumentError, match="X must have dtype float32, but has dtype complex64"):
        kernel(Foreign(x.astype(np.complex64)), x)
    with pytest.raises(ArgumentError, match=r"Y .* (read-only|DLPack)"):
        kernel(x, Foreign(np.frombuffer(bytes(32), np.float32)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int64"])
def test_torch_tensors_come_back_as_torch_tensors(torch, dtype):
    kernel = tilery.compile(programs.scale(tilery.language.dynamic("n"), dtype), [1])
    x = torch.arange(10).to(getattr(torch, dtype))
    with warnings.catch_warnings(action="ignore", category=TileryWarning):
        for view in (x, x[3:], x[:0], x[::2]):
            torch.testing.assert_close(kernel(view), view * 2, rtol=0, atol=0)
    x.resize_(100)  # `Tensor.numpy` would have made this fail.
    assert kernel(Foreign(x[:3])).dtype.name == dtype


def test_libraries_may_be_mixed_and_overlap_is_seen_across_them(torch):
    kernel, memory = tilery.compile(programs.scale()), np.ones(9, np.float32)
    tensor, out = torch.from_numpy(memory), torch.zeros(8)
    kernel(memory[:8], out)
    assert out.tolist() == [2] * 8
    kernel(memory[:8], tensor[:8])
    assert memory.tolist() == [2] * 8 + [1]
    with pytest.raises(ArgumentError, match="must not overlap"):
        kernel(tensor[1:], memory[:8])


def test_outputs_are_on_the_cpu_whatever_the_default_device(torch):
    kernel, x = tilery.compile(programs.scale(), [1]), torch.ones(8)
    with torch.device("meta"):
        assert kernel(x).tolist() == [2] * 8


def test_a_tensor_that_requires_grad_is_read_as_data_with_one_warning(torch):
    kernel, weight = tilery.compile(programs.scale(), [1]), torch.nn.Parameter(torch.ones(8))
    with warnings.catch_warnings(action="error"), torch.no_grad():
        kernel(weight)
    with pytest.warns(TileryWarning, match=r"X requires grad.*as_torch_op") as caught:
        results = [kernel(weight) for _ in range(3)]
    assert len(caught) == 1
    assert all(result.tolist() == [2] * 8 and not result.requires_grad for result in results)


def test_a_lazily_negated_tensor_gives_its_true_values_and_cannot_be_written(torch):
    kernel = tilery.compile(programs.strided_copy())
    negated, out = torch.full((2, 2), 3j).conj().imag, torch.zeros(2, 2)
    assert negated.is_neg()
    kernel(negated, out)
    assert (out == -3).all()
    with pytest.raises(ArgumentError, match="Y is written"):
        kernel(out, negated)


def test_a_tensor_with_no_dense_memory_on_the_cpu_is_refused(torch):
    kernel, freed = tilery.compile(programs.scale(), [1]), torch.ones(8)
    freed.untyped_storage().resize_(0)
    for tensor, message in [
        (torch.ones(8, device="meta"), "is on the device meta"),
        (torch.ones(8).to_sparse(), "must be a dense tensor"),
        (torch.ones(8, dtype=torch.complex64).conj(), "but has dtype complex64"),
        (torch.ones(8, dtype=torch.bfloat16), "but has dtype bfloat16"),
        (freed, "has no memory"),
    ]:
        with pytest.raises(ArgumentError, match=f"X .*{message}"):
            kernel(tensor)
