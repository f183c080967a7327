"""The process cannot reach the device: taken, hidden, shared by ranks, or lost in a fork."""

from ..causes import (
    CONTENTION,
    DRIVER,
    DUPLICATE,
    EXCLUSIVE,
    FORK,
    LIBRARY,
    OWN_CODE,
    OWN_MEMORY,
    VISIBILITY,
)
from .rule import Rule

RULES = (
    Rule(
        {EXCLUSIVE: 78, CONTENTION: 50, FORK: 25},
        (
            "devices are busy or unavailable",
            "device(s) is/are busy or unavailable",
            "cudaErrorDevicesUnavailable",
            "CUDA_ERROR_DEVICE_UNAVAILABLE",
        ),
    ),
    Rule(
        {EXCLUSIVE: 92},
        (
            "exclusive-thread device already in use",
            "cudaErrorDeviceAlreadyInUse",
            "CUDA_ERROR_CONTEXT_ALREADY_IN_USE",
            "compute mode is set to EXCLUSIVE",
            "ComputeModeProhibited",
        ),
    ),
    # Older drivers call a taken exclusive card invalid, though the index was accepted a moment
    # before.
    Rule(
        {EXCLUSIVE: 75, VISIBILITY: 50, CONTENTION: 30},
        (
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_INVALID_DEVICE",
            "cuDevicePrimaryCtxRetain results in CUDA_ERROR_INVALID_DEVICE",
            "cuDevicePrimaryCtxRetain failed: invalid device",
            "cuCtxCreate: CUDA_ERROR_INVALID_DEVICE",
            "cuCtxCreate failed: invalid device",
            "Context: CUDA_ERROR_INVALID_DEVICE",
            "clCreateContext failed: INVALID_DEVICE",
        ),
    ),
    # A second selection, usually because the first card was taken.
    Rule(
        {EXCLUSIVE: 50, OWN_CODE: 40, VISIBILITY: 36},
        (
            "cannot set while device is active in this process",
            "cudaErrorSetOnActiveProcess",
            "Ignoring call to use({n}), GPU number",
        ),
    ),
    Rule(
        {EXCLUSIVE: 47, CONTENTION: 46, VISIBILITY: 44},
        ("Not using GPU. Initialisation of device",),
    ),
    Rule(
        {FORK: 96},
        (
            "Cannot re-initialize CUDA in forked subprocess",
            "CUDA initialized before forking",
            "CUDA was initialized before forking",
            "Unable to handle autograd's threading in combination with fork",
            "Lightning can't create new processes if CUDA is already initialized",
            "CUDA has been initialized before the `notebook_launcher`",
            "ReselectionError: ... forked",
        ),
    ),
    Rule(
        {FORK: 68, DRIVER: 38, VISIBILITY: 30},
        (
            "CUDA error: initialization error",
            "CUDA_ERROR_NOT_INITIALIZED",
            "cudaErrorInitializationError",
            "cuInit failed: initialization error",
            "cuDeviceGet failed: initialization error",
            "cuDeviceGet failed: not initialized",
            "cuCtxCreate failed: initialization error",
            "cuMemAlloc failed: initialization error",
            "cuMemAlloc failed: not initialized",
            "CUDA: initialization error",
            "CUDA failure 3: initialization error",
            "Cuda failure 'initialization error'",
            "number of gpus available: initialization error",
            "Status: initialization error",
            "Error 3: initialization error",
            "CUDA driver initialization failed",
            "cudaSuccess (3 vs. 0)",
            "(3) : initialization error",
        ),
    ),
    Rule(
        {VISIBILITY: 76, EXCLUSIVE: 25},
        (
            "invalid device ordinal",
            "Invalid device id",
            "Bad device number {n}. Only",
            "invalid device index",
        ),
    ),
    Rule(
        {VISIBILITY: 52, EXCLUSIVE: 48},
        (
            "CUDA_ERROR_INVALID_DEVICE (",
            "CUDA_ERROR_INVALID_DEVICE:",
            "cudaErrorInvalidDevice:",
        ),
    ),
    Rule(
        {VISIBILITY: 72, DRIVER: 42},
        (
            "No CUDA GPUs are available",
            "no CUDA-capable device is detected",
            "CUDA_ERROR_NO_DEVICE",
            "cudaErrorNoDevice",
            "cuInit failed: no device",
            "No visible GPU devices",
            "Found no NVIDIA driver on your system",
            "NVIDIA Driver was not detected",
            "libcuda.so.1: cannot open shared object file",
            "libcuda.so: cannot open shared object file",
            "libnvidia-ml.so.1: cannot open shared object file",
            "Could not load dynamic library 'nvcuda.dll'",
            "CUDA driver library cannot be found",
            "NVML Shared Library Not Found",
            "Failed to initialize NVML: Unknown Error",
            "Failed to initialize NVML: Insufficient Permissions",
            "GPU access blocked by the operating system",
            "could not select device driver",
            "No devices were found",
            "no CUDA devices found",
            "No CUDA capable devices were detected",
            "could not find any GPU",
            "unknown or invalid runtime name: nvidia",
            "nvidia-container-cli: device error",
            "no GPUs found",
            "No supported gpu backend found",
            "no supported devices found for platform CUDA",
            "but torch.cuda.is_available() is False",
            "no platforms that are instances of gpu are present",
        ),
    ),
    Rule(
        {VISIBILITY: 86},
        (
            "but torch.cuda.device_count() is {n}",
            "But your machine only has",
            "device >= 0 && device < num_gpus",
            "Invalid CUDA 'device=",
            "Invalid CUDA '--device",
            "You requested gpu: ... only has",
            "listed an invalid GPU id",
            "listed an invalid Device id",
            "Duplicate ids in CUDA_VISIBLE_DEVICES",
            "CUDA_VISIBLE_DEVICES is set to empty string",
            "invalid literal for int() with base 10: 'GPU-",
            "invalid literal for int() with base 10: 'MIG-",
        ),
    ),
    Rule(
        {VISIBILITY: 48, DRIVER: 46},
        (
            "Can't initialize NVML",
            "Failed to initialize NVML",
        ),
    ),
    Rule(
        {VISIBILITY: 50, LIBRARY: 44, OWN_CODE: 36},
        (
            "but available devices are",
            "No GPU/TPU found, falling back to CPU",
            "Unable to initialize backend 'cuda'",
        ),
    ),
    Rule(
        {DUPLICATE: 96},
        (
            "Duplicate GPU detected",
            "Duplicated GPU device is not allowed",
            "Multiple ranks are using the same GPU",
            "Multiple Ranks are using the same GPU/Partition",
        ),
    ),
    Rule(
        {DUPLICATE: 56, OWN_CODE: 36, VISIBILITY: 30},
        (
            "ncclInvalidUsage",
            "invalid usage (run with NCCL_DEBUG",
            "invalid usage, NCCL version",
            "NCCL_ERROR_INVALID_USAGE",
            "ncclCommInitRank failed: invalid usage",
        ),
    ),
    Rule(
        {DRIVER: 32, OWN_MEMORY: 31, LIBRARY: 30, VISIBILITY: 28},
        (
            "ncclUnhandledCudaError",
            "unhandled cuda error",
        ),
    ),
)
