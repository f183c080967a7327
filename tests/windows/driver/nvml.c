/* An NVML for two 8 GiB cards under WDDM, which lists processes but not what they hold.
 * STANDIN_USED_MIB is what is in use on GPU 0. Queries that are missing here fail in pynvml. */
#include <stdio.h>
#include <stdlib.h>

#define API __declspec(dllexport) int
#define MIB (1ULL << 20)
#define TOTAL (8192 * MIB)
#define DESKTOP_PID 4242

typedef unsigned long long Bytes;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } Memory2;
typedef struct { char legacy[16]; unsigned domain, bus, device; } Pci;
typedef struct { unsigned pid; Bytes used; unsigned gpu_instance, compute_instance; } Process;
enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7 };

static int cards[] = {0, 1};

static Bytes used(const int *card) {
    const char *setting = getenv("STANDIN_USED_MIB");
    return *card == 0 && setting ? atoi(setting) * MIB : 0;
}

/* The desktop's programs are listed as both drawing and computing. */
static int desktop(const int *card, unsigned *count, Process *list) {
    unsigned room = *count;
    *count = *card == 0;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (*count) *list = (Process){DESKTOP_PID, (Bytes)-1, -1, -1};
    return SUCCESS;
}

API nvmlInitWithFlags(unsigned flags) { return SUCCESS; }

API nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return SUCCESS;
}

API nvmlDeviceGetHandleByIndex_v2(unsigned index, int **card) {
    if (index > 1) return INVALID_ARGUMENT;
    *card = &cards[index];
    return SUCCESS;
}

API nvmlDeviceGetUUID(int *card, char *text, unsigned size) {
    snprintf(text, size, "GPU-%02x000000-0000-0000-0000-000000000000", *card + 1);
    return SUCCESS;
}

API nvmlDeviceGetName(int *card, char *text, unsigned size) {
    snprintf(text, size, "Stand-in 8G");
    return SUCCESS;
}

API nvmlDeviceGetPciInfo_v3(int *card, Pci *pci) {
    *pci = (Pci){.bus = *card + 1};
    return SUCCESS;
}

API nvmlDeviceGetMemoryInfo(int *card, Memory *memory) {
    *memory = (Memory){TOTAL, TOTAL - used(card), used(card)};
    return SUCCESS;
}

API nvmlDeviceGetMemoryInfo_v2(int *card, Memory2 *memory) {
    *memory = (Memory2){memory->version, TOTAL, 0, TOTAL - used(card), used(card)};
    return SUCCESS;
}

API nvmlDeviceGetDisplayActive(int *card, int *active) {
    *active = *card == 0;
    return SUCCESS;
}

API nvmlDeviceGetComputeRunningProcesses_v3(int *card, unsigned *count, Process *list) {
    return desktop(card, count, list);
}

API nvmlDeviceGetGraphicsRunningProcesses_v3(int *card, unsigned *count, Process *list) {
    return desktop(card, count, list);
}
