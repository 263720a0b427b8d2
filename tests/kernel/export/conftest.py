import pytest

import tilery
import tilery.language as T
from support import programs


def mixed():
    """Scalars of several types, two outputs in reverse order, an assertion, and a name that C has taken."""
    n = T.dynamic("n")

    @T.prim_func
    def mixed(
        int: T.Tensor((n,), "float32"),
        Shifted: T.Tensor((n + 1,), "float32"),
        half: T.float16,
        small: T.int8,
        Halves: T.Tensor((1,), "float16"),
    ):
        with T.Kernel(n + 1, threads=1) as i:
            T.device_assert(small != 13, "unlucky")
            Shifted[i] = int[i - 1] + small
            if i == 0:
                Halves[0] = half

    return mixed


@pytest.fixture(scope="package")
def exports(tmp_path_factory):
    """A folder of exports, which no test changes."""
    folder = tmp_path_factory.mktemp("exports")
    tilery.compile(programs.matmul(T.dynamic("m"), 40, 33), [2], target="cpu").export(folder / "matmul")
    tilery.compile(programs.axpy(100), target="cpu").export(folder / "axpy")
    tilery.compile(mixed(), [4, 1], target="cpu").export(folder / "mixed")
    return folder
