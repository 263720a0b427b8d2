// Kernels to calibrate the simulator on. NVIDIA's headers choose the instructions and make the addresses.
#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda/ptx>

namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;
using Barrier = cuda::barrier<cuda::thread_scope_block>;
struct alignas(64) Map { char bytes[128]; };

#define KERNEL extern "C" __global__ void __cluster_dims__(2, 2, 1)
#define BEGIN(count) \
    __shared__ alignas(128) int mine[64], theirs[64]; \
    __shared__ cuda::std::uint64_t bar; \
    auto cluster = cg::this_cluster(); \
    int t = threadIdx.x, rank = cluster.block_rank(), next = (rank + 1) % cluster.num_blocks(); \
    int row = 64 * (cluster.num_blocks() * cg::this_grid().cluster_rank() + rank); \
    if (t == 0) ptx::mbarrier_init(&bar, count); \
    mine[t] = x[row + t]; \
    ptx::fence_proxy_async(); \
    cluster.sync();
#define RECEIVE \
    if (t == 0) ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cluster, ptx::space_shared, &bar, 256); \
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &bar, 0)) {} \
    y[row + t] = theirs[t]; \
    cluster.sync();

KERNEL rotate_by_stores(int *x, int *y) {
    BEGIN(64)
    cluster.map_shared_rank(theirs, next)[t] = mine[t];
    ptx::mbarrier_arrive(ptx::sem_release, ptx::scope_cluster, ptx::space_cluster, cluster.map_shared_rank(&bar, next));
    while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &bar, 0)) {}
    y[row + t] = theirs[t] * (cluster.query_shared_rank(cluster.map_shared_rank(mine, next)) == next);
}

KERNEL rotate_by_bulk_copy(int *x, int *y) {
    BEGIN(1)
    if (t == 0)
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_shared, cluster.map_shared_rank(theirs, next), mine, 256,
                           cluster.map_shared_rank(&bar, next));
    RECEIVE
}

KERNEL rotate_by_async_stores(int *x, int *y) {
    BEGIN(1)
    ptx::st_async(cluster.map_shared_rank(theirs, next) + t, mine[t], cluster.map_shared_rank(&bar, next));
    RECEIVE
}

// Each block brings a quarter of the first row to all four.
KERNEL multicast(int *x, int *y) {
    BEGIN(1)
    if (t == 0)
        ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, theirs + 16 * rank, x + 16 * rank, 64, &bar,
                           cuda::std::uint16_t(15));
    RECEIVE
}

KERNEL multicast_box(int *x, int *y, const __grid_constant__ Map map) {
    BEGIN(1)
    if (t == 0 && rank == 3)
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, theirs, &map, {0, 0}, &bar,
                                  cuda::std::uint16_t(15));
    RECEIVE
}

KERNEL add_rows(int *x, int *y) {
    BEGIN(1)
    if (t == 0) ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, y, mine, 256);
    ptx::cp_async_bulk_commit_group();
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
}

// The first copy is a bulk one, and the second a cp.async.
KERNEL reverse_twice(int *x, int *y) {
    __shared__ alignas(16) int first[64], second[64];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ Barrier barrier;
    auto block = cg::this_thread_block();
    int t = threadIdx.x, row = 64 * cg::this_grid().block_rank();
    if (t == 0) init(&barrier, block.size());
    block.sync();
    cuda::memcpy_async(block, first, x + row, cuda::aligned_size_t<16>(256), barrier);
    barrier.arrive_and_wait();
    cuda::memcpy_async(second + t, x + row + t, cuda::aligned_size_t<4>(4), barrier);
    barrier.arrive_and_wait();
    y[row + t] = first[63 - t] + second[63 - t];
}
