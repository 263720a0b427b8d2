/* The checks that an entry point makes of its tensors. */

static inline void *tl_tensor_data(const DLTensor *tensor) {
  return (char *)tensor->data + tensor->byte_offset;
}

static inline int tl_tensor_is_empty(const DLTensor *tensor) {
  for (int32_t axis = 0; axis < tensor->ndim; axis++)
    if (tensor->shape[axis] == 0) return 1;
  return 0;
}

static inline int64_t tl_tensor_stride(const DLTensor *tensor, int32_t axis) {
  if (tensor->strides) return tensor->strides[axis];
  int64_t stride = 1;
  while (++axis < tensor->ndim) stride *= tensor->shape[axis];
  return stride;
}

/* A stride that no index can multiply may be anything. */
static inline int tl_tensor_has_stride(const DLTensor *tensor, int32_t axis, int64_t stride) {
  return tl_tensor_stride(tensor, axis) == stride || tensor->shape[axis] == 1 || tl_tensor_is_empty(tensor);
}

static inline int tl_tensor_is(const DLTensor *tensor, DLDataType dtype, int32_t rank, int contiguous) {
  if (!tensor || tensor->device.device_type != TL_DEVICE_CPU || tensor->ndim != rank) return 0;
  if (tensor->dtype.code != dtype.code || tensor->dtype.bits != dtype.bits || tensor->dtype.lanes != 1) return 0;
  int fits = tensor->data && ((uintptr_t)tl_tensor_data(tensor) & (dtype.bits / 8 - 1)) == 0;
  int64_t count = 1;
  for (int32_t axis = rank - 1; axis >= 0; count *= tensor->shape[axis--]) {
    if (tensor->shape[axis] < 0) return 0;
    if (contiguous && tensor->strides && tensor->shape[axis] != 1 && tensor->strides[axis] != count) fits = 0;
  }
  return fits || count == 0;
}

/* Whether a tensor marked 'w' in `modes` may share memory with itself or with another. */
static inline int tl_tensors_may_overlap(const DLTensor *const *tensors, const char *modes, int32_t count) {
  uintptr_t first[count], end[count];
  for (int32_t i = 0; i < count; i++) {
    const DLTensor *tensor = tensors[i];
    first[i] = end[i] = 0;
    if (tl_tensor_is_empty(tensor)) continue;
    const int64_t item_bytes = tensor->dtype.bits / 8;
    int64_t steps[tensor->ndim + 1];
    first[i] = (uintptr_t)tl_tensor_data(tensor);
    end[i] = first[i] + item_bytes;
    for (int32_t axis = 0; axis < tensor->ndim; axis++) {
      const int64_t stride = tl_tensor_stride(tensor, axis);
      *(stride < 0 ? &first[i] : &end[i]) += stride * (tensor->shape[axis] - 1) * item_bytes;
      steps[axis] = stride < 0 ? -stride : stride;
    }
    /* No two elements coincide if each axis steps past all that the finer axes reach. */
    for (int32_t axis = 0; modes[i] == 'w' && axis < tensor->ndim; axis++) {
      int64_t reach = 0;
      for (int32_t finer = 0; finer < tensor->ndim; finer++)
        if (finer != axis && steps[finer] <= steps[axis]) reach += steps[finer] * (tensor->shape[finer] - 1);
      if (tensor->shape[axis] > 1 && steps[axis] <= reach) return 1;
    }
    for (int32_t j = 0; j < i; j++)
      if ((modes[i] == 'w' || modes[j] == 'w') && first[i] < end[j] && first[j] < end[i]) return 1;
  }
  return 0;
}

__attribute__((noinline, cold, unused))
static int32_t tl_refuse(tl_services *services, const char *message) {
  return services->fail(services, TL_STATUS_BAD_ARGUMENT, 0, 0, message);
}
