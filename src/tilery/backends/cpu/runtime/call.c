/* The table of services, and the memory that lives for one call. */

#include <stdlib.h>
#include <sys/mman.h>

#include "runtime.h"
#include "checks.h"

enum { ALIGNMENT = 64, HUGE_PAGE_BYTES = 2 << 20 };

/* Heads the memory of one scratch tensor, which starts ALIGNMENT bytes further on. */
struct tl_allocation {
  struct tl_allocation *next;
  int32_t slot;
};

static int32_t fail(tl_services *services, int32_t status, const char *file, int32_t line, const char *message) {
  ((tl_call *)services)->fault = (tl_fault){status, line, file, message};
  return status;
}

static int32_t parallel_for(tl_services *services, tl_block_task *task, const void *arguments,
                            const int64_t grid[3], int64_t scratch_bytes) {
  tl_call *call = (tl_call *)services;
  call->fault = tl_pool_run(call->threads, task, arguments, grid, scratch_bytes);
  return call->fault.status;
}

static void release(struct tl_allocation **link) {
  struct tl_allocation *allocation = *link;
  *link = allocation->next;
  free(allocation);
}

static int32_t scratch(tl_services *services, int32_t slot, DLTensor *tensor) {
  tl_call *call = (tl_call *)services;
  struct tl_allocation **link = &call->allocations;
  while (*link && (*link)->slot != slot) link = &(*link)->next;
  if (*link) release(link);

  size_t bytes = tensor->dtype.bits / 8;
  int overflows = 0;
  for (int32_t axis = 0; axis < tensor->ndim; axis++)
    overflows |= __builtin_mul_overflow(bytes, tensor->shape[axis], &bytes);
  void *memory;
  if (overflows || __builtin_add_overflow(bytes, ALIGNMENT, &bytes) || posix_memalign(&memory, ALIGNMENT, bytes))
    return fail(services, TL_STATUS_NO_MEMORY, NULL, 0, "there is not enough memory for a scratch tensor");
#ifdef MADV_HUGEPAGE
  /* Large blocks come fresh from the system in each call, and a fault for each small page is slow. */
  const size_t skipped = -(uintptr_t)memory % HUGE_PAGE_BYTES;
  if (bytes >= 2 * HUGE_PAGE_BYTES) madvise((char *)memory + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
  struct tl_allocation *allocation = memory;
  *allocation = (struct tl_allocation){call->allocations, slot};
  call->allocations = allocation;
  tensor->data = (char *)memory + ALIGNMENT;
  return TL_STATUS_OK;
}

void tl_call_begin(tl_call *call, int32_t threads) {
  *call = (tl_call){{parallel_for, scratch, NULL, fail, tl_tensor_is, tl_tensors_may_overlap}, threads};
}

void tl_call_end(tl_call *call) {
  while (call->allocations) release(&call->allocations);
}
