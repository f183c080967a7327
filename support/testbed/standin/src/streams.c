/* libcuda: the streams and events that a framework sets up before it allocates.
 *
 * No kernel can be launched and device memory has no contents, so all work is done as soon as it
 * is queued, writes to the device are dropped, and there is no call that reads from it.
 */
#include <stdlib.h>

#include "cuda.h"

static int new_handle(void **handle) {
    int ordinal;
    TRY(cuCtxGetDevice(&ordinal));
    *handle = malloc(1);
    return SUCCESS;
}

static int drop_handle(void *handle) {
    free(handle);
    return SUCCESS;
}

static int finished(void) {
    int ordinal;
    return cuCtxGetDevice(&ordinal);
}

int cuCtxSynchronize(void) { return finished(); }

int cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return finished();
}

int cuStreamCreate(void **stream, unsigned flags) { return new_handle(stream); }
int cuStreamCreateWithPriority(void **out, unsigned flags, int rank) { return new_handle(out); }
int cuStreamDestroy_v2(void *stream) { return drop_handle(stream); }
int cuStreamQuery(void *stream) { return finished(); }
int cuStreamSynchronize(void *stream) { return finished(); }
int cuStreamWaitEvent(void *stream, void *event, unsigned flags) { return finished(); }

int cuEventCreate(void **event, unsigned flags) { return new_handle(event); }
int cuEventDestroy_v2(void *event) { return drop_handle(event); }
int cuEventRecord(void *event, void *stream) { return finished(); }
int cuEventQuery(void *event) { return finished(); }
int cuEventSynchronize(void *event) { return finished(); }

int cuMemsetD32_v2(uint64_t to, unsigned value, size_t count) { return finished(); }
int cuMemsetD8Async(uint64_t to, unsigned char value, size_t n, void *stream) { return finished(); }
int cuMemsetD32Async(uint64_t to, unsigned value, size_t n, void *stream) { return finished(); }
int cuMemcpyHtoDAsync_v2(uint64_t to, void *from, size_t n, void *stream) { return finished(); }
