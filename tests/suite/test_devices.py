"""Data that stays on the device between calls, and host arrays of any layout."""

import numpy as np
import pytest

import tilery
from support import programs
from support.arrays import assert_same, small


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_data_stays_on_the_device_between_calls(rng, dtype):
    kernel = tilery.compile(programs.scale(tilery.language.dynamic("n"), dtype), out_idx=[1])
    for size in (71, 0):
        x = small(rng, size, dtype)
        on_device = tilery.to_device(x)
        expected, x[...] = x * x.dtype.type(4), 9
        result = kernel(kernel(on_device))
        assert isinstance(result, tilery.DeviceArray)
        assert (result.shape, result.dtype, result.device) == (x.shape, x.dtype, on_device.device)
        assert_same(result.numpy(), expected)
        assert_same(np.asarray(result), expected)


def test_dense_notation_leaves_its_result_on_the_device(rng, target):
    if not tilery.Target(target).is_gpu:
        pytest.skip("its device is the host")
    a, b = small(rng, (3, 3)), small(rng, (3, 3))
    A = tilery.to_device(a)
    C = tilery.evaluate("C(i,j) = s * A(j,i) + B(i,j)", s=2.0, A=A, B=b)
    assert C.device == A.device
    assert tilery.evaluate("C(i,j) += A(i,j)", C=C, A=A) is C
    assert_same(C.numpy(), 2 * a.T + b + a)
    with pytest.raises(tilery.ArgumentError, match="out is also the operand A"):
        tilery.einsum("ij->ji", A, out=A)
    with pytest.raises(tilery.ArgumentError, match="cannot take arrays on a"):
        tilery.einsum("ij->ji", A, target="interpreter")


def test_device_and_host_arrays_mix_and_are_written_in_place(rng):
    kernel = tilery.compile(programs.axpy(70))
    x, y = small(rng, 70), small(rng, 70)
    on_device, on_host = tilery.to_device(y), y.copy()
    kernel(2.0, x, 1, on_device)
    kernel(3.0, on_device, 0, on_host)
    kernel(1.0, on_device, 0, on_device)
    assert_same(on_host, y + 3 * (y + 2 * x + 1))
    assert_same(on_device.numpy(), 2 * (y + 2 * x + 1))
    with pytest.raises(tilery.ArgumentError, match="X must have dtype float32"):
        kernel(1.0, tilery.to_device(np.zeros(70, np.int32)), 0, on_device)


def test_strided_arrays_keep_their_layout_and_their_neighbours(rng):
    kernel = tilery.compile(programs.strided_copy())
    x = small(rng, (7, 12))[::-1, 1::3]
    for source in (x, np.broadcast_to(x[0], x.shape), tilery.to_device(x, keep_strides=True)):
        memory = np.full((9, 14), 7, np.float32)
        expected = memory.copy()
        expected[7:0:-2, ::-2].T[...] = np.asarray(source)
        kernel(source, memory[7:0:-2, ::-2].T)
        assert_same(memory, expected)
