"""Quantised weights times activations in fixed point, by the processor's dot products of bytes.

A few neighbours of x, a span, share a step. Each is a number of steps, with signed bytes as its digits: one
for the whole steps, and the others for the fraction. Three digits keep the 24 bits of the span's largest
element. One digit is the rounding that `int8_activations` asks for.
"""

import math

import tilery.language as T
from tilery.ops.kernels.packing import PANEL, first_bit, scale_and_offset

EXACT_DIGITS = 3
# The sums of so many products of nibbles still fit AVX2's half words.
_LONGEST_SPAN = 32
_BLOCK_ROWS = 32
_BLOCK_SPANS = 256
_SMALLEST_NORMAL = 2.0**-126
_FRACTION_BITS = (1 << 23) - 1


def has_dot_products(machine, bits):
    """AVX2's might overflow on whole bytes. It takes them as two nibbles, which is slower than floats."""
    return not machine.is_gpu and ("avx2" if bits == 4 else "avx512vnni") in machine.cpu.features


def span_size(group):
    return math.gcd(group, _LONGEST_SPAN)


@T.macro
def find_step(x, row, first, span, digits):
    largest = T.alloc_var(T.float32, 0)
    for j in range(span):
        largest = T.max(T.abs(T.float32(x[row, first + j])), largest)
    step = T.max(largest / 127, _SMALLEST_NORMAL)
    if digits == 1:
        return step
    # Up to a power of two, so that an element with few bits is kept exactly.
    return T.reinterpret(T.reinterpret(step, T.int32) + _FRACTION_BITS & ~_FRACTION_BITS, T.float32)


@T.macro
def round_to_bytes(x, rounded, span, threads):
    """For a target that multiplies floats as fast as bytes: the values that one digit stands for."""
    m, k = x.shape
    with T.Kernel(T.ceildiv(k, span * threads), m, threads=threads) as (bx, row):
        for i in T.Parallel(threads):
            first = (bx * threads + i) * span
            step = find_step(x, row, first, span, 1)
            for j in range(span):
                rounded[row, first + j] = T.round(T.float32(x[row, first + j]) / step) * step


@T.macro
def _as_digits(x, terms, sums, steps, span, digits):
    """A word of `terms` holds one digit of four neighbours."""
    m, spans = sums.shape
    carries = 0x8080 >> 8 * (EXACT_DIGITS - digits)  # which make the lower digits signed
    per_step = 256 ** (digits - 1)
    with T.Kernel(T.ceildiv(spans, _BLOCK_SPANS), m, threads=1) as (bx, row):
        numbers = T.alloc_shared((span,), T.int32)
        for s in range(bx * _BLOCK_SPANS, T.min((bx + 1) * _BLOCK_SPANS, spans)):
            step = find_step(x, row, s * span, span, digits)
            total = T.alloc_var(T.float32, 0)
            for j in range(span):
                multiple = T.round(T.float32(x[row, s * span + j]) / step * per_step)
                numbers[j] = (T.int32(multiple) + carries) ^ carries
                total += multiple  # A NaN reaches the result this way.
            sums[row, s], steps[row, s] = total / per_step, step
            for quad in range(span // 4):
                for digit in list(range(digits)):
                    terms[row, s, digit, quad] = sum(
                        (numbers[4 * quad + byte] >> 8 * digit & 255) << 8 * byte for byte in range(4)
                    )


def _product(words, terms, row, s, bits, digits):
    """Of a span's `words` of one column with a row's digits, in steps."""
    per_word, total = 32 // bits, None
    for digit in range(digits):
        dot = sum(
            (words[at // per_word] >> first_bit(at % per_word, bits) & (1 << bits) - 1)
            * (terms[row, s, digit, at // 4] << 24 - at % 4 * 8 >> 24)
            for at in range(len(words) * per_word)
        )
        total = T.float32(dot) if total is None else total / 256 + T.float32(dot)
    return total


@T.macro
def by_integers(machine, x, words, scales, y, bits, digits, finished):
    """A lane owns a column, and unpacks its weights once for all rows of the block."""
    m, (panels, groups, group_words, _) = x.shape[0], words.shape
    group = group_words * 32 // bits
    span = span_size(group)
    parts, span_words = group // span, span * bits // 32
    # Sapphire Rapids reads memory fastest as a few streams at once, and Zen 3 as one.
    block_panels = 4 if "avx512vnni" in machine.cpu.features else 1
    terms = T.alloc_global((m, groups * parts, digits, span // 4), T.int32)
    sums = T.alloc_global((m, groups * parts), T.float32)
    steps = T.alloc_global((m, groups * parts), T.float32)
    _as_digits(x, terms, sums, steps, span, digits)

    with T.Kernel(T.ceildiv(panels, block_panels), T.ceildiv(m, _BLOCK_ROWS), threads=1) as (bx, by):
        totals = T.alloc_shared((_BLOCK_ROWS, block_panels, PANEL), T.float32)
        rows = T.min(m - by * _BLOCK_ROWS, _BLOCK_ROWS)
        for r in range(rows):
            T.clear(totals[r, :, :])
        for g, part in T.grid(groups, parts):
            for i in range(T.min(panels - bx * block_panels, block_panels)):
                for j in T.Parallel(PANEL):
                    p = bx * block_panels + i
                    column = _load_words(words, p, g, part * span_words, span_words, j)
                    scale, offset = scale_and_offset(scales[p, g, j])
                    for r in range(rows):
                        row, s = by * _BLOCK_ROWS + r, g * parts + part
                        product = _product(column, terms, row, s, bits, digits)
                        # The step comes last, so that no size of x overflows or vanishes on the way.
                        totals[r, i, j] += (product * scale + sums[row, s] * offset) * steps[row, s]
        for r in range(rows):
            for i, j in T.Parallel(block_panels, PANEL):
                place = (bx * block_panels + i) * PANEL + j
                y[by * _BLOCK_ROWS + r, place] = finished(totals[r, i, j], place)


@T.macro
def _load_words(words, p, g, first, count, j):
    loaded = []
    for w in list(range(count)):
        word = words[p, g, first + w, j]
        loaded.append(word)
    return loaded
