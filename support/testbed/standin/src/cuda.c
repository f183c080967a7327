/* libcuda: devices, primary contexts and memory. Device pointers point at nothing. */
#include <unistd.h>
#include "cuda.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "checkpoint.h"
#include "state.h"
#include "visible.h"

enum { NVML_VERSION_MISMATCH = 18, PAGE = 2 << 20 };

typedef struct Block {
    uint64_t pointer;
    int64_t bytes;
    struct Block *next;
} Block;

struct Primary {
    Context *record;
    Block *blocks;
    int references;
    unsigned flags;
};

static _Atomic enum { FRESH, STARTED, FORKED } phase;
static Device *visible[MAX_DEVICES];
static int visible_count;
static struct Primary primaries[MAX_DEVICES];
static uint64_t next_pointer = UINT64_C(1) << 44;
static __thread CUcontext current;

/* Guards the above against this process's threads. Other processes never wait for it. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }

static int unlocking(int result) {
    unlock();
    return result;
}

static void after_fork_in_child(void) {
    if (phase == STARTED) phase = FORKED;
    unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock, unlock, after_fork_in_child);
}

/* Stricter than the driver, for which only some calls are known to crash a parked process. */
static int check_started(void) {
    crash_if_parked();
    return phase == STARTED ? SUCCESS : NOT_INITIALIZED;
}

static int check_device(int ordinal) {
    TRY(check_started());
    return ordinal >= 0 && ordinal < visible_count ? SUCCESS : INVALID_DEVICE;
}

static int check_context(void) {
    TRY(check_started());
    if (!current || !current->references) return INVALID_CONTEXT;
    return visible[current - primaries]->lost ? UNKNOWN : SUCCESS;
}

static int start(void) {
    if (!attach()) return NO_DEVICE;
    if (machine->init_error)
        return machine->init_error == NVML_VERSION_MISMATCH ? DRIVER_MISMATCH : NO_DEVICE;
    if (machine->cuda_error) return machine->cuda_error;
    visible_count = find_visible(visible);
    if (visible_count == LISTED_TWICE) return INVALID_DEVICE;
    if (visible_count == 0) return NO_DEVICE;
    phase = STARTED;
    return SUCCESS;
}

int cuInit(unsigned flags) {
    if (flags) return INVALID_VALUE;
    lock();
    return unlocking(phase == FRESH ? start() : check_started());
}

int cuDriverGetVersion(int *version) {
    lock();
    /* It stands for a forward-compatibility package on this process's library path. */
    const char *newer = getenv("STANDIN_COMPAT_CUDA");
    *version = newer ? atoi(newer) : attach() ? machine->cuda_version : 0;
    return unlocking(SUCCESS);
}

/* Devices */

int cuDeviceGetCount(int *count) {
    TRY(check_started());
    *count = visible_count;
    return SUCCESS;
}

int cuDeviceGet(int *device, int ordinal) {
    TRY(check_device(ordinal));
    *device = ordinal;
    return SUCCESS;
}

int cuDeviceGetName(char *name, int size, int ordinal) {
    TRY(check_device(ordinal));
    snprintf(name, size, "%s", visible[ordinal]->name);
    return SUCCESS;
}

int cuDeviceGetPCIBusId(char *text, int size, int ordinal) {
    TRY(check_device(ordinal));
    snprintf(text, size, "0000:%02X:00.0", bus_of(visible[ordinal]));
    return SUCCESS;
}

static int unpack_uuid(unsigned char uuid[16], const Device *device) {
    const char *text = device->uuid + sizeof "GPU";
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        sscanf(text, "%2hhx", &uuid[i]);
    }
    return SUCCESS;
}

/* The first version predates MIG, and names a slice's card. */
int cuDeviceGetUuid(unsigned char uuid[16], int ordinal) {
    TRY(check_device(ordinal));
    return unpack_uuid(uuid, card_of(visible[ordinal]));
}

int cuDeviceGetUuid_v2(unsigned char uuid[16], int ordinal) {
    TRY(check_device(ordinal));
    return unpack_uuid(uuid, visible[ordinal]);
}

