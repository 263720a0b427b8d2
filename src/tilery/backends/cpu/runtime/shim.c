/* Calls a kernel's entry point from Python, in well under a microsecond.
 *
 * It takes only what needs no decision: for anything else it returns NotImplemented before anything has
 * run, and Python converts the arguments or words the error. It uses CPython's stable ABI alone, and
 * declares it here so that no Python headers are needed. `shim.py` mirrors the two `tl_` structures.
 */

#include <math.h>
#include <stddef.h>

#include "runtime.h"

typedef struct PyObject PyObject;
typedef struct { const char *name; void *function; int flags; const char *doc; } PyMethodDef;
enum { METH_FASTCALL = 0x80 };

void Py_IncRef(PyObject *);
void Py_DecRef(PyObject *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *, PyObject *);
void *PyCapsule_GetPointer(PyObject *, const char *);
void PyErr_Clear(void);
PyObject *PyErr_Occurred(void);
void PyEval_RestoreThread(void *);
void *PyEval_SaveThread(void);
double PyFloat_AsDouble(PyObject *);
PyObject *PyList_New(ptrdiff_t);
int PyList_SetItem(PyObject *, ptrdiff_t, PyObject *);
long long PyLong_AsLongLong(PyObject *);
void *PyLong_AsVoidPtr(PyObject *);
PyObject *PyLong_FromLongLong(long long);
PyObject *PyObject_CallFunction(PyObject *, const char *, ...);
PyObject *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_GetAttrString(PyObject *, const char *);
int PyObject_RichCompareBool(PyObject *, PyObject *, int);
PyObject *PyObject_Type(PyObject *);
PyObject *PyTuple_GetItem(PyObject *, ptrdiff_t);
PyObject *PyTuple_New(ptrdiff_t);
int PyTuple_SetItem(PyObject *, ptrdiff_t, PyObject *);
int PyType_IsSubtype(PyObject *, PyObject *);

enum { PY_EQ = 2, NPY_ARRAY_WRITEABLE = 0x400, DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BOOL = 6 };

/* What follows the object header in an ndarray. NumPy's own ABI fixes it: extensions inline these reads. */
typedef struct {
  char *data;
  int ndim;
  intptr_t *shape, *strides;
  PyObject *base, *dtype;
  int flags;
} ndarray_fields;

typedef struct {
  PyObject *tilery_dtype;
  PyObject *numpy_dtype; /* null until it is needed, since finding it may import ml_dtypes */
  DLDataType dtype;
  int32_t position;
  int32_t rank; /* -1 for a scalar */
  int32_t is_written;
} tl_param;

enum { INTEGER_TYPES = 2, REAL_TYPES = 5 };

typedef struct {
  tl_entry_point *entry;
  tl_param *inputs, *outputs;
  int32_t input_count, output_count, total_rank, threads;
  int64_t header_bytes;
  PyObject *ndarray, *none, *declined;
  PyObject *number_types[REAL_TYPES]; /* the integers first */
  PyObject *raise_fault;
  PyObject *new_ndarray;    /* (shape, NumPy dtype) -> array */
  PyObject *new_foreign;    /* (shape, Tilery dtype) -> array */
  PyObject *export_foreign; /* array -> DLPack capsule, or None */
} tl_kernel;

typedef union {
  DLTensor tensor;
  int8_t i8;
  int16_t i16;
  int32_t i32;
  int64_t i64;
  float f32;
  double f64;
} argument;

typedef struct {
  tl_call call;
  int32_t (*parallel_for)(tl_services *, tl_block_task *, const void *, const int64_t *, int64_t);
  const tl_kernel *kernel;
  PyObject *new_array, **outputs;
  void *saved_thread; /* set while the GIL is released */
} python_call;

static int is_any_of(PyObject *object, PyObject *const *types, int count) {
  PyObject *type = PyObject_Type(object);
  int found = 0;
  for (int i = 0; i < count && !found; i++) found = type == types[i];
  for (int i = 0; i < count && !found; i++) found = PyType_IsSubtype(type, types[i]);
  Py_DecRef(type);
  return found;
}

static const ndarray_fields *as_ndarray(const tl_kernel *kernel, PyObject *object) {
  return is_any_of(object, &kernel->ndarray, 1) ? (void *)((char *)object + kernel->header_bytes) : NULL;
}

/* Borrowed from the Tilery dtype, which keeps it for good. */
static PyObject *numpy_dtype(tl_param *param) {
  if (!param->numpy_dtype) Py_DecRef(param->numpy_dtype = PyObject_GetAttrString(param->tilery_dtype, "numpy"));
  return param->numpy_dtype;
}

/* The readers give 0 to decline, or when they have set a Python error. */

