/* Stands in for what hipRTC declares by itself. */
#include "fibers.h"

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define blockIdx fiber_block
#define threadIdx fiber_thread

typedef fiber_vector<8> uint2;
typedef fiber_vector<16> uint4;

inline void __syncthreads() { fiber_barrier(); }
inline void __threadfence() {}

#define SHUFFLES(T) \
    inline T __shfl(T a, int lane) { return fiber_exchange(a, lane & (fiber_warp_size() - 1)); } \
    inline T __shfl_xor(T a, int mask) { return fiber_exchange(a, fiber_lane() ^ mask); } \
    inline T __shfl_up(T a, unsigned delta) { return fiber_exchange(a, fiber_lane() - delta); } \
    inline T __shfl_down(T a, unsigned delta) { return fiber_exchange(a, fiber_lane() + delta); }
SHUFFLES(int) SHUFFLES(unsigned) SHUFFLES(long) SHUFFLES(unsigned long) SHUFFLES(float) SHUFFLES(double)

#define ATOMIC(name, next) \
    template <class T, class V> T name(T *cell, V given) { \
        return fiber_update(cell, [value = (T)given](T old) { return next; }); \
    }
ATOMIC(atomicAdd, old + value) ATOMIC(atomicMin, old < value ? old : value) ATOMIC(atomicMax, old > value ? old : value)
ATOMIC(atomicAnd, old & value) ATOMIC(atomicOr, old | value) ATOMIC(atomicXor, old ^ value) ATOMIC(atomicExch, value)
template <class T> T atomicCAS(T *cell, T expected, T desired) {
    return fiber_update(cell, [=](T old) { return old == expected ? desired : old; });
}

#define UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
UNARY(exp) UNARY(exp2) UNARY(exp10) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(sqrt) UNARY(erf)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs)
BINARY(pow) BINARY(fmod) BINARY(copysign) BINARY(atan2) BINARY(fmin) BINARY(fmax)
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline unsigned __popc(unsigned a) { return __builtin_popcount(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline long long __double_as_longlong(double a) { return __builtin_bit_cast(long long, a); }
inline double __longlong_as_double(long long a) { return __builtin_bit_cast(double, a); }

#undef SHUFFLES
#undef ATOMIC
#undef UNARY
#undef BINARY
