"""Attention and rotary embedding, on (batch, heads, sequence, dim) arrays whose last axis is contiguous."""

import tilery.language as T
from tilery.ops.kernels.attention_cpu import by_panels

# With this few queries, a key is used too seldom to repay its copy into a tile.
_MOST_SINGLE_QUERIES = 4
_CPU_KEYS_AT_ONCE = 256


def _heads(name, shape, dtype):
    """An array that may be a slice of a cache, or of a wider projection."""
    return T.StridedTensor(shape, (*T.dynamic(f"{name}_batch, {name}_head, {name}_row", "int64"), 1), dtype)


def _attention_tile(machine, dtype, dim, value_dim):
    """The queries and keys of a GPU's tile, and the stages of the loop over keys. None if no tile fits."""
    for queries, keys, stages in [(64, 64, 2), (64, 32, 2), (32, 32, 1), (16, 16, 1), (8, 8, 1), (4, 4, 1)]:
        operands = (queries * dim + stages * keys * (dim + value_dim)) * dtype.bytes
        # Threads may exchange the weights, and the partial results of each row, through shared memory.
        exchanged = queries * keys * 4 + machine.reduction_bytes(machine.threads, T.float32)
        if operands + exchanged <= machine.shared_bytes and queries * value_dim <= 64 * machine.threads:
            return queries, keys, stages
    return None


def attention(machine, dtype, dim, value_dim, causal):
    """An online softmax over the keys (Dao, "FlashAttention-2", 2023). `scale` is positive, in base 2."""
    batch, heads, kv_heads, queries, keys = T.dynamic("batch, heads, kv_heads, queries, keys")
    # Whole matrix instructions: what lies past the end of an axis reads as 0.
    depth, width = (-(-each // 16) * 16 for each in (dim, value_dim))
    tile = _attention_tile(machine, dtype, depth, width) if machine.is_gpu else None
    chunk = machine.threads if machine.is_gpu else _CPU_KEYS_AT_ONCE
    # A finite start, so that a first tile whose scores are all -inf gives no NaN.
    lowest, hidden = T.min_value(T.float32), -T.infinity(T.float32)

    def visible_keys(query):
        return T.min(query + keys - queries + 1, keys) if causal else keys

    @T.macro
    def by_tiles(q, k, v, scale, y):
        block_m, block_n, stages = tile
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
            T.fill(largest, lowest)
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
    def by_queries(q, k, v, scale, y):
        with T.Kernel(queries, heads, batch, threads=machine.threads) as (query, head, b):
            q_row = T.alloc_shared((dim,), T.float32)
            scores = T.alloc_shared((chunk,), T.float32)
            sums = T.alloc_fragment((value_dim,), T.float32)
            largest = T.alloc_shared((1,), T.float32)
            previous = T.alloc_shared((1,), T.float32)
            step_total = T.alloc_shared((1,), T.float32)
            total = T.alloc_shared((1,), T.float32)
            kv_head = head // (heads // kv_heads)

            T.copy(q[b, head, query, :], q_row)
            T.clear(sums)
            T.clear(total)
            T.fill(largest, lowest)
            for step in range(T.ceildiv(visible_keys(query), chunk)):
                count = T.min(visible_keys(query) - step * chunk, chunk)
                for j in T.Parallel(chunk):
                    score = T.alloc_var(T.float32, hidden)
                    if j < count:
                        score = 0.0
                        for d in range(dim):
                            score += q_row[d] * T.float32(k[b, kv_head, step * chunk + j, d])
                    scores[j] = score
                T.copy(largest, previous)
                T.reduce_max(scores, largest, dim=0, clear=False)
                for j in T.Parallel(chunk):
                    scores[j] = T.exp2((scores[j] - largest[0]) * scale)
                T.reduce_sum(scores, step_total, dim=0)
                rescale = T.exp2((previous[0] - largest[0]) * scale)
                for i in T.Parallel(1):
                    total[i] = total[i] * rescale + step_total[i]
                for d in T.Parallel(value_dim):
                    sums[d] *= rescale
                for j in range(count):
                    for d in T.Parallel(value_dim):
                        sums[d] += scores[j] * T.float32(v[b, kv_head, step * chunk + j, d])
            for d in T.Parallel(value_dim):
                y[b, head, query, d] = sums[d] / total[0]

    @T.prim_func
    def attention(
        q: _heads("q", (batch, heads, queries, dim), dtype),
        k: _heads("k", (batch, kv_heads, keys, dim), dtype),
        v: _heads("v", (batch, kv_heads, keys, value_dim), dtype),
        scale: T.float32,
        y: T.Tensor((batch, heads, queries, value_dim), dtype),
    ):
        if (machine.is_gpu and tile is None) or queries <= _MOST_SINGLE_QUERIES:
            by_queries(q, k, v, scale, y)
        elif machine.is_gpu:
            by_tiles(q, k, v, scale, y)
        else:
            by_panels(machine, q, k, v, scale, y, visible_keys)

    return attention


def rope(machine, dtype, table_dtype, dim, interleaved):
    batch, heads, length, positions = T.dynamic("batch, heads, length, positions")
    half = dim // 2
    rows = max(machine.threads // half, 1) if machine.is_gpu else 256

    @T.prim_func
    def rope(
        x: _heads("x", (batch, heads, length, dim), dtype),
        cos: T.Tensor((positions, half), table_dtype),
        sin: T.Tensor((positions, half), table_dtype),
        offset: T.int32,
        y: T.Tensor((batch, heads, length, dim), dtype),
    ):
        with T.Kernel(T.ceildiv(heads * length, rows), batch, threads=machine.threads) as (bx, b):
            for i, j in T.Parallel(rows, half):
                if bx * rows + i < heads * length:
                    head, row = (bx * rows + i) // length, (bx * rows + i) % length
                    one, other = (2 * j, 2 * j + 1) if interleaved else (j, half + j)
                    real, imaginary = T.float32(x[b, head, row, one]), T.float32(x[b, head, row, other])
                    c, s = T.float32(cos[offset + row, j]), T.float32(sin[offset + row, j])
                    y[b, head, row, one] = real * c - imaginary * s
                    y[b, head, row, other] = imaginary * c + real * s

    return rope
