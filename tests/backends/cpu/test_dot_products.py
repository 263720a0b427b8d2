import numpy as np
import pytest

import tilery
import tilery.language as T

# (first bit in each byte, bits, has a sign)
FIELDS = [(0, 8, False), (0, 8, True), (4, 4, False), (1, 7, False), (0, 4, True), (7, 1, True)]
WORDS, COUNT = 9, 16


def field(word, first, bits, is_signed):
    return word << 32 - first - bits >> 32 - bits if is_signed else word >> first & (1 << bits) - 1


def dot(a, b, column, form, places=range(4)):
    first, bits, is_signed = form
    return sum(
        field(a[w, column], 8 * byte + first, bits, is_signed) * field(b[w, column], 8 * byte, 8, True)
        for w in range(WORDS)
        for byte in places
    )


@pytest.mark.parametrize(
    "isa, instruction", [("avx512vnni", "vpdpbusd"), ("avx512", "vpmaddubsw"), ("avx2", "vpmaddubsw")]
)
def test_products_of_bytes_take_the_processors_instructions_and_never_saturate(rng, isa, instruction):
    words = T.Tensor((WORDS, COUNT), "int32")

    @T.prim_func
    def dots(A: words, B: words, C: T.Tensor((len(FIELDS) + 1, COUNT), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(COUNT):
                for row, form in enumerate(FIELDS):
                    C[row, i] = A[0, i] + dot(A, B, i, form)
                C[-1, i] = dot(A, B, i, FIELDS[0], places=(0, 1, 1, 3))

    kernel = tilery.compile(dots, out_idx=[2], target=f"cpu -isa={isa}")
    assert instruction in kernel.kernel_source
    if not kernel.target.cpu.runs_here:
        return
    octets = rng.integers(0, 256, (2, WORDS, COUNT, 4), np.uint8)
    for column, extremes in enumerate([(255, 128), (255, 127), (128, 128), (127, 128)]):
        octets[0, :, column], octets[1, :, column] = extremes
    a, b = octets.view(np.int32)[..., 0]
    expected = [a[0] + dot(a, b, slice(None), form) for form in FIELDS]
    expected.append(dot(a, b, slice(None), FIELDS[0], places=(0, 1, 1, 3)))
    np.testing.assert_array_equal(kernel(a, b), expected)
