import pickle
import re

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.editing import doubling, in_new_process, tripling

X = np.arange(64, dtype=np.float32)


@pytest.mark.parametrize("kind", ["vulkan", "webgpu"])
def test_the_source_needs_no_wgpu_but_a_call_does(kind):
    output = in_new_process(
        f"""
        import sys, warnings
        sys.modules["wgpu"] = None
        warnings.simplefilter("ignore")
        kernel = tilery.compile(doubling(), [1], target={kind!r})
        print(kernel.kernel_source)
        try:
            kernel(x)
        except tilery.TargetError as error:
            print(error)
        """
    )
    assert "@compute @workgroup_size(128, 1, 1)" in output
    assert "pip install 'tilery[webgpu]'" in output


def test_bindings_are_those_of_the_definition(vulkan):
    @T.prim_func
    def main(
        A: T.Tensor(3, "float16"), Unused: T.Tensor(3), B: T.Tensor(3), h: T.float16, n: T.int8, on: T.bool
    ):
        with T.Kernel(1):
            for i in T.Parallel(3):
                B[i] = A[i] * h + n if on else 0

    kernel = tilery.compile(main, out_idx=[2])
    declared = re.findall(r"@binding\((\d)\) var<storage, (\w+)> (\w+)", kernel.kernel_source)
    assert declared == [(str(each.id), each.visibility, each.name) for each in kernel.definition.buffers]
    assert [each.dtype for each in kernel.definition.buffers] == ["float16", "float32", "float32"]
    assert kernel(np.float16([1, 2, 3]), X[:3], 0.5, -4, True).tolist() == [-3.5, -3, -2.5]


def test_a_user_s_names_may_be_wgsl_s_own(vulkan):
    @T.prim_func
    def loop(array: T.Tensor(4, "int32"), select: T.Tensor(4, "int32"), tl_zero: T.int32, __u32: T.int32):
        with T.Kernel(1) as i32:
            for var in T.Parallel(4):
                min = T.min(array[var], tl_zero)
                select[var] = T.min(min, 9) + __u32 + i32 if min > 0 else 0

    assert tilery.compile(loop, out_idx=[1])(np.int32([0, 1, 2, 3]), 2, 10).tolist() == [0, 11, 12, 12]


def test_constants_that_wgsl_would_refuse_to_evaluate(vulkan):
    @T.prim_func
    def main(A: T.Tensor(2, "int32"), B: T.Tensor(6, "int32")):
        with T.Kernel(1, threads=1):
            for k in T.unroll(2):
                B[k] = A[0] // (k * 3)
                B[2 + k] = A[0] << (k * 40)
                B[4 + k] = T.Select(A[0] < A[1], A[1] > A[0], A[0] < (A[1] >> k))

    assert tilery.compile(main, out_idx=[1])(np.int32([7, 9])).tolist() == [0, 2, 7, 0, 1, 1]


def test_an_index_that_has_no_known_bounds_needs_no_int64(vulkan):
    @T.prim_func
    def main(A: T.Tensor(64), B: T.Tensor(8)):
        with T.Kernel(1):
            for i in T.Parallel(8):
                B[i] = A[T.abs(i - 3) * 2] + A[T.truncmod(i - 4, 3) + 2]

    i = np.arange(8)
    np.testing.assert_array_equal(tilery.compile(main, [1])(X), abs(i - 3) * 2 + np.fmod(i - 4, 3) + 2)


def test_the_test_for_an_interior_tile_does_not_wrap_in_32_bits(vulkan):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor(n), P: T.Tensor(1, "int32"), B: T.Tensor(32)):
        with T.Kernel(1):
            start = P[0]
            T.copy(A[start : start + 32], B)

    kernel = tilery.compile(main, [2])
    for start in (8, 40, 2**31 - 8, -(2**31)):
        assert kernel(X, np.int32([start])).tolist() == [i * (0 <= i < 64) for i in range(start, start + 32)]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_grid_may_be_longer_than_one_dispatch(vulkan, axis):
    n = T.dynamic("n")

    @T.prim_func
    def main(A: T.Tensor(n, "int32")):
        with T.Kernel(*[1] * axis, n, 2, threads=1) as blocks:
            T.atomic_add(A[blocks[axis]], blocks[axis])

    a = np.zeros(70_000, np.int32)
    tilery.compile(main)(a)
    np.testing.assert_array_equal(a, 2 * np.arange(70_000))


