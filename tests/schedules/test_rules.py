"""Which rule each way of writing a nest takes, and that the schedule means what the nest means."""

import textwrap

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import nests
from support.random_nests import random_nest
from tilery.schedules import explain

GPU = "cuda -arch=sm_80"
DYNAMIC = T.dynamic("m, n, k")


def nest(body, **shapes):
    """A function of float32 tensors."""
    parameters = ", ".join(f"{name}: T.Tensor({shape})" for name, shape in shapes.items())
    text = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return tilery.from_source(f"@T.prim_func\ndef f({parameters}):\n{text}\n")


def rules(func, target="cpu"):
    return [rule for rule, _ in explain(func, target).kernels]


def after(func, arrays, target):
    arrays = [array.copy() for array in arrays]
    tilery.compile(func, target=target)(*arrays)
    return arrays


def assert_keeps_meaning(func, arrays, targets=("cpu", GPU)):
    """The interpreter runs the loops as they are, and then each target's printed schedule."""
    expected = after(func, arrays, "interpreter")
    for target in targets:
        program = tilery.from_source(str(explain(func, target)))
        for actual, wanted in zip(after(program, arrays, "interpreter"), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def whole_numbers(func, rng):
    return [
        rng.integers(-3, 4, [size.value for size in each.shape]).astype(each.dtype.numpy)
        for each in func.params
    ]


PRODUCTS = {
    "initialised apart": """
        for i, j in T.grid(3, 4): C[i, j] = 0
        for k, j, i in T.grid(5, 4, 3): C[i, j] += A[i, k] * B[k, j]""",
    "initialised in the first step": """
        for k, i, j in T.grid(5, 3, 4):
            if k == 0: C[i, j] = 1
            C[i, j] = B[k, j] * A[i, k] + C[i, j]""",
    "initialised by a choice": """
        for i, j, k in T.grid(3, 4, 5): C[i, j] = (0.0 if k == 0 else C[i, j]) + A[i, k] * B[k, j]""",
    "assigned in the first step": """
        for i, j, k in T.grid(3, 4, 5):
            if k == 0: C[i, j] = A[i, k] * B[k, j]
            else: C[i, j] += A[i, k] * B[k, j]""",
    "finished in the last step": """
        for i, j, k in T.grid(3, 4, 5):
            C[i, j] += A[i, k] * B[k, j]
            if k == 4: C[i, j] = T.max(C[i, j], 0)""",
    "scaled": """
        for i in T.parallel(3):
            for j in range(4): C[i, j] *= 2
            for k in range(5):
                a = 3 * A[i, k]
                for j in range(4): C[i, j] -= a * B[k, j]""",
    "a row of sums": """
        row = T.alloc_buffer((4,))
        for i in range(3):
            for j in range(4): row[j] = 0
            for k, j in T.grid(5, 4): row[j] += A[i, k] * B[k, j]
            for j in range(4): C[i, j] = row[j] - j""",
    "a local sum": """
        for i, j in T.grid(3, 4):
            total = T.alloc_local((1,), "float32")
            total[0] = 0
            for k in T.unroll(1, 5): total[0] += A[i, k] * B[k, j]
            C[i, j] = total[0]""",
    "a transposed copy and a temporary result": """
        Bt, P = T.alloc_buffer((4, 5)), T.alloc_buffer((3, 4))
        for j, k in T.grid(4, 5): Bt[j, k] = B[k, j]
        for i, j in T.grid(3, 4):
            P[i, j] = 0
            for k in range(5): P[i, j] += A[i, k] * Bt[j, k]
        for j, i in T.grid(4, 3): C[i, j] += P[i, j] * 2""",
    "in tiles already": """
        for io, ko, ii, j, ki in T.grid(2, 3, 2, 4, 2):
            C[io * 2 + ii, j] += A[io * 2 + ii, ko * 2 + ki] * B[ko * 2 + ki, j]""",
    "one counter for the result": """
        for p, k in T.grid(12, 5): C[p // 4, p % 4] += A[p // 4, k] * B[k, p % 4]""",
    "divided": """
        for i, j, k in T.grid(3, 4, 5): C[i, j] += A[i, k] * B[k, j] / 4 / (1 << i)""",
    "a convolution": """
        for i, j, r, c in T.grid(3, 4, 2, 2): C[i, j] += A[i + r - 1, c] * B[r * 2 + c, j]""",
}


@pytest.mark.parametrize("spelling", PRODUCTS)
def test_every_spelling_of_a_product_is_one_matmul(spelling, rng):
    func = nest(PRODUCTS[spelling], A=(3, 5), B=(5, 4), C=(3, 4))
    assert rules(func) == rules(func, GPU) == ["matmul"]
    assert_keeps_meaning(func, whole_numbers(func, rng))


IRREGULAR = {
    "triangular": (("i",), "for i in range(6):\n    for j in range(i): B[i, j] = A[j, i]"),
    "bounds from data": (
        ("i",),
        "for i in range(6):\n    for j in range(T.int32(A[i, 0])): B[i, 0] += A[i, j]",
    ),
    "a scan": (("j",), "for i, j in T.grid(6, 6): B[i, j] += B[i - 1, j]"),
    "a scatter in rows": (("i",), "for i, j in T.grid(6, 6): B[i, T.int32(A[i, j])] += j"),
    "a histogram": ((), "for i, j in T.grid(6, 6): B[0, T.int32(A[i, j])] += 1"),
    "a transpose in place": ((), "for i, j in T.grid(6, 6): B[i, j] = B[j, i]"),
    "the last write wins": (("j",), "for i, j in T.grid(6, 6): B[0, j] = A[i, j]"),
    "a product of terms": (("i",), "for i, j in T.grid(6, 6): B[i, 0] *= A[i, j]"),
    "a carried variable": (
        (),
        "s = T.alloc_var('float32')\nfor i in range(6):\n    s += A[i, i]\n    B[i, 0] = s",
    ),
    "a search": (
        ("i",),
        "at = T.alloc_var('int32')\nfor i in range(6):\n    at = 0\n"
        "    while at < 5 and A[i, at] < 2: at += 1\n    B[i, at] = 9",
    ),
    "continue": (("i", "j"), "for i, j in T.grid(6, 6):\n    if A[i, j] < 0: continue\n    B[i, j] = 7"),
    "break": (
        ("i",),
        "for i in range(6):\n    for j in range(6):\n        if A[i, j] < 0: break\n        B[i, j] = 7",
    ),
    "atomics": (
        (),
        "old = T.atomic_add(B[0, 0], 1, return_prev=True)\n"
        "B[0, T.int32(old)] += old\nT.atomic_max(B[1, 1], old)",
    ),
    "a view": ((), "F = T.reshape(B, (36,))\nfor i, j in T.grid(6, 6): B[i, j] = F[35 - i * 6 - j] + 1"),
}


@pytest.mark.parametrize("name", IRREGULAR)
def test_the_fallback_shares_out_only_the_independent_loops(name, rng):
    parallel_loops, body = IRREGULAR[name]
    func = nest(body, A=(6, 6), B=(6, 6))
    schedule = explain(func, "cpu")
    assert (schedule.rule, schedule.values["parallel_loops"]) == ("fallback", parallel_loops)
    assert_keeps_meaning(func, whole_numbers(func, rng))


@pytest.mark.parametrize(
    "sizes, expected",
    [
        ((1, 64, 64), "gemv"),
        ((64, 1, 64), "gemv"),
        ((2, 64, 64), "low_batch_gemv"),
        ((64, 16, 64), "low_batch_gemv"),
        ((DYNAMIC[0], 64, 64), "low_batch_gemv"),
        ((17, 64, 64), "matmul"),
        (DYNAMIC, "matmul"),
        ((8, 8, 0), "elementwise"),
    ],
    ids=str,
)
def test_the_shape_of_a_product_decides_its_rule(sizes, expected):
    assert rules(nests.matmul(*sizes)[0]) == rules(nests.matmul(*sizes)[0], GPU) == [expected]


@pytest.mark.parametrize("transpose_b", [False, True])
def test_a_dynamic_batch_may_have_any_size(transpose_b, rng):
    func, reference = nests.matmul(DYNAMIC[0], 45, 29, transpose_b=transpose_b)
    kernel = tilery.compile(func, [-1], target="cpu")
    for batch in (0, 1, 5, 16, 17, 300):
        nests.check(kernel, func, reference, rng, m=batch)


def test_flat_indices_with_run_time_strides_take_their_rules(rng):
    m, n, _ = DYNAMIC

    @T.prim_func
    def flat(A: T.Tensor((m, n)), B: T.Tensor((n * m,)), C: T.Tensor((m * m,)), D: T.Tensor((m * n,))):
        for p in range(m * n):
            B[p % n * m + p // n] = A[p // n, p % n]
        for i, j, k in T.grid(m, m, n):
            C[i * m + j] += A[i, k] * B[k * m + j]
        for i, j in T.grid(m, n):
            D[i * n + j] = A[i, j] + (D[i * n] if j else 0.0)

    kernels = explain(flat, GPU).kernels
    assert [rule for rule, _ in kernels] == ["transpose", "matmul", "fallback"]
    assert kernels[2][1]["parallel_loops"] == ("i",)
    shapes = [(3, 5), 15, 9, 15]
    assert_keeps_meaning(flat, [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes], [GPU])


def test_a_norm_over_groups_of_a_row_is_one_kernel(rng):
    body = """
        S = T.alloc_buffer((2, 3))
        for i, g, u in T.grid(2, 3, 4): S[i, g] = (0.0 if u == 0 else S[i, g]) + A[i, g * 4 + u]
        for i, j in T.grid(2, 12): B[i, j] = A[i, j] - S[i, j // 4]"""
    func = nest(body, A=(2, 12), B=(2, 12))
    assert rules(func, GPU) == ["reduction"]
    assert_keeps_meaning(func, whole_numbers(func, rng), [GPU])


@pytest.mark.parametrize("run", [3, 16])
def test_a_transpose_may_keep_its_last_axis(run, rng):
    func = nest(f"for i, j, c in T.grid(2, 5, {run}): B[j, i, c] = A[i, j, c]", A=(2, 5, run), B=(5, 2, run))
    assert rules(func) == rules(func, GPU) == ["transpose"]
    assert_keeps_meaning(func, whole_numbers(func, rng), [GPU])


def test_long_folds_are_shared_among_blocks(rng):
    x, w = (rng.integers(-2, 3, shape).astype(np.float32) for shape in [1100, (1100, 1001)])
    func = nests.gemv(1001, 1100, transposed=True)[0]
    np.testing.assert_array_equal(tilery.compile(func, [-1], target="cpu")(w, x), x @ w)
    assert tilery.evaluate("s = A(i,j)", A=w, target="cpu") == w.sum()


@pytest.mark.parametrize("depth", [265, 529, 1100])
def test_the_chunks_of_a_matrix_leave_no_row_out(depth, rng):
    func, reference = nests.matmul(DYNAMIC[0], 1001, depth)
    kernel = tilery.compile(func, [-1], target="cpu")
    for rows in (0, 1, 3, 9):
        arrays = [
            rng.integers(-2, 3, shape).astype(np.float32) for shape in [(rows, depth), (depth, 1001), 1001]
        ]
        np.testing.assert_array_equal(kernel(*arrays), reference(*arrays))


def test_notation_compiles_a_variant_for_much_work_with_a_short_extent(rng):
    kernel = tilery.compile("B(i,j) = A(i,j) + x(i)", dtype="float32", target="cpu")
    for shape in [(3, 1 << 17), (4, 5), (3, 1 << 18), (20, 1 << 14), (3, 7)]:
        a, x = rng.random(shape, np.float32), rng.random(shape[0], np.float32)
        np.testing.assert_array_equal(kernel(a, x), a + x[:, None])
    assert [each.short_extents for each in kernel._others] == [(3, None)]


def test_attention_is_three_kernels_and_a_huge_temporary_is_never_made():
    attention = """
        p = T.alloc_buffer(({n},))
        for i in range({n}):
            total = T.alloc_var("float32", 0)
            for j in range({n}):
                score = T.alloc_var("float32", 0)
                for d in range(32): score += Q[i, d] * K[j, d]
                p[j] = T.exp(score)
                total += p[j]
            for j in range({n}): p[j] = T.sqrt(p[j] / total)
            for d, j in T.grid(32, {n}): O[i, d] += p[j] * K[j, d]"""
    short, long = (nest(attention.format(n=n), Q=(n, 32), K=(n, 32), O=(n, 32)) for n in (64, 1 << 15))
    assert rules(short) == ["matmul", "reduction", "matmul"]
    assert "too large" in explain(long, "cpu").notes[0]


def test_the_host_repeats_the_parallel_steps_of_a_serial_loop(rng):
    body = """
        for t in range(3):
            for i, j in T.grid(64, 64): B[i, j] = A[i - 1, j] + A[i, j + 1]
            for i, j in T.grid(64, 64): A[i, j] = B[i, j] - t"""
    func = nest(body, A=(64, 64), B=(64, 64))
    assert rules(func) == ["elementwise", "elementwise"]
    a, b = whole_numbers(func, rng)
    expected = a
    for t in range(3):
        expected = np.pad(expected, ((1, 0), (0, 0)))[:-1] + np.pad(expected, ((0, 0), (0, 1)))[:, 1:] - t
    np.testing.assert_array_equal(after(func, [a, b], "cpu")[0], expected)


def test_one_array_for_two_parameters_keeps_the_order_of_the_loops(rng):
    func = nest("for i, j, k in T.grid(4, 4, 4): C[i, j] += A[i, k] * B[k, j]", A=(4, 4), B=(4, 4), C=(4, 4))
    a, b, _ = whole_numbers(func, rng)
    results = [a.copy(), a.copy()]
    for target, c in zip(("cpu", "interpreter"), results, strict=True):
        tilery.compile(func, target=target)(c, b, c)
    np.testing.assert_array_equal(*results)


def test_strided_tensors_and_empty_shapes(rng):
    m, _, k = DYNAMIC

    @T.prim_func
    def product(A: T.StridedTensor((m, k), T.dynamic("s, t")), x: T.Tensor((k,)), y: T.Tensor((m,))):
        for i in range(m):
            y[i] = 0
            for r in range(k):
                y[i] += A[i, r] * x[r]

    kernel = tilery.compile(product, [-1], target="cpu")
    a = rng.integers(-3, 4, (21, 40)).astype(np.float32)
    for view in (a.T, a[::-2, ::3], a[:0], a[:, :0]):
        x = np.arange(view.shape[1], dtype=np.float32)
        np.testing.assert_array_equal(kernel(view, x), view @ x)


@pytest.mark.parametrize(
    "update",
    [
        "B[i] = T.max(B[i], A[i, j])",
        "if A[i, j] > B[i]: B[i] = A[i, j]",
        "if j != 1: B[i] += A[i, j] * A[0, j]",
    ],
)
def test_nan_goes_where_the_loops_take_it(update):
    func = nest(f"for i, j in T.grid(4, 3):\n    {update}", A=(4, 3), B=(4,))
    nan, inf = np.nan, np.inf
    a = np.float32([[1, inf, 2], [nan, nan, nan], [nan, 3, 1], [1, nan, 0]])
    assert_keeps_meaning(func, [a, np.float32([nan, nan, 0, -inf])])


def test_narrow_products_wrap_as_they_are_written(rng):
    @T.prim_func
    def product(A: T.Tensor((3, 5), "int8"), B: T.Tensor((5, 4), "int8"), C: T.Tensor((3, 4), "int32")):
        for i, j, k in T.grid(3, 4, 5):
            C[i, j] += A[i, k] * B[k, j]

    a, b, c = whole_numbers(product, rng)
    assert_keeps_meaning(product, [a * 40, b * 9, c])


@pytest.mark.parametrize("seed", range(1, 13))
def test_a_random_nest_keeps_its_meaning(seed):
    _, func, arrays = random_nest(seed)
    assert_keeps_meaning(func, arrays)


def test_the_explanation_shows_the_choice_and_a_program_to_edit(rng):
    func, reference = nests.scale_rows(5, 64)
    text = str(explain(func, GPU))
    assert "# elementwise: block_rows=8, block_columns=64, threads=128" in text
    assert "int64" not in text
    edited = tilery.from_source(text.replace("A[", "-A["))
    nests.check(tilery.compile(edited, [-1], target="interpreter"), func, lambda a, s: reference(-a, s), rng)
    assert explain("C(b,i,j) = relu(A(b,i,k) * B(b,j,k))", GPU).rule == "matmul"
    with pytest.raises(tilery.CompileError, match="a tile program already"):
        explain(edited)


def test_a_kernel_remarks_on_why_it_took_the_fallback():
    kernel = tilery.compile(nests.running_sums(3, 4)[0], target="cpu")
    assert "nests.py" in kernel.remarks[0] and "may touch the same element of B" in kernel.remarks[0]


def test_only_sparse_operands_are_refused_on_a_gpu():
    with pytest.raises(tilery.TargetError, match="sparse operands"):
        tilery.compile("y(i) = A(i,j) * x(j)", formats={"A": "csr"}, target=GPU)


def test_the_interpreter_tiles_only_long_loops(rng):
    func, reference = nests.matmul(*DYNAMIC)
    kernel = tilery.compile(func, [-1], target="interpreter")
    nests.check(kernel, func, reference, rng, m=3, n=4, k=5)
    nests.check(kernel, func, reference, rng, m=150, n=140, k=130)
    assert tilery.compile(nests.matmul(3, 4, 5)[0], target="interpreter").definition.block_dim == (1, 1, 1)


@pytest.mark.parametrize("dtype", [T.float16, T.bfloat16])
def test_dense_notation_takes_halves_and_sums_them_in_float32(dtype):
    ones = np.ones(4096, dtype.numpy)
    np.testing.assert_array_equal(
        tilery.einsum("i,i", ones, ones, target="cpu"), np.array(4096, dtype.numpy), strict=True
    )