static int read_ndarray(tl_param *param, const ndarray_fields *array, DLTensor *tensor, int64_t *sizes) {
  PyObject *dtype = numpy_dtype(param);
  if (!dtype || (array->dtype != dtype && PyObject_RichCompareBool(array->dtype, dtype, PY_EQ) != 1)) return 0;
  if (array->ndim != param->rank || (param->is_written && !(array->flags & NPY_ARRAY_WRITEABLE))) return 0;
  *tensor = (DLTensor){array->data, {TL_DEVICE_CPU, 0}, array->ndim, param->dtype, sizes, sizes + array->ndim, 0};
  const int item_shift = __builtin_ctz(param->dtype.bits / 8);
  int whole = 1, empty = 0;
  for (int axis = 0; axis < array->ndim; axis++) {
    tensor->shape[axis] = array->shape[axis];
    tensor->strides[axis] = array->strides[axis] >> item_shift;
    whole &= array->shape[axis] == 1 || !(array->strides[axis] & ((1 << item_shift) - 1));
    empty |= array->shape[axis] == 0;
  }
  return whole || empty;
}

/* `tensor` is valid for as long as `*capsule` is held. */
static int read_foreign(const tl_kernel *kernel, PyObject *object, DLTensor *tensor, PyObject **capsule) {
  *capsule = PyObject_CallFunctionObjArgs(kernel->export_foreign, object, NULL);
  const DLTensor *exported = *capsule && *capsule != kernel->none ? PyCapsule_GetPointer(*capsule, "dltensor") : NULL;
  if (exported) *tensor = *exported;
  return exported != NULL;
}

static int read_scalar(const tl_kernel *kernel, DLDataType dtype, PyObject *object, argument *scalar) {
  if (dtype.code == DL_FLOAT && dtype.bits >= 32) {
    if (!is_any_of(object, kernel->number_types, REAL_TYPES)) return 0;
    const double value = PyFloat_AsDouble(object);
    if (value == -1 && PyErr_Occurred()) return 0;
    if (dtype.bits == 64) return scalar->f64 = value, 1;
    scalar->f32 = value;
    return isinf(value) || !isinf(scalar->f32);
  }
  if (dtype.code != DL_INT && dtype.code != DL_UINT && dtype.code != DL_BOOL) return 0;
  if (!is_any_of(object, kernel->number_types, INTEGER_TYPES)) return 0;
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) return 0;
  const int value_bits = dtype.code == DL_BOOL ? 1 : dtype.bits - (dtype.code == DL_INT);
  const int64_t excess = value >> (value_bits < 63 ? value_bits : 63);
  if (excess != 0 && !(excess == -1 && dtype.code == DL_INT)) return 0;
  switch (dtype.bits) {
    case 8: scalar->i8 = value; break;
    case 16: scalar->i16 = value; break;
    case 32: scalar->i32 = value; break;
    default: scalar->i64 = value;
  }
  return 1;
}

/* Services. The GIL is kept until the first launch, so that allocating outputs does not wait for it. */

static void hold_gil(python_call *call) {
  if (call->saved_thread) PyEval_RestoreThread(call->saved_thread);
  call->saved_thread = NULL;
}

static int32_t parallel_for(tl_services *services, tl_block_task *task, const void *arguments, const int64_t *grid,
                            int64_t scratch_bytes) {
  python_call *call = (python_call *)services;
  if (!call->saved_thread) call->saved_thread = PyEval_SaveThread();
  return call->parallel_for(services, task, arguments, grid, scratch_bytes);
}

static PyObject *tuple_of(const int64_t *values, int32_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int32_t i = 0; tuple && i < count; i++) {
    PyObject *item = PyLong_FromLongLong(values[i]);
    if (!item) return Py_DecRef(tuple), NULL;
    PyTuple_SetItem(tuple, i, item);
  }
  return tuple;
}

static int32_t allocate(tl_services *services, int32_t position, DLTensor *tensor) {
  python_call *call = (python_call *)services;
  const tl_kernel *kernel = call->kernel;
  int32_t index = 0;
  while (kernel->outputs[index].position != position) index++;
  hold_gil(call);
  tl_param *param = &kernel->outputs[index];
  PyObject *dtype = call->new_array == kernel->new_foreign ? param->tilery_dtype : numpy_dtype(param);
  PyObject *shape = dtype ? tuple_of(tensor->shape, tensor->ndim) : NULL;
  PyObject *strides = shape && tensor->strides ? tuple_of(tensor->strides, tensor->ndim) : NULL;
  PyObject *array = NULL, *capsule = NULL;
  if (!PyErr_Occurred()) array = PyObject_CallFunctionObjArgs(call->new_array, shape, dtype, strides, NULL);
  Py_DecRef(shape);
  Py_DecRef(strides);
  if (!array) return TL_STATUS_NO_MEMORY;
  call->outputs[index] = array;

  const ndarray_fields *fields = as_ndarray(kernel, array);
  DLTensor exported;
  const int found = fields || read_foreign(kernel, array, &exported, &capsule);
  if (found) tensor->data = fields ? fields->data : (char *)exported.data + exported.byte_offset;
  Py_DecRef(capsule);
  return found ? TL_STATUS_OK : TL_STATUS_BAD_ARGUMENT;
}

