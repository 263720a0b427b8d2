/* What the entry points of an exported library share. The generated api.c describes the kernel. */
#ifndef TL_EXPORT
#define TL_EXPORT

#include "runtime.h"

#define TL_PUBLIC __attribute__((visibility("default")))

enum { TL_STATUS_WRONG_CPU = 5 };

typedef struct {
  const char *name;
  DLDataType dtype;
  int32_t rank;      /* -1 for a scalar */
  int32_t is_written;
  int32_t output;    /* its place among the results, from 1; 0 for an input */
} tl_parameter;

typedef struct {
  const char *name;
  const char *features; /* the instruction sets that the kernel uses, each between spaces */
  int32_t count, output_count;
  const tl_parameter *parameters;
} tl_signature;

extern const tl_signature tl_exported;

/* Gives memory for the output at `position`, laid out as `wanted` says, or null. */
typedef void *tl_allocator(void *context, int32_t position, const DLTensor *wanted);

/* `arguments` points at a DLTensor or a scalar for each parameter, the outputs included. */
int32_t tl_export_fill(void *const *arguments);
/* `inputs` leaves the outputs out. */
int32_t tl_export_call(void *const *inputs, tl_allocator *allocate, void *context);
/* Apache TVM FFI's calling convention. */
int tl_export_ffi(const void *arguments, int32_t count, void *result);

void tl_export_set_threads(int32_t threads);
const char *tl_export_error(void);
/* Set this thread's error, and return `status`. */
int32_t tl_export_fail(int32_t status, const char *format, ...);

#endif
