/* The part of libcudart that TensorFlow's and PyTorch's allocators use, on top of libcuda.
 *
 * NVIDIA's own runtime cannot be used, as it talks to the driver through undocumented tables.
 */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "cuda.h"

/* Looked up on use: this library is preloaded, and must not bring libcuda into every process. */
#define DRIVER(name) ((__typeof__(&name))dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

/* A failure is also kept for cudaGetLastError. */
#define CHECK(call) TRY(remember(call))

static __thread int selected, last_error;

static int remember(int result) {
    if (result != SUCCESS) last_error = result;
    return result;
}

static int start(void) { return DRIVER(cuInit)(0); }

/* The runtime makes a context for whichever call first needs one. */
static int use(int ordinal) {
    TRY(start());
    CUcontext context;
    TRY(DRIVER(cuDevicePrimaryCtxRetain)(&context, ordinal));
    selected = ordinal;
    return DRIVER(cuCtxSetCurrent)(context);
}

static int need_context(void) {
    int ordinal;
    return DRIVER(cuCtxGetDevice)(&ordinal) == SUCCESS ? SUCCESS : use(selected);
}

/* Errors and versions */

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

const char *cudaGetErrorString(int code) {
    const char *text;
    return DRIVER(cuGetErrorString)(code, &text) == SUCCESS ? text : "unrecognized error code";
}

int cudaDriverGetVersion(int *version) { return DRIVER(cuDriverGetVersion)(version); }

int cudaRuntimeGetVersion(int *version) {
    *version = RUNTIME_VERSION;
    return SUCCESS;
}

static int refuse(void) { return NOT_SUPPORTED; }

/* PyTorch insists on finding a long list of driver calls, few of which its allocator makes. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    char newer[128] = "";
    strcat(strncat(newer, name, sizeof newer - sizeof "_v2"), "_v2");
    if (!(*function = dlsym(driver, newer))) *function = dlsym(driver, name);
    if (!*function) *function = refuse;
    if (status) *status = SUCCESS;
    return SUCCESS;
}

/* Devices */

int cudaGetDeviceCount(int *count) {
    *count = 0;
    CHECK(start());
    return remember(DRIVER(cuDeviceGetCount)(count));
}

int cudaSetDevice(int ordinal) { return remember(use(ordinal)); }

int cudaGetDevice(int *ordinal) {
    CHECK(start());
    if (DRIVER(cuCtxGetDevice)(ordinal) != SUCCESS) *ordinal = selected;
    return SUCCESS;
}

int cudaDeviceGetAttribute(int *value, int attribute, int ordinal) {
    CHECK(start());
    return remember(DRIVER(cuDeviceGetAttribute)(value, attribute, ordinal));
}

/* The head of cudaDeviceProp. CUDA 13 dropped some fields from it, and renamed the call. */
typedef struct {
    char name[256];
    unsigned char uuid[16], luid[12];
    size_t memory, shared_memory;
    int registers, warp;
    size_t pitch;
    int threads, block[3], grid[3];
#if RUNTIME_VERSION < 13000
    int clock;
#endif
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
#if RUNTIME_VERSION < 13000
    int overlap;
#endif
    int multiprocessors;
    char texture_limits[RUNTIME_VERSION < 13000 ? 192 : 180];
    int pci_bus;
} Properties;

#if RUNTIME_VERSION < 12000
enum { PROPERTIES_SIZE = 712 };
#elif RUNTIME_VERSION < 13000
#define cudaGetDeviceProperties cudaGetDeviceProperties_v2
enum { PROPERTIES_SIZE = 1032 };
#else
enum { PROPERTIES_SIZE = 1008 };
#endif

int cudaGetDeviceProperties(Properties *card, int ordinal) {
    CHECK(start());
    memset(card, 0, PROPERTIES_SIZE);
    CHECK(DRIVER(cuDeviceGetName)(card->name, sizeof card->name, ordinal));
    CHECK(DRIVER(cuDeviceGetUuid_v2)(card->uuid, ordinal));
    CHECK(DRIVER(cuDeviceTotalMem_v2)(&card->memory, ordinal));
    TRY(cudaDeviceGetAttribute(&card->major, ATTRIBUTE_MAJOR, ordinal));
    TRY(cudaDeviceGetAttribute(&card->minor, ATTRIBUTE_MINOR, ordinal));
    TRY(cudaDeviceGetAttribute(&card->warp, ATTRIBUTE_WARP, ordinal));
    TRY(cudaDeviceGetAttribute(&card->pci_bus, ATTRIBUTE_PCI_BUS, ordinal));
    return cudaDeviceGetAttribute(&card->multiprocessors, ATTRIBUTE_MULTIPROCESSORS, ordinal);
}

int cudaDeviceCanAccessPeer(int *can, int ordinal, int peer) {
    CHECK(start());
    return remember(DRIVER(cuDeviceCanAccessPeer)(can, ordinal, peer));
}

/* Memory */

int cudaMalloc(uint64_t *pointer, size_t bytes) {
    CHECK(need_context());
    *pointer = 0;
    return bytes ? remember(DRIVER(cuMemAlloc_v2)(pointer, bytes)) : SUCCESS;
}

int cudaFree(uint64_t pointer) {
    CHECK(need_context());
    return remember(DRIVER(cuMemFree_v2)(pointer));
}

int cudaMemGetInfo(size_t *available, size_t *total) {
    CHECK(need_context());
    return remember(DRIVER(cuMemGetInfo_v2)(available, total));
}

/* Streams: nothing is ever pending on one, and no graph is ever being captured. */

int cudaDeviceSynchronize(void) { return remember(need_context()); }
int cudaStreamSynchronize(void *stream) { return remember(need_context()); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    CHECK(need_context());
    return remember(DRIVER(cuCtxGetStreamPriorityRange)(least, greatest));
}

int cudaStreamIsCapturing(void *stream, int *capturing) {
    *capturing = 0;
    return remember(need_context());
}

/* Kernels: a launch fails aloud, so that no test can pass on a result that was never computed. */

int cudaLaunchKernel(void) { return remember(NOT_SUPPORTED); }
int cudaLaunchKernelExC(void) { return remember(NOT_SUPPORTED); }
int __cudaLaunchKernel(void) { return remember(NOT_SUPPORTED); }
