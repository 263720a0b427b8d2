"""Attention on a GPU: by tiles for many queries, and with a block for each of a few."""

import tilery.language as T
from tilery.schedules.tiling import round_up

_SUMS_PER_THREAD = 32
_MOST_STREAMS = 64
# A finite start for a maximum, so that scores which are all -inf so far give no NaN.
_LOWEST = T.min_value(T.float32)


def _padded(size):
    """To whole matrix instructions: what lies past the end of an axis reads as 0."""
    return round_up(int(size), 16)


def attention_tile(machine, dtype, dim, value_dim):
    """The queries and keys of a tile, and the stages of the loop over keys. None if no tile fits."""
    dim, value_dim = _padded(dim), _padded(value_dim)
    for queries, keys, stages in [(64, 64, 2), (64, 32, 2), (32, 32, 1), (16, 16, 1), (8, 8, 1), (4, 4, 1)]:
        operands = (queries * dim + stages * keys * (dim + value_dim)) * dtype.bytes
        # Threads may exchange the weights, and the partial results of each row, through shared memory.
        exchanged = queries * keys * 4 + machine.reduction_bytes(machine.threads, T.float32)
        if operands + exchanged <= machine.shared_bytes and queries * value_dim <= 64 * machine.threads:
            return queries, keys, stages
    return None


@T.macro
def by_tiles(machine, tile, q, k, v, scale, y, visible_keys):
    """`visible_keys(query)` is how many keys it sees, and grows with `query`."""
    (batch, heads, queries, dim), kv_heads, dtype = q.shape, k.shape[1], q.dtype
    (block_m, block_n, stages), depth, width = tile, _padded(dim), _padded(v.shape[3])
    hidden = -T.infinity(T.float32)

    with T.Kernel(T.ceildiv(queries, block_m), heads, batch, threads=machine.threads) as (bx, head, b):
        q_tile = T.alloc_shared((block_m, depth), dtype)
        k_tile = T.alloc_shared((block_n, depth), dtype)
        v_tile = T.alloc_shared((block_n, width), dtype)
        scores = T.alloc_fragment((block_m, block_n), T.float32)
        is_narrow = dtype != T.float32
        weights = T.alloc_fragment((block_m, block_n), dtype) if is_narrow else scores
        sums = T.alloc_fragment((block_m, width), T.float32)
        largest = T.alloc_fragment((block_m,), T.float32)
        previous = T.alloc_fragment((block_m,), T.float32)
        rescale = T.alloc_fragment((block_m,), T.float32)
        step_total = T.alloc_fragment((block_m,), T.float32)
        total = T.alloc_fragment((block_m,), T.float32)
        # The last queries see the most keys, so they start first.
        first = (T.ceildiv(queries, block_m) - 1 - bx) * block_m
        kv_head = head // (heads // kv_heads)

        T.copy(q[b, head, first, 0], q_tile)
        T.clear(sums)
        T.clear(total)
        T.fill(largest, _LOWEST)
        for step in T.Pipelined(T.ceildiv(visible_keys(first + block_m - 1), block_n), num_stages=stages):
            T.copy(k[b, kv_head, step * block_n, 0], k_tile)
            T.gemm(
                q_tile,
                k_tile,
                scores,
                transpose_B=True,
                clear_accum=True,
                policy=T.GemmWarpPolicy.FullRow,
            )
            if (step + 1) * block_n > visible_keys(first):
                for i, j in T.Parallel(block_m, block_n):
                    is_visible = step * block_n + j < visible_keys(first + i)
                    scores[i, j] = T.if_then_else(is_visible, scores[i, j], hidden)
            T.copy(largest, previous)
            T.reduce_max(scores, largest, dim=1, clear=False)
            for i in T.Parallel(block_m):
                rescale[i] = T.exp2((previous[i] - largest[i]) * scale)
            for i, j in T.Parallel(block_m, block_n):
                scores[i, j] = T.exp2((scores[i, j] - largest[i]) * scale)
            T.reduce_sum(scores, step_total, dim=1)
            for i in T.Parallel(block_m):
                total[i] = total[i] * rescale[i] + step_total[i]
            for i, j in T.Parallel(block_m, width):
                sums[i, j] *= rescale[i]
            if is_narrow:
                T.copy(scores, weights)
            T.copy(v[b, kv_head, step * block_n, 0], v_tile)
            T.gemm(weights, v_tile, sums, policy=T.GemmWarpPolicy.FullRow)
        for i, j in T.Parallel(block_m, width):
            y[b, head, first + i, j] = sums[i, j] / total[i]


@T.macro
def by_streams(machine, q, k, v, scale, y, visible_keys):
    """Keys are dealt out to streams that each keep a softmax, so warps need no barrier until the end."""
    (batch, heads, queries, dim), kv_heads, value_dim = q.shape, k.shape[1], v.shape[3]
    fitting = _SUMS_PER_THREAD * machine.threads // max(int(dim), int(value_dim))
    streams = min(1 << max(fitting.bit_length() - 1, 0), _MOST_STREAMS)

    with T.Kernel(queries, heads, batch, threads=machine.threads) as (query, head, b):
        q_row = T.alloc_fragment((dim,), T.float32)
        terms = T.alloc_fragment((streams, dim), T.float32)
        sums = T.alloc_fragment((streams, value_dim), T.float32)
        result = T.alloc_fragment((value_dim,), T.float32)
        scores = T.alloc_fragment((streams,), T.float32)
        weights = T.alloc_fragment((streams,), T.float32)
        rescale = T.alloc_fragment((streams,), T.float32)
        largest = T.alloc_fragment((streams,), T.float32)
        totals = T.alloc_fragment((streams,), T.float32)
        overall = T.alloc_shared((1,), T.float32)
        total = T.alloc_shared((1,), T.float32)
        kv_head = head // (heads // kv_heads)

        T.copy(q[b, head, query, :], q_row)
        T.clear(sums)
        T.clear(totals)
        T.fill(largest, _LOWEST)
        for step in range(T.ceildiv(visible_keys(query), streams)):
            first = step * streams
            for j, d in T.Parallel(streams, dim):
                terms[j, d] = q_row[d] * T.float32(k[b, kv_head, first + j, d])
            T.reduce_sum(terms, scores, dim=1)
            for j in T.Parallel(streams):
                score = T.if_then_else(first + j < visible_keys(query), scores[j], -T.infinity(T.float32))
                larger = T.max(largest[j], score)
                rescale[j] = T.exp2((largest[j] - larger) * scale)
                weights[j] = T.exp2((score - larger) * scale)
                totals[j] = totals[j] * rescale[j] + weights[j]
                largest[j] = larger
            for j, d in T.Parallel(streams, value_dim):
                if first + j < visible_keys(query):
                    value = T.float32(v[b, kv_head, first + j, d])
                    sums[j, d] = sums[j, d] * rescale[j] + weights[j] * value

        T.reduce_max(largest, overall, dim=0)
        for j in T.Parallel(streams):
            rescale[j] = T.exp2((largest[j] - overall[0]) * scale)
            totals[j] *= rescale[j]
        T.reduce_sum(totals, total, dim=0)
        for j, d in T.Parallel(streams, value_dim):
            sums[j, d] *= rescale[j]
        T.reduce_sum(sums, result, dim=0)
        for d in T.Parallel(value_dim):
            y[b, head, query, d] = result[d] / total[0]
