"""The thread pool: every block once, under faults, threads and forks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilery
import tilery.language as T
from support import programs
from support.programs import run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(params=[1, 2, 5])
def threads(request, monkeypatch):
    monkeypatch.setenv("TILERY_NUM_THREADS", str(request.param))
    return request.param


def visits():
    x, y, z = T.dynamic("x, y, z")

    @T.prim_func
    def visit(Count: T.Tensor((z, y, x), "int32")):
        with T.Kernel(x, y, z, threads=1) as (i, j, k):
            T.atomic_add(Count[k, j, i], 1)

    return tilery.compile(visit, target="cpu")


def test_every_block_runs_exactly_once(threads):
    kernel = visits()
    for shape in [(1, 1, 1), (1, 1, 2), (3, 0, 2), (7, 1, 1), (3, 5, 7), (101, 103, 97)]:
        count = np.zeros(shape, np.int32)
        for _ in range(10):
            kernel(count)
        assert (count == 10).all()


def test_callers_in_several_threads_share_the_pool(threads):
    kernel = visits()

    def call_often(size):
        count = np.zeros((1, 3, size), np.int32)
        for _ in range(500):
            kernel(count)
        return (count == 500).all()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call_often, [1, 10, 300, 2000] * 2))


def test_blocks_run_at_the_same_time_and_the_gil_is_released(monkeypatch):
    monkeypatch.setenv("TILERY_NUM_THREADS", "3")

    @T.prim_func
    def meet(Arrived: T.Tensor((1,), "int32"), Seen: T.Tensor((3,), "int32")):
        with T.Kernel(3, threads=1) as b:
            T.atomic_add(Arrived[0], 1)
            for _ in range(2_000_000_000):
                Seen[b] = T.atomic_add(Arrived[0], 0, return_prev=True)
                if Seen[b] > 100:
                    break

    arrived, stop = np.zeros(1, np.int32), threading.Event()

    def release_them():
        while not stop.wait(0.001):
            if arrived[0] == 3:
                arrived[0] = 103

    thread = threading.Thread(target=release_them)
    thread.start()
    try:
        assert tilery.compile(meet, [1], target="cpu")(arrived).tolist() == [103] * 3
    finally:
        stop.set()
        thread.join()


def test_the_first_faulty_block_is_reported_and_the_pool_goes_on(threads):
    @T.prim_func
    def checked(A: T.Tensor((5000,), "int32")):
        with T.Kernel(5000, threads=1) as b:
            assert A[b] != 1, "one"
            assert A[b] != 2, "two"
            A[b] += 10

    kernel = tilery.compile(checked, target="cpu")
    for _ in range(20):
        a = np.zeros(5000, np.int32)
        a[3000], a[3001:] = 2, 1
        with pytest.raises(tilery.KernelError, match="assertion failed: two") as caught:
            kernel(a)
        assert caught.value.kind == "assertion" and caught.value.source_text == 'assert A[b] != 2, "two"'
    a[...] = 0
    kernel(a)
    assert (a == 10).all()


def test_tiles_or_a_grid_too_large_for_the_machine_are_errors(threads, monkeypatch):
    monkeypatch.setattr("tilery.passes.limits.MAX_TILE_BYTES", 2**62)

    @T.prim_func
    def greedy(A: T.Tensor((4,), "int32"), blocks: T.int64):
        with T.Kernel(blocks, blocks, threads=1):
            tile = T.alloc_shared((1 << 29, 1 << 29), "int32")
            tile[A[0], A[1]] = 1
            A[2] = tile[A[3], A[3]]

    kernel = tilery.compile(greedy, target="cpu")
    with pytest.raises(tilery.KernelError, match="not enough memory"):
        kernel(np.zeros(4, np.int32), 2)
    with pytest.raises(tilery.KernelError, match="the grid has more than"):
        kernel(np.zeros(4, np.int32), 1 << 40)


def test_subnormals_survive_a_caller_that_flushes_them(threads, torch):
    kernel = tilery.compile(programs.scale(1 << 16), [1], target="cpu")
    tiny = np.ones(1 << 16, np.uint32).view(np.float32)
    flushes = torch.set_flush_denormal(True)
    try:
        doubled = kernel(tiny)
        still_flushes = (tiny * np.float32(2)).view(np.uint32)[0] == 0
    finally:
        torch.set_flush_denormal(False)
    assert (doubled.view(np.uint32) == 2).all() and still_flushes == flushes


def test_a_child_can_run_kernels_whenever_it_is_forked():
    run_python(
        """
        import os, signal, threading
        kernel = tilery.compile(programs.scale(1 << 16), [1], target="cpu")
        x, stop = np.ones(1 << 16, np.float32), threading.Event()

        def keep_the_pool_busy():
            while not stop.is_set():
                kernel(x)

        thread = threading.Thread(target=keep_the_pool_busy, daemon=True)
        thread.start()
        for round in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(100)
                if round == 0:
                    kernel = tilery.compile(programs.scale(1 << 16), [1], target="cpu")
                os._exit(not all((kernel(x) == 2).all() for _ in range(20)))
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
        assert (kernel(x) == 2).all()
        """,
        TILERY_NUM_THREADS=3,
    )


@linux_only
def test_workers_start_when_needed_block_signals_and_sleep_when_idle():
    run_python(
        """
        import pathlib, re, signal, time

        def workers():
            tasks = [(task / "status").read_text() for task in pathlib.Path("/proc/self/task").iterdir()]
            return [status for status in tasks if status.startswith("Name:\\ttilery\\n")]

        def eventually(condition):
            return any(condition() or time.sleep(0.01) for _ in range(3000))

        kernel = tilery.compile(programs.scale(tilery.language.dynamic("n")), [1], target="cpu")
        kernel(np.ones(64, np.float32))
        assert workers() == []
        kernel(np.ones(6400, np.float32))
        assert eventually(lambda: ["State:\\tS" in status for status in workers()] == [True] * 3)
        for status in workers():
            assert int(re.search(r"SigBlk:\\t(\\w+)", status)[1], 16) >> (signal.SIGINT - 1) & 1
        """,
        TILERY_NUM_THREADS=4,
    )


@linux_only
def test_calls_and_finished_threads_leak_nothing():
    run_python("""
        import contextlib, sys, threading

        def resident_mib():
            return int(open("/proc/self/statm").read().split()[1]) / 256

        n = tilery.language.dynamic("n")
        in_place = tilery.compile(programs.axpy(n), target="cpu")
        allocating = tilery.compile(programs.scale(n), [1], target="cpu")
        tiled = tilery.compile(programs.matmul(8, 8, 8, block=256), [2], target="cpu")
        x, y, a = np.ones(300, np.float32), np.zeros(300, np.float32), np.ones((8, 8), np.float32)

        def work(count):
            for _ in range(count):
                in_place(0.5, x, 1000, y)
                allocating(x)
            for _ in range(count // 5000):
                with contextlib.suppress(tilery.ArgumentError):
                    in_place(0.5, x, 1 << 70, y)
                thread = threading.Thread(target=tiled, args=(a, a))
                thread.start()
                thread.join()

        def counts():
            return [sys.getrefcount(each) for each in (x, y, x.dtype, np.ndarray, float, NotImplemented)]

        work(50_000)
        before, references = resident_mib(), counts()
        work(500_000)
        assert resident_mib() - before < 4, (before, resident_mib())
        assert counts() == references
    """)
