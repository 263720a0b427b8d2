import numpy as np
import pytest

import tilery
import tilery.language as T

MASK = 2**32 - 1


def philox(counter, key):
    for _ in range(10):
        low, high = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = high >> 32 ^ counter[1] ^ key[0], high & MASK, low >> 32 ^ counter[3] ^ key[1], low & MASK
        key = key[0] + 0x9E3779B9 & MASK, key[1] + 0xBB67AE85 & MASK
    return counter


def stream(seed, sequence, offset, count):
    def word(position):
        number = (sequence << 64) + position // 4
        return philox([number >> 32 * i & MASK for i in range(4)], (seed & MASK, seed >> 32 & MASK))[
            position % 4
        ]

    return np.array([word(offset + i) for i in range(count)], np.uint32)


def test_words_are_those_of_philox():
    # The known answers that Random123 publishes.
    assert philox([0] * 4, [0] * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox([MASK] * 4, [MASK] * 2) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)
    pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    assert philox(pi, [0xA4093822, 0x299F31D0]) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)
    key, sequence, offset = 0x299F31D0A4093822, 0x0370734413198A2E, 2**34 - 3

    @T.prim_func
    def draw(seed: T.int32, Own: T.Tensor((2, 40), T.uint32), Far: T.Tensor((2, 6), T.uint32)):
        with T.Kernel(2, threads=8) as b:
            T.rng_init(seed)
            for i in T.Parallel(40):
                Own[b, i] = T.rng_rand()
            for i in T.Parallel(6):
                T.rng_init(key, sequence, offset)
                for _ in T.serial(i + 1):
                    Far[b, i] = T.rng_rand()

    own, far = tilery.compile(tilery.from_source(draw.script()), out_idx=[1, 2])(-5)
    by_thread = np.array([stream(2**64 - 5, thread, 0, 5) for thread in range(16)])
    np.testing.assert_array_equal(own, by_thread.reshape(2, 8, 5).transpose(0, 2, 1).reshape(2, 40))
    np.testing.assert_array_equal(far, [stream(key, sequence, offset, 6)] * 2)


@pytest.mark.parametrize("bits", [32, 64])
def test_floats_are_made_as_in_curand(bits):
    dtype = f"float{bits}"

    @tilery.jit
    def draw():
        X = T.empty((4, 16), dtype)
        with T.Kernel(1, threads=16):
            t = T.get_thread_binding()
            T.rng_init(7, t, 2)
            X[0, t] = T.rng_rand_float(bits)
            for row in T.serial(1, 4):
                X[row, t] = T.rng_rand_float(bits, "normal")
        return X

    x, words = draw(), np.array([stream(7, t, 2, 9) for t in range(16)]).T
    if bits == 32:
        uniform = words.astype(np.float32) * np.float32(2**-32) + np.float32(2**-33)
        first, (u, v, next_u, next_v) = uniform[0], uniform[1:5].astype(np.float64)
    else:
        first = (words[0] + 1.0) / 2**32
        u, v, next_u, next_v = ((words[1::2] ^ words[2::2].astype(np.uint64) << 21) + 0.5) / 2**53
    np.testing.assert_array_equal(x[0], first)
    radius, angle = np.sqrt(-2 * np.log([u, u, next_u])), 2 * np.pi * np.array([v, v, next_v])
    normal = radius * [np.sin(angle[0]), np.cos(angle[1]), np.sin(angle[2])]
    np.testing.assert_allclose(x[1:], normal, rtol=0, atol=1e-5 if bits == 32 else 1e-13)
