import pytest

from support.random_notation import check, draw_case


@pytest.mark.parametrize("seed", range(40))
def test_a_random_expression_matches_numpy(target, seed):
    check(draw_case(seed), target)
