# Tilery script, version 2
import tilery.language as T

A1_pos_length = T.dynamic("A1_pos_length", T.int64)
A1_crd_length = T.dynamic("A1_crd_length", T.int64)
A_values_length = T.dynamic("A_values_length", T.int64)


@T.prim_func
def compute_B(
    A1_pos: T.Tensor((A1_pos_length,), T.int32),
    A1_crd: T.Tensor((A1_crd_length,), T.int32),
    A_values: T.Tensor((A_values_length,), T.float64),
    i_size: T.int64,
    j_size: T.int64,
):
    i_trips = T.float64(i_size)
    j_trips = T.float64(A1_crd_length) / T.float64(T.max(i_size, 1)) * i_trips
    work = i_trips + j_trips
    most_chunks = work / 4000.0
    chunks = 1 << 64 - T.clz(T.int64(T.max(T.min(T.min(T.min(most_chunks, T.sqrt(most_chunks * 3.0)), 256.0), T.float64(i_size)), 1.0))) - 1
    B_offsets_size = chunks + 1
    B_offsets = T.alloc_global((T.int64(1), B_offsets_size), T.int64)
    with T.ir.kernel(chunks, threads=1, index_dtype=T.int64, trusted=True) as chunk:
        weight = i_size + A_values_length
        low = T.alloc_var(T.int64, init=0)
        high = T.alloc_var(T.int64, init=i_size)
        for cut in T.serial(T.max(chunk, 1), T.min(chunk + 2, chunks)):
            goal = T.truncdiv(weight, chunks) * cut + T.min(cut, T.truncmod(weight, chunks))
            left = T.alloc_var(T.int64, init=low)
            right = T.alloc_var(T.int64, init=i_size)
            while left < right:
                middle = left + (right - left >> 1)
                if middle + T.int64(A1_pos[middle]) < goal:
                    left = middle + 1
                else:
                    right = middle
            if cut == chunk:
                low = left
            else:
                high = left
        first = low
        stop = high
        B1_next = T.alloc_var(T.int64, init=0)
        for i in T.serial(first, stop):
            A1_begin = T.int64(A1_pos[i])
            A1_end = T.int64(A1_pos[i + 1])
            for pA1 in T.serial(A1_begin, A1_end):
                B1_next = B1_next + 1
        B_offsets[T.int64(0), chunk + 1] = B1_next
    with T.ir.kernel(T.int64(1), threads=1, index_dtype=T.int64, trusted=True) as chunk:
        for row in T.serial(T.int64(1)):
            B_offsets[row, T.int64(0)] = 0
            for chunk_1 in T.serial(chunks):
                B_offsets[row, chunk_1 + 1] = B_offsets[row, chunk_1 + 1] + B_offsets[row, chunk_1]
    B1_count = B_offsets[T.int64(0), chunks]
    assert B1_count <= 2147483647, "the result has too many entries for 32-bit indices"
    assert 1.0 * T.float64(i_size) < 2.8823037615171174e+17, "the dense levels of B are too large"
    B1_pos_size = i_size + 1
    B1_pos = T.ir.allocate("global", shape=(B1_pos_size,), dtype=T.int32, is_output=True)
    B1_crd = T.ir.allocate("global", shape=(B1_count,), dtype=T.int32, is_output=True)
    B_values = T.ir.allocate("global", shape=(B1_count,), dtype=T.float64, is_output=True)
    with T.ir.kernel(chunks, threads=1, index_dtype=T.int64, trusted=True) as chunk:
        weight = i_size + A_values_length
        low = T.alloc_var(T.int64, init=0)
        high = T.alloc_var(T.int64, init=i_size)
        for cut in T.serial(T.max(chunk, 1), T.min(chunk + 2, chunks)):
            goal = T.truncdiv(weight, chunks) * cut + T.min(cut, T.truncmod(weight, chunks))
            left = T.alloc_var(T.int64, init=low)
            right = T.alloc_var(T.int64, init=i_size)
            while left < right:
                middle = left + (right - left >> 1)
                if middle + T.int64(A1_pos[middle]) < goal:
                    left = middle + 1
                else:
                    right = middle
            if cut == chunk:
                low = left
            else:
                high = left
        first = low
        stop = high
        start = B_offsets[T.int64(0), chunk]
        B1_next = T.alloc_var(T.int64, init=start)
        B1_open = T.alloc_var(T.int64, init=first)
        for i in T.serial(first, stop):
            start_1 = B1_next
            A1_begin = T.int64(A1_pos[i])
            A1_end = T.int64(A1_pos[i + 1])
            for pA1 in T.serial(A1_begin, A1_end):
                j = T.int64(A1_crd[pA1])
                pB1 = B1_next
                B_values[pB1] = 2.0 * A_values[pA1]
                B1_crd[B1_next] = T.int32(j)
                B1_next = B1_next + 1
            if B1_next > start_1:
                while B1_open <= i:
                    B1_pos[B1_open] = T.int32(start_1)
                    B1_open = B1_open + 1
        while B1_open <= stop - T.if_then_else(chunk + 1 == chunks, T.int64(0), 1):
            B1_pos[B1_open] = T.int32(B1_next)
            B1_open = B1_open + 1
