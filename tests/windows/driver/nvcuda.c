/* As much of the CUDA driver as the probe asks, for the two cards of nvml.c.
 * It reads the process's own environment, where a pin has to arrive. */
#include <string.h>
#include <windows.h>

#define API __declspec(dllexport) int

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };

static int count, visible[2];

static int check(int ordinal) {
    if (!count) return NOT_INITIALIZED;
    return ordinal >= 0 && ordinal < count ? SUCCESS : INVALID_DEVICE;
}

API cuInit(unsigned flags) {
    char list[256];
    if (count) return SUCCESS;
    if (!GetEnvironmentVariableA("CUDA_VISIBLE_DEVICES", list, sizeof list)) strcpy(list, "0,1");
    for (char *entry = strtok(list, ","); entry && count < 2; entry = strtok(NULL, ",")) {
        if (strcmp(entry, "0") && strcmp(entry, "1")) break;
        visible[count++] = *entry - '0';
    }
    return count ? SUCCESS : NO_DEVICE;
}

API cuDeviceGetCount(int *result) {
    *result = count;
    return check(0);
}

API cuDeviceGetUuid(char *uuid, int ordinal) {
    if (check(ordinal)) return check(ordinal);
    memset(uuid, 0, 16);
    uuid[0] = visible[ordinal] + 1;
    return SUCCESS;
}

API cuDeviceTotalMem_v2(size_t *total, int ordinal) {
    *total = 8ULL << 30;
    return check(ordinal);
}

API cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active) {
    *flags = *active = 0;
    return check(ordinal);
}

API cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
    *value = 0;
    return check(ordinal);
}
