/* Calls a kernel once, on one thread, with every tensor and tile in an allocation of its exact size.
 *
 * The file "request" holds the count of arguments and then each as a tensor record; a scalar has rank -1.
 * "reply" gets a record for each argument, and then for each output. A record is 64-bit numbers
 * (position, rank, type code, bits, bytes, offset of the first element, shape, strides) and then the bytes.
 * "memory" gets a line for each allocation, and "fault" the kernel's own error, if it has one.
 *
 * The kernel, its host source and `tl_tiles` precede this file in one unit.
 */

#include <setjmp.h>

typedef struct {
  int64_t position, rank, code, bits, bytes, offset;
  int64_t *sizes;
  char *memory;
  DLTensor tensor;
} tl_record;

static FILE *tl_memory_log;
static tl_record *tl_records;
static int64_t tl_record_count;
static tl_block_task *tl_running_task;
static char *tl_tile_memory[sizeof tl_tiles / sizeof *tl_tiles];
static jmp_buf tl_escape;

static int32_t tl_report(tl_services *services, int32_t status, const char *file, int32_t line, const char *message) {
  FILE *fault = fopen("fault", "wb");
  fprintf(fault, "%d%c%s%c%d%c%s", status, 0, file ? file : "", 0, line, 0, message ? message : "");
  fclose(fault);
  return status;
}

static void tl_stop(int32_t status, const char *file, int32_t line, const char *message) {
  tl_report(0, status, file, line, message);
  longjmp(tl_escape, 1);
}

static char *tl_obtain(const char *kind, int64_t number, int64_t bytes) {
  void *memory;
  if (posix_memalign(&memory, 64, bytes)) tl_stop(TL_STATUS_NO_MEMORY, 0, 0, "there is not enough memory");
  fprintf(tl_memory_log, "%s %lld %p %lld\n", kind, (long long)number, memory, (long long)bytes);
  fflush(tl_memory_log);
  return memory;
}

static char *tl_tile_at(int64_t offset) {
  size_t i = 0;
  while (tl_tiles[i].task != tl_running_task || tl_tiles[i].offset != offset) i++;
  if (!tl_tile_memory[i]) tl_tile_memory[i] = tl_obtain("tile", i, tl_tiles[i].bytes);
  return tl_tile_memory[i];
}

static int32_t tl_each_block(tl_services *services, tl_block_task *task, const void *arguments, const int64_t grid[3],
                             int64_t scratch_bytes) {
  tl_block block = {.scratch = tl_obtain("scratch", 0, scratch_bytes), .fail = tl_stop};
  tl_running_task = task;
  for (block.index[2] = 0; block.index[2] < grid[2]; block.index[2]++)
    for (block.index[1] = 0; block.index[1] < grid[1]; block.index[1]++)
      for (block.index[0] = 0; block.index[0] < grid[0]; block.index[0]++) task(arguments, &block);
  free(block.scratch);
  return TL_STATUS_OK;
}

static int64_t tl_bytes_of(const DLTensor *tensor) {
  int64_t last = 0;
  for (int32_t axis = 0; axis < tensor->ndim; axis++) last += (tensor->shape[axis] - 1) * tl_tensor_stride(tensor, axis);
  return tl_tensor_is_empty(tensor) ? 0 : (last + 1) * (tensor->dtype.bits / 8);
}

static int32_t tl_new_scratch(tl_services *services, int32_t slot, DLTensor *tensor) {
  tensor->data = tl_obtain("global", slot, tl_bytes_of(tensor));
  return TL_STATUS_OK;
}

static int32_t tl_new_output(tl_services *services, int32_t position, DLTensor *tensor) {
  const int64_t rank = tensor->ndim, bytes = tl_bytes_of(tensor);
  int64_t *sizes = calloc(2 * rank + 1, sizeof *sizes);
  for (int32_t axis = 0; axis < rank; axis++)
    sizes[axis] = tensor->shape[axis], sizes[rank + axis] = tl_tensor_stride(tensor, axis);
  tensor->data = tl_obtain("tensor", position, bytes);
  tl_records[tl_record_count++] = (tl_record){position, rank, .bytes = bytes, .sizes = sizes, .memory = tensor->data};
  return TL_STATUS_OK;
}

static void *tl_read_argument(FILE *request) {
  tl_record *it = &tl_records[tl_record_count++];
  fread(it, sizeof(int64_t), 6, request);
  const int64_t rank = it->rank < 0 ? 0 : it->rank;
  fread(it->sizes = calloc(2 * rank + 1, sizeof(int64_t)), sizeof(int64_t), 2 * rank, request);
  fread(it->memory = tl_obtain("tensor", it->position, it->bytes), 1, it->bytes, request);
  it->tensor = (DLTensor){it->memory + it->offset, {TL_DEVICE_CPU}, rank, {it->code, it->bits, 1}, it->sizes, it->sizes + rank};
  return it->rank < 0 ? (void *)it->memory : &it->tensor;
}

int main(void) {
  FILE *request = fopen("request", "rb"), *reply = fopen("reply", "wb");
  tl_memory_log = fopen("memory", "w");
  if (setjmp(tl_escape)) return 0;
  int64_t count;
  fread(&count, sizeof count, 1, request);
  tl_records = calloc(TL_PARAMETERS + 1, sizeof *tl_records);
  void **arguments = calloc(count + 1, sizeof *arguments);
  for (int64_t slot = 0; slot < count; slot++) arguments[slot] = tl_read_argument(request);
  tl_services services = {tl_each_block, tl_new_scratch, tl_new_output, tl_report, tl_tensor_is, .overlap_is_checked = 1};
  if (tl_entry(arguments, &services)) return 0;
  for (const tl_record *it = tl_records; it < tl_records + tl_record_count; it++) {
    fwrite(it, sizeof(int64_t), 6, reply);
    fwrite(it->sizes, sizeof(int64_t), it->rank < 0 ? 0 : 2 * it->rank, reply);
    fwrite(it->memory, 1, it->bytes, reply);
  }
  return fclose(reply) || fclose(fopen("finished", "w"));
}
