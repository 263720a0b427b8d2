/* What a kernel's entry point takes and returns. */
#ifndef TL_ENTRY
#define TL_ENTRY

#include <stdint.h>

#ifndef DLPACK_DLPACK_H_
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape;
  int64_t *strides; /* in elements; null means contiguous */
  uint64_t byte_offset;
} DLTensor;
#endif

#ifndef TL_BLOCK
#define TL_BLOCK
typedef struct tl_block {
  int64_t index[3];
  char *scratch;
  void (*fail)(int32_t kind, const char *file, int32_t line, const char *message);
} tl_block;
#endif

enum { TL_STATUS_OK, TL_STATUS_OUT_OF_BOUNDS, TL_STATUS_ASSERTION, TL_STATUS_NO_MEMORY, TL_STATUS_BAD_ARGUMENT };
enum { TL_STATUS_DEADLOCK = 6 };
enum { TL_DEVICE_CPU = 1 };

typedef void tl_block_task(const void *arguments, const tl_block *block);

/* The first four return a status. */
typedef struct tl_services tl_services;
struct tl_services {
  /* Run `task` once for each block of `grid`, with that many bytes of scratch per worker. */
  int32_t (*parallel_for)(tl_services *, tl_block_task *task, const void *arguments, const int64_t grid[3],
                          int64_t scratch_bytes);
  /* Set the tensor's `data` to memory that lasts until the call ends or `slot` is used again. */
  int32_t (*scratch)(tl_services *, int32_t slot, DLTensor *tensor);
  /* Set the tensor's `data` to the caller's memory for the output parameter at `position`. */
  int32_t (*allocate)(tl_services *, int32_t position, DLTensor *tensor);
  /* Record why the call stops, and return `status`. */
  int32_t (*fail)(tl_services *, int32_t status, const char *file, int32_t line, const char *message);
  /* Those of checks.h. Compiling them into each kernel would take as long as a small kernel itself. */
  int (*tensor_is)(const DLTensor *tensor, DLDataType dtype, int32_t rank, int contiguous);
  int (*tensors_may_overlap)(const DLTensor *const *tensors, const char *modes, int32_t count);
  /* Set by a caller that has checked overlap exactly. The entry's own check refuses interleaved views. */
  int32_t overlap_is_checked;
};

/* `arguments` has one pointer for each input, in order: to a DLTensor, or to a scalar's value. */
typedef int32_t tl_entry_point(void *const *arguments, tl_services *services);

#endif
