"""Products with quantised weights, in the layout that `QuantizedWeight` describes."""

import math

import tilery.language as T
from tilery.ops.kernels import integer_products
from tilery.ops.kernels.activations import finisher
from tilery.ops.kernels.packing import PANEL, first_bit, scale_and_offset
from tilery.schedules.gemm_sizes import gemm_sizes

# Up to here, unpacking the weights again for each row costs less than filling tiles with them.
_MOST_SINGLE_ROWS = 12
# Up to here, three products of bytes for each weight cost less than that.
_MOST_INTEGER_ROWS = 32
_CPU_BLOCK_WEIGHTS = 1 << 16
_CPU_BLOCK_GROUPS = 256


@T.macro
def _add(total: T.Ref, value):
    total += value


def quantized_linear(machine, dtype, bias_dtype, n, k, bits, group, rounds_x, activation):
    """`x @ weight.T`. If it `rounds_x`, each span of a row of x becomes 8-bit integers with one step."""
    m = T.dynamic("rows")
    panels, groups = -(-n // PANEL), -(-k // group)
    per_word, mask = 32 // bits, (1 << bits) - 1
    group_words = group // per_word
    threads = machine.threads
    finished = finisher(activation, bool(bias_dtype))

    @T.macro
    def prepare(x, terms, sums):
        """The sum of each group of x, and its elements as `dot` wants them."""
        height = threads if machine.is_gpu else _CPU_BLOCK_GROUPS
        with T.Kernel(T.ceildiv(groups, height), m, threads=threads) as (bx, row):
            for i in T.Parallel(height):
                g = bx * height + i
                if g < groups:
                    total = T.alloc_var(T.float32, 0)
                    for j in range(group):
                        value = T.float32(x[row, g * group + j])
                        total += value
                        terms[row, g, j] = value * T.reinterpret(
                            T.int32(127 - first_bit(j % per_word, bits) % 16) << 23, T.float32
                        )
                    sums[row, g] = total

    @T.macro
    def dot(total: T.Ref, word, terms, row, g, w, position):
        """A weight is masked where it lies in its half of `word`, and its term has been divided to match."""
        half, shift = divmod(first_bit(position, bits), 16)
        total += T.float32(word >> 16 * half & mask << shift) * terms[row, g, w * per_word + position]

    @T.macro
    def by_rows(x, words, scales, bias, y):
        """A lane or a thread owns a column, so nothing is summed across a vector."""
        terms = T.alloc_global((m, groups, group), T.float32)
        sums = T.alloc_global((m, groups), T.float32)
        prepare(x, terms, sums)

        if machine.is_gpu:
            lanes, shares, block_panels, block_rows = PANEL, max(threads // PANEL, 1), 1, 1
        else:
            lanes, shares, block_rows = machine.lanes(T.float32), 1, _MOST_SINGLE_ROWS
            block_panels = max(_CPU_BLOCK_WEIGHTS // (PANEL * k), 1)
        firsts = list(range(0, PANEL, lanes))
        with T.Kernel(T.ceildiv(panels, block_panels), T.ceildiv(m, block_rows), threads=threads) as (bx, by):
            parts = T.alloc_shared((shares, len(firsts), lanes), T.float32)
            results = T.alloc_fragment((len(firsts), lanes), T.float32)
            for p in range(bx * block_panels, T.min((bx + 1) * block_panels, panels)):
                for row in range(by * block_rows, T.min((by + 1) * block_rows, m)):
                    for share, j in T.Parallel(shares, lanes):
                        totals = [T.alloc_var(T.float32, 0) for _ in firsts]
                        for g in range(share, groups, shares):
                            dots = [T.alloc_var(T.float32, 0) for _ in firsts]
                            for w in range(group_words):
                                for position in list(range(per_word)):
                                    for first, each in zip(firsts, dots, strict=True):
                                        dot(each, words[p, g, w, first + j], terms, row, g, w, position)
                            for first, each, total in zip(firsts, dots, totals, strict=True):
                                scale, offset = scale_and_offset(scales[p, g, first + j])
                                _add(total, each * scale + sums[row, g] * offset)
                        for first, total in zip(firsts, totals, strict=True):
                            parts[share, first // lanes, j] = total
                    T.reduce_sum(parts, results, dim=0)
                    for i, j in T.Parallel(len(firsts), lanes):
                        column = p * PANEL + i * lanes + j
                        y[row, column] = finished(results[i, j], bias, column)

    @T.macro
    def by_tiles(x, words, scales, bias, y):
        tile_dtype = dtype if machine.is_gpu else T.float32
        block_m, block_n, block_k, _ = gemm_sizes(
            (None, panels * PANEL, None), 1, tile_dtype, T.float32, machine
        )
        block_k = -(-block_k // per_word) * per_word
        piece = math.gcd(block_n, PANEL)
        with T.Kernel(T.ceildiv(n, block_n), T.ceildiv(m, block_m), threads=threads) as (bx, by):
            x_tile = T.alloc_shared((block_m, block_k), tile_dtype)
            weight_tile = T.alloc_shared((block_k, block_n), tile_dtype)
            totals = T.alloc_fragment((block_m, block_n), T.float32)
            T.clear(totals)
            for step in range(T.ceildiv(k, block_k)):
                T.copy(x[by * block_m, step * block_k], x_tile)
                for i, w, j in T.Parallel(block_n // piece, block_k // per_word, piece):
                    p, first = (bx * block_n + i * piece) // PANEL, (bx * block_n + i * piece) % PANEL
                    number = step * (block_k // per_word) + w
                    word = words[p, number // group_words, number % group_words, first + j]
                    scale, offset = scale_and_offset(scales[p, number // group_words, first + j])
                    for each in list(range(per_word)):
                        weight_tile[w * per_word + each, i * piece + j] = (
                            T.float32(word >> first_bit(each, bits) & mask) * scale + offset
                        )
                T.gemm(x_tile, weight_tile, totals)
            for i, j in T.Parallel(block_m, block_n):
                y[by * block_m + i, bx * block_n + j] = finished(totals[i, j], bias, bx * block_n + j)

    @T.macro
    def compute(x, words, scales, bias, y):
        if integer_products.has_dot_products(machine, bits):
            if rounds_x or m <= _MOST_INTEGER_ROWS:
                digits = 1 if rounds_x else integer_products.EXACT_DIGITS
                integer_products.by_integers(
                    machine,
                    x,
                    words,
                    scales,
                    y,
                    bits,
                    digits,
                    lambda total, column: finished(total, bias, column),
                )
            else:
                by_tiles(x, words, scales, bias, y)
        else:
            seen = T.alloc_global((m, k), T.float32) if rounds_x else x
            if rounds_x:
                integer_products.round_to_bytes(x, seen, integer_products.span_size(group), threads)
            if m <= _MOST_SINGLE_ROWS:
                by_rows(seen, words, scales, bias, y)
            else:
                by_tiles(seen, words, scales, bias, y)

    x_type, y_type = T.Tensor((m, k), dtype), T.Tensor((m, n), dtype)
    words_type = T.Tensor((panels, groups, group_words, PANEL), T.int32)
    scales_type = T.Tensor((panels, groups, PANEL), T.int32)

    if bias_dtype:

        @T.prim_func
        def quantized_linear(
            x: x_type, words: words_type, scales: scales_type, bias: T.Tensor((n,), bias_dtype), y: y_type
        ):
            compute(x, words, scales, bias, y)
    else:

        @T.prim_func
        def quantized_linear(x: x_type, words: words_type, scales: scales_type, y: y_type):
            compute(x, words, scales, None, y)

    return quantized_linear
