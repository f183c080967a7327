/* libnvidia-ml: read-only questions about the machine. A handle is the address of a Device. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "state.h"
#include "try.h"

enum {
    SUCCESS = 0,
    UNINITIALIZED = 1,
    INVALID_ARGUMENT = 2,
    NOT_SUPPORTED = 3,
    NO_PERMISSION = 4,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    DRIVER_NOT_LOADED = 9,
    GPU_IS_LOST = 15,
    VERSION_MISMATCH = 18,
    ARGUMENT_VERSION_MISMATCH = 25,
};
enum { TOPOLOGY_INTERNAL = 0, TOPOLOGY_SINGLE = 10, TOPOLOGY_SYSTEM = 50 };
enum { P2P_INDEX_NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
enum { MEMORY_V2 = 0x02000028, MOST_SLICES = 7 };

/* The display belongs to a process that always exists. Linux gives out no PID above 2**22. */
enum { DISPLAY_PID = 1, FOREIGN_PID_OFFSET = 1 << 22 };

typedef struct {
    uint64_t total, free, used;
} Memory;

typedef struct {
    unsigned version;
    uint64_t total, reserved, free, used;
} MemoryV2;

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

typedef struct {
    unsigned pid;
    uint64_t bytes;
    unsigned gpu_instance, compute_instance;
} Process;

typedef struct {
    unsigned pid;
    uint64_t bytes;
} ProcessV1;

typedef struct {
    unsigned gpu, memory;
} Utilization;

/* Each entry point opens with one of these, so that a test can switch it off by name. */
#define ENTER() TRY(check_call(__func__))
#define ENTER_WITH(device) \
    ENTER();               \
    TRY(check_device(device))

static _Atomic int users;

static void forget_users(void) { users = 0; }

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_users);
}

/* As with the real driver, a call waits for as long as its process is locked for parking. */
static void wait_while_locked(void) {
    for (int64_t i = 0; machine->checkpoint_us != NONE && i < context_count(); i++) {
        Context *context = &machine->contexts[i];
        while (context->parking && context->pid == getpid() && holder(context) > 0) usleep(1000);
    }
}

static int check_call(const char *name) {
    if (!users) return UNINITIALIZED;
    wait_while_locked();
    char entry[80];
    snprintf(entry, sizeof entry, "<%s>", name);
    return strstr(machine->unsupported, entry) ? NOT_SUPPORTED : SUCCESS;
}

static int check_device(Device *device) {
    if (device < machine->devices || device >= machine->devices + machine->device_count)
        return INVALID_ARGUMENT;
    return card_of(device)->lost ? GPU_IS_LOST : SUCCESS;
}

static int copy_text(char *buffer, unsigned size, const char *text) {
    if (strlen(text) >= size) return INSUFFICIENT_SIZE;
    strcpy(buffer, text);
    return SUCCESS;
}

/* The library and the system */

static int start(void) {
    if (!attach()) return DRIVER_NOT_LOADED;
    if (machine->init_error) return machine->init_error;
    /* The real one does this too, which is why a loaded libcuda proves nothing. */
    dlopen("libcuda.so.1", RTLD_NOW);
    users++;
    return SUCCESS;
}

int nvmlInit(void) { return start(); }
int nvmlInit_v2(void) { return start(); }
int nvmlInitWithFlags(unsigned flags) { return start(); }

int nvmlShutdown(void) {
    ENTER();
    users--;
    return SUCCESS;
}

const char *nvmlErrorString(int code) {
    switch (code) {
        case SUCCESS: return "Success";
        case UNINITIALIZED: return "Uninitialized";
        case INVALID_ARGUMENT: return "Invalid Argument";
        case NOT_SUPPORTED: return "Not Supported";
        case NO_PERMISSION: return "Insufficient Permissions";
        case NOT_FOUND: return "Not Found";
        case INSUFFICIENT_SIZE: return "Insufficient Size";
        case DRIVER_NOT_LOADED: return "Driver Not Loaded";
        case GPU_IS_LOST: return "GPU is lost";
        case VERSION_MISMATCH: return "Driver/library version mismatch";
        case ARGUMENT_VERSION_MISMATCH: return "Argument version mismatch";
        default: return "Unknown Error";
    }
}

