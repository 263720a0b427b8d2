/* The calling convention of Apache TVM FFI. Its few functions are looked up in the running process, so
 * that the library needs it neither to build nor to load. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "export.h"

enum { FFI_NONE = 0, FFI_INT = 1, FFI_BOOL = 2, FFI_FLOAT = 3, FFI_DLTENSOR_POINTER = 7, FFI_TENSOR = 70 };
enum { FFI_OBJECT_HEADER_BYTES = 24 };
enum { DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6 };
enum { ALIGNMENT = 64 };

typedef struct {
  int32_t type, padding;
  union { int64_t integer; double real; void *pointer; };
} any;

typedef union {
  int8_t i8;
  int16_t i16;
  int32_t i32;
  int64_t i64;
  float f32;
  double f64;
} scalar;

/* A DLManagedTensor, and after it the sizes that it points at. */
typedef struct output {
  DLTensor tensor;
  void *manager;
  void (*deleter)(struct output *);
  int64_t sizes[];
} output;

#define FFI(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, "TVMFFI" #name))

static int raise_error(const char *kind) {
  void (*set)(const char *, const char *) = FFI(void, ErrorSetRaisedFromCStr, const char *, const char *);
  if (set) set(kind, tl_export_error());
  return -1;
}

/* Arguments */

/* The bits of the nearest float16 or bfloat16. */
static uint16_t narrow(double value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  if (isnan(value)) return infinity | 1 << (fraction_bits - 1);
  const int sign = signbit(value) ? 0x8000 : 0, exponent = ilogb(fmax(fabs(value), ldexp(1, 1 - bias)));
  if (exponent > bias) return sign | infinity;
  return sign | (((exponent + bias - 1) << fraction_bits) + lrint(ldexp(fabs(value), fraction_bits - exponent)));
}

static int read_scalar(const any *given, DLDataType dtype, scalar *value) {
  const int is_integer = given->type == FFI_INT || given->type == FFI_BOOL;
  if (dtype.code == DL_FLOAT || dtype.code == DL_BFLOAT) {
    const double real = is_integer ? given->integer : given->real;
    if (dtype.bits == 64) value->f64 = real;
    else if (dtype.bits == 32) value->f32 = real;
    else value->i16 = narrow(real, dtype.code == DL_FLOAT ? 10 : 7);
    return is_integer || given->type == FFI_FLOAT;
  }
  if (dtype.code > DL_BOOL) return 0; /* an 8-bit float, which this entry takes only in tensors */
  switch (dtype.bits) {
    case 8: value->i8 = given->integer; break;
    case 16: value->i16 = given->integer; break;
    case 32: value->i32 = given->integer; break;
    default: value->i64 = given->integer;
  }
  const int value_bits = dtype.code == DL_BOOL ? 1 : dtype.bits - (dtype.code == DL_INT);
  const int64_t excess = given->integer >> (value_bits < 63 ? value_bits : 63);
  return is_integer && (excess == 0 || (excess == -1 && dtype.code == DL_INT));
}

static void *read_argument(const any *given, const tl_parameter *parameter, scalar *value) {
  if (parameter->rank < 0) return read_scalar(given, parameter->dtype, value) ? value : NULL;
  if (given->type == FFI_TENSOR) return (char *)given->pointer + FFI_OBJECT_HEADER_BYTES;
  return given->type == FFI_DLTENSOR_POINTER ? given->pointer : NULL;
}

/* Outputs that the caller left out */

static void delete_output(output *made) {
  if (made) free(made->tensor.data);
  free(made);
}

static void *new_output(void *outputs, int32_t position, const DLTensor *wanted) {
  output *made = calloc(1, sizeof(output) + 2 * wanted->ndim * sizeof(int64_t));
  if (!made) return NULL;
  ((output **)outputs)[tl_exported.parameters[position].output - 1] = made;
  *made = (output){*wanted, NULL, delete_output};
  int64_t *shape = made->tensor.shape = made->sizes, *strides = made->tensor.strides = shape + wanted->ndim;
  int64_t packed = 1, reach = 1, step, overflows = 0;
  for (int32_t axis = wanted->ndim - 1; axis >= 0; axis--) {
    shape[axis] = wanted->shape[axis];
    strides[axis] = wanted->strides ? wanted->strides[axis] : packed;
    overflows |= __builtin_mul_overflow(packed, shape[axis], &packed);
    overflows |= __builtin_mul_overflow(strides[axis], shape[axis] - 1, &step);
    overflows |= __builtin_add_overflow(reach, step, &reach);
  }
  overflows |= __builtin_mul_overflow(packed ? reach : 1, wanted->dtype.bits / 8, &reach);
  if (overflows || posix_memalign(&made->tensor.data, ALIGNMENT, reach)) made->tensor.data = NULL;
  return made->tensor.data;
}

/* One output comes back bare, and several as an array. It takes over those that it sets to null. */
static int hand_over(output **outputs, int32_t count, any *result) {
  any tensors[count];
  int32_t done = 0;
  for (; done < count; outputs[done++] = NULL) {
    tensors[done] = (any){FFI_TENSOR};
    if (FFI(int, TensorFromDLPack, output *, int32_t, int32_t, void **)(outputs[done], 0, 0, &tensors[done].pointer))
      break;
  }
  if (done == 1 && count == 1) return *result = tensors[0], 0;
  const struct { const char *text; size_t length; } name = {"ffi.Array", strlen("ffi.Array")};
  void *make_array = NULL;
  const int failed = done < count || FFI(int, FunctionGetGlobal, const void *, void **)(&name, &make_array) ||
                     FFI(int, FunctionCall, void *, any *, int32_t, any *)(make_array, tensors, count, result);
  FFI(int, ObjectDecRef, void *)(make_array);
  while (done) FFI(int, ObjectDecRef, void *)(tensors[--done].pointer);
  return -failed;
}

int tl_export_ffi(const void *given, int32_t count, void *result) {
  const int32_t output_count = tl_exported.output_count, input_count = tl_exported.count - output_count;
  const int has_outputs = count == tl_exported.count;
  if (!has_outputs && count != input_count) {
    tl_export_fail(0, output_count ? "it got %d arguments, but takes %d, or %d with its outputs"
                                   : "it got %d arguments, but takes %d", count, input_count, tl_exported.count);
    return raise_error("TypeError");
  }
  scalar values[count + 1];
  void *arguments[count + 1];
  for (int32_t position = 0, slot = 0; slot < count; position++) {
    const tl_parameter *parameter = &tl_exported.parameters[position];
    if (parameter->output && !has_outputs) continue;
    if (!(arguments[slot] = read_argument((const any *)given + slot, parameter, &values[slot]))) {
      tl_export_fail(0, "%s must be %s", parameter->name, parameter->rank < 0 ? "a number that fits its type" : "a tensor");
      return raise_error("TypeError");
    }
    slot++;
  }

  *(any *)result = (any){FFI_NONE};
  output *outputs[output_count + 1];
  memset(outputs, 0, sizeof outputs);
  const int32_t status = has_outputs ? tl_export_fill(arguments) : tl_export_call(arguments, new_output, outputs);
  const int code = status        ? raise_error(status == TL_STATUS_BAD_ARGUMENT ? "ValueError" : "RuntimeError")
                   : has_outputs ? 0
                                 : hand_over(outputs, output_count, result);
  for (int32_t i = 0; i < output_count; i++) delete_output(outputs[i]);
  return code;
}
