/* Stands in for libamdhip64, with one device whose memory is the host's. A module's image is the path
 * of a library that was built against hip.h. Everything happens at once, whatever the stream. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "fibers.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, LAUNCH_FAILURE = 719 };

char stand_in_arch[32];
int stand_in_warp_size;
static const char *failure;

const char *hipGetErrorName(int status) { return status == LAUNCH_FAILURE ? failure : "hipErrorOfTheStandIn"; }
int hipGetLastError(void) { return 0; }
int hipGetDeviceCount(int *count) { return *count = 1, 0; }
int hipGetDevice(int *ordinal) { return *ordinal = 0; }
int hipSetDevice(int ordinal) { return ordinal ? INVALID_VALUE : 0; }

int hipGetDevicePropertiesR0600(char *properties, int ordinal) {
    const int sizes[] = {1024, 1024, 1024, 1024, 0x7fffffff, 65536, 65536};
    strcpy(properties, "the HIP stand-in");
    *(size_t *)(properties + 296) = 65536;
    *(int *)(properties + 308) = stand_in_warp_size;
    memcpy(properties + 320, sizes, sizeof sizes);
    *(int *)(properties + 388) = 2;
    *(int *)(properties + 744) = 1;
    sprintf(properties + 1160, "%s:sramecc+:xnack-", stand_in_arch);
    return hipSetDevice(ordinal);
}

int hipMallocAsync(void **memory, size_t size, void *stream) {
    return posix_memalign(memory, 256, size + 3) ? OUT_OF_MEMORY : 0;
}
int hipFreeAsync(void *memory, void *stream) { return free(memory), 0; }
/* Only a flush of the cache clears memory, and this device has none. */
int hipMemsetD8Async(void *memory, unsigned char value, size_t size, void *stream) { return 0; }
int hipMemcpyHtoDAsync(void *to, const void *from, size_t size, void *stream) { return memcpy(to, from, size), 0; }
int hipMemcpyDtoHAsync(void *to, void *from, size_t size, void *stream) { return memcpy(to, from, size), 0; }
int hipStreamSynchronize(void *stream) { return 0; }
int hipStreamWaitEvent(void *stream, struct timespec *event, unsigned flags) { return 0; }

int hipEventCreateWithFlags(struct timespec **event, unsigned flags) { return !(*event = malloc(sizeof **event)); }
int hipEventRecord(struct timespec *event, void *stream) { return clock_gettime(CLOCK_MONOTONIC, event); }
int hipEventSynchronize(struct timespec *event) { return 0; }
int hipEventDestroy(struct timespec *event) { return free(event), 0; }
int hipEventElapsedTime(float *ms, struct timespec *start, struct timespec *end) {
    return *ms = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) / 1e6, 0;
}

int hipModuleLoadData(void **module, const char *image) {
    return (*module = dlopen(image, RTLD_NOW)) ? 0 : INVALID_VALUE;
}
int hipModuleGetFunction(void **function, void *module, const char *name) {
    char symbol[1024];
    snprintf(symbol, sizeof symbol, "fiber_entry_%s", name);
    return (*function = dlsym(module, symbol)) ? 0 : NOT_FOUND;
}
int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                          unsigned shared_bytes, void *stream, void **values, void **extra) {
    if (extra) return INVALID_VALUE;
    failure = fiber_launch(function, values, (unsigned[]){x, y, z}, (unsigned[]){tx, ty, tz}, shared_bytes, stand_in_warp_size);
    return failure ? LAUNCH_FAILURE : 0;
}