int nvmlSystemGetDriverVersion(char *buffer, unsigned size) {
    ENTER();
    return copy_text(buffer, size, machine->driver);
}

int nvmlSystemGetCudaDriverVersion(int *version) {
    ENTER();
    *version = machine->cuda_version;
    return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    ENTER();
    *version = machine->cuda_version;
    return SUCCESS;
}

/* Finding and describing devices */

static int hand_out(Device *device, Device **handle) {
    TRY(check_device(device));
    *handle = device;
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER();
    *count = machine->gpu_count;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **handle) {
    ENTER();
    if (index >= machine->gpu_count) return INVALID_ARGUMENT;
    return hand_out(&machine->devices[index], handle);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **handle) {
    ENTER();
    for (int i = 0; i < machine->device_count; i++)
        if (strcmp(machine->devices[i].uuid, uuid) == 0)
            return hand_out(&machine->devices[i], handle);
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *text, Device **handle) {
    ENTER();
    unsigned bus;
    if (sscanf(text, "%*x:%x:", &bus) != 1) return INVALID_ARGUMENT;
    for (Device *card = machine->devices; card < machine->devices + machine->gpu_count; card++)
        if (bus_of(card) == bus) return hand_out(card, handle);
    return NOT_FOUND;
}

/* A card's place in the machine, or a slice's place on its card. */
static unsigned index_of(const Device *device) {
    unsigned index = 0;
    for (const Device *other = machine->devices; other < device; other++)
        index += other->parent == device->parent;
    return index;
}

int nvmlDeviceGetIndex(Device *device, unsigned *index) {
    ENTER_WITH(device);
    *index = index_of(device);
    return SUCCESS;
}

int nvmlDeviceGetUUID(Device *device, char *buffer, unsigned size) {
    ENTER_WITH(device);
    return copy_text(buffer, size, device->uuid + (device->jetson ? strlen("GPU-") : 0));
}

int nvmlDeviceGetName(Device *device, char *buffer, unsigned size) {
    ENTER_WITH(device);
    return copy_text(buffer, size, device->name);
}

int nvmlDeviceGetPciInfo_v3(Device *device, PciInfo *info) {
    ENTER_WITH(device);
    if (device->jetson) return NOT_SUPPORTED;
    unsigned char bus = bus_of(device);
    *info = (PciInfo){.bus = bus, .device_id = 0x220410de};
    sprintf(info->legacy_bus_id, "0000:%02X:00.0", bus);
    sprintf(info->bus_id, "00000000:%02X:00.0", bus);
    return SUCCESS;
}

int nvmlDeviceGetComputeMode(Device *device, unsigned *mode) {
    ENTER_WITH(device);
    *mode = device->mode;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Device *device, int *major, int *minor) {
    ENTER_WITH(device);
    *major = device->major;
    *minor = device->minor;
    return SUCCESS;
}

int nvmlDeviceGetDisplayActive(Device *device, unsigned *active) {
    ENTER_WITH(device);
    *active = device->display > 0;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device *device, Utilization *rates) {
    ENTER_WITH(device);
    if (card_of(device)->slices) return NOT_SUPPORTED;
    *rates = (Utilization){0, 0}; /* No kernel ever runs. */
    return SUCCESS;
}

/* Memory */

static int check_memory(const Device *device) {
    return device->slices ? NO_PERMISSION : device->unified ? NOT_SUPPORTED : SUCCESS;
}

static int64_t in_use(const Device *device) {
    int64_t taken = used(device) + (device->file_cache == NONE ? 0 : device->file_cache);
    return taken < capacity(device) ? taken : capacity(device);
}

