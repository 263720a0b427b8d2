struct alignas(64) tl_tensor_map { unsigned char opaque[128]; };
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned long uint64_t;

__device__ __forceinline__ void tl_mbarrier_init(const void* barrier, unsigned count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
        :
        : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(count)
        : "memory");
}

__device__ __forceinline__ void tl_fence_mbarrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory");
}

__device__ __forceinline__ void tl_mbarrier_expect(const void* barrier, unsigned bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
        :
        : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(bytes)
        : "memory");
}

__device__ __forceinline__ void tl_tensor_load_2d(const void* tile, const void* map, unsigned c0, unsigned c1, const void* barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
        :
        : "r"((unsigned)__cvta_generic_to_shared(tile)), "l"(map), "r"(c0), "r"(c1),
          "r"((unsigned)__cvta_generic_to_shared(barrier))
        : "memory");
}

__device__ __forceinline__ int64_t tl_min_int64(int64_t a, int64_t b) { return a < b ? a : b; }

__device__ __forceinline__ void tl_mbarrier_arrive_cta(const void* barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
        :
        : "r"((unsigned)__cvta_generic_to_shared(barrier))
        : "memory");
}

__device__ __forceinline__ void tl_mbarrier_wait(const void* barrier, unsigned parity) {
    asm volatile("{\n"
        ".reg .pred done;\n"
        "WAIT:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra WAIT;\n"
        "}"
        :
        : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(parity)
        : "memory");
}

/* Made for (X: float32 (n, 4), Y: float32 (n, 4), step: float32), a grid of ((n + 7) // 8,) by (32, 1, 1) threads and 144 bytes of scratch */
extern "C" __global__ void __launch_bounds__(32) shift(
        const float* __restrict__ X,
        float* Y,
        const __grid_constant__ tl_tensor_map X_map,
        int64_t n,
        float step) {
    const int b = blockIdx.x;
    const int tx = threadIdx.x;
    extern __shared__ __align__(1024) uint8_t shared[];
    uint64_t* full = (uint64_t*)&shared[128];
    float* tile = (float*)&shared[0];
    if (tx == 0) {
        tl_mbarrier_init(&full[0], 32);
        tl_fence_mbarrier_init();
    }
    __syncthreads();
    if (!(step != 0.0f)) __assertfail("assertion failed: no step", "sample.py", 6, "", 1);
    if (tx == 0) {
        /* T.tma_copy(X[b * 8, 0], tile, barrier=full) */
        tl_mbarrier_expect(&full[0], 128);
        tl_tensor_load_2d(&tile[0], &X_map, 0, (int)tl_min_int64((int64_t)b * 8, 2147483136l), &full[0]);
    }
    tl_mbarrier_arrive_cta(&full[0]);
    tl_mbarrier_wait(&full[0], 0);
    /* for i, j in T.Parallel(8, 4): */
    if ((int64_t)b * 8 <= n - 8) {
        if (tx >> 1 < 8) {
            float Y_part[2] __align__(16);
            float tile_part[2] __align__(16);
            ((uint2*)tile_part)[0] = ((const uint2*)tile)[(tx >> 1) * 2 + (tx & 1)];
            #pragma unroll
            for (int v = 0; v < 2; v++) {
                Y_part[v] = tile_part[v] + step;
            }
            ((uint2*)Y)[(int64_t)b * 16 + (int64_t)((tx >> 1) * 2 + (tx & 1))] = ((const uint2*)Y_part)[0];
        }
    } else {
        if (tx >> 1 < 8) {
            float Y_part[2] __align__(16);
            float tile_part[2] __align__(16);
            ((uint2*)tile_part)[0] = ((const uint2*)tile)[(tx >> 1) * 2 + (tx & 1)];
            #pragma unroll
            for (int v = 0; v < 2; v++) {
                Y_part[v] = tile_part[v] + step;
            }
            if ((int64_t)b * 8 + (int64_t)(tx >> 1) < n) {
                ((uint2*)Y)[(int64_t)b * 16 + (int64_t)((tx >> 1) * 2 + (tx & 1))] = ((const uint2*)Y_part)[0];
            }
        }
    }
}
