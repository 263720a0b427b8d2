import numpy as np
import pytest

import tilery.language as T


def test_a_forgotten_clear_is_reported_at_the_read_and_at_the_store(fault):
    @T.prim_func
    def matmul(A: T.Tensor((4, 4)), C: T.Tensor((4, 4))):
        with T.Kernel(1):
            a = T.alloc_shared((4, 4), "float32")
            acc = T.alloc_fragment((4, 4), "float32")
            T.copy(A, a)
            T.gemm(a, a, acc)
            T.copy(acc, C)

    error = fault("uninitialized", matmul, np.ones((4, 4), np.float32), out_idx=[1])
    assert error.source_text == "T.gemm(a, a, acc)"
    assert "element of acc" in error.message
    assert "`T.copy(acc, C)`" in error.message


@pytest.mark.parametrize("sink", ["store", "index", "branch", "bound", "atomic", "select", "while"])
def test_undefined_data_is_reported_wherever_it_decides_a_result(fault, sink):
    @T.prim_func
    def leak(B: T.Tensor(4, "int32")):
        with T.Kernel(1, threads=4):
            tile = T.alloc_shared(4, "int32")
            tile[0] = 1
            value = tile[T.get_thread_binding()] + 1
            if sink == "store":
                B[T.get_thread_binding()] = value
            elif sink == "index":
                B[0] = B[value]
            elif sink == "branch":
                if value > 0:
                    B[0] = 1
            elif sink == "bound":
                for _ in range(value):
                    B[0] = 1
            elif sink == "atomic":
                T.atomic_add(B[0], value)
            elif sink == "select":
                B[T.get_thread_binding()] = T.if_then_else(value > 0, 1, 2)
            else:
                while value < 0:
                    B[0] = 1

    error = fault("uninitialized", leak, np.zeros(4, np.int32))
    assert error.source_text == "value = tile[T.get_thread_binding()] + 1"


def test_undefined_data_may_be_discarded(run):
    @T.prim_func
    def padded(A: T.Tensor(5), B: T.Tensor(5), C: T.Tensor(8), D: T.Tensor(8)):
        with T.Kernel(1):
            tile = T.alloc_shared(8, "float32")
            T.copy(A, tile[0:5])
            for i in T.Parallel(8):
                doubled = tile[i] * 2
                B[i] = doubled
                C[i] = T.if_then_else(i < 5, doubled, 0)
                D[i] = 0
                if doubled > 0 and i < 5:
                    D[i] += 1
                if (doubled > 0) | (i >= 5):
                    D[i] += 1

    b, c, d = run(padded, np.ones(5, np.float32), out_idx=[1, 2, 3])
    assert (b.tolist(), c.tolist(), d.tolist()) == ([2] * 5, [2] * 5 + [0] * 3, [2] * 5 + [1] * 3)


@pytest.mark.parametrize(("rows", "columns", "is_valid"), [(3, 2, True), (4, 2, False), (3, 3, False)])
def test_gemm_spreads_undefined_data_along_rows_and_columns_only(run, fault, rows, columns, is_valid):
    @T.prim_func
    def product(C: T.Tensor((rows, columns))):
        with T.Kernel(1):
            a, b = T.alloc_shared((4, 8), "float32"), T.alloc_shared((4, 8), "float32")
            acc = T.alloc_fragment((4, 4), "float32")
            T.fill(a[0:3, :], 1)
            T.fill(b[0:2, :], 1)
            T.gemm(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C[0, 0])

    if is_valid:
        assert (run(product, out_idx=[0]) == 8).all()
    else:
        fault("uninitialized", product, out_idx=[0])


@pytest.mark.parametrize("operation", [T.reduce_max, T.cumsum])
def test_folds_spread_undefined_data_along_their_axis_only(run, fault, operation):
    def program(count):
        @T.prim_func
        def fold(B: T.Tensor(count)):
            with T.Kernel(1):
                tile = T.alloc_fragment((4, 4), "float32")
                out = T.alloc_fragment(4, "float32")
                T.fill(tile[0:3, :], 1)
                if operation is T.cumsum:
                    T.cumsum(tile, dim=0)
                    T.copy(tile[:, 0], out)
                else:
                    T.reduce_max(tile, out, dim=1)
                T.copy(out, B[0])

        return fold

    assert run(program(3), out_idx=[0]).tolist() == ([1, 2, 3] if operation is T.cumsum else [1, 1, 1])
    fault("uninitialized", program(4), out_idx=[0])


def test_an_allocation_in_a_loop_is_fresh_each_time(fault):
    @T.prim_func
    def carry(B: T.Tensor(2)):
        with T.Kernel(1):
            for k in range(2):
                kept = T.alloc_local(1, "float32")
                if k == 0:
                    kept[0] = 1
                B[k] = kept[0]

    fault("uninitialized", carry, out_idx=[0])


def test_shared_atomics_pass_undefined_data_on(fault):
    @T.prim_func
    def count(B: T.Tensor(1, "int32")):
        with T.Kernel(1, threads=4):
            total = T.alloc_shared(1, "int32")
            T.atomic_add(total[0], 1)
            B[0] = total[0]

    assert fault("uninitialized", count, out_idx=[0]).source_text == "T.atomic_add(total[0], 1)"


@pytest.mark.parametrize("atomic", [False, True])
def test_accumulating_into_an_allocated_output_is_reported(fault, atomic):
    @T.prim_func
    def accumulate(B: T.Tensor(4)):
        with T.Kernel(1):
            for i in T.Parallel(4):
                if atomic:
                    T.atomic_add(B[i], 1.0)
                else:
                    B[i] += 1

    assert "element of B" in fault("uninitialized", accumulate, out_idx=[0]).message


def test_definedness_lasts_across_launches_and_views(run, fault):
    def program(count):
        @T.prim_func
        def stages(B: T.Tensor(count, "uint8")):
            scratch = T.alloc_global(4, "uint32")
            with T.Kernel(3) as b:
                scratch[b] = 0x01010101 * b
            with T.Kernel(1):
                T.copy(T.view(scratch, (16,), "uint8")[0:count], B)

        return stages

    np.testing.assert_array_equal(run(program(12), out_idx=[0]), np.arange(12) // 4)
    fault("uninitialized", program(13), out_idx=[0])


def test_elements_that_are_never_written_hold_poison(run):
    @T.prim_func
    def partial(F: T.Tensor(2, "bfloat16"), I: T.Tensor(2, "uint16")):
        with T.Kernel(1):
            F[0] = 1
            I[0] = 1

    floats, integers = run(partial, out_idx=[0, 1])
    np.testing.assert_array_equal(floats.astype(np.float32), [1, np.nan])
    assert integers.tolist() == [1, 0xCDCD]
