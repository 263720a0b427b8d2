import pytest

import tilery
from support.gpu_lowering import lowered
from tilery.ir import BufferStore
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
