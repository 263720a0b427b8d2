"""A linear layer on a CPU, whose weights are panels that the micro-kernels read in place."""

import tilery.language as T
from tilery.ops.kernels.activations import finisher
from tilery.ops.kernels.products import layer
from tilery.schedules.cpu_gemm_sizes import STRIP_ROWS, panel_tile, strip_tiles

# Memory is fastest as a few long streams.
_PANELS_AT_ONCE = 4
_MOST_SINGLE_ROWS = 3


def depth_steps(k, cpu):
    """How many steps take `k` inputs, and how many each takes."""
    depth = strip_tiles(1, 1, k, 1, T.float32, cpu)[2]
    return -(-k // depth), depth


def linear(machine, dtype, weight_dtype, bias_dtype, n, k, weight_shape, activation):
    m = T.dynamic("rows")
    panels, _, width = weight_shape
    steps, depth = depth_steps(k, machine.cpu)
    height, columns = panel_tile(panels * width, width)
    strips, group = height // STRIP_ROWS, columns // width
    widens = weight_dtype != T.float32
    finished = finisher(activation, bool(bias_dtype))

    @T.macro
    def by_rows(x, weight, bias, y):
        with T.Kernel(T.ceildiv(panels, _PANELS_AT_ONCE), threads=1) as bx:
            sums = T.alloc_fragment((_PANELS_AT_ONCE, width), T.float32)
            numbers = [T.min(bx * _PANELS_AT_ONCE + p, panels - 1) for p in range(_PANELS_AT_ONCE)]
            for i in range(m):
                for j in T.Parallel(width):
                    totals = [T.alloc_var(T.float32, 0) for _ in numbers]
                    for r in range(k):
                        for number, total in zip(numbers, totals, strict=True):
                            total[0] += T.float32(x[i, r]) * T.float32(weight[number, r, j])
                    for p, total in enumerate(totals):
                        sums[p, j] = total
                for p, j in T.Parallel(_PANELS_AT_ONCE, width):
                    column = (bx * _PANELS_AT_ONCE + p) * width + j
                    y[i, column] = finished(sums[p, j], bias, column)

    @T.macro
    def by_strips(x, weight, bias, y):
        with T.Kernel(T.ceildiv(panels, group), T.ceildiv(m, height), threads=1) as (bx, by):
            x_strip = T.alloc_shared((STRIP_ROWS, depth), T.float32)
            tile = T.alloc_shared((group, depth, width) if widens else (depth, width), T.float32)
            sums = T.alloc_fragment((height, columns), T.float32)
            for step in range(steps):
                if widens:
                    T.copy(weight[bx * group, step * depth, 0], tile)
                for strip in range(T.min(T.ceildiv(m - by * height, STRIP_ROWS), strips)):
                    top = strip * STRIP_ROWS
                    T.copy(x[by * height + top, step * depth], x_strip)
                    for p in range(T.min(panels - bx * group, group)):
                        if not widens:  # The back end drops this copy.
                            T.copy(weight[bx * group + p, step * depth, 0], tile)
                        part = sums[top : top + STRIP_ROWS, p * width : (p + 1) * width]
                        T.gemm(x_strip, tile[p, :, :] if widens else tile, part, clear_accum=step == 0)
                    if step == steps - 1:
                        for i, j in T.Parallel(T.min(m - by * height - top, STRIP_ROWS), columns):
                            column = bx * columns + j
                            y[by * height + top + i, column] = finished(sums[top + i, j], bias, column)

    @T.macro
    def compute(x, weight, bias, y):
        if m <= _MOST_SINGLE_ROWS:
            by_rows(x, weight, bias, y)
        else:
            by_strips(x, weight, bias, y)

    return layer(compute, (m, n, k), dtype, T.Tensor(weight_shape, weight_dtype), bias_dtype)
