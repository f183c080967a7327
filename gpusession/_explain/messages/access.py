"""The process cannot reach the device: taken, hidden, shared by ranks, or lost in a fork."""

from ..causes import (
    CONTENTION,
    DRIVER,
    DUPLICATE,
    EXCLUSIVE,
    FORK,
    LIBRARY,
    MACHINE,
    OWN_CODE,
    VISIBILITY,
)
from .rule import Rule

RULES = (
    Rule(
        {EXCLUSIVE: 92},
        (
            "compute mode is set to EXCLUSIVE",
            "ComputeModeProhibited",
            "in compute-exclusive mode",
            "exclusive <|process |compute >mode .. <already in use|is busy>",
            "<is|are|running> in <exclusive|exclusive process|EXCLUSIVE_PROCESS|prohibited> <"
            "|compute >mode",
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
        ("Ignoring call to use({n}), GPU number",),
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
            "can't initialize the GPU in a subprocess if the parent",
            "Unable to handle autograd's threading in combination with fork",
            "Lightning can't create new processes if CUDA is already initialized",
            "CUDA has been initialized before the `notebook_launcher`",
            "ReselectionError: ... forked",
            "forked from pid {n} after CUDA driver init",
            "forked subprocess where CUDA has already been initialized",
            "Could not start distributed process. Libraries known to initialize",
            "Cannot <use|initialize> CUDA <in|after> <|a >fork",
        ),
    ),
    Rule(
        {FORK: 68, MACHINE: 40, DRIVER: 38, VISIBILITY: 30},
        (
            "CUDA: initialization error",
            "Status: initialization error",
            "Error 3: initialization error",
            "(3) : initialization error",
        ),
    ),
    Rule(
        {VISIBILITY: 76, EXCLUSIVE: 25},
        (
            "Invalid device id",
            "Bad device number {n}. Only",
            "invalid device index",
            "Invalid <GPU|CUDA device> <id|index|ordinal>",
            "invalid value for main_gpu",
            "GPU device may be out of range",
        ),
    ),
    Rule(
        {VISIBILITY: 72, DRIVER: 42, MACHINE: 38, LIBRARY: 34},
        (
            "No CUDA GPUs are available",
            "No visible GPU devices",
            "Found no NVIDIA driver on your system",
            "NVIDIA Driver was not detected",
            "libcuda.so.1: cannot open shared object file",
            "libcuda.so: cannot open shared object file",
            "libnvidia-ml.so.1: cannot open shared object file",
            "Could not load dynamic library 'nvcuda.dll'",
            "CUDA driver library cannot be found",
            "could not select device driver",
            "no CUDA devices found",
            "No CUDA capable devices were detected",
            "could not find any GPU",
            "unknown or invalid runtime name: nvidia",
            "Unknown runtime specified nvidia",
            "<nvidia-container-runtime|nvidia-container-runtime-hook> .. <executable file not found"
            "|no such file>",
            "no runtime for 'nvidia' is configured",
            "nvidia-container-cli: device error",
            "no GPUs found",
            "No supported gpu backend found",
            "no platforms that are instances of gpu are present",
            "cuInit: UNKNOWN ERROR (303)",
            "Failed to open libcuda.so.1",
            "cuda driver can't be loaded",
            "no compatible GPUs were discovered",
            "no usable GPU found",
            "no GPU resources available",
            "GPUs requested but none are available",
            "there are no visible CUDA devices",
            "Failed to infer device type",
            "0 active drivers ([])",
            "unresolvable CDI devices",
            "WSL environment detected but no adapters were found",
            "nvidia-container-cli: .. unknown device",
            "<Error|Exception>: <No|Found no|Could not find a|Cannot find a> <|NVIDIA |CUDA "
            "|CUDA-capable |available |visible ><GPU|CUDA device>",
            "Cannot load <libcuda.so|nvcuda.dll|libnvidia-encode|libnvcuvid>",
            "couldn't find libnvidia-ml.so",
            "/dev/nvidia<ctl|{n}|-uvm> .. <Permission denied|Operation not permitted>",
            "Permission denied .. /dev/nvidia",
            "NvRmMemInitNvmap failed",
            "because no GPU is detected",
            "Must have at least one device",
            "No GPU <is |was |><detected|available>. <Exiting|Aborting>",
            "No visible GPU is found",
            "can not run on your system since the accelerator is not available",
            "ProcessGroupNCCL is only supported with GPUs",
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
            "is larger than the number of available GPUs",
            "number of required GPUs exceeds the total number of available",
            "Cannot provide a placement group requiring {n} GPUs",
            "local<_| >rank {n} is out of bounds",
            "exceeds assigned_physical_gpu_ids count",
            "is out of range for assigned_physical_gpu_ids",
            "is not visible (CUDA_VISIBLE_DEVICES",
            "but this machine only has {n} GPUs",
            "No slot '{n}' specified on host",
            "CUDA_VISIBLE_DEVICES contains <|an >invalid",
            "Device id must be less than GPU count",
            "Device {n} is not recognized, available devices are",
            "<GPU|device|CUDA device> <|id |index |ordinal >{n} <is out of range|does not exist"
            "|is not available>",
            "requested {n} GPUs .. only {n}",
        ),
    ),
    Rule(
        {VISIBILITY: 48, DRIVER: 46, MACHINE: 44},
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
            "Backend 'cuda' failed to initialize",
            "Unknown backend <cuda|gpu>",
            "Could not satisfy explicit device specification",
        ),
    ),
    Rule(
        {DUPLICATE: 96},
        (
            "Duplicate GPU detected",
            "Duplicated GPU device is not allowed",
            "Multiple ranks are using the same GPU",
            "Multiple Ranks are using the same GPU/Partition",
            "Device ID's (GPU) must be unique",
            "ranks <are bound to|are assigned to|were assigned> the same <GPU|CUDA device>",
            "more than one <rank|process> per GPU is not",
        ),
    ),
    Rule(
        {DUPLICATE: 56, OWN_CODE: 36, VISIBILITY: 30},
        (
            "invalid usage (run with NCCL_DEBUG",
            "invalid usage, NCCL version",
        ),
    ),
    # PyTorch prints this for error 3, which a child of a fork gets and so does a broken driver.
    Rule(
        {FORK: 54, DRIVER: 52, VISIBILITY: 50, MACHINE: 48},
        ("CUDA driver initialization failed",),
    ),
    # The container's runtime could not prepare the driver.
    Rule(
        {VISIBILITY: 50, DRIVER: 48, MACHINE: 46},
        ("nvidia-container-cli: <initialization|mount|detection|requirement|ldcache> error",),
    ),
    # Numba looks for libcuda itself, and in WSL it may find a Linux driver's copy first.
    Rule({VISIBILITY: 72, LIBRARY: 46}, ("Call to cuInit results in CUDA_ERROR_NO_DEVICE",)),
    # A container loses its cards when systemd reloads its cgroups.
    Rule({VISIBILITY: 72, MACHINE: 62}, ("Failed to initialize NVML: Unknown Error",)),
    Rule(
        {VISIBILITY: 44, OWN_CODE: 40, DRIVER: 34},
        (
            "Expected a cuda device, but got: cpu",
            "CL_PLATFORM_NOT_FOUND_KHR",
            "nvidia-smi: <command |>not found",
        ),
    ),
    # XLA leaves out a card on which it cannot make a context, as well as one that it cannot see.
    Rule(
        {VISIBILITY: 66, CONTENTION: 54, DRIVER: 52, EXCLUSIVE: 40},
        ("no supported devices found for platform CUDA",),
    ),
    # Before version 2.5, NCCL did not check for two ranks on one card.
    Rule(
        {DUPLICATE: 34, LIBRARY: 33, DRIVER: 32},
        ("unhandled cuda error, NCCL version 2.4.",),
    ),
)