def test_a_barrier_under_a_loaded_condition_is_provably_uniform(vulkan):
    @T.prim_func
    def main(Steps: T.Tensor(1, "int32"), B: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            ring, left = T.alloc_shared(64, "int32"), T.alloc_shared(1, "int32")
            ring[tx], left[0] = tx, Steps[0]
            while left[0] > 0:
                ring[tx] = ring[(tx + 1) % 64]
                if tx == 0:
                    left[0] -= 1
            B[tx] = ring[tx]

    kernel = tilery.compile(main, out_idx=[1])
    assert "workgroupUniformLoad" in kernel.kernel_source
    np.testing.assert_array_equal(kernel(np.int32([5])), np.roll(np.arange(64), -5))


def test_a_barrier_orders_a_tensor_only_where_that_matters(vulkan):
    @T.prim_func
    def main(A: T.Tensor(64, "int32"), B: T.Tensor(64, "int32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            A[tx] = tx
            T.sync_threads()
            B[tx] = A[63 - tx]

    kernel = tilery.compile(main, out_idx=[0, 1])
    assert "storageBarrier" in kernel.kernel_source
    assert kernel()[1].tolist() == list(range(63, -1, -1))
    assert "storageBarrier" not in tilery.compile(doubling()).kernel_source


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_a_missing_dtype_is_refused_by_name(dtype):
    target = "webgpu -max_shared_memory_per_block=16384 -max_threads_per_block=256"
    with pytest.raises(
        tilery.CompileError, match=rf"editing\.py:\d+: the webgpu target does not support {dtype}"
    ):
        tilery.compile(doubling(dtype=dtype), target=target)


def test_a_kernel_is_cached_edited_pickled_and_exported(vulkan, tmp_path):
    tilery.compile(doubling(), [1])
    kernel = tilery.compile(doubling(), [1])
    assert kernel.from_cache
    edited = kernel.with_source(tripling(kernel.kernel_source))
    edited.export(tmp_path / "kernel")
    np.testing.assert_array_equal(kernel(X), 2 * X)
    for each in (edited, pickle.loads(pickle.dumps(edited)), tilery.load(tmp_path / "kernel")):
        np.testing.assert_array_equal(each(X), 3 * X)


def test_a_mistake_in_an_edit_names_its_line(vulkan):
    kernel = tilery.compile(doubling(), [1])
    with pytest.raises(tilery.CompileError, match="twoo") as caught:
        kernel.with_source(kernel.kernel_source.replace("2.0f", "twoo"))
    assert "twoo" in caught.value.source_text
    with pytest.raises(tilery.CompileError, match="double_it"):
        kernel.with_source(kernel.kernel_source.replace("fn double_it", "fn other"))
    with pytest.raises(tilery.CompileError, match="binding"):
        kernel.with_source(kernel.kernel_source.replace("@binding(1)", "@binding(7)"))


def test_data_stays_on_the_device(vulkan):
    kernel = tilery.compile(doubling(), [1])
    result = kernel(kernel(tilery.to_device(X, vulkan)))
    assert not isinstance(result, np.ndarray)
    np.testing.assert_array_equal(result.numpy(), 4 * X)


def test_the_device_s_limits_hold_whatever_the_target_claims(vulkan):
    tile = vulkan.max_shared_memory_per_block // 4
    kernel = tilery.compile(
        doubling(64, tile=tile), [1], target="vulkan -max_shared_memory_per_block=1000000"
    )
    with pytest.raises(tilery.TargetError, match="max_shared_memory_per_block"):
        kernel(X)
