"""Attention on a CPU. `visible_keys(query)` is how many keys it sees, and grows with `query`."""

import tilery.language as T
from tilery.ops.kernels.activations import polynomial

_BLOCK_QUERIES = 128
_BLOCK_KEYS = 64
_KEYS_AT_ONCE = 256
# A finite start of the largest score, so that first keys whose scores are all -inf give no NaN.
_LOWEST = T.min_value(T.float32)
# A minimax fit of 2 ** f from -1/2 to 1/2, within 1e-7. The highest power is first.
_POWERS = (0.0013269406, 0.00967129413, 0.0555071123, 0.240222469, 0.693147004, 1.0)
# Adding this rounds a float32 to a whole number, and leaves that in its last bits as a biased exponent.
_ROUNDER = 1.5 * 2**23 + 127


@T.macro
def _weight(exponent):
    """`T.exp2` in half the instructions, since no weight is large, and a subnormal one may be 0."""
    clamped = T.if_then_else(exponent < -127, -127.0, exponent)  # which keeps NaN
    rounded = clamped + _ROUNDER
    fraction = clamped - (rounded - _ROUNDER)
    power = polynomial(_POWERS, fraction)
    return power * T.reinterpret(T.reinterpret(rounded, T.int32) << 23, T.float32)


@T.macro
def by_queries(q, k, v, scale, y, visible_keys):
    """For a few queries. Keys and values are read where they lie."""
    (batch, heads, queries, dim), kv_heads, value_dim = q.shape, k.shape[1], v.shape[3]
    group, chunk = heads // kv_heads, _KEYS_AT_ONCE

    with T.Kernel(queries * group, kv_heads, batch, threads=1) as (bx, kv_head, b):
        q_row = T.alloc_shared((dim,), T.float32)
        scores = T.alloc_shared((chunk,), T.float32)
        sums = T.alloc_shared((value_dim,), T.float32)
        largest = T.alloc_var(T.float32, _LOWEST)
        total = T.alloc_var(T.float32, 0)
        query, head = bx // group, kv_head * group + bx % group
        seen = visible_keys(query)

        for d in range(dim):
            q_row[d] = T.float32(q[b, head, query, d]) * scale
        T.clear(sums)
        for step in range(T.ceildiv(seen, chunk)):
            first = step * chunk
            count = T.min(seen - first, chunk)
            for j in range(count):
                score = T.alloc_var(T.float32, 0)
                for d in range(dim):
                    score += q_row[d] * T.float32(k[b, kv_head, first + j, d])
                scores[j] = score
            top = T.alloc_var(T.float32, largest)
            for j in range(count):
                top = T.max(top, scores[j])
            rescale = _weight(largest - top)
            largest, total = top, total * rescale
            for j in range(count):
                scores[j] = _weight(scores[j] - top)
                total += scores[j]
            for d in T.Parallel(value_dim):
                mixed = T.alloc_var(T.float32, sums[d] * rescale)
                for j in range(count):
                    mixed += scores[j] * T.float32(v[b, kv_head, first + j, d])
                sums[d] = mixed
        for d in range(value_dim):
            y[b, head, query, d] = sums[d] / total


@T.macro
def by_panels(machine, q, k, v, scale, y, visible_keys):
    """For many queries, transposed: each lane owns a query, so the softmax sums nothing across a vector.

    A panel of queries is as wide as the micro-kernel of `T.gemm`, so no operand needs packing.
    """
    (batch, heads, queries, dim), kv_heads, value_dim = q.shape, k.shape[1], v.shape[3]
    width = machine.cpu.panel_lanes(T.float32)
    block_m, block_n = _BLOCK_QUERIES, _BLOCK_KEYS
    panels, blocks, group = block_m // width, T.ceildiv(queries, block_m), heads // kv_heads
    hidden = -T.infinity(T.float32)

    with T.Kernel(blocks * group, kv_heads, batch, threads=1) as (bx, kv_head, b):
        q_rows = T.alloc_shared((width, dim), T.float32)
        y_rows = T.alloc_shared((width, value_dim), T.float32)
        q_tile = T.alloc_shared((panels, dim, width), T.float32)
        k_tile = T.alloc_shared((block_n, dim), T.float32)
        v_tile = T.alloc_shared((block_n, value_dim), T.float32)
        scores = T.alloc_shared((block_n, width), T.float32)
        sums = T.alloc_shared((panels, value_dim, width), T.float32)
        largest = T.alloc_shared((panels, width), T.float32)
        total = T.alloc_shared((panels, width), T.float32)
        seen = T.alloc_shared((panels, width), T.int32)
        # The last queries see the most keys, so they start first.
        first, head = (blocks - 1 - bx // group) * block_m, kv_head * group + bx % group
        used = T.min(T.ceildiv(queries - first, width), panels)

        for p in range(used):
            T.copy(q[b, head, first + p * width, 0], q_rows)
            for i, d in T.Parallel(width, dim):
                q_tile[p, d, i] = q_rows[i, d] * scale
            T.clear(sums[p, :, :])
            for i in T.Parallel(width):
                seen[p, i] = visible_keys(first + p * width + i)
        T.clear(total)
        T.fill(largest, _LOWEST)
        for step in range(T.ceildiv(visible_keys(first + block_m - 1), block_n)):
            T.copy(k[b, kv_head, step * block_n, 0], k_tile)
            T.copy(v[b, kv_head, step * block_n, 0], v_tile)
            for p in range(used):
                start = first + p * width
                if step * block_n < visible_keys(start + width - 1):
                    T.gemm(k_tile, q_tile[p, :, :], scores, clear_accum=True)
                    if (step + 1) * block_n > visible_keys(start):
                        for j in range(block_n):
                            key = T.alloc_var(T.int32, step * block_n + j)
                            for i in T.Parallel(width):
                                scores[j, i] = T.if_then_else(key < seen[p, i], scores[j, i], hidden)
                    for i in T.Parallel(width):
                        top = T.alloc_var(T.float32, largest[p, i])
                        for j in range(block_n):
                            top = T.if_then_else(scores[j, i] > top, scores[j, i], top)
                        rescale = _weight(largest[p, i] - top)
                        weights = T.alloc_var(T.float32, 0)
                        for j in range(block_n):
                            weight = _weight(scores[j, i] - top)
                            scores[j, i] = weight
                            weights += weight
                        for d in range(value_dim):
                            sums[p, d, i] *= rescale
                        largest[p, i], total[p, i] = top, total[p, i] * rescale + weights
                    T.gemm(v_tile, scores, sums[p, :, :], transpose_A=True)
        for p in range(used):
            for i in T.Parallel(width):
                share = 1 / total[p, i]
                for d in range(value_dim):
                    sums[p, d, i] *= share
            for i, d in T.Parallel(width, value_dim):
                y_rows[i, d] = sums[p, d, i]
            T.copy(y_rows, y[b, head, first + p * width, 0])
