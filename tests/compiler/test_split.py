"""What stands outside `T.Kernel` runs on the host, the same on every target."""

from dataclasses import replace

import numpy as np
import pytest

import tilery
import tilery.language as T
from tilery.abi import KernelSettings, ScalarBinding

pytestmark = pytest.mark.usefixtures("target")


def ints(*values):
    return np.array(values, np.int32)


def test_launches_are_numbered_and_take_only_what_they_use():
    n = T.dynamic("n")

    @T.prim_func
    def twice(A: T.Tensor((n,), "int32"), step: T.int32, B: T.Tensor((n,), "int32")):
        middle = T.alloc_global((n + 1,), "int32")
        with T.Kernel(n + 1, threads=1) as b:
            middle[b] = A[b] + 1
        with T.Kernel(n, threads=2) as b:
            B[b] = middle[b + 1] * step

    kernel = tilery.compile(twice, [2], settings=KernelSettings(kernel_name="pass"))
    assert kernel(ints(1, 2, 3), 10).tolist() == [30, 40, 10]
    first, second = kernel.definitions
    assert (first.options.kernel_name, second.options.kernel_name) == ("pass_0", "pass_1")
    assert [(b.name, b.visibility) for b in first.buffers] == [("A", "read"), ("middle", "read_write")]
    assert [(b.name, b.visibility) for b in second.buffers] == [("B", "read_write"), ("middle", "read")]
    assert (first.scalars, second.scalars) == ((), (ScalarBinding("int32", 1),))
    assert kernel.host_source.index("pass_0") < kernel.host_source.index("pass_1")
    with pytest.raises(tilery.TileryError, match="has 2 launches"):
        _ = kernel.definition


def test_values_that_the_host_computes_reach_the_launch():
    n = T.dynamic("n")

    @T.prim_func
    def computed(A: T.Tensor((n,), "float32"), alpha: T.float16):
        half = n // 2
        factor = alpha * alpha / T.float32(n)
        with T.Kernel(half, threads=1) as b:
            A[half + b] = factor

    kernel, a = tilery.compile(computed), np.zeros(4, np.float32)
    kernel(a, 3.0)
    assert a.tolist() == [0, 0, 2.25, 2.25]
    assert "int64" not in [group.dtype for group in kernel.definition.scalars]


def test_the_host_reads_back_what_a_launch_wrote():
    @T.prim_func
    def counted(Count: T.Tensor((1,), "int32"), Out: T.Tensor((6,), "int32"), at: T.int32):
        with T.Kernel(1, threads=1):
            Count[0] += 1
        before = Count[at]
        scratch = T.alloc_global((Count[0],), "int32")
        with T.Kernel(Count[0], threads=1) as b:
            scratch[b] = before + b
        with T.Kernel(6, threads=1) as b:
            Out[b] = scratch[b]

    kernel = tilery.compile(counted, [1])
    assert kernel(ints(2), 0).tolist() == [3, 4, 5, 0, 0, 0]
    assert kernel(ints(2), 7).tolist() == [0, 1, 2, 0, 0, 0]
    with pytest.raises(tilery.KernelError, match="scratch has a negative size"):
        kernel(ints(-5), 0)


def test_loops_and_branches_may_hold_launches():
    @T.prim_func
    def stepped(A: T.Tensor((3,), "int32"), steps: T.int32):
        for step in range(steps):
            if step == 1:
                continue
            if A[0] > 100:
                break
            with T.Kernel(3, threads=1) as b:
                A[b] = A[b] * 2 + step
        while A[1] > 10:
            with T.Kernel(1, threads=1):
                A[1] -= 10

    kernel = tilery.compile(stepped)
    for steps, expected in [(0, [1, 2, 3]), (3, [6, 10, 14]), (99, [152, 6, 280])]:
        a = ints(1, 2, 3)
        kernel(a, steps)
        assert a.tolist() == expected


def test_a_function_with_no_launch_runs_on_one_thread():
    @T.prim_func
    def total(A: T.Tensor((4,), "int32"), Sum: T.Tensor((), "int32")):
        Sum[()] = 0
        for i in range(4):
            Sum[()] += A[i]

    kernel = tilery.compile(total, [1])
    assert kernel(ints(1, 2, 3, 4)) == 10
    assert kernel.definition.block_dim == (1, 1, 1)


def test_stores_between_launches_form_a_launch_of_their_own():
    @T.prim_func
    def scan(A: T.Tensor((4,), "int32")):
        with T.Kernel(4, threads=1) as b:
            A[b] *= 2
        with T.Kernel(1, threads=8):
            for i in range(1, 4):
                A[i] += A[i - 1]

    first, second = scan.body
    kernel, a = tilery.compile(replace(scan, body=(first, *second.body))), ints(1, 2, 3, 4)
    kernel(a)
    assert a.tolist() == [2, 6, 12, 20]
    assert [definition.block_dim for definition in kernel.definitions] == [(1, 1, 1)] * 2


def test_a_host_assertion_stops_the_call_at_the_user_s_line():
    @T.prim_func
    def guarded(A: T.Tensor((1,), "int32"), step: T.int32):
        assert step > 0, 'step is "positive"\n100%s'
        with T.Kernel(1, threads=1):
            A[0] = step

    kernel, a = tilery.compile(guarded), ints(7)
    with pytest.raises(tilery.KernelError) as caught:
        kernel(a, 0)
    assert caught.value.kind == "assertion" and 'step is "positive"\n100%s' in caught.value.message
    assert caught.value.source_text.startswith("assert step > 0")
    assert a.tolist() == [7]


def test_a_view_outside_the_launch_shares_memory_and_must_fit():
    m, n = T.dynamic("m, n")

    @T.prim_func
    def viewed(A: T.Tensor((m, 2), "int32"), Out: T.Tensor((n,), "int32")):
        flat = T.Tensor((n,), "int32", A.data)
        last = flat[n - 1]
        with T.Kernel(n, threads=1) as b:
            Out[b] = flat[b] + last

    kernel, a, out = tilery.compile(viewed), ints([1, 2], [3, 4]), ints(0, 0, 0)
    kernel(a, out)
    assert out.tolist() == [4, 5, 6]
    with pytest.raises(tilery.KernelError, match="is larger than the buffer A"):
        kernel(a, np.zeros(5, np.int32))


def test_a_scratch_tensor_that_cannot_be_had_is_an_error():
    @T.prim_func
    def greedy(A: T.Tensor((1,), "int32"), size: T.int64):
        scratch = T.alloc_global((size, size), "int32")
        with T.Kernel(1, threads=1):
            scratch[0, 0] = 5
            A[0] = scratch[0, 0]

    kernel = tilery.compile(greedy, [0])
    for size in (1 << 29, 1 << 32):
        with pytest.raises(tilery.KernelError, match="not enough memory"):
            kernel(size)
    assert kernel(2).tolist() == [5]
