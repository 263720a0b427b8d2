import numpy as np
import pytest

import tilery.language as T
from examples.attention import attention
from examples.axpy import axpy
from examples.matmul import matmul
from examples.varlen_attention import varlen_attention
from tilery.profiler.work import bytes_moved, gemm_flops


def arguments(func, **given):
    return {param.name: np.zeros(1) for param in func.params} | given


def test_a_matmul_costs_two_operations_for_each_product_of_its_tiles():
    func = matmul.get_tir(T.dynamic("m"), 256, 96)
    assert gemm_flops(func, arguments(func, m=512)) == 2 * 512 * 256 * 96
    assert gemm_flops(func, arguments(func, m=1)) == 2 * 128 * 256 * 96


@pytest.mark.parametrize("causal, tiles", [(False, 16), (True, 10)])
def test_causal_attention_is_charged_for_the_tiles_it_visits(causal, tiles):
    func = attention.get_tir(2, 3, 256, 32, causal)
    assert gemm_flops(func, arguments(func)) == 2 * 3 * tiles * 4 * 64 * 64 * 32


def test_loop_bounds_may_come_from_a_tensor():
    func = varlen_attention.get_tir(heads=1)
    given = arguments(func, tokens=256, sequences=3, offsets=np.array([0, 64, 64, 256], np.int32))
    assert gemm_flops(func, given) == (1 + 0 + 6) * 4 * 64**3


@pytest.mark.parametrize("leaves_early, expected", [(False, 3 * 2 * 8**3), (True, None)])
def test_branches_count_and_what_cannot_be_told_is_not_guessed(leaves_early, expected):
    @T.prim_func
    def program(Mask: T.Tensor(4, T.bool)):
        with T.Kernel(1):
            a = T.alloc_shared((8, 8), T.float32)
            c = T.alloc_fragment((8, 8), T.float32)
            for k in T.serial(4):
                if Mask[k]:
                    T.gemm(a, a, c)
                if leaves_early and c[0, 0] > 0:
                    break

    assert gemm_flops(program, {"Mask": np.array([1, 0, 1, 1], bool)}) == expected


def test_a_tensor_that_is_read_and_written_moves_twice():
    given = {"alpha": 1.0, "X": np.zeros(10, np.float32), "Y": np.zeros(10, np.float32), "n": 10}
    assert (bytes_moved(axpy, given), gemm_flops(axpy, given)) == (120, 0)
