/* Calls a kernel's plain C entry point, with the real pool, on arguments that lie in files.
 *
 * Standard input gives the thread count and the argument count, then for each argument its byte offset
 * in the file "input<slot>", its rank (-1 for a scalar), type code, bits, shape and strides. Each output
 * goes to the file "output<position>", and is announced on standard output. The last lines are the fault.
 */

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime.h"

tl_entry_point tl_entry;

static int64_t next_number(void) {
  int64_t number;
  if (scanf("%" SCNd64, &number) != 1) abort();
  return number;
}

/* A negative `bytes` maps the file as it is. */
static char *map_file(const char *stem, int number, int64_t bytes) {
  char name[32];
  snprintf(name, sizeof name, "%s%d", stem, number);
  const int file = open(name, O_RDWR | O_CREAT, 0600);
  if (file < 0 || (bytes >= 0 && ftruncate(file, bytes))) abort();
  char *memory = mmap(NULL, lseek(file, 0, SEEK_END) + 1, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) abort();
  return memory;
}

static int32_t allocate(tl_services *services, int32_t position, DLTensor *tensor) {
  int64_t count = 1, reach = 1;
  printf("%d", position);
  for (int axis = 0; axis < tensor->ndim; axis++) {
    printf(" %" PRId64, tensor->shape[axis]);
    count *= tensor->shape[axis];
  }
  for (int axis = 0; tensor->strides && axis < tensor->ndim; axis++) {
    printf(" %" PRId64, tensor->strides[axis]);
    reach += (tensor->shape[axis] - 1) * tensor->strides[axis];
  }
  printf("\n");
  tensor->data = map_file("output", position, (tensor->strides && count ? reach : count) * tensor->dtype.bits / 8);
  return TL_STATUS_OK;
}

static void *read_argument(int slot) {
  char *data = map_file("input", slot, -1) + next_number();
  const int rank = next_number(), code = next_number(), bits = next_number();
  if (rank < 0) return data;
  int64_t *sizes = calloc(2 * rank + 1, sizeof *sizes);
  for (int i = 0; i < 2 * rank; i++) sizes[i] = next_number();
  DLTensor *tensor = malloc(sizeof *tensor);
  *tensor = (DLTensor){data, {TL_DEVICE_CPU, 0}, rank, {code, bits, 1}, sizes, sizes + rank, 0};
  return tensor;
}

int main(void) {
  tl_call call;
  tl_call_begin(&call, next_number());
  call.services.allocate = allocate;
  call.services.overlap_is_checked = 1;
  const int count = next_number();
  void *arguments[count + 1];
  for (int slot = 0; slot < count; slot++) arguments[slot] = read_argument(slot);
  const int32_t status = tl_entry(arguments, &call.services);
  tl_call_end(&call);
  const tl_fault fault = call.fault;
  printf("status\n%d\n%s\n%d\n%s", status, fault.file ? fault.file : "", fault.line, fault.message ? fault.message : "");
  return 0;
}
