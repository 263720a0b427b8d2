import pytest

from support.random_notation import cases_of, check


@pytest.mark.parametrize("seed", range(24))
def test_a_random_expression_matches_numpy(target, seed):
    for case in cases_of(seed, target):
        check(case, target)
