import os
import random
from types import SimpleNamespace

import numpy as np
import pytest

import tilery
from support.gpu_lowering import lowered
from tilery.ir import Bind, BufferStore, Cast, Const, Var, build, evaluate
from tilery.ir.traversal import walk


def store(shape, statement, blocks=4):
    return tilery.from_source(f"""
@T.prim_func
def main(A: T.Tensor({shape}, "int32"), P: T.Tensor(64, "int32")):
    with T.Kernel({blocks}, threads=64) as b:
        tx = T.get_thread_binding()
        {statement}
""")


def index_type(func):
    (index,) = next(node for node in walk(func) if isinstance(node, BufferStore)).indices
    return index.dtype


@pytest.mark.parametrize(
    "shape, expected",
    [
        ("(4, 64)", "int32"),
        ("(4, 2**29 - 1)", "int32"),
        ("(4, 2**30)", "int64"),
        ("T.dynamic('m, n')", "int64"),
    ],
)
def test_an_offset_is_narrow_only_if_it_is_certain_to_fit(shape, expected):
    assert index_type(lowered(store(shape, "A[b, tx] = 1"))) == expected


@pytest.mark.parametrize("statement", ["A[b, tx] = 1", "A[P[tx] + b, (b * 64 + tx) // 3] = 1"])
def test_a_target_of_32_bits_takes_sizes_to_fit(statement):
    func = lowered(store("T.dynamic('m, n')", statement), index_bits=32)
    assert index_type(func) == "int32"


@pytest.mark.parametrize(
    "statement",
    ["A[0, (b * 2**30 * 8 + tx) % 61] = 1", "A[0, tx] = T.int32(T.int64(P[tx]) * T.int64(P[0]) >> 32)"],
)
def test_a_target_of_32_bits_refuses_what_would_wrap(statement):
    with pytest.raises(tilery.CompileError, match="int64"):
        lowered(store("(4, 64)", statement), index_bits=32)


def draw_index(rng, depth):
    """Its steps come close to 2**31, on either side."""
    if not depth:
        return rng.choice(["b", "tx"])
    a, op = draw_index(rng, depth - 1), rng.choice(["+", "-", "*", "*", "//", "%", "<<", ">>", "^", "max"])
    if op in ("+", "-", "^", "max") and rng.random() < 0.6:
        b = draw_index(rng, rng.randrange(depth))
    elif op in ("<<", ">>"):
        b = rng.choice([1, 5, 24, 25, 26, 29, 30, 31, 32, 33])
    else:
        b = rng.choice([3, -7, 2**24, 2**25, 34087042, 34087043, 715827882, 715827883, 2**31 - 1, -(2**31)])
    return f"T.max({a}, {b})" if op == "max" else f"({a} {op} {b})"


def value_of(expr, values):
    match expr:
        case Var():
            return values[expr.name].astype(expr.dtype.numpy)
        case Const():
            return np.broadcast_to(build.as_array(expr), values["b"].shape)
        case Cast(operand):
            return value_of(operand, values).astype(expr.dtype.numpy)
    return evaluate.apply(expr.op, [value_of(arg, values) for arg in expr.args], expr.dtype)


@pytest.mark.parametrize("index_bits", [64, 32])
def test_narrowed_indices_keep_their_values_or_are_refused(index_bits):
    rng, compared = random.Random(0), 0
    b, tx = np.indices((4, 64)).reshape(2, -1)
    for _ in range(int(os.environ.get("TILERY_TEST_SEEDS", "0:60").partition(":")[2])):
        text = f"{draw_index(rng, rng.randint(1, 4))} % 61"
        expected, exact = (
            eval(text, {"b": b.astype(kind), "tx": tx.astype(kind), "T": SimpleNamespace(max=np.maximum)})
            for kind in (np.int64, object)
        )
        if (expected != exact).any():  # Not even int64 holds it.
            continue
        try:
            func = lowered(store("(61,)", f"A[{text}] = 1"), index_bits=index_bits)
        except tilery.CompileError as error:
            assert index_bits == 32 and "int64" in error.message, text
            continue
        values = {"b": b, "tx": tx}
        for node in walk(func):
            if isinstance(node, Bind):
                values[node.var.name] = value_of(node.value, values)
            elif isinstance(node, BufferStore):
                assert (value_of(node.indices[0], values) == expected).all(), text
                compared += 1
    assert compared > 20
