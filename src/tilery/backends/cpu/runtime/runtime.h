/* The services that kernels run on. Nothing here knows of Python. */
#ifndef TL_RUNTIME
#define TL_RUNTIME

#include "entry.h"

typedef struct {
  int32_t status, line;
  const char *file, *message; /* constants of the kernel or of the runtime */
} tl_fault;

/* Run every block of `grid` on up to `threads` threads, this one included. Gives the first block's fault. */
tl_fault tl_pool_run(int32_t threads, tl_block_task *task, const void *arguments, const int64_t grid[3],
                     int64_t scratch_bytes);

/* The state of one call. Its owner supplies `services.allocate`. */
typedef struct {
  tl_services services;
  int32_t threads;
  tl_fault fault;
  struct tl_allocation *allocations;
} tl_call;

void tl_call_begin(tl_call *call, int32_t threads);
void tl_call_end(tl_call *call);

#endif