int cuDeviceTotalMem_v2(size_t *bytes, int ordinal) {
    TRY(check_device(ordinal));
    *bytes = capacity(visible[ordinal]) + visible[ordinal]->borrowed;
    return SUCCESS;
}

static int attribute_of(Device *device, int attribute) {
    switch (attribute) {
        case ATTRIBUTE_MAJOR: return device->major;
        case ATTRIBUTE_MINOR: return device->minor;
        case ATTRIBUTE_COMPUTE_MODE: return device->mode;
        case ATTRIBUTE_INTEGRATED: return device->unified;
        case ATTRIBUTE_PCI_BUS: return bus_of(device);
        /* The rest describe an ordinary Ampere card; frameworks divide by several of them. */
        case ATTRIBUTE_MULTIPROCESSORS: return 82;
        case ATTRIBUTE_WARP: return 32;
        case 1: case 2: case 3: return 1024;  /* threads in a block, and along its x and y */
        case 4: return 64;                    /* along its z */
        case 5: return INT32_MAX;             /* blocks along a grid's x */
        case 6: case 7: return 65535;         /* along its y and z */
        case 8: return 48 << 10;              /* shared memory of a block */
        case 12: case 82: return 65536;       /* registers of a block, of a multiprocessor */
        case 13: return 1700000;              /* clock, kHz */
        case 36: return 9750000;              /* memory clock, kHz */
        case 37: return 384;                  /* width of the memory bus */
        case 38: return 6 << 20;              /* L2 cache */
        case 39: return 1536;                 /* threads on a multiprocessor */
        case 41: return 1;                    /* unified addressing */
        case 81: case 97: return 100 << 10;   /* shared memory of a multiprocessor, by opt-in */
        case 102: return 1;                   /* virtual memory management */
        case 106: return 16;                  /* blocks on a multiprocessor */
        default: return 0;                    /* every other optional feature is absent */
    }
}

/* A client is under MPS if a daemon runs in its pipe folder. See mps_control.py. */
static int under_mps(void) {
    const char *pipes = getenv("CUDA_MPS_PIPE_DIRECTORY");
    char path[4096];
    snprintf(path, sizeof path, "%s/nvidia-cuda-mps-control.pid", pipes ? pipes : "/nowhere");
    return access(path, F_OK) == 0 && !getenv("STANDIN_IGNORES_MPS");
}

int cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    enum { MPS_ENABLED = 133 };
    TRY(check_device(ordinal));
    *value = attribute == MPS_ENABLED ? under_mps() : attribute_of(visible[ordinal], attribute);
    return SUCCESS;
}

/* Memory has no contents, so there is nothing for a peer to reach. */
int cuDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    TRY(check_device(ordinal));
    *can = 0;
    return check_device(peer);
}

/* Contexts */

static int take(CUcontext context, int64_t bytes) {
    Verdict verdict = grow(context->record, bytes);
    return verdict == GRANTED ? SUCCESS : verdict == BUSY ? DEVICE_UNAVAILABLE : OUT_OF_MEMORY;
}

static int create(CUcontext context, const Device *device) {
    if (device->lost) return UNKNOWN;
    if (device->mode == MODE_PROHIBITED) return DEVICE_UNAVAILABLE;
    if (!context->record) {
        if (!(context->record = enrol(device))) return UNKNOWN;
        serve_checkpoints(context->record, under_mps());
    }
    return take(context, machine->context_bytes);
}

static void destroy(CUcontext context) {
    for (Block *block; (block = context->blocks); free(block)) context->blocks = block->next;
    retire(context->record);
}

int cuDevicePrimaryCtxRetain(CUcontext *context, int ordinal) {
    TRY(check_device(ordinal));
    CUcontext primary = &primaries[ordinal];
    begin_work();
    lock();
    int result = end_work(primary->references ? SUCCESS : create(primary, visible[ordinal]));
    if (result == SUCCESS) {
        primary->references++;
        *context = primary;
    }
    return unlocking(result);
}