int nvmlDeviceGetNumaNodeId(Device *device, unsigned *node) {
    ENTER_WITH(device);
    *node = 1000;
    return device->file_cache == NONE ? NOT_SUPPORTED : SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *device, Memory *memory) {
    ENTER_WITH(device);
    TRY(check_memory(device));
    int64_t taken = in_use(device) + device->reserved;
    *memory = (Memory){device->memory, device->memory - taken, taken};
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(Device *device, MemoryV2 *memory) {
    ENTER_WITH(device);
    if (memory->version != MEMORY_V2) return ARGUMENT_VERSION_MISMATCH;
    TRY(check_memory(device));
    int64_t taken = in_use(device);
    *memory = (MemoryV2){
        MEMORY_V2, device->memory, device->reserved, capacity(device) - taken, taken};
    return SUCCESS;
}

/* Processes */

typedef enum { COMPUTE, GRAPHICS, MPS } Kind;

static unsigned instance_of(const Device *slice) { return index_of(slice) + 1; }

static Process describe(const Device *device, int pid, int64_t bytes) {
    bool slice = device->parent != NONE;
    return (Process){
        .pid = machine->pids == PIDS_FOREIGN ? pid + FOREIGN_PID_OFFSET : pid,
        .bytes = machine->process_memory ? bytes : UINT64_MAX,
        .gpu_instance = slice ? instance_of(device) : UINT32_MAX,
        .compute_instance = slice ? 0 : UINT32_MAX,
    };
}

static int list_processes(Kind kind, Device *device, unsigned *count, Process *list) {
    if (!machine->process_list) return NOT_SUPPORTED;
    if (device->slices) return NO_PERMISSION;
    bool shown = machine->pids != PIDS_HIDDEN;
    unsigned room = list ? *count : 0, found = 0;
    if (shown && kind == GRAPHICS && device->display && found++ < room)
        list[0] = describe(device, DISPLAY_PID, device->display);
    for (int64_t i = 0; kind == COMPUTE && i < context_count(); i++) {
        Context *context = &machine->contexts[i];
        if (context->stage != STAGE_ACTIVE) continue;
        if (&machine->devices[context->device] != device) continue;
        context->reader = getpid();
        if (!shown) continue;
        int64_t bytes = context->held;
        int pid = holder(context);
        if (pid > 0 && found++ < room) list[found - 1] = describe(device, pid, bytes);
    }
    *count = found;
    return found > room ? INSUFFICIENT_SIZE : SUCCESS;
}

/* Callers leave spare room in their lists, which is why the real fault did not crash them. */
static int list_widely(Kind kind, Device *device, unsigned *count, Process *list) {
    unsigned room = *count;
    TRY(list_processes(kind, device, count, list));
    if (!machine->wide_entries || !list) return SUCCESS;
    if (*count * 32 > room * sizeof *list) return INSUFFICIENT_SIZE;
    for (unsigned i = *count; i-- > 0;) {
        memmove((char *)list + 32 * i, &list[i], sizeof *list);
        memset((char *)list + 32 * i + sizeof *list, 0, 32 - sizeof *list);
    }
    return SUCCESS;
}

#define PROCESS_LIST(name, kind)                               \
    int name(Device *device, unsigned *count, Process *list) { \
        ENTER_WITH(device);                                    \
        return list_widely(kind, device, count, list);         \
    }

PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v2, COMPUTE)
PROCESS_LIST(nvmlDeviceGetComputeRunningProcesses_v3, COMPUTE)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, GRAPHICS)
PROCESS_LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, GRAPHICS)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, MPS)
PROCESS_LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, MPS)

/* The first version has shorter entries, and PyTorch still calls it. */
int nvmlDeviceGetComputeRunningProcesses(Device *device, unsigned *count, ProcessV1 *list) {
    ENTER_WITH(device);
    Process *full = list ? calloc(*count + 1, sizeof *full) : NULL;
    int result = list_processes(COMPUTE, device, count, full);
    for (unsigned i = 0; result == SUCCESS && i < *count; i++)
        list[i] = (ProcessV1){full[i].pid, full[i].bytes};
    free(full);
    return result;
}

typedef struct {
    unsigned pid;
    uint64_t time_us;
    unsigned sm, memory, encoder, decoder;
} Sample;

/* Processes that share a card's time fill it between them, however light each is by itself. Beside
 * a heavy one, a light one has no sample for two seconds out of three.
 */
