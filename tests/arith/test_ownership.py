"""What `is_owned_by` proves of flat indices holds for every size."""

import random
from itertools import product

from tilery.arith import Analyzer, is_owned_by
from tilery.ir import build
from tilery.ir.build import call

i, j, n = (build.var(name) for name in "ijn")
ZERO = build.index(0)


def test_elements_owned_through_a_run_time_stride_are_disjoint():
    rng = random.Random(0)
    known = Analyzer()
    known.set_range(n, (0, 1 << 40))
    known = known.in_loop(i, ZERO, build.index(3)).in_loop(j, ZERO, n)
    terms = [call("mul", i, n), n, j, i, build.index(1)]
    choices = [(1, 1, 2, -1, 0), (0, 0, 1, 3), (1, 1, 0, -1, 2), (0, 0, 0, 1), (0, 0, 0, 1, -1, 3)]
    proved = 0
    for _ in range(400):
        first = [rng.choice(each) for each in choices]
        forms = [
            first,
            [rng.choice([kept, rng.choice(each)]) for kept, each in zip(first, choices, strict=True)],
        ]
        indices = []
        for form in forms:
            index = ZERO
            for term, factor in zip(terms, form, strict=True):
                index = call("add", index, call("mul", term, factor))
            indices.append((index,))
        if not is_owned_by(i, indices, {j}, known):
            continue
        proved += 1
        for size in range(1, 5):
            owners = {}
            for (a, b, c, d, e), x, y in product(forms, range(3), range(size)):
                assert owners.setdefault(a * x * size + b * size + c * y + d * x + e, x) == x, (forms, size)
    assert proved > 10


def test_the_halves_of_a_row_are_owned_together():
    known = Analyzer().in_loop(i, ZERO, build.index(8))
    owned = [is_owned_by(i, [(i,), (call("add", i, offset),)], (), known) for offset in (8, -16, 7, -1)]
    assert owned == [True, True, False, False]
