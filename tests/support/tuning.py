"""A kernel whose config decides how it misbehaves, and ways to watch a search."""

import os
import subprocess
import time

import tilery
import tilery.language as T

QUICK = {"warmup": 1, "rep": 4}
# Enough additions for no noise to hide.
SLOW = 3_000_000

_ABORT_ELSEWHERE = """
#include <stdlib.h>
#include <unistd.h>
__attribute__((constructor)) static void fail(void) {{ if (getpid() != {pid}) abort(); }}
"""


def doubling(size=8, spin=0, fault=None):
    """Y = 2 * X, after `spin` needless additions."""
    if fault == "raise":
        raise ValueError("no such tile")
    prelude = _ABORT_ELSEWHERE.format(pid=os.getpid()) if fault == "crash" else None

    @T.prim_func
    def double(X: T.Tensor((size,), T.float32), Y: T.Tensor((size,), T.float32)):
        with T.Kernel(1, threads=1, prelude=prelude):
            total = T.alloc_var(T.float32)
            for _ in T.serial(spin):
                total += X[0]
            if fault == "hang":
                while total < 1:
                    T.atomic_add(Y[0], total)
            if fault == "huge":
                tile = T.alloc_shared((1 << 23, 1 << 23), T.float32)
                T.clear(tile)
                total += tile[T.int32(X[0]) % 2, 0]
            if fault != "idle":
                for i in T.Parallel(size):
                    Y[i] = X[i] * (3 if fault == "wrong" else 2) + total * 0

    return double


def tuned(configs, target="cpu", program=doubling, **options):
    return tilery.autotune(configs=configs, **QUICK | options)(tilery.jit(program, out_idx=-1, target=target))


def workers_of(pid):
    """The ids of the running worker processes that `pid` started."""
    listing = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True).stdout
    lines = (line.split() for line in listing.splitlines() if "measuring.worker" in line)
    return [int(words[0]) for words in lines if str(pid) in words[1:]]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