static unsigned distort(Sample *list, unsigned count, uint64_t since) {
    unsigned sum = 0, heaviest = 0, kept = 0;
    for (unsigned i = 0; i < count; i++) {
        sum += list[i].sm;
        if (list[i].sm > heaviest) heaviest = list[i].sm;
    }
    if (count < 2 || !sum) return count;
    for (unsigned i = 0; i < count; i++) {
        if (heaviest >= 90 && list[i].sm < 50 && since / 1000000 % 3) continue;
        list[kept] = list[i];
        list[kept].sm = list[kept].sm * 93 / sum;
        kept++;
    }
    return kept;
}

/* Like the real one, it first asks for room even if there turns out to be no sample. */
int nvmlDeviceGetProcessUtilization(Device *device, Sample *list, unsigned *count, uint64_t since) {
    ENTER_WITH(device);
    if (device->parent != NONE) return NOT_SUPPORTED;
    unsigned room = *count, found = 0;
    *count = 100;
    if (!list) return INSUFFICIENT_SIZE;
    Context *last = NULL;
    for (int64_t i = 0; i < context_count() && found < room; i++) {
        Context *context = &machine->contexts[i];
        if (&machine->devices[context->device] != device) continue;
        if (context->stage == STAGE_ACTIVE && context->worked_us > (last ? last->worked_us : 0))
            last = context;
        if (context->worked_us <= since) continue;
        list[found++] = (Sample){describe(device, context->pid, 0).pid, context->worked_us, context->load};
    }
    found = distort(list, found, since);
    /* A quiet card goes on reporting its last user, at 0%. */
    if (!found && last && room) list[found++] = (Sample){describe(device, last->pid, 0).pid, since};
    *count = found;
    return found ? SUCCESS : NOT_FOUND;
}

/* MIG. A card without slices answers as one that has no such feature. */

int nvmlDeviceGetMigMode(Device *device, unsigned *current, unsigned *pending) {
    ENTER_WITH(device);
    if (!device->slices) return NOT_SUPPORTED;
    *current = *pending = 1;
    return SUCCESS;
}

int nvmlDeviceGetMaxMigDeviceCount(Device *device, unsigned *count) {
    ENTER_WITH(device);
    /* The most that the card could have, so callers must expect empty places. */
    *count = device->slices && device->slices < MOST_SLICES ? MOST_SLICES : device->slices;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(Device *device, unsigned index, Device **handle) {
    ENTER_WITH(device);
    if (!device->slices) return NOT_SUPPORTED;
    for (int i = machine->gpu_count; i < machine->device_count; i++) {
        Device *slice = &machine->devices[i];
        if (card_of(slice) == device && index_of(slice) == index) return hand_out(slice, handle);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstanceId(Device *device, unsigned *id) {
    ENTER_WITH(device);
    if (device->parent == NONE) return NOT_SUPPORTED;
    *id = instance_of(device);
    return SUCCESS;
}

/* Topology */

static bool joined(int64_t one, int64_t other) { return one != NONE && one == other; }

int nvmlDeviceGetP2PStatus(Device *one, Device *other, unsigned index, unsigned *status) {
    ENTER_WITH(one);
    TRY(check_device(other));
    bool reachable = joined(one->nvlink, other->nvlink) ||
                     (index != P2P_INDEX_NVLINK && joined(one->pcie_switch, other->pcie_switch));
    *status = reachable ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(Device *one, Device *other, unsigned *level) {
    ENTER_WITH(one);
    TRY(check_device(other));
    if (one == other) *level = TOPOLOGY_INTERNAL;
    else *level = joined(one->pcie_switch, other->pcie_switch) ? TOPOLOGY_SINGLE : TOPOLOGY_SYSTEM;
    return SUCCESS;
}

/* Questions about single links, which the stand-in does not model. PyTorch refuses to report an
 * out-of-memory error through a library that lacks them. */

int nvmlDeviceGetNvLinkRemoteDeviceType(Device *device, unsigned link, unsigned *type) {
    ENTER_WITH(device);
    return NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *device, unsigned link, PciInfo *info) {
    ENTER_WITH(device);
    return NOT_SUPPORTED;
}

int nvmlDeviceGetGpuFabricInfoV(Device *device, void *info) {
    ENTER_WITH(device);
    return NOT_SUPPORTED;
}