/* Calling */

static PyObject *new_reference(PyObject *object) { return Py_IncRef(object), object; }

static PyObject *results(const tl_kernel *kernel, PyObject **outputs) {
  if (kernel->output_count < 2) return new_reference(kernel->output_count ? outputs[0] : kernel->none);
  PyObject *list = PyList_New(kernel->output_count);
  for (int32_t i = 0; list && i < kernel->output_count; i++) PyList_SetItem(list, i, new_reference(outputs[i]));
  return list;
}

static PyObject *run(const tl_kernel *kernel, void *const *arguments, PyObject *new_array, int is_checked) {
  PyObject *outputs[kernel->output_count + 1];
  for (int32_t i = 0; i < kernel->output_count; i++) outputs[i] = NULL;
  python_call call = {.kernel = kernel, .new_array = new_array, .outputs = outputs};
  tl_services *services = &call.call.services;
  tl_call_begin(&call.call, kernel->threads);
  call.parallel_for = services->parallel_for;
  services->parallel_for = parallel_for;
  services->allocate = allocate;
  services->overlap_is_checked = is_checked;

  const int32_t status = kernel->entry(arguments, services);
  tl_call_end(&call.call);
  hold_gil(&call);

  PyObject *result = NULL;
  const tl_fault fault = call.call.fault;
  if (status == TL_STATUS_OK) result = results(kernel, outputs);
  else if (PyErr_Occurred()) result = NULL;
  else if (status == TL_STATUS_BAD_ARGUMENT && !is_checked) result = new_reference(kernel->declined);
  else result = PyObject_CallFunction(kernel->raise_fault, "iyiy", status, fault.file, fault.line, fault.message);
  for (int32_t i = 0; i < kernel->output_count; i++) Py_DecRef(outputs[i]);
  return result;
}

/* With `new_array`, Python has checked the arguments, and every one is an ndarray, the scalars too. */
static PyObject *invoke(PyObject *self, PyObject *const *objects, ptrdiff_t count, PyObject *new_array) {
  const tl_kernel *kernel = PyLong_AsVoidPtr(PyTuple_GetItem(self, 0));
  if (count != kernel->input_count) return new_reference(kernel->declined);
  const int is_checked = new_array != NULL;
  argument values[count + 1];
  void *arguments[count + 1];
  PyObject *capsules[count + 1];
  int64_t all_sizes[2 * kernel->total_rank + 1], *sizes = all_sizes;
  int capsule_count = 0, accepted = 1;

  for (ptrdiff_t i = 0; accepted && i < count; i++) {
    tl_param *param = &kernel->inputs[i];
    arguments[i] = &values[i];
    if (param->rank < 0) {
      if (is_checked) arguments[i] = as_ndarray(kernel, objects[i])->data;
      else accepted = read_scalar(kernel, param->dtype, objects[i], &values[i]);
      if (!accepted) PyErr_Clear();
      continue;
    }
    const ndarray_fields *array = as_ndarray(kernel, objects[i]);
    if (array) accepted = read_ndarray(param, array, &values[i].tensor, sizes);
    else accepted = read_foreign(kernel, objects[i], &values[i].tensor, &capsules[capsule_count++]);
    sizes += 2 * param->rank;
    if (!new_array) new_array = array ? kernel->new_ndarray : kernel->new_foreign;
  }

  PyObject *result = NULL;
  if (accepted) result = run(kernel, arguments, new_array ? new_array : kernel->new_ndarray, is_checked);
  else if (!PyErr_Occurred()) result = new_reference(kernel->declined);
  while (capsule_count) Py_DecRef(capsules[--capsule_count]);
  return result;
}

static PyObject *call_direct(PyObject *self, PyObject *const *objects, ptrdiff_t count) {
  return invoke(self, objects, count, NULL);
}

static PyObject *call_checked(PyObject *self, PyObject *const *objects, ptrdiff_t count) {
  return invoke(self, objects + 1, count - 1, objects[0]);
}

/* `self` is a tuple of a tl_kernel's address and whatever keeps it alive. */
__attribute__((visibility("default"))) PyObject *tl_bind(PyObject *self, int is_checked) {
  static PyMethodDef methods[] = {
      {"call_direct", (void *)call_direct, METH_FASTCALL, NULL},
      {"call_checked", (void *)call_checked, METH_FASTCALL, NULL},
  };
  return PyCFunction_NewEx(&methods[is_checked], self, NULL);
}
