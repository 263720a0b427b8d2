"""Attention and rotary embedding, on (batch, heads, sequence, dim) arrays whose last axis is contiguous."""

import tilery.language as T
from tilery.ops.kernels.attention_cpu import by_panels, by_queries
from tilery.ops.kernels.attention_gpu import attention_tile, by_streams, by_tiles

# With this few queries, a key is used too seldom to repay its copy into a tile.
_MOST_SINGLE_QUERIES = 4


def _heads(name, shape, dtype):
    """An array that may be a slice of a cache, or of a wider projection."""
    return T.StridedTensor(shape, (*T.dynamic(f"{name}_batch, {name}_head, {name}_row", "int64"), 1), dtype)


def attention(machine, dtype, dim, value_dim, causal):
    """An online softmax over the keys (Dao, "FlashAttention-2", 2023). `scale` is positive, in base 2."""
    batch, heads, kv_heads, queries, keys = T.dynamic("batch, heads, kv_heads, queries, keys")
    tile = attention_tile(machine, dtype, dim, value_dim) if machine.is_gpu else None

    def visible_keys(query):
        return T.min(query + keys - queries + 1, keys) if causal else keys

    @T.prim_func
    def attention(
        q: _heads("q", (batch, heads, queries, dim), dtype),
        k: _heads("k", (batch, kv_heads, keys, dim), dtype),
        v: _heads("v", (batch, kv_heads, keys, value_dim), dtype),
        scale: T.float32,
        y: T.Tensor((batch, heads, queries, value_dim), dtype),
    ):
        if not machine.is_gpu:
            if queries <= _MOST_SINGLE_QUERIES:
                by_queries(q, k, v, scale, y, visible_keys)
            else:
                by_panels(machine, q, k, v, scale, y, visible_keys)
        elif tile is None or queries <= _MOST_SINGLE_QUERIES:
            by_streams(machine, q, k, v, scale, y, visible_keys)
        else:
            by_tiles(machine, tile, q, k, v, scale, y, visible_keys)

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
