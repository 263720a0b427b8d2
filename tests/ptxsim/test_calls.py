import numpy as np
import pytest

from tilery.ptxsim import SimulationError


def test_printf_formats_as_c_does(cuda, capsys):
    body = r"""
        printf("%s|%4d|%lld|%u|%#x|%.2f|%g|%c|%-*d|%hhd|100%%\n", t ? "b" : "a", -t, -5000000000LL * t, -t,
               255, x[t], x[t] * 1e10, 'p' + t, 3, t, 255);
        if (t) printf("end\n");
    """
    cuda("float *x", body, np.array([0.5, -1.25], np.float32), block=2)
    assert capsys.readouterr().out.splitlines() == [
        "a|   0|0|0|0xff|0.50|5e+09|p|0  |-1|100%",
        "b|  -1|-5000000000|4294967295|0xff|-1.25|-1.25e+10|q|1  |-1|100%",
        "end",
    ]


def test_a_failed_assert_gives_its_message(cuda):
    with pytest.raises(SimulationError, match=r"thread 3 of block 0 fails an assert: t < 3") as caught:
        cuda("", "assert(t < 3);")
    assert caught.value.kind == "assertion"
