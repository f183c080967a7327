/* The part of CUDA's driver API that the stand-in's other files build on. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#include "try.h"

/* The runtime API gives these conditions the same numbers. */
enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    NOT_FOUND = 500,
    NOT_SUPPORTED = 801,
    DRIVER_MISMATCH = 803,
    UNKNOWN = 999,
};

enum {
    ATTRIBUTE_WARP = 10,
    ATTRIBUTE_MULTIPROCESSORS = 16,
    ATTRIBUTE_INTEGRATED = 18,
    ATTRIBUTE_COMPUTE_MODE = 20,
    ATTRIBUTE_PCI_BUS = 33,
    ATTRIBUTE_MAJOR = 75,
    ATTRIBUTE_MINOR = 76,
};

typedef struct Primary *CUcontext;

int cuInit(unsigned flags);
int cuDriverGetVersion(int *version);
int cuGetErrorName(int code, const char **name);
int cuGetErrorString(int code, const char **text);
int cuDeviceGetCount(int *count);
int cuDeviceGet(int *device, int ordinal);
int cuDeviceGetName(char *name, int size, int ordinal);
int cuDeviceGetPCIBusId(char *text, int size, int ordinal);
int cuDeviceGetUuid_v2(unsigned char uuid[16], int ordinal);
int cuDeviceTotalMem_v2(size_t *bytes, int ordinal);
int cuDeviceGetAttribute(int *value, int attribute, int ordinal);
int cuDeviceCanAccessPeer(int *can, int ordinal, int peer);
int cuDevicePrimaryCtxRetain(CUcontext *context, int ordinal);
int cuDevicePrimaryCtxRelease_v2(int ordinal);
int cuDevicePrimaryCtxGetState(int ordinal, unsigned *flags, int *active);
int cuCtxSetCurrent(CUcontext context);
int cuCtxGetCurrent(CUcontext *context);
int cuCtxGetDevice(int *ordinal);
int cuCtxGetStreamPriorityRange(int *least, int *greatest);
int cuMemAlloc_v2(uint64_t *pointer, size_t bytes);
int cuMemFree_v2(uint64_t pointer);
int cuMemGetInfo_v2(size_t *available, size_t *total);
