/* Stands in for the library of B(i,j) = 2 * A(i,j), with the interface that every export has. */
#include <stdint.h>
#include <string.h>
typedef struct {
  void *data; int32_t device, id, ndim; uint8_t code, bits; uint16_t lanes; int64_t *shape, *strides, offset;
} tensor;
typedef struct { int32_t status, line; const char *file, *message; } fault;
typedef void *allocator(void *, int32_t, tensor *);

const char *tilery_export_missing_features(void) { return ""; }

/* The inputs are A's pos, crd and values, and its two extents. B's three arrays follow them. */
void tilery_export_run(void *const *in, allocator *allocate, int32_t threads, fault *f) {
  const tensor *pos = in[0], *crd = in[1], *values = in[2];
  const int64_t rows = *(int64_t *)in[3], count = ((int32_t *)pos->data)[rows];
  memcpy(allocate(0, 5, &(tensor){0, 1, 0, 1, 0, 32, 1, pos->shape}), pos->data, 4 * (rows + 1));
  memcpy(allocate(0, 6, &(tensor){0, 1, 0, 1, 0, 32, 1, crd->shape}), crd->data, 4 * count);
  double *doubled = allocate(0, 7, &(tensor){0, 1, 0, 1, 2, 64, 1, values->shape});
  for (int64_t at = 0; at < count; at++) doubled[at] = 2 * ((double *)values->data)[at];
  *f = (fault){0};
}
