"""The pass's output runs in the interpreter, which knows a missing wait; one kernel runs as PTX too."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.arrays import assert_same, small
from support.gpu_lowering import MODEL, calls
from tilery.backends.cuda.tiles.pipelining import pipeline_copies
from tilery.compiler.driver import SHARED_PIPELINE
from tilery.ir import Copy, CopyMode, structural_equal
from tilery.ir.traversal import walk
from tilery.passes.remarks import collect_remarks
from tilery.passes.runner import run_passes
from tilery.passes.simplify import simplify

ROWS, WIDTH = 8, 32


def kernel_of(step, before=None, after=None, stages=3, width=WIDTH):
    """Each macro takes `A`, `Index`, the shared `tile`, the fragment `total` and the step."""

    @T.prim_func
    def steps(
        A: T.Tensor((ROWS, width), "float32"),
        Index: T.Tensor(ROWS, "int32"),
        Out: T.Tensor(width, "float32"),
        first: T.int32,
        stop: T.int32,
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(width, "float32")
            total = T.alloc_fragment(width, "float32")
            T.clear(total)
            if before:
                before(tile)
            for k in T.Pipelined(first, stop, num_stages=stages):
                step(A, Index, tile, total, k)
            if after:
                after(tile, total)
            T.copy(total, Out)

    return steps


@T.macro
def use(tile, total):
    for i in T.Parallel(total.shape[0]):
        total[i] = total[i] * 2 + tile[total.shape[0] - 1 - i]


@T.macro
def plain(A, Index, tile, total, k):
    T.copy(A[k, :], tile)
    use(tile, total)


@T.macro
def loaded_row(A, Index, tile, total, k):
    row = Index[k]
    T.copy(A[row, :], tile)
    use(tile, total)


@T.macro
def skipped(A, Index, tile, total, k):
    if Index[k] % 2 == 0:
        plain(A, Index, tile, total, k)


@T.macro
def either_row(A, Index, tile, total, k):
    if Index[k] > 3:
        T.copy(A[k, :], tile)
    else:
        T.copy(A[0, :], tile)
    use(tile, total)


@T.macro
def halves(A, Index, tile, total, k):
    for half in T.serial(2):
        T.copy(A[Index[k] + half, 0:16], tile[half * 16 : half * 16 + 16])
    use(tile, total)


@T.macro
def changed_in_place(A, Index, tile, total, k):
    T.copy(A[k, :], tile)
    for i in T.Parallel(WIDTH):
        tile[i] += k
    T.cumsum(tile)
    use(tile, total)


@T.macro
def viewed(A, Index, tile, total, k):
    T.copy(A[k, :], tile)
    square = T.reshape(tile, (4, 8))
    for i in T.Parallel(WIDTH):
        total[i] += square[i % 4, i // 4]


@T.macro
def own_tile(A, Index, tile, total, k):
    plain(A, Index, T.alloc_shared(WIDTH, "float32"), total, k)


@T.macro
def gathered(A, Index, tile, total, k):
    for i in T.Parallel(WIDTH):
        tile[i] = T.if_then_else(i < 24, A[Index[k] + i // 8, i % 16], 0)
    use(tile, total)


@T.macro
def through_a_view(A, Index, tile, total, k):
    T.copy(T.reshape(A, (ROWS * WIDTH,))[k * 20], tile)
    use(tile, total)


@T.macro
def sometimes_copied(A, Index, tile, total, k):
    if Index[k] % 2 == 0:
        T.copy(A[k, :], tile)
    use(tile, total)


@T.macro
def partly_copied(A, Index, tile, total, k):
    T.copy(A[k, 0:16], tile[0:16])
    use(tile, total)


@T.macro
def used_first(A, Index, tile, total, k):
    use(tile, total)
    T.copy(A[k, :], tile)


@T.macro
def feeds_itself(A, Index, tile, total, k):
    plain(A, Index, tile, total, k)
    T.copy(total, A[k + 1, :])
    T.sync_threads()


@T.macro
def steered_by_its_result(A, Index, tile, total, k):
    T.copy(A[T.int32(total[0]) % ROWS, :], tile)
    use(tile, total)


@T.macro
def clear(tile):
    T.clear(tile)


@T.macro
def reuse(tile, total):
    T.fill(tile, 3)
    use(tile, total)


def jumping(word, is_early):
    @T.prim_func
    def steps(
        A: T.Tensor((ROWS, WIDTH), "float32"),
        Index: T.Tensor(ROWS, "int32"),
        Out: T.Tensor(WIDTH, "float32"),
        first: T.int32,
        stop: T.int32,
    ):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(WIDTH, "float32")
            total = T.alloc_fragment(WIDTH, "float32")
            count = T.alloc_var("int32")
            T.clear(total)
            for k in T.Pipelined(first, stop, num_stages=3):
                count += 1
                if (Index[k] if is_early else count) == 3:
                    if word == "break":
                        break
                    else:
                        continue
                plain(A, Index, tile, total, k)
            T.copy(total, Out)

    return steps


def pipelined(func, model=MODEL):
    with collect_remarks() as remarks:
        after = pipeline_copies(simplify(run_passes(func, SHARED_PIPELINE)), model)
    assert structural_equal(tilery.from_source(after.script()), after)
    return after, remarks


def runs_ahead(func):
    copies = (node for node in walk(func) if isinstance(node, Copy))
    return any(copy.mode is CopyMode.ASYNC for copy in copies) or bool(calls(func, "move_async"))


def assert_same_results(rng, serial, staged, target="interpreter"):
    kernels = tilery.compile(serial, target="interpreter"), tilery.compile(staged, target=target)
    a, index = small(rng, (ROWS, WIDTH)), np.array([2, 5, 100, 3, 4, -1, 6, 0], np.int32)
    for first, stop in [(0, 0), (0, 1), (0, 2), (0, 4), (1, 8), (-2, 3), (5, 2)]:
        expected, actual = ([a.copy(), index, np.zeros(WIDTH, np.float32)] for _ in kernels)
        kernels[0](*expected, first, stop)
        kernels[1](*actual, first, stop)
        for found, wanted in zip(actual, expected, strict=True):
            assert_same(found, wanted)


AHEAD = {
    "one stage": lambda: kernel_of(own_tile, stages=1),
    "two stages": lambda: kernel_of(plain, stages=2),
    "five stages": lambda: kernel_of(plain, stages=5),
    "cleared before": lambda: kernel_of(plain, before=clear),
    "overwritten after": lambda: kernel_of(plain, after=reuse),
    **{
        step.__name__: lambda step=step: kernel_of(step)
        for step in (
            loaded_row,
            skipped,
            either_row,
            halves,
            changed_in_place,
            viewed,
            own_tile,
            gathered,
            through_a_view,
        )
    },
    **{
        f"{word}, {'seen' if is_early else 'not seen'} ahead": lambda case=(word, is_early): jumping(*case)
        for word in ("break", "continue")
        for is_early in (True, False)
    },
}


@pytest.mark.parametrize("case", AHEAD)
def test_copies_run_ahead_and_change_nothing(rng, case):
    func = AHEAD[case]()
    after, remarks = pipelined(func)
    assert runs_ahead(after) and not remarks
    assert_same_results(rng, func, after)


@pytest.mark.parametrize("case", ["one stage", "gathered", "break, not seen ahead"])
def test_the_ptx_has_every_wait_and_barrier_that_it_needs(rng, case):
    func = AHEAD[case]()
    assert_same_results(rng, func, func, "cuda-sim")


@pytest.mark.parametrize(
    "step, after, reason",
    [
        (plain, use, "the tile is read after the loop"),
        (sometimes_copied, None, "what the tile held before"),
        (partly_copied, None, "what the tile held before"),
        (used_first, None, "uses the tile before it"),
        (feeds_itself, None, "the loop writes A"),
        (steered_by_its_result, None, "what the loop computes"),
    ],
)
def test_a_copy_that_cannot_run_ahead_stays_with_a_remark(step, after, reason):
    staged, (remark,) = pipelined(kernel_of(step, before=clear, after=after))
    assert not runs_ahead(staged)
    assert reason in remark and "test_pipelining.py" in remark


def test_a_tile_that_an_outer_loop_carries_round_stays():
    @T.prim_func
    def carried(A: T.Tensor((ROWS, WIDTH), "float32"), Out: T.Tensor((2, WIDTH), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared(WIDTH, "float32")
            T.clear(tile)
            for outer in T.serial(2):
                T.copy(tile, Out[outer, :])
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(A[k, :], tile)

    staged, (remark,) = pipelined(carried)
    assert not runs_ahead(staged) and "read after the loop" in remark


@pytest.mark.parametrize("width, room", [(5000, 2), (7000, 1)])
def test_stages_that_do_not_fit_are_given_up(width, room):
    _, (remark,) = pipelined(kernel_of(plain, width=width))
    assert f"only {room} of this loop's 3 stages" in remark


def test_the_stages_of_one_loop_make_room_for_those_of_the_next(rng):
    @T.prim_func
    def twice(A: T.Tensor((ROWS, WIDTH), "float32"), Out: T.Tensor(WIDTH, "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared(WIDTH, "float32")
            total = T.alloc_fragment(WIDTH, "float32")
            T.clear(total)
            for first in [0, 4]:
                for k in T.Pipelined(first, first + 4, num_stages=3):
                    plain(A, None, tile, total, k)
            T.copy(total, Out)

    kernel, a = tilery.compile(twice, out_idx=[1], target="cuda-sim"), small(rng, (ROWS, WIDTH))
    assert_same(kernel(a), 2 ** np.arange(ROWS, dtype=np.float32)[::-1] @ a[:, ::-1])
    assert kernel.resources.shared_bytes == 3 * WIDTH * 4
