from __future__ import annotations

import pytest

import tilery
import tilery.language as T
from support.toolchains import require_module

torch = require_module("torch")

pytestmark = pytest.mark.filterwarnings("error::tilery.TileryWarning")

n = T.dynamic("n")
Vector = T.Tensor((n,), "float64")


@T.prim_func
def product(A: Vector, B: Vector, scale: T.float64, C: Vector):
    with T.Kernel(T.ceildiv(n, 8)) as b:
        for i in T.Parallel(8):
            C[b * 8 + i] = A[b * 8 + i] * B[b * 8 + i] * scale


@T.prim_func
def gradients(G: Vector, P: Vector, Q: Vector, factor: T.float64, U: Vector, V: Vector):
    with T.Kernel(1):
        for i in T.Parallel(n):
            U[i] = G[i] * Q[i] * factor
            V[i] = G[i] * P[i] * factor


@T.prim_func
def gradient_of_b(scale: T.float64, A: Vector, dC: Vector, dB: Vector):
    with T.Kernel(1):
        for i in T.Parallel(n):
            dB[i] = dC[i] * A[i] * scale


@T.prim_func
def spread(
    X: Vector,
    count: T.int32,
    Pairs: T.Tensor((T.ceildiv(n, 2), 2), "float64"),
    I: T.Tensor((count,), "int64"),  # noqa: F821
):
    with T.Kernel(1):
        for i, j in T.Parallel(T.ceildiv(n, 2), 2):
            Pairs[i, j] = X[2 * i + j]
        for i in T.Parallel(count):
            I[i] = i


@T.prim_func
def accumulate(Total: Vector, X: Vector, negate: T.bool):
    with T.Kernel(1):
        for i in T.Parallel(n):
            Total[i] += T.if_then_else(negate, -X[i], X[i])


def kernel(func, *out_idx):
    return tilery.compile(func, out_idx, target="cpu")


def vectors(size, count=2, **options):
    generator = torch.Generator().manual_seed(size)
    return [torch.randn(size, dtype=torch.float64, generator=generator, **options) for _ in range(count)]


def traced(function):
    return torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.fixture(scope="module")
def multiply():
    return kernel(product, 3).as_torch_op("tests::multiply", backward=kernel(gradients, 4, 5))


def test_an_operator_with_a_backward_passes_pytorch_s_checks(multiply):
    a, b = vectors(11, requires_grad=True)
    torch.testing.assert_close(torch.ops.tests.multiply(a, b, 0.5), a * b * 0.5)
    torch.library.opcheck(multiply, (a, b, 0.5))
    assert torch.autograd.gradcheck(multiply, (a, b, 0.5))


def test_it_is_traced_once_for_all_sizes_with_its_backward(multiply):
    loss = traced(lambda a, b: multiply(a + 1, b, 2.0).sum())
    for size in (5, 20):
        a, b = vectors(size, requires_grad=True)
        with torch.compiler.set_stance("default" if size == 5 else "fail_on_recompile"):
            loss(a, b).backward()
        torch.testing.assert_close((a.grad, b.grad), (2 * b, 2 * (a + 1)))


def test_several_outputs_whose_sizes_are_computed():
    op = kernel(spread, 2, 3).as_torch_op("spread")
    torch.library.opcheck(op, (*vectors(5, 1), 3))
    function = traced(lambda x: torch.ops.tilery.spread(x, x.shape[0] + 1))
    for size in (5, 8):
        pairs, indices = function(torch.ones(size, dtype=torch.float64))
        assert (pairs.shape, pairs.sum(), indices.tolist()) == (
            ((size + 1) // 2, 2),
            size,
            [*range(size + 1)],
        )


def test_an_argument_that_is_written_is_declared_as_mutated():
    op = kernel(accumulate).as_torch_op("tests::accumulate")
    total, x = vectors(9)
    torch.library.opcheck(op, (total, x, True))
    expected = total - x

    def function(total, x):
        op(total, x, True)
        return total * 2

    torch.testing.assert_close((traced(function)(total, x), total), (expected * 2, expected))


def test_a_backward_s_parameters_pair_up_by_name():
    op = kernel(product, 3).as_torch_op("tests::by_name", backward=kernel(gradient_of_b, 3))
    a, b = vectors(6, requires_grad=True)
    assert torch.autograd.gradcheck(op, (a.detach(), b, 3.0))
    with pytest.raises(tilery.ArgumentError, match="A requires grad"):
        op(a, b, 3.0).sum().backward()


def test_a_backward_may_be_a_function_and_may_use_the_output():
    op = kernel(product, 3).as_torch_op(
        "tests::by_function", lambda grad, A, B, C: (grad * C / A, grad * C / B)
    )
    assert torch.autograd.gradcheck(op, (*vectors(6, requires_grad=True), 3.0))


def test_a_name_that_is_registered_twice_changes_no_earlier_operator():
    first = kernel(product, 3).as_torch_op("tests::twice")
    assert kernel(product, 3).as_torch_op("tests::twice") is first
    with pytest.warns(tilery.TileryWarning, match="registered as tests::twice_2"):
        second = kernel(spread, 2, 3).as_torch_op("tests::twice")
    a, b = vectors(4)
    torch.testing.assert_close((first(a, b, 1.0), second(a, 0)[0]), (a * b, a.view(2, 2)))


@pytest.mark.parametrize(
    "make, said",
    [
        (lambda: kernel(product, 3).as_torch_op("not a name"), "not the name of an operator"),
        (lambda: kernel(product, 3).as_torch_op("aten::add"), "already"),
        (lambda: kernel(product).as_torch_op("refused", kernel(gradients, 4, 5)), "writes C in place"),
        (lambda: kernel(product, 3).as_torch_op("refused", kernel(gradients)), "must return its gradients"),
        (lambda: kernel(product, 3).as_torch_op("refused", kernel(product, 3)), "returns 1 gradient"),
        (lambda: kernel(product, 3).as_torch_op("refused", kernel(spread, 2, 3)), "count .* is a scalar"),
        (lambda: kernel(product, 3).as_torch_op("refused", gradients), "compiled kernel or a function"),
        (lambda: tilery.compile("y(i) = x(i)", target="cpu").as_torch_op("refused"), "index notation"),
    ],
)
def test_what_cannot_be_an_operator_is_refused_before_it_is_registered(make, said):
    with pytest.raises(tilery.ArgumentError, match=said):
        make()
    assert not hasattr(torch.ops.tilery, "refused")


def test_wrong_arguments_are_refused(multiply):
    with pytest.raises(tilery.ArgumentError, match="B must have shape"):
        multiply(*vectors(4, 1), *vectors(5, 1), 1.0)
    with pytest.raises(tilery.ArgumentError, match="dtype float64"):
        multiply(*[torch.ones(4, device="meta")] * 2, 1.0)
