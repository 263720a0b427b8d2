"""Run many scalar functions in one kernel, since each compilation costs time."""

import numpy as np

import tilery
import tilery.language as T


def apply_all(functions, a, b, out_dtype):
    """`{name: function(a[i], b[i]) for each i}`, as arrays of `out_dtype`.

    Each is computed in a `T.Parallel` loop and in a serial one, so each array has two rows.
    """
    n = len(a)
    rows = list(enumerate(functions.values()))
    # A GPU has the same code for one thread as for many, and a simulator runs many as fast as one.
    threads = 128 if tilery.Target().is_gpu else 1

    @T.prim_func
    def program(
        A: T.Tensor(n, a.dtype), B: T.Tensor(n, b.dtype), Out: T.Tensor((len(rows), 2, n), out_dtype)
    ):
        with T.Kernel(1, threads=max(threads, 32)):
            for i in T.Parallel(n):
                for row, function in rows:
                    Out[row, 0, i] = function(A[i], B[i])
        with T.Kernel(1, threads=threads):
            for i in T.serial(T.get_thread_binding(), n, threads) if threads > 1 else T.serial(n):
                for row, function in rows:
                    Out[row, 1, i] = function(A[i], B[i])

    return dict(zip(functions, tilery.compile(program, out_idx=[2])(a, b), strict=True))


def assert_all(cases, a, b, out_dtype):
    """`cases` maps a name to a function of two elements, and the exact values that it must give."""
    results = apply_all({name: function for name, (function, _) in cases.items()}, a, b, out_dtype)
    for name, (_, expected) in cases.items():
        with np.errstate(all="ignore"):
            expected = np.asarray(expected).astype(out_dtype)
        for actual in results[name]:
            if T.dtype(out_dtype).is_float:
                actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                zero = expected == 0
                np.testing.assert_array_equal(np.signbit(actual[zero]), np.signbit(expected[zero]), name)
            np.testing.assert_array_equal(actual, expected, name)


def all_pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))
