"""Raw addresses, a user's own functions, and what the annotations and the 4-bit dtypes refuse."""

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.toolchains import require_module

SPLIT = """
template <typename In> __device__ void split(const In* word, uint8_t* nibbles) {
    for (int i = 0; i < 8; i++) nibbles[i] = *word >> 4 * i & 15;
}"""


@T.prim_func
def with_externs(Words: T.Tensor(32, T.uint32), Out: T.Tensor((32, 10), T.int32)):
    with T.Kernel(
        1,
        threads=32,
        prelude="namespace my { template <int N> __device__ int times(int x) { return N * x; } }",
    ):
        T.import_source(SPLIT)
        t = T.get_thread_binding()
        nibbles = T.alloc_local(8, T.uint8)
        T.call_extern("split", T.access_ptr(Words[t], "r"), T.access_ptr(nibbles, "w"), dtype=T.uint8)
        T.copy(nibbles, Out[t, 0:8])
        Out[t, 8] = T.call_extern("int32", "my::times<3>", t)
        for i in T.Parallel(32):
            Out[i, 9] = T.call_pure_extern("int32", "__popc", Words[i])


def test_cuda_calls_a_users_functions(rng):
    require_module("cuda")
    words = rng.integers(0, 2**32, 32, np.uint32)
    out = tilery.compile(tilery.from_source(with_externs.script()), [1], target="cuda-sim")(words)
    expected = np.c_[words[:, None] >> np.arange(0, 32, 4) & 15, np.arange(32) * 3, np.bitwise_count(words)]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("kind", ["interpreter", "cpu"])
def test_other_targets_refuse_them(kind):
    with pytest.raises(tilery.CompileError, match=f"{kind} target does not support T.call_extern"):
        tilery.compile(with_externs, target=kind)


@pytest.mark.parametrize(
    "kind, address, message",
    [
        ("interpreter", 4096, "no such memory"),
        ("cuda-sim", 4096, "no memory"),
        ("cuda-sim", 4100, "multiple of 16"),
    ],
)
def test_a_bad_address_is_reported(kind, address, message):
    if kind == "cuda-sim":
        require_module("cuda")

    @T.prim_func
    def follow(Table: T.Tensor(1, T.ptr), Out: T.Tensor(4)):
        with T.Kernel(1, threads=4):
            T.copy(T.make_tensor(Table[0], 4), Out)

    with pytest.raises(tilery.TileryError, match=message):
        tilery.compile(follow, [1], target=kind)(np.int64([address]))


@pytest.mark.parametrize(
    "line, message",
    [
        (lambda A, P: T.call_extern("int32", "f(); g"), "name of a function"),
        (lambda A, P: T.make_tensor(A[0, 0], 4), "takes an address"),
        (lambda A, P: T.fill(T.make_tensor(P[T.get_thread_binding()], 4), 0), "differs between threads"),
        (lambda A, P: T.annotate_layout({A: lambda i, j: [i + j]}), "a place of its own"),
        (lambda A, P: T.annotate_layout({A: lambda i, j: [i // 4, j, i % 4]}), "is larger than"),
        (lambda A, P: T.annotate_layout({A: T.Layout((8, 6), lambda i, j: [j, i])}), "shape is not that"),
        (lambda A, P: T.annotate_safe_value({A: A[0, 0]}), "cannot be loaded"),
        (lambda A, P: T.rng_rand(), "no stream"),
        (lambda A, P: T.rng_init(1, generator="curandStateXORWOW_t"), "XORWOW_t is not supported"),
        (lambda A, P: T.view(T.alloc_shared((2, 3), T.int4), 3, T.int8), "rows of whole bytes"),
        (lambda A, P: T.atomic_add(T.alloc_shared(2, T.int4)[0], 1), "whose dtype is int4"),
        (lambda A, P: T.float32x2(1, 2).astype(T.float32), "cannot be converted"),
    ],
)
def test_a_mistake_is_explained(line, message):
    with pytest.raises(tilery.CompileError, match=message):

        @T.prim_func
        def program(A: T.Tensor((6, 8)), P: T.Tensor(8, T.ptr)):
            with T.Kernel(1, threads=8):
                line(A, P)

        tilery.compile(program, target="interpreter")
