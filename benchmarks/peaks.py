"""The most that all cores compute, and move to and from memory, in a second: with our kernels or a peer's."""

from dataclasses import replace
from functools import partial

import numpy as np

import tilery
import tilery.language as T
from benchmarks import machine
from benchmarks.bench import BRIEF, Bench
from benchmarks.workloads import race_product, random
from tilery import ops

WIDTH = 4096
ASSUMED_CACHE_BYTES = 128 << 20


def measure(options):
    bench = Bench(options, show=lambda line: None)
    _multiply_adds(bench)
    a = random(1024, 1024)
    race_product(bench, "matmul", {"": ops.matmul}, a, a, effort=BRIEF)
    computing = len(bench.section.results)
    _memory_traffic(bench)
    results = bench.section.results
    return {
        "FMA": max(each.flops / _fastest(each) for each in results[:computing]),
        "memory": max(each.bytes / _fastest(each) for each in results[computing:]),
    }


def with_share(result, peaks):
    """With its share of the peak that bounds it."""
    amounts = {"FMA": result.flops, "memory": result.bytes}
    least_seconds = {bound: amount / peaks[bound] for bound, amount in amounts.items() if amount}
    if not least_seconds:
        return result
    bound = max(least_seconds, key=least_seconds.get)
    return replace(result, bound=bound, share=least_seconds[bound] / result.seconds)


def _fastest(result):
    return min(result.seconds, result.peer_seconds or np.inf)


def _multiply_adds(bench, steps=50_000):
    """Independent chains that stay in registers, enough of them to hide the instruction's latency."""
    target = tilery.Target("cpu")
    blocks, chains = 8 * target.num_processors, target.cpu.vector_registers * 3 // 4
    lanes = target.cpu.vector_bytes // 4
    Values = T.Tensor((blocks, chains, lanes))

    @T.prim_func
    def multiply_adds(X: Values, factor: T.float32, term: T.float32, Y: Values):
        with T.Kernel(blocks) as block:
            for lane in T.Parallel(lanes):
                values = [T.alloc_var(T.float32, X[block, chain, lane]) for chain in range(chains)]
                for _ in T.serial(steps):
                    for value in values:
                        value[0] = value * factor + term
                for chain, value in enumerate(values):
                    Y[block, chain, lane] = value

    x = np.ones((blocks, chains, lanes), np.float32)
    ours = {"": partial(tilery.compile(multiply_adds, [3]), x, 1.0, 1.0)}
    bench.race("multiply-adds", ours, expected=x + steps, tolerance=0, flops=2 * steps * x.size, effort=BRIEF)


def _memory_traffic(bench):
    """Reading an array of four times the cache, and copying one half of it onto the other."""
    repeats = -(-(machine.last_level_cache_bytes() or ASSUMED_CACHE_BYTES) // (64 * WIDTH))
    matrix = np.tile(random(32, WIDTH), (2 * repeats, 1))
    race_product(bench, "reading", {"": ops.matmul}, matrix, random(WIDTH), effort=BRIEF)
    source, destination = np.split(matrix, 2)
    Half = T.Tensor((T.dynamic("rows"), WIDTH))

    @T.prim_func
    def copy(X: Half, Y: Half):
        with T.Kernel(X.shape[0]) as row:
            T.copy(X[row, :], Y[row, :])

    def taking_ends(function, *arrays):
        """The first and last rows of the copy, which are cleared before it."""

        def run():
            destination[[0, -1]] = 0
            function(*arrays)
            return destination[[0, -1]]

        return run

    peers = {"NumPy": taking_ends(np.copyto, destination, source)}
    if torch := bench.optional("torch"):
        peers["PyTorch"] = taking_ends(torch.from_numpy(destination).copy_, torch.from_numpy(source))
    ours = {"": taking_ends(tilery.compile(copy), source, destination)}
    bench.race(
        "copying", ours, peers, expected=source[[0, -1]], tolerance=0, bytes=matrix.nbytes, effort=BRIEF
    )
