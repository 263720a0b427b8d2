import math

import pytest

from tilery import ir
from tilery.dtypes import float32, int32
from tilery.errors import Span
from tilery.ir import Scope, build


def fill(names="fAijn", value=1.0, swapped=False, line=1):
    function, array, row, column, size = names
    i, j, n = map(build.var, (row, column, size))
    buffer = build.buffer(array, [n, n], float32, Scope.GLOBAL)
    indices = (j, i) if swapped else (i, j)
    store = ir.BufferStore(buffer, indices, ir.Const(value, float32), span=Span("fill.py", line))
    inner = ir.For(j, build.index(0), n, (store,))
    return ir.PrimFunc(function, (buffer,), (ir.For(i, build.index(0), n, (inner,)),))


def test_names_and_spans_do_not_count():
    assert ir.structural_equal(fill(), fill("gBxxm", line=9))


def test_variables_count_by_where_they_are_defined():
    assert not ir.structural_equal(fill("fAxxn"), fill("fAxxn", swapped=True))


def test_floats_compare_by_bits():
    assert ir.structural_equal(fill(value=math.nan), fill(value=float("nan")))
    assert not ir.structural_equal(fill(value=0.0), fill(value=-0.0))


def test_free_variables_equal_only_themselves_unless_they_are_mapped():
    a, b, narrow = build.var("a"), build.var("a"), build.var("a", int32)
    assert ir.structural_equal(build.call("add", a, 1), build.call("add", a, 1))
    assert not ir.structural_equal(a, b)
    assert ir.structural_equal(build.call("sub", a, b), build.call("sub", b, a), map_free_vars=True)
    assert not ir.structural_equal(build.call("sub", a, a), build.call("sub", a, b), map_free_vars=True)
    assert not ir.structural_equal(build.call("sub", a, b), build.call("sub", a, a), map_free_vars=True)
    assert not ir.structural_equal(a, narrow, map_free_vars=True)


def test_a_failed_assertion_shows_the_place_and_both_sides():
    with pytest.raises(AssertionError) as caught:
        ir.assert_structural_equal(fill(), fill(value=2.0, line=5))
    for part in ("body[0].body[0].body[0].value", "left: Const(1.0", "right: Const(2.0", "fill.py:5"):
        assert part in str(caught.value)
