/* libcuda: virtual memory management, where memory is created first and given an address later.
 *
 * TensorFlow allocates only this way, as do PyTorch's expandable segments. A piece of memory lasts
 * until its handle is released and its last mapping is gone.
 */
#include <pthread.h>
#include <stdlib.h>

#include "cuda.h"

enum { GRANULARITY = 2 << 20, LOCATION_DEVICE = 1 };

/* The head of CUmemAllocationProp. */
typedef struct {
    int type, handle_types, location, ordinal;
} Request;

typedef struct {
    uint64_t block;
    size_t bytes;
    int ordinal;
    _Atomic int references;
} Piece;

typedef struct Mapping {
    uint64_t address;
    Piece *piece;
    struct Mapping *next;
} Mapping;

static Mapping *mappings;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

/* Far above what cuMemAlloc hands out. */
static _Atomic uint64_t next_address = UINT64_C(1) << 56;

int cuMemGetAllocationGranularity(size_t *bytes, const Request *request, int option) {
    *bytes = GRANULARITY;
    return SUCCESS;
}

int cuMemAddressReserve(uint64_t *address, size_t bytes, size_t alignment, uint64_t hint,
                        unsigned long long flags) {
    if (bytes % GRANULARITY) return INVALID_VALUE;
    if (alignment < GRANULARITY) alignment = GRANULARITY;
    uint64_t end = next_address += bytes + 2 * alignment;
    *address = (end - bytes) / alignment * alignment;
    return SUCCESS;
}

/* Addresses are never handed out twice, so there is nothing to take back. */
int cuMemAddressFree(uint64_t address, size_t bytes) { return SUCCESS; }

int cuMemCreate(Piece **handle, size_t bytes, const Request *request, unsigned long long flags) {
    if (request->location != LOCATION_DEVICE) return NOT_SUPPORTED;
    if (bytes % GRANULARITY) return INVALID_VALUE;
    /* The request names its device, which need not be the current one. */
    CUcontext before, owner;
    TRY(cuCtxGetCurrent(&before));
    TRY(cuDevicePrimaryCtxRetain(&owner, request->ordinal));
    cuCtxSetCurrent(owner);
    uint64_t block;
    int result = cuMemAlloc_v2(&block, bytes);
    cuCtxSetCurrent(before);
    if (result != SUCCESS) {
        cuDevicePrimaryCtxRelease_v2(request->ordinal);
        return result;
    }
    *handle = malloc(sizeof **handle);
    **handle = (Piece){block, bytes, request->ordinal, 1};
    return SUCCESS;
}

int cuMemRelease(Piece *piece) {
    if (--piece->references) return SUCCESS;
    TRY(cuMemFree_v2(piece->block));
    TRY(cuDevicePrimaryCtxRelease_v2(piece->ordinal));
    free(piece);
    return SUCCESS;
}

int cuMemMap(uint64_t address, size_t bytes, size_t offset, Piece *piece, uint64_t flags) {
    if (offset || bytes != piece->bytes) return NOT_SUPPORTED;
    piece->references++;
    Mapping *mapping = malloc(sizeof *mapping);
    pthread_mutex_lock(&mutex);
    *mapping = (Mapping){address, piece, mappings};
    mappings = mapping;
    pthread_mutex_unlock(&mutex);
    return SUCCESS;
}

int cuMemUnmap(uint64_t address, size_t bytes) {
    int result = INVALID_VALUE;
    pthread_mutex_lock(&mutex);
    for (Mapping **link = &mappings, *mapping; (mapping = *link);) {
        if (mapping->address < address || mapping->address >= address + bytes) {
            link = &mapping->next;
            continue;
        }
        result = cuMemRelease(mapping->piece);
        *link = mapping->next;
        free(mapping);
    }
    pthread_mutex_unlock(&mutex);
    return result;
}

/* Nothing ever touches the memory, so no right is enforced. */
int cuMemSetAccess(uint64_t address, size_t bytes, const void *rights, size_t count) {
    return SUCCESS;
}
