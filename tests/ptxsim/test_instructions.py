"""What NVRTC makes of ordinary CUDA gives the answers of Python and NumPy."""

import math
from fractions import Fraction
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tilery.ptxsim import SimulationError

N = 256
C_TYPES = {"int8": "signed char", "uint16": "unsigned short", "int32": "int", "uint32": "unsigned",
           "int64": "long long", "uint64": "size_t", "float32": "float", "float64": "double"}  # fmt: skip


def evaluate(cuda, expressions, *inputs):
    """A row for each C expression of `x`, `y` and `z`."""
    type, out = C_TYPES[inputs[0].dtype.name], np.zeros((len(expressions), N), inputs[0].dtype)
    body = f"{type} x = in[t], y = in[{N} + t], z = in[{2 * N} + t];"
    body += "".join(f"out[{i * N} + t] = {expression};" for i, expression in enumerate(expressions))
    cuda(f"{type} *in, {type} *out", body, np.resize(inputs, (3, N)), out, block=N)
    return dict(zip(expressions, out, strict=True))


def signed_bytes(x):
    return np.array([x % 2**32], np.uint32).view(np.int8).astype(int)


def check_integers(cuda, dtype, table):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    inputs = rng.integers(limits.min, limits.max, (3, N), dtype) >> rng.integers(
        0, limits.bits, (3, N), dtype
    )
    inputs[0, :3] = limits.min + 1, limits.max, 0
    inputs[1] |= 1
    for expression, row in evaluate(cuda, table, *inputs).items():
        expected = [table[expression](*values) % 2**limits.bits for values in inputs.T.tolist()]
        assert [value % 2**limits.bits for value in row.tolist()] == expected, expression


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_arithmetic(cuda, dtype):
    table = {
        "x * y + z": lambda x, y, z: x * y + z,
        "x / y": lambda x, y, z: int(Fraction(x, y)),
        "x % y": lambda x, y, z: x - y * int(Fraction(x, y)),
        "x / 7": lambda x, y, z: int(Fraction(x, 7)),
        "x >> (y & 7)": lambda x, y, z: x >> (y & 7),
        "x << (y & 7)": lambda x, y, z: x << (y & 7),
        "x >> 3 & 15": lambda x, y, z: x >> 3 & 15,
        "(signed char)(x >> 2)": lambda x, y, z: ((x >> 2) + 128) % 256 - 128,
        "x < y ? ~z : x ^ z": lambda x, y, z: ~z if x < y else x ^ z,
        "min(x, y) - max(y, z)": lambda x, y, z: min(x, y) - max(y, z),
        "__popcll(x)": lambda x, y, z: (x % 2**64).bit_count(),
        "__clzll(x)": lambda x, y, z: 64 - (x % 2**64).bit_length(),
        "__ffs(x)": lambda x, y, z: (x & -x & 2**32 - 1).bit_length(),
        "__dp4a((int)x, (int)y, 0)": lambda x, y, z: int(signed_bytes(x) @ signed_bytes(y)),
        "__brev(x)": lambda x, y, z: int(f"{x % 2**32:032b}"[::-1], 2),
        "__umul64hi(x, y)": lambda x, y, z: x % 2**64 * (y % 2**64) >> 64,
        "__byte_perm(x, y, 0x4501)": lambda x, y, z: int.from_bytes(
            [y & 255, y >> 8 & 255, x & 255, x >> 8 & 255]
        ),
        "__funnelshift_r(x, y, z)": lambda x, y, z: (y << 32 | x % 2**32) >> (z & 31) & 2**32 - 1,
    }
    check_integers(cuda, dtype, table)


