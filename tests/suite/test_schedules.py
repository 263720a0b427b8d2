"""Plain loop nests and dense index notation, under each target's default schedules."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import nests
from tilery.schedules import explain

M = T.dynamic("m")
CASES = {
    "matmul": ("matmul", nests.matmul, (33, 40, 19)),
    "matmul of halves": ("matmul", nests.matmul, (40, 24, 48, "float16", False, True)),
    "gemv": ("gemv", nests.gemv, (37, 150)),
    "transposed gemv": ("gemv", nests.gemv, (70, 21, "float32", True)),
    "int4 gemv": ("gemv", nests.int4_gemv, (9, 64)),
    "dynamic batch": ("low_batch_gemv", nests.matmul, (M, 20, 24, "float32", False, True)),
    "softmax": ("reduction", nests.softmax, (5, 150)),
    "layer norm": ("reduction", nests.layer_norm, (M, T.dynamic("n"))),
    "column maxima": ("reduction", nests.column_maxima, (19, 35)),
    "transpose": ("transpose", nests.transpose, (33, 70)),
    "elementwise": ("elementwise", nests.scale_rows, (M, 37)),
    "running sums": ("fallback", nests.running_sums, (5, 140)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_nest_takes_its_rule_and_keeps_its_meaning(target, case, rng):
    rule, make, sizes = CASES[case]
    func, reference = make(*sizes)
    schedule = explain(func, target)
    assert schedule.rule == rule
    # The interpreter would run these short loops as they are.
    kernel = tilery.compile(schedule.program if target == "interpreter" else func, [-1])
    nests.check(kernel, func, reference, rng, m=6, n=45)


def test_dense_index_notation_runs(target, rng):
    a, b, x = (rng.integers(-4, 5, shape).astype(np.float32) for shape in [(5, 7), (7, 6), (6,)])
    np.testing.assert_array_equal(tilery.einsum("ik,kj->ji", a, b), (a @ b).T, strict=True)
    y = tilery.evaluate("y(i) = relu(A(i,k) * B(k,j) * x(j)) + 1", A=a, B=b, x=x)
    np.testing.assert_array_equal(y, np.maximum(a @ b @ x, 0) + 1, strict=True)


@pytest.mark.parametrize("limit", [512, 4096])
def test_a_schedule_runs_inside_a_small_limit_on_shared_memory(target, limit, rng):
    """Compiling refuses a kernel that passes the limit."""
    if not tilery.Target(target).is_gpu:
        pytest.skip("it has no such limit")
    func, reference = nests.gemv(128, 256)
    kernel = tilery.compile(func, [-1], target=f"{target} -max_shared_memory_per_block={limit}")
    nests.check(kernel, func, reference, rng)
