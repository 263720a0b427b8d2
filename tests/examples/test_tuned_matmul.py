from examples import tuned_matmul
from support.arrays import assert_same, small


def test_the_tuned_matmul_matches_numpy(rng):
    a, b = small(rng, (70, 33)), small(rng, (33, 130))
    assert_same(tuned_matmul.tuned_matmul(a, b), a @ b)
    assert tuned_matmul.tuned_matmul.compile(a, b).config in tuned_matmul.CONFIGS
