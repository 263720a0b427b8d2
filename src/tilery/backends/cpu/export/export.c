/* Runs an exported kernel on its private copy of the runtime.
 *
 * Only kernel.c and host.c are built with the kernel's instructions, so this file can refuse a processor
 * that lacks them. The two `tilery_export_` functions are part of the export format, and never change.
 */

#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "export.h"
#include "checks.h"

/* Protected, so that another export in the same program cannot stand in for it. */
__attribute__((visibility("protected"))) tl_entry_point tl_entry;

enum { MAX_THREADS = 1024 };

static _Thread_local char error_text[1024];
static char missing_features[128];
static int32_t default_threads;
static _Atomic int32_t chosen_threads;

const char *tl_export_error(void) { return error_text; }

int32_t tl_export_fail(int32_t status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  const int used = snprintf(error_text, sizeof error_text, "%.200s: ", tl_exported.name);
  vsnprintf(error_text + used, sizeof error_text - used, format, values);
  va_end(values);
  return status;
}

/* This machine */

#if defined(__x86_64__)
static void cpuid(uint32_t leaf, uint32_t *eax, uint32_t *ebx, uint32_t *ecx) {
  uint32_t edx;
  __asm__("cpuid" : "=a"(*eax), "=b"(*ebx), "=c"(*ecx), "=d"(edx) : "a"(leaf), "c"(0));
}

static void require(const char *feature, int is_present) {
  char word[16];
  snprintf(word, sizeof word, " %s ", feature);
  if (is_present || !strstr(tl_exported.features, word)) return;
  if (*missing_features) strcat(missing_features, ", ");
  strcat(missing_features, feature);
}

static void find_missing_features(void) {
  uint32_t last_leaf, basic, extended = 0, more_extended = 0, saved_registers = 0, unused[2];
  cpuid(0, &last_leaf, unused, unused + 1);
  cpuid(1, unused, unused + 1, &basic);
  if (last_leaf >= 7) cpuid(7, unused, &extended, &more_extended);
  if (basic >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved_registers), "=d"(*unused) : "c"(0));
  /* Wide registers also need an operating system that saves them. macOS starts to on their first use. */
  const int ymm = (saved_registers & 0x06) == 0x06;
#ifdef __APPLE__
  const int zmm = ymm;
#else
  const int zmm = (saved_registers & 0xe6) == 0xe6;
#endif
  require("sse4.1", basic >> 19 & 1);
  require("avx2", ymm && extended >> 5 & 1);
  require("fma", ymm && basic >> 12 & 1);
  require("f16c", ymm && basic >> 29 & 1);
  require("avx512f", zmm && extended >> 16 & 1);
  require("avx512bw", zmm && extended >> 30 & 1);
  require("avx512dq", zmm && extended >> 17 & 1);
  require("avx512vl", zmm && extended >> 31 & 1);
  require("avx512vnni", zmm && more_extended >> 11 & 1);
}
#else
static void find_missing_features(void) {}
#endif

static void survey(void) {
  find_missing_features();
  long threads = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
  cpu_set_t cores;
  if (!sched_getaffinity(0, sizeof cores, &cores)) threads = CPU_COUNT(&cores);
#endif
  const char *text = getenv("TILERY_NUM_THREADS");
  if (text && atol(text) > 0) threads = atol(text);
  default_threads = threads < 1 ? 1 : threads > MAX_THREADS ? MAX_THREADS : threads;
}

static const char *missing(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, survey);
  return missing_features;
}

void tl_export_set_threads(int32_t threads) { chosen_threads = threads; }

/* Calling */

typedef struct {
  tl_call call;
  tl_allocator *allocate;
  void *context;
} export_call;

static int32_t allocate_output(tl_services *services, int32_t position, DLTensor *tensor) {
  export_call *call = (export_call *)services;
  tensor->data = call->allocate ? call->allocate(call->context, position, tensor) : NULL;
  if (tensor->data) return TL_STATUS_OK;
  return services->fail(services, TL_STATUS_NO_MEMORY, NULL, 0, "there is not enough memory for an output");
}

static tl_fault run(void *const *inputs, tl_allocator *allocate, void *context, int32_t threads, int is_checked) {
  export_call call = {.allocate = allocate, .context = context};
  tl_call_begin(&call.call, threads);
  call.call.services.allocate = allocate_output;
  call.call.services.overlap_is_checked = is_checked;
  tl_entry(inputs, &call.call.services);
  tl_call_end(&call.call);
  return call.call.fault;
}

