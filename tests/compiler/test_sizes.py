"""Dynamic sizes are read from the arguments, and every use of one is checked."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs

pytestmark = pytest.mark.usefixtures("target")


def floats(*shape):
    return np.zeros(shape, np.float32)


def reporting(shape_of, output_shape_of=lambda n: 1):
    """A kernel that fills its output with the `n` that it found."""
    n = T.dynamic("n")

    @T.prim_func
    def report(A: T.Tensor(shape_of(n), "float32"), Out: T.Tensor((output_shape_of(n),), "int32")):
        with T.Kernel(output_shape_of(n), threads=1) as b:
            Out[b] = n

    return tilery.compile(report, [1])


@pytest.mark.parametrize(
    "shape_of",
    [
        lambda n: (n + 1,),
        lambda n: (2 * n,),
        lambda n: (n + n + 3,),
        lambda n: (10 - n,),
        lambda n: (T.ceildiv(n, 2), n),
        lambda n: (n * n, 3 * (n + 1)),
    ],
)
def test_a_size_is_solved_from_an_expression(shape_of):
    kernel = reporting(shape_of)
    for n in (0, 1, 5):
        assert kernel(floats(*shape_of(n))).tolist() == [n]


def test_a_shape_that_no_size_gives_is_refused():
    with pytest.raises(tilery.ArgumentError, match=r"A must have shape \(2 \* n,\).* but has shape \(5,\)"):
        reporting(lambda n: (2 * n,))(floats(5))
    with pytest.raises(tilery.ArgumentError, match=r"A must have shape \(n \+ 1,\).*makes n negative"):
        reporting(lambda n: (n + 1,))(floats(0))


def test_an_output_s_shape_is_an_expression_that_must_not_be_negative():
    kernel = reporting(lambda n: (n,), lambda n: 2 * n - 4)
    assert kernel(floats(3)).tolist() == [3, 3]
    assert kernel(floats(2)).shape == (0,)
    with pytest.raises(
        tilery.ArgumentError, match=r"output Out has shape \(2 \* n - 4,\) with n = 1 \(from A\)"
    ):
        kernel(floats(1))


def test_two_uses_of_a_size_must_agree():
    kernel = tilery.compile(programs.scale(T.dynamic("n")))
    with pytest.raises(tilery.ArgumentError) as caught:
        kernel(floats(4), floats(5))
    assert str(caught.value) == "scale: Y must have shape (n,) with n = 4 (from X), but has shape (5,)"


def test_a_size_that_nothing_determines_is_a_compile_error():
    with pytest.raises(tilery.CompileError, match="do not determine the size n of the parameter A"):
        reporting(lambda n: (n // 2,))
    with pytest.raises(tilery.CompileError, match="do not determine the size n of the output Out"):
        reporting(lambda n: (4,), lambda n: n)


def test_a_size_may_be_a_scalar_parameter():
    func = programs.axpy(T.dynamic("shift"))
    _, x, shift, _ = func.params
    func = tilery.ir.traversal.substitute(func, {x.shape[0]: shift})
    kernel = tilery.compile(func)
    out = floats(3)
    kernel(1.0, floats(3), 3, out)
    assert out.tolist() == [3, 3, 3]
    with pytest.raises(tilery.ArgumentError, match=r"X must have shape \(shift,\) with shift = 4, but"):
        kernel(1.0, floats(3), 4, out)


def test_a_stride_that_is_never_used_may_be_anything():
    m, stride = T.dynamic("m, stride")

    @T.prim_func
    def add_row(Row: T.StridedTensor((1, 4), (stride, 1)), A: T.StridedTensor((m, 4), (stride, 1))):
        with T.Kernel(m, threads=4) as i:
            for j in T.Parallel(4):
                A[i, j] += Row[0, j]

    kernel, wide = tilery.compile(add_row), floats(3, 6)
    kernel(np.ones((1, 4), np.float32), wide[:, :4])
    assert wide.tolist() == [[1, 1, 1, 1, 0, 0]] * 3
    kernel(floats(1, 4), floats(4, 0).T)
    with pytest.raises(
        tilery.ArgumentError, match=r"A must have strides \(stride, 1\).* has strides \(1, 3\)"
    ):
        kernel(floats(1, 4), floats(4, 3).T)


def test_an_allocated_output_has_the_strides_that_it_declares(rng):
    @T.prim_func
    def pad(X: T.Tensor((3, 4), "float32"), Y: T.StridedTensor((3, 4), (1, 5))):
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(3, 4):
                Y[i, j] = X[i, j]

    x = rng.standard_normal((3, 4), np.float32)
    y = tilery.compile(pad, [1])(x)
    assert y.strides == (4, 20) and (y == x).all()
    packed = tilery.compile(programs.strided_copy(), [1])(x.T)
    assert packed.flags.c_contiguous and (packed == x.T).all()