int cuDevicePrimaryCtxRelease_v2(int ordinal) {
    TRY(check_device(ordinal));
    CUcontext primary = &primaries[ordinal];
    lock();
    if (!primary->references) return unlocking(INVALID_CONTEXT);
    if (--primary->references == 0) destroy(primary);
    return unlocking(SUCCESS);
}

int cuDevicePrimaryCtxRelease(int ordinal) { return cuDevicePrimaryCtxRelease_v2(ordinal); }

int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    TRY(check_device(ordinal));
    *flags = primaries[ordinal].flags;
    *active = primaries[ordinal].references > 0;
    return SUCCESS;
}

int cuDevicePrimaryCtxSetFlags_v2(int ordinal, unsigned flags) {
    TRY(check_device(ordinal));
    primaries[ordinal].flags = flags;
    return SUCCESS;
}

int cuCtxSetCurrent(CUcontext context) {
    TRY(check_started());
    current = context;
    return SUCCESS;
}

int cuCtxGetCurrent(CUcontext *context) {
    TRY(check_started());
    *context = current;
    return SUCCESS;
}

int cuCtxGetDevice(int *ordinal) {
    TRY(check_context());
    *ordinal = current - primaries;
    return SUCCESS;
}

/* Memory */

static int allocate(uint64_t *pointer, size_t bytes) {
    TRY(check_context());
    if (bytes == 0 || bytes > INT64_MAX) return INVALID_VALUE;
    lock();
    int result = take(current, bytes);
    if (result != SUCCESS) return unlocking(result);
    Block *block = malloc(sizeof *block);
    *block = (Block){next_pointer, bytes, current->blocks};
    current->blocks = block;
    *pointer = next_pointer;
    /* The gap keeps a framework's allocator from merging neighbouring blocks. */
    next_pointer += (bytes / PAGE + 2) * PAGE;
    return unlocking(SUCCESS);
}

static int release(uint64_t pointer) {
    TRY(check_started());
    if (!pointer) return SUCCESS;
    lock();
    for (CUcontext owner = primaries; owner < primaries + visible_count; owner++) {
        for (Block **link = &owner->blocks, *block; (block = *link); link = &block->next) {
            if (block->pointer != pointer) continue;
            shrink(owner->record, block->bytes);
            *link = block->next;
            free(block);
            return unlocking(SUCCESS);
        }
    }
    return unlocking(INVALID_VALUE);
}

int cuMemAlloc_v2(uint64_t *pointer, size_t bytes) {
    begin_work();
    return end_work(allocate(pointer, bytes));
}

int cuMemAllocManaged(uint64_t *pointer, size_t bytes, unsigned flags) {
    TRY(cuMemAlloc_v2(pointer, bytes));
    current->record->managed = true;
    return SUCCESS;
}

/* No driver has this. It tells which process has read our memory last, if any has since the last
 * call, so that a job can hold its peak until its launcher has seen it.
 */
int cuStandinTakeReader(int *pid) {
    TRY(check_context());
    *pid = atomic_exchange(&current->record->reader, 0);
    return SUCCESS;
}

int cuMemFree_v2(uint64_t pointer) {
    begin_work();
    return end_work(release(pointer));
}

/* It writes nothing, but NVML then reports the process as working for `value` percent of its time. */
int cuMemsetD8_v2(uint64_t pointer, unsigned char value, size_t count) {
    begin_work();
    TRY(end_work(check_context()));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    current->record->load = value;
    current->record->worked_us = now.tv_sec * INT64_C(1000000) + now.tv_nsec / 1000;
    return SUCCESS;
}

int cuMemHostAlloc(void **pointer, size_t bytes, unsigned flags) {
    TRY(check_context());
    return posix_memalign(pointer, 4096, bytes) == 0 ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemFreeHost(void *pointer) {
    free(pointer);
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *available, size_t *total) {
    TRY(check_context());
    const Device *device = visible[current - primaries];
    *total = capacity(device) + device->borrowed;
    *available = *total - used(device);
    return SUCCESS;
}