int32_t tl_export_call(void *const *inputs, tl_allocator *allocate, void *context) {
  if (*missing())
    return tl_export_fail(TL_STATUS_WRONG_CPU, "it was compiled for %s, which this processor lacks", missing());
  const int32_t threads = chosen_threads;
  const tl_fault fault = run(inputs, allocate, context, threads > 0 ? threads : default_threads, 0);
  const char *kind = fault.status == TL_STATUS_ASSERTION ? "assertion failed: " : "";
  if (!fault.status) return *error_text = 0;
  if (!fault.line) return tl_export_fail(fault.status, "%s%s", kind, fault.message);
  return tl_export_fail(fault.status, "%s:%d: %s%s", fault.file, fault.line, kind, fault.message);
}

typedef struct {
  void *const *arguments;
  int32_t misfit; /* the position of an output that is not as the kernel wants it, or -1 */
  char wanted[256];
} given_outputs;

static void describe(char *text, size_t size, const char *label, const int64_t *sizes, int32_t count) {
  snprintf(text + strlen(text), size - strlen(text), "%s (", label);
  for (int32_t axis = 0; axis < count; axis++)
    snprintf(text + strlen(text), size - strlen(text), "%s%lld", axis ? ", " : "", (long long)sizes[axis]);
  snprintf(text + strlen(text), size - strlen(text), count == 1 ? ",)" : ")");
}

static void *given_output(void *context, int32_t position, const DLTensor *wanted) {
  given_outputs *given = context;
  const DLTensor *tensor = given->arguments[position];
  int fits = 1;
  for (int32_t axis = 0; axis < wanted->ndim; axis++)
    fits &= tensor->shape[axis] == wanted->shape[axis] &&
            tl_tensor_has_stride(tensor, axis, tl_tensor_stride(wanted, axis));
  if (fits) return tl_tensor_is_empty(tensor) ? context : tl_tensor_data(tensor); /* never null */
  given->misfit = position;
  *given->wanted = 0;
  describe(given->wanted, sizeof given->wanted, wanted->strides ? "have shape" : "be contiguous, with shape",
           wanted->shape, wanted->ndim);
  if (wanted->strides) describe(given->wanted, sizeof given->wanted, " and strides", wanted->strides, wanted->ndim);
  return NULL;
}

int32_t tl_export_fill(void *const *arguments) {
  void *inputs[tl_exported.count + 1];
  const DLTensor *tensors[tl_exported.count + 1];
  char modes[tl_exported.count + 1];
  int32_t input_count = 0, tensor_count = 0;
  for (int32_t position = 0; position < tl_exported.count; position++) {
    const tl_parameter *parameter = &tl_exported.parameters[position];
    if (!parameter->output) inputs[input_count++] = arguments[position];
    if (parameter->rank < 0) continue;
    if (tl_tensor_is(arguments[position], parameter->dtype, parameter->rank, 0)) {
      tensors[tensor_count] = arguments[position];
      modes[tensor_count++] = parameter->is_written ? 'w' : 'r';
    } else if (parameter->output) { /* The entry point refuses an input, in more detail. */
      return tl_export_fail(TL_STATUS_BAD_ARGUMENT, "%s must be an aligned CPU tensor of rank %d and its declared dtype",
                            parameter->name, parameter->rank);
    }
  }
  if (tl_exported.output_count && tensor_count && tl_tensors_may_overlap(tensors, modes, tensor_count))
    return tl_export_fail(TL_STATUS_BAD_ARGUMENT, "a tensor that is written must not overlap itself or another");
  given_outputs given = {arguments, -1};
  const int32_t status = tl_export_call(inputs, given_output, &given);
  if (given.misfit < 0) return status;
  return tl_export_fail(TL_STATUS_BAD_ARGUMENT, "%s must %s", tl_exported.parameters[given.misfit].name, given.wanted);
}

/* What `tilery.load` calls */

TL_PUBLIC const char *tilery_export_missing_features(void) { return missing(); }

/* The caller has checked the processor, and that nothing written overlaps anything else. */
TL_PUBLIC void tilery_export_run(void *const *inputs, tl_allocator *allocate, int32_t threads, tl_fault *fault) {
  *fault = run(inputs, allocate, NULL, threads, 1);
}
