"""What the shared suite leaves out: 8-bit floats, every atomic, and the portable helpers that CUDA shares."""

import dataclasses

import numpy as np
import pytest

import tilery
import tilery.language as T
from support.toolchains import require_module
from tilery.backends.cuda import printer
from tilery.backends.cuda.dialect import cuda_dialect
from tilery.dtypes import DType
from tilery.ir.evaluate import apply, convert

require_module("cuda")


@pytest.fixture(params=["native", "portable"])
def helpers(request, monkeypatch):
    """A dialect with only what every dialect must have takes the shared templates."""
    if request.param == "portable":
        full = cuda_dialect(80)

        def is_needed(op, dtype):
            if op.startswith("atomic_"):
                return op == "atomic_cas" and dtype.bits >= 32
            return not op.startswith("to_")

        tables = {
            name: {key: text for key, text in getattr(full, name).items() if is_needed(*key)}
            for name in ("functions", "templates")
        }
        monkeypatch.setattr(printer, "cuda_dialect", lambda _: dataclasses.replace(full, **tables))


def converted(values, dtype):
    @T.prim_func
    def program(A: T.Tensor(values.shape, values.dtype), B: T.Tensor(values.shape, dtype)):
        with T.Kernel(T.ceildiv(len(values), 4096), threads=1024) as b:
            for i in T.Parallel(4096):
                B[b * 4096 + i] = A[b * 4096 + i]

    return tilery.compile(program, [1], target="cuda-sim")(values)


def assert_same_bits(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    word = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(word)[~is_nan], expected.view(word)[~is_nan])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "dtype", [DType(name) for name in ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]]
)
def test_every_narrow_float_widens_and_every_tie_rounds_to_even(helpers, dtype):
    every = np.arange(2**dtype.bits).astype(f"u{dtype.bytes}").view(dtype.numpy)
    wide = every.astype(np.float32)
    assert_same_bits(converted(every, "float32"), wide)

    ordered = np.sort(wide[np.isfinite(wide)]).astype(np.float64)
    ends = [2 * ordered[-1] - ordered[-2]]
    ties = ((ordered + np.concatenate([ordered[1:], ends])) / 2).astype(np.float32)
    ties = np.concatenate([ties[:: 1 if dtype.bits == 8 else 37], ties[-2:]])
    cases = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    cases = np.concatenate([cases, np.array([np.inf, -np.inf, np.nan, -0.0, 3e38, 1e-44], np.float32)])
    assert_same_bits(converted(cases, dtype), convert(cases, dtype))


@pytest.mark.parametrize("source", ["int32", "uint32", "int64"])
def test_an_integer_is_rounded_to_bfloat16_once(source):
    ties = np.array([257 << 22, 259 << 22, 257 << 16, 2**31 - 2])
    values = np.concatenate([ties - 1, ties, ties + 1, -ties - 1, -ties + 1]).astype(source)
    assert_same_bits(converted(values, "bfloat16"), convert(values, DType("bfloat16")))


@pytest.mark.parametrize(
    "dtypes",
    [
        ("int8", "uint8", "int16", "uint16", "bfloat16"),
        ("int32", "uint32", "int64", "uint64", "float16", "float32", "float64"),
    ],
    ids=["narrow", "wide"],
)
def test_atomics_on_global_and_shared_memory(helpers, rng, dtypes):
    operations = {"add": T.atomic_add, "min": T.atomic_min, "max": T.atomic_max}
    values = rng.integers(-6, 7, 6)

    @T.prim_func
    def program(V: T.Tensor(6, "int64"), Out: T.Tensor((len(dtypes), 3, 2, 3), "float64")):
        for number, dtype in list(enumerate(dtypes)):
            # Bytes end in the middle of a word.
            cells = T.alloc_global((3, 3 if dtype.endswith("8") else 4), dtype)
            with T.Kernel(1, threads=6):
                tx = T.get_thread_binding()
                tile = T.alloc_shared((3, 3), dtype)
                T.fill(tile, 1)
                T.fill(cells, 1)
                T.sync_threads()
                for row, update in list(enumerate(operations.values())):
                    update(cells[row, tx % 3], V[tx])
                    update(tile[row, tx % 3], V[tx], memory_order="acq_rel")
                T.sync_threads()
                T.copy(cells[:, :3], Out[number, :, 0, :])
                T.copy(tile, Out[number, :, 1, :])

    for dtype, results in zip(dtypes, tilery.compile(program, [1], target="cuda-sim")(values), strict=True):
        first, second = values.astype(dtype).reshape(2, 3)
        for op, result in zip(operations, results, strict=True):
            expected = apply(op, [apply(op, [np.ones(3, dtype), first], DType(dtype)), second], DType(dtype))
            np.testing.assert_array_equal(result, [expected.astype(np.float64)] * 2, f"{op} of {dtype}")


def test_signed_overflow_is_not_optimised_away():
    @T.prim_func
    def program(A: T.Tensor(1, "int32"), B: T.Tensor(1, "int64"), Out: T.Tensor((5, 3), "int64")):
        with T.Kernel(1, threads=3):
            tx = T.get_thread_binding()
            Out[0, tx] = A[0] + 1 > A[0]
            Out[1, tx] = A[0] * 2 // 2
            Out[2, tx] = B[0] + 1 > B[0]
            Out[3, tx] = T.int64(A[0] + T.int32(Out[0, tx]) + 1)
            Out[4, tx] = -(A[0] + 1) < 0

    kernel = tilery.compile(program, [2], target="cuda-sim")
    out = kernel(np.array([2**31 - 1], np.int32), np.array([2**63 - 1]))
    assert out[:, 0].tolist() == [0, -1, 0, -(2**31), 1]
