/* What a stand-in header needs of fibers.c. It includes nothing, so that a kernel builds quickly. */
#ifdef __cplusplus
extern "C" {
#endif

struct fiber_index { unsigned x, y, z; };
extern struct fiber_index fiber_block, fiber_thread;
extern unsigned char fiber_shared[];

void fiber_barrier(void);
void fiber_yield(void);
void fiber_fail(const char *reason);
int fiber_lane(void);
int fiber_warp_size(void);
/* A lane outside the warp gives the caller's own value. */
unsigned long fiber_shuffle(unsigned long value, int lane);
/* Gives the reason of a failure, or null. */
const char *fiber_launch(void (*kernel)(void **), void **values, const unsigned *grid, const unsigned *block,
                         unsigned shared_bytes, int lanes);

#ifdef __cplusplus
}

template <class T> T fiber_exchange(T value, int lane) {
    unsigned long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = fiber_shuffle(bits, lane);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

/* Other threads get a turn, so that a loop which waits for one of them ends. */
template <class T, class F> T fiber_update(T *cell, F change) {
    fiber_yield();
    const T old = *cell;
    *cell = change(old);
    return old;
}

/* A GPU faults, or reads other bytes, where a vector is not aligned to its size. */
template <int bytes> struct fiber_vector {
    unsigned char data[bytes];
    void operator=(const fiber_vector &other) {
        if (((unsigned long)this | (unsigned long)&other) % bytes) fiber_fail("a vector is not aligned");
        __builtin_memcpy(data, other.data, bytes);
    }
};

/* Calls a kernel with an array of pointers to its arguments. */
template <int... at> struct fiber_positions {
    template <class... P> static void call(void (*kernel)(P...), void **values) { kernel(*(P *)values[at]...); }
};
template <class... P> void fiber_call(void (*kernel)(P...), void **values) {
    fiber_positions<__integer_pack(int(sizeof...(P)))...>::call(kernel, values);
}
#endif
