import math

import numpy as np
import pytest

from tilery.backends.gpu.groups import computed
from tilery.ir import build
from tilery.layout.blocked import blocked
from tilery.layout.drawing import draw, holders
from tilery.layout.threads import Digit, ThreadLayout

ACCUMULATOR = ThreadLayout((16, 8), (Digit(4, 1, 2), Digit(8, 0, 1)), (Digit(2, 1, 1), Digit(2, 0, 8)))


def test_digits_give_the_accumulator_of_an_mma():
    rows, columns = ACCUMULATOR.table(32)
    lane, register = np.indices((32, 4))
    np.testing.assert_array_equal(rows, lane // 4 + register // 2 * 8)
    np.testing.assert_array_equal(columns, lane % 4 * 2 + register % 2)


def test_equal_mappings_compare_equal():
    split = (Digit(2, 1, 2), Digit(1, 0, 4), Digit(2, 1, 4), Digit(8, 0, 1))
    assert ThreadLayout((16, 8), split, ACCUMULATOR.registers) == ACCUMULATOR


def test_a_reduction_replicates_each_line_over_the_threads_that_held_it():
    assert ACCUMULATOR.without(1) == ThreadLayout((16,), (Digit(4), Digit(8, 0, 1)), (Digit(2, 0, 8),))


@pytest.mark.parametrize("threads", [1, 7, 48, 100, 128])
@pytest.mark.parametrize("shape, width", [((48, 80), 4), ((3, 37), 1), ((96,), 8), ((2, 5, 12), 2)])
def test_each_element_has_exactly_one_leading_holder(shape, width, threads):
    layout = blocked(shape, threads, range(len(shape))[::-1], width)
    thread, register = build.var("thread"), build.var("register")
    grid = (threads, layout.register_count)
    values = dict(zip((thread, register), np.indices(grid), strict=True))
    index = layout.index(thread, register, threads)
    table = np.array([np.broadcast_to(computed(each, values), grid) for each in index])
    np.testing.assert_array_equal(table, layout.table(threads))
    counts = computed(build.all_of(layout.holds(index) + layout.leads(thread, threads)), values)
    elements = np.ravel_multi_index(tuple(table[:, np.broadcast_to(counts, grid)]), shape)
    assert sorted(elements) == list(range(math.prod(shape)))


@pytest.mark.parametrize("shape, threads", [((64, 48), 128), ((32, 80), 128), ((96, 96), 96), ((48, 64), 48)])
def test_sizes_that_are_no_powers_of_two_waste_no_register(shape, threads):
    assert blocked(shape, threads, (1, 0), 4).register_count * threads == math.prod(shape)


def test_a_drawing_joins_neighbours_and_shows_a_period_once():
    layout = ThreadLayout((4, 4), (Digit(2, 1, 2), Digit(2, 0, 1)), (Digit(2, 1, 1), Digit(2, 0, 2)))
    assert draw(layout).splitlines() == [
        "  | 0:2 2:4",
        "--+--------",
        "0 |   0   1",
        "1 |   2   3",
        "axis 0 repeats every 2",
    ]
    assert holders(layout)[1].tolist() == [[0, 1, 0, 1]] * 2 + [[2, 3, 2, 3]] * 2