def test_rarer_integer_instructions(cuda):
    def signed(x, bits):
        return (x + (1 << bits) // 2) % (1 << bits) - (1 << bits) // 2

    def halves(function, x, y):
        return sum(function(signed(x >> i, 16), signed(y >> i, 16)) % 2**16 << i for i in (0, 16))

    def ptx(spelling):
        return f'[=] {{ int r; asm("{spelling} %0, %1, %2;" : "=r"(r) : "r"(x), "r"(y)); return r; }}()'

    table = {
        "__dp2a_hi(x, y, z)": lambda x, y, z: z + int(signed_bytes(y)[2:] @ [signed(x, 16), x >> 16]),
        "__dp2a_lo(0u + x, 0u + y, 0u)": lambda x, y, z: (
            (x & 65535) * (y & 255) + (x >> 16 & 65535) * (y >> 8 & 255)
        ),
        "__mul24(x, y)": lambda x, y, z: signed(x, 24) * signed(y, 24),
        "__sad(x, y, z)": lambda x, y, z: abs(x - y) + z,
        ptx("szext.wrap.s32"): lambda x, y, z: signed(x, y & 31),
        ptx("bmsk.wrap.b32"): lambda x, y, z: (1 << (y & 31)) - 1 << (x & 31),
        ptx("add.s16x2"): lambda x, y, z: halves(int.__add__, x, y),
        ptx("max.s16x2.relu"): lambda x, y, z: halves(lambda a, b: max(a, b, 0), x, y),
    }
    check_integers(partial(cuda, arch="sm_90"), "int32", table)


def test_float64_sums_round_each_way(cuda):
    x, y = np.random.default_rng(0).standard_normal((2, N)) * 2.0 ** (np.arange(N) % 60 * [[0], [1]])
    modes = {f"__dadd_{mode}(x, y)": mode for mode in ("rd", "ru", "rz")}
    for expression, row in evaluate(cuda, modes, x, y).items():
        exact = (Fraction(a) + Fraction(b) for a, b in zip(x, y, strict=True))
        assert row.tolist() == [rounded(value, np.float64, modes[expression]) for value in exact]


def rounded(exact, dtype, mode):
    guess = dtype(float(exact))
    near = [np.nextafter(guess, dtype(-np.inf)), guess, np.nextafter(guess, dtype(np.inf))]
    error = {value: Fraction(float(value)) - exact for value in near}
    if mode == "rn":
        return min(near, key=lambda value: (abs(error[value]), value.tobytes()[0] & 1))
    if mode == "rd" or (mode == "rz" and exact > 0):
        return max(value for value in near if error[value] <= 0)
    return min(value for value in near if error[value] >= 0)


@pytest.mark.parametrize(
    "dtype, mode", [*((np.float32, m) for m in ("rn", "rz", "rd", "ru")), (np.float64, "rn")]
)
def test_arithmetic_rounds_once(cuda, dtype, mode):
    rng = np.random.default_rng(0)
    x, y, z = (rng.standard_normal((3, N)) * 2.0 ** rng.integers(-40, 40, (3, N))).astype(dtype)
    z[:64] = -(x * y)[:64]
    # Rounded to float64 first, this sum would be a tie.
    x[64], y[64], z[64] = 1 + 2**-12, 1 + 2**-12, 2**-80
    letter = "f" if dtype is np.float32 else "d"
    table = {
        f"__{letter}add_{mode}(x, y)": lambda x, y, z: x + y,
        f"__{letter}mul_{mode}(x, y)": lambda x, y, z: x * y,
        f"__{letter}div_{mode}(x, y)": lambda x, y, z: x / y,
        f"__fma{'f' * (letter == 'f')}_{mode}(x, y, z)": lambda x, y, z: x * y + z,
    }
    triples = [[Fraction(float(value)) for value in values] for values in zip(x, y, z, strict=True)]
    for expression, row in evaluate(cuda, table, x, y, z).items():
        assert list(row) == [rounded(table[expression](*triple), dtype, mode) for triple in triples], (
            expression
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_maths_library(cuda, dtype):
    x = np.random.default_rng(0).uniform(-9, 9, N).astype(dtype)
    wide = x.astype(float)
    table = {
        "exp(x)": np.exp(wide), "log(fabs(x))": np.log(abs(wide)), "tanh(x)": np.tanh(wide),
        "erf(x)": [math.erf(value) for value in wide], "rsqrt(fabs(x))": abs(wide) ** -0.5,
        "atan(x)": np.arctan(wide), "floor(x)": np.floor(wide), "rint(x)": np.rint(wide),
        "(int)x": np.trunc(wide), "fmod(x, x - x + 2)": np.fmod(wide, 2),
        "copysign(y * y, -x)": -wide * abs(wide),
    }  # fmt: skip
    table |= {"sin(x * 65536 * 65536)": np.sin(wide * 2**32), "pow(fabs(x), y)": abs(wide) ** wide}
    for expression, row in evaluate(cuda, table, x).items():
        np.testing.assert_allclose(row, table[expression], rtol=4 * np.finfo(dtype).eps, err_msg=expression)


def test_special_floats(cuda):
    x = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e9, -0.5]), N)
    table = {
        "__float2int_rz(x)": [0, 2**31, -(2**31), 2**31, 0],
        "__float2uint_rd(x)": [0, 2**32, 0, 3e9, 0],
        "fmaxf(x, 1)": [1, np.inf, 1, 3e9, 1],
        "__saturatef(x)": [0, 1, 0, 1, 0],
        "x != y": [1, 0, 0, 0, 0],
        "!(x < 0)": [1, 1, 0, 1, 0],
        "isfinite(x)": [0, 0, 0, 1, 1],
    }
    assert {expression: row[:5].tolist() for expression, row in evaluate(cuda, table, x).items()} == table


