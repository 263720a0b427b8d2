"""The tile programs of examples/, written as for a GPU, against NumPy, PyTorch and one another."""

import os
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np

import tilery
import tilery.language as T
from benchmarks.bench import Missing
from benchmarks.workloads import EPSILON, label, race_attention, race_matmul, race_product, race_rows, random
from examples.attention import attention as attention_program
from examples.gemv import gemv as gemv_by_rows
from examples.gemv import gemv_split, gemv_tiled
from examples.matmul import matmul as matmul_program
from examples.norm import layer_norm
from examples.softmax import softmax

GPU_TILE, LARGE_TILE = (128, 128, 32), (256, 256, 128)
SHAPES = [*((size,) * 3 for size in (1024, 1536, 2048)), (8192, 512, 512), (1000,) * 3, (1531, 1217, 1409)]


def matmul(bench):
    for shape in SHAPES:
        ours = {f"tile {label(tile)}": matmul_program(*shape, *tile) for tile in (GPU_TILE, LARGE_TILE)}
        race_matmul(bench, ours, *shape)


def variants(bench, size=1024):
    a, b = random(size, size), random(size, size)
    for tile in (GPU_TILE, LARGE_TILE):
        static = {"our static float32": partial(matmul_program(size, size, size, *tile), a, b)}
        ours = {"dynamic shapes": partial(matmul_program(*T.dynamic("m, n, k"), *tile), a, b)}
        for dtype in map(np.dtype, (np.float16, ml_dtypes.bfloat16)):
            kernel = matmul_program(size, size, size, *tile, dtype.name)
            ours[dtype.name] = partial(kernel, a.astype(dtype), b.astype(dtype))
        bench.race(
            f"matmul {label((size,) * 3)}, tile {label(tile)}", ours, static, expected=a @ b,
            tolerance={None: 1e-4, "float16": 2e-3, "bfloat16": 2e-2}, flops=2 * size**3,
        )  # fmt: skip


def gemv(bench, size=4096):
    programs = {"a thread a row": gemv_by_rows, "32 threads a row": gemv_split, "tiles": gemv_tiled}
    ours = {name: tilery.compile(program(size, size), [2]) for name, program in programs.items()}
    race_product(bench, f"gemv {size}x{size}", ours, random(size, size), random(size))


def attention(bench, sizes=(12, 1024, 64)):
    for causal in (False, True):
        ours = {f"tile {rows}x{rows}": attention_program(1, *sizes, causal, rows, rows) for rows in (64, 128)}
        race_attention(bench, ours, *sizes, causal)


def rows(bench):
    race_rows(bench, "softmax", {"": softmax}, 4096, 1024)
    race_rows(bench, "layer norm", {"": partial(layer_norm, eps=EPSILON)}, 4096, 1024)


def threads(bench, size=2048):
    if (count := tilery.Target("cpu").num_processors) == 1:
        raise Missing("a second thread", "there is one core")
    a, b = random(size, size), random(size, size)
    func = matmul_program.get_tir(size, size, size, *LARGE_TILE)
    ours = {"": partial(tilery.compile(func, [2]), a, b)}
    with mock.patch.dict(
        os.environ, TILERY_NUM_THREADS="1"
    ):  # A kernel keeps the value that it was made under.
        alone = {"one thread": partial(tilery.compile(func, [2]), a, b)}
    work = f"matmul {label((size,) * 3)} on {count} threads"
    bench.race(work, ours, alone, expected=a @ b, flops=2 * size**3)


SECTIONS = matmul, variants, gemv, attention, rows, threads