def test_warp_and_block_collectives(cuda):
    x = np.random.default_rng(0).integers(0, 6, N).astype(np.int32)
    t, warps = np.arange(N), x.reshape(-1, 32).repeat(32, axis=0)
    table = {
        "__shfl_sync(~0, x, 3, 8)": x[t // 8 * 8 + 3],
        "__shfl_up_sync(~0, x, 2, 16)": x[np.where(t % 16 < 2, t, t - 2)],
        "__shfl_down_sync(~0, x, 5)": x[np.where(t % 32 > 26, t, t + 5)],
        "__shfl_xor_sync(~0, x, 9)": x[t ^ 9],
        "__ballot_sync(~0, x > 2)": ((warps > 2) @ (1 << np.arange(32))).astype(np.int32),
        "__all_sync(~0, t < 40)": t < 32,
        "__any_sync(~0, t < 40)": t < 64,
        "__reduce_add_sync(~0, x)": warps.sum(1),
        "__reduce_min_sync(~0, x + t)": (x + t).reshape(-1, 32).min(1).repeat(32),
        "__popc(__match_any_sync(~0, x))": (warps == x[:, None]).sum(1),
        "__syncthreads_count(x)": np.count_nonzero(x),
        "__syncthreads_or(t == 200)": 1,
    }
    for expression, row in evaluate(cuda, table, x).items():
        np.testing.assert_array_equal(row, table[expression], err_msg=expression)


def test_threads_diverge_exit_and_meet_again(cuda):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    y = np.zeros(50, np.int32)
    body = """
        __shared__ int s[40];
        if (t >= 40) return;
        int count = 0;
        for (int n = t + 1; n != 1; count++) if (n % 2) n = 3 * n + 1; else n /= 2;
        s[t] = count; __syncthreads(); y[t] = s[39 - t];
    """
    cuda("int *y", body, y, block=50)
    assert y.tolist() == [steps(n) for n in range(40, 0, -1)] + [0] * 10


def test_grids_and_blocks_have_three_axes(cuda):
    y = np.zeros((2, 3, 2, 4, 3, 5), np.int32)
    block = "(blockIdx.z * gridDim.y + blockIdx.y) * 2 + b"
    index = f"((({block}) * 4 + threadIdx.z) * 3 + threadIdx.y) * blockDim.x + t"
    cuda("int *y", f"y[{index}] += {index};", y, grid=(2, 3, 2), block=(5, 3, 4))
    np.testing.assert_array_equal(y.ravel(), np.arange(y.size))


def test_generic_pointers_reach_every_space(cuda):
    y = np.zeros(64, np.int32)
    body = """
        __shared__ int s[64]; static const int table[4] = {10, 20, 30, 40};
        int own[2]; int *volatile p = t % 3 == 0 ? s + t : t % 3 == 1 ? y + t : own + t % 2;
        *p = t; y[t] = *p + table[t % 4] + __isShared(p) + 2 * __isGlobal(p);
    """
    cuda("int *y", body, y)
    np.testing.assert_array_equal(
        y, np.arange(64) + np.resize([10, 20, 30, 40], 64) + np.resize([1, 2, 0], 64)
    )


def test_atomics_give_each_thread_its_own_turn(cuda):
    cells, tickets = np.zeros(3, np.uint32), np.zeros(128, np.uint32)
    body = "y[64 * b + t] = atomicAdd(c, 1); atomicInc(c + 1, 9); atomicOr(c + 2, 1u << t % 7);"
    cuda("unsigned *c, unsigned *y", body, cells, tickets, grid=2)
    assert (cells.tolist(), sorted(tickets)) == ([128, 8, 127], list(range(128)))


def test_functions_are_called_unless_they_recurse(cuda):
    body = """
        struct F {
            static __noinline__ __device__ int2 cut(int n) { return n < 9 ? int2{n, 0} : int2{n % 9, n / 9}; }
            static __noinline__ __device__ void store(int *p, int n) { if (n % 2) *p = cut(n).x * cut(n).y; }
            static __noinline__ __device__ int fib(int n) { return n < 2 ? n : fib(n - 1) + fib(n - 2); }
        };
    """
    y, t = np.zeros(64, np.int32), np.arange(64)
    cuda("int *y", body + "F::store(y + t, t);", y)
    np.testing.assert_array_equal(y, t % 2 * (t % 9) * (t // 9))
    with pytest.raises(SimulationError, match=r"fib.* recursive"):
        cuda("int *y", body + "y[t] = F::fib(t);", y)


@pytest.mark.parametrize("type, dtype", [("f16x2", np.float16), ("bf16x2", ml_dtypes.bfloat16)])
def test_pairs_of_halves(cuda, type, dtype):
    x, y, z = np.random.default_rng(0).integers(-9, 9, (3, 2 * N)).astype(dtype)
    table = {
        "fma.rn.$ %0, %1, %2, %3": x * y + z,
        "max.$ %0, %1, %2": np.maximum(x, y),
        "abs.$ %0, %1": abs(x),
    }
    if type == "f16x2":
        table |= {"set.lt.$.$ %0, %1, %2": x < y, "sub.sat.$ %0, %1, %2": np.clip(x - y, 0, 1)}
    wrapper = '[&] { int r; asm("@;" : "=r"(r) : "r"(x), "r"(y), "r"(z)); return r; }()'
    expressions = [wrapper.replace("@", text).replace("$", type) for text in table]
    rows = evaluate(cuda, expressions, *(value.view(np.int32) for value in (x, y, z)))
    for (text, expected), row in zip(table.items(), rows.values(), strict=True):
        np.testing.assert_array_equal(row.view(dtype).astype(float), expected.astype(float), err_msg=text)


def test_carries_pass_between_words(cuda):
    wrapper = (
        '[&] { unsigned r; asm("{ .reg .b32 low; @; }" : "=r"(r) : "r"(x), "r"(y), "r"(z)); return r; }()'
    )
    table = {
        "add.cc.u32 low, %1, %1; addc.u32 %0, %2, %3": lambda x, y, z: (2 * x >> 32) + y + z,
        "sub.cc.u32 low, %1, %2; subc.u32 %0, %3, 0": lambda x, y, z: z - (x < y),
        "mad.lo.cc.u32 low, %1, %2, %3; madc.hi.u32 %0, %1, %2, 0": lambda x, y, z: x * y + z >> 32,
    }
    check_integers(cuda, "uint32", {wrapper.replace("@", text): answer for text, answer in table.items()})


def test_an_atomic_on_a_vector(cuda):
    x, olds = np.zeros(4, np.float32), np.zeros((64, 4), np.float32)
    body = """asm("atom.global.add.v4.f32 {%0, %1, %2, %3}, [%4], {%5, %6, %5, %6};"
        : "=f"(y[4 * t]), "=f"(y[4 * t + 1]), "=f"(y[4 * t + 2]), "=f"(y[4 * t + 3])
        : "l"(x), "f"(1.f), "f"(2.f));"""
    cuda("float *x, float *y", body, x, olds, arch="sm_90")
    np.testing.assert_array_equal(np.vstack([np.sort(olds, axis=0), x]), np.outer(range(65), [1, 2, 1, 2]))
