"""What each message means, as weights for the causes that it can have.

The weights are judgements, not frequencies: 80 and over where a message names its cause, about 50
where it has several. Within a rule, the first phrase that is found is quoted as the evidence.
"""

from __future__ import annotations

from dataclasses import dataclass

from .causes import (
    ARCH,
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


@dataclass(frozen=True)
class Rule:
    weights: dict[str, int]
    phrases: tuple[str, ...]
    fix: str = ""  # Replaces the usual fix of the rule's first cause.


_MEMORY = (
    # The allocator ran dry. Whose memory it was is for `memory` to say, where there are figures.
    Rule(
        {OWN_MEMORY: 62, CONTENTION: 45},
        (
            "CUDA out of memory",
            "OOM when allocating",
            "Tried to allocate {size} (GPU",
            "Tried to allocate {size}. GPU",
            "ran out of memory trying to allocate {size} (rounded",
            "ran out of memory trying to allocate {size}. Current",
            "ran out of memory trying to allocate {size}. See",
            "Out of memory while trying to allocate",
            "Out of memory allocating {n}",
            "RESOURCE_EXHAUSTED: Out of memory",
            "Resource exhausted: Out of memory",
            "RESOURCE_EXHAUSTED: Failed to allocate",
            "ResourceExhaustedError: ... failed to allocate memory",
            "Failed to allocate request for",
            "Dst tensor is not initialized",
            "torch.OutOfMemoryError",
            "cuda.OutOfMemoryError",
            "cuda.memory.OutOfMemoryError",
            "OutOfMemoryError: Allocation on device",
            "would exceed allowed memory",
            "Error allocating {n} bytes of device memory",
            "Failed to allocate memory for requested buffer",
            "is smaller than requested bytes of",
            "std::bad_alloc: out_of_memory",
            "cuMemAlloc failed: out of memory",
            "cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY",
            "cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY",
            "cudaMalloc failed: out of memory",
            "cudaSuccess (2 vs. 0)",
            "CUFFT_ALLOC_FAILED",
            "No available memory for the cache blocks",
            "larger than the maximum number of tokens that can be stored in KV cache",
            "larger than the available KV cache memory",
        ),
    ),
    Rule(
        {OWN_MEMORY: 57, CONTENTION: 54},
        (
            "cuda runtime error (2)",
            "cudaErrorMemoryAllocation",
            "CUDA failure 2: out of memory",
            "CUDA failure 'out of memory'",
            "Cuda failure 2 'out of memory'",
            "CUDA Runtime (out of memory)",
            "CUDA: out of memory",
        ),
    ),
    # The driver itself refused, which mostly happens before the job holds anything.
    Rule(
        {CONTENTION: 58, OWN_MEMORY: 52},
        (
            "CUDA error: out of memory",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "CNMEM_STATUS_OUT_OF_MEMORY",
            "Error 2: out of memory",
            "Status: out of memory",
        ),
    ),
    # There was no room even for a context.
    Rule(
        {CONTENTION: 78, OWN_MEMORY: 35},
        (
            "cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY",
            "cuDevicePrimaryCtxRetain results in CUDA_ERROR_OUT_OF_MEMORY",
            "cuDevicePrimaryCtxRetain failed: out of memory",
            "cuCtxCreate failed: out of memory",
            "cuCtxCreate: CUDA_ERROR_OUT_OF_MEMORY",
            "implicit initialization on GPU:{n} failed. Status: out of memory",
            "mem_get_info ... CUDA error: out of memory",
            "set_device ... CUDA error: out of memory",
        ),
    ),
    Rule(
        {OWN_MEMORY: 90},
        ("Tried to allocate more than 1EB",),
    ),
    Rule(
        {CONTENTION: 88, OWN_MEMORY: 35},
        (
            "on startup is less than desired GPU memory utilization",
            "Error in memory profiling. Initial free memory",
            "The memory capacity is unbalanced",
        ),
    ),
)

_MATHS = (
    # A handle needs memory outside the framework's pool, and is the first call to meet an older
    # fault.
    Rule(
        {CONTENTION: 56, OWN_MEMORY: 52, OWN_CODE: 36, LIBRARY: 30},
        (
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
            "CUSOLVER_STATUS_ALLOC_FAILED",
            "CUSPARSE_STATUS_ALLOC_FAILED",
            "CURAND_STATUS_ALLOCATION_FAILED",
            "cublas runtime error : resource allocation failed",
        ),
    ),
    Rule(
        {CONTENTION: 50, OWN_MEMORY: 48, LIBRARY: 44, OWN_CODE: 38},
        (
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUSPARSE_STATUS_NOT_INITIALIZED",
            "CUSOLVER_STATUS_NOT_INITIALIZED",
            "cublas runtime error : library not initialized",
        ),
    ),
    # PyTorch takes memory only as it goes, so a fault in an earlier kernel is as likely as a full
    # card.
    Rule(
        {OWN_MEMORY: 57, CONTENTION: 55, OWN_CODE: 54},
        (
            "CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate",
            "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate",
        ),
    ),
    Rule(
        {CONTENTION: 54, LIBRARY: 44, OWN_MEMORY: 42},
        (
            "failed to create cublas handle",
            "Could not create cudnn handle: CUDNN_STATUS_INTERNAL_ERROR",
            "cuSolverDN instance",
            "gpusolverDnCreate(&handle) failed",
            "cusolverDnCreate(&handle) failed",
            "when calling `cusolverDnCreate",
        ),
    ),
    Rule(
        {LIBRARY: 48, CONTENTION: 46, OWN_MEMORY: 40, DRIVER: 36},
        (
            "CUDNN_STATUS_NOT_INITIALIZED",
            "DNN library initialization failed",
            "DNN library is not found",
        ),
    ),
    # These follow from a handle that could not be made, so they yield to whatever says why.
    Rule(
        {CONTENTION: 42, LIBRARY: 40, ARCH: 36, OWN_MEMORY: 34},
        (
            "Blas GEMM launch failed",
            "Blas SGEMM launch failed",
            "Blas xGEMM launch failed",
            "Blas xGEMMBatched launch failed",
            "Blas GEMV launch failed",
        ),
    ),
    Rule(
        {CONTENTION: 42, LIBRARY: 40, OWN_MEMORY: 36, ARCH: 30},
        (
            "Failed to get convolution algorithm",
            "cuDNN launch failure",
            "without BLAS support",
            "No BLAS support for stream",
            "Fail to find the dnn implementation",
        ),
    ),
    Rule(
        {OWN_MEMORY: 44, CONTENTION: 42, LIBRARY: 40, OWN_CODE: 30, ARCH: 26},
        (
            "CUDNN_STATUS_INTERNAL_ERROR",
            "CUSOLVER_STATUS_INTERNAL_ERROR",
            "cuSolver internal error",
            "Unable to find a valid cuDNN algorithm",
            "No algorithm worked!",
            "Failed to determine best cudnn convolution algorithm",
        ),
    ),
    Rule(
        {ARCH: 47, LIBRARY: 46, OWN_CODE: 45, OWN_MEMORY: 30},
        (
            "CUBLAS_STATUS_EXECUTION_FAILED",
            "CUDNN_STATUS_EXECUTION_FAILED",
            "CUSOLVER_STATUS_EXECUTION_FAILED",
            "CUSPARSE_STATUS_EXECUTION_FAILED",
            "CUDNN_STATUS_MAPPING_ERROR",
            "CUBLAS_STATUS_MAPPING_ERROR",
            "CURAND_STATUS_LAUNCH_FAILURE",
            "the GPU program failed to execute",
        ),
    ),
    Rule(
        {OWN_CODE: 44, LIBRARY: 42, OWN_MEMORY: 36, ARCH: 28},
        (
            "CUBLAS_STATUS_INTERNAL_ERROR",
            "CUBLAS_STATUS_NOT_SUPPORTED",
        ),
    ),
    # TensorFlow checks shapes before it calls cuBLAS, which leaves the installation.
    Rule(
        {ARCH: 49, LIBRARY: 47},
        ("failed to run cuBLAS routine: CUBLAS_STATUS_NOT_SUPPORTED",),
    ),
    Rule(
        {LIBRARY: 50, OWN_CODE: 48, ARCH: 25},
        ("CUBLAS_STATUS_INVALID_VALUE",),
    ),
    Rule(
        {LIBRARY: 46, ARCH: 42, OWN_MEMORY: 40},
        (
            "CUFFT_INTERNAL_ERROR",
            "unable to find an engine to execute this computation",
        ),
    ),
    Rule(
        {OWN_CODE: 50, LIBRARY: 34, OWN_MEMORY: 30},
        (
            "CUDNN_STATUS_BAD_PARAM",
            "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED",
            "CUFFT_INVALID_SIZE",
        ),
    ),
)

_BUILDS = (
    Rule(
        {ARCH: 92},
        (
            "no kernel image is available",
            "is not compatible with the current PyTorch installation",
            "PyTorch no longer supports this GPU",
            "cudaErrorNoKernelImageForDevice",
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
            "no binary for GPU",
            "CUBLAS_STATUS_ARCH_MISMATCH",
            "CUDNN_STATUS_ARCH_MISMATCH",
            "CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH",
            "CUSPARSE_STATUS_ARCH_MISMATCH",
            "CUSOLVER_STATUS_ARCH_MISMATCH",
            "CURAND_STATUS_ARCH_MISMATCH",
            "Unsupported gpu architecture",
            "is not defined for option 'gpu-name'",
            "is not defined for option 'gpu-architecture'",
            "invalid value for --gpu-architecture",
            "Unknown CUDA arch",
            "minimum required Cuda capability",
            "Minimum and Maximum cuda capability supported by this version",
            "minimum cuda capability supported by this library",
            "was built for ... which is of compute capability",
            "which is of compute capability ... was built for",
            "requires CUDA_VERSION >=",
            "only supports Ampere GPUs or newer",
            "only supported on GPUs with compute capability",
            "only supports devices of CUDA Capability",
            "requires .target sm_",
            "is not supported for the current GPU. Minimum capability",
            "has no device code compatible with CUDA arch",
            "ptxas does not support CC",
            "is for sm{n}-sm{n}, but was built for",
        ),
    ),
    Rule(
        {ARCH: 80, LIBRARY: 40},
        (
            "invalid device function",
            "cudaErrorInvalidDeviceFunction",
        ),
    ),
    # Alone this is a slow start, but it explains a failure that follows.
    Rule(
        {ARCH: 66},
        ("was not built with CUDA kernel binaries compatible with compute capability",),
    ),
    Rule(
        {ARCH: 58, DRIVER: 48, LIBRARY: 40},
        (
            "CUDA_ERROR_INVALID_PTX",
            "cudaErrorInvalidPtx",
            "a PTX JIT compilation failed",
            "device kernel image is invalid",
            "CUDA_ERROR_INVALID_IMAGE",
            "cudaErrorInvalidKernelImage",
            "gpusession.errors.IncompatibleError",
        ),
    ),
    Rule(
        {LIBRARY: 94},
        (
            "Loaded runtime CuDNN library: {version} but source was compiled with: {version}",
            "Loaded runtime CuDNN library",
            "cuDNN version incompatibility",
            "cuDNN version mismatch",
            "CUDNN_STATUS_VERSION_MISMATCH",
            "CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH",
            "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
            "Mixed dnn version",
            "mismatches the version that was used to compile",
            "compiled with different CUDA versions",
            "compiled with different CUDA major versions",
            "does not match the version torch was compiled with",
            "does not match the version used to compile Pytorch",
            "but JAX was built against version",
            "Outdated {lib} installation found",
            "Outdated CUDA installation found",
            "Is it installed? ... Falling back to cpu",
            "multiple CuPy packages are installed",
            "undefined symbol: cublas",
            "undefined symbol: cudnn",
            "undefined symbol: cuda",
            "undefined symbol: __cuda",
            "undefined symbol: cusparse",
            "undefined symbol: nccl",
            "undefined symbol: __nvJitLink",
            "undefined symbol: ... version lib{lib}.so",
            "lib{lib}.so ... undefined symbol",
            "not defined in file lib{lib}",
            "version `lib{lib}.so ... not found",
        ),
    ),
    Rule(
        {LIBRARY: 82},
        (
            "Cannot dlopen some GPU libraries",
            "Could not load library lib{lib}",
            "Could not load library {lib}",
            "Could not locate {lib}",
            "Unable to load any of {libcudnn",
            "Cannot load symbol cudnn",
            "Cannot load symbol cublas",
            "Could not locate zlibwapi.dll",
            "ImportError: lib{lib}.so",
            "OSError: lib{lib}.so",
            "RuntimeError: lib{lib}.so",
            "Original error: lib{lib}.so",
            "error while loading shared libraries: lib{lib}",
            "Could not find '{lib}64_",
            "Library lib{lib}.so ... is not found or cannot be loaded",
            "Library {lib}64_ ... is not found or cannot be loaded",
            'Error loading ... {lib}64_{n}.dll" or one of its dependencies',
            "lib{lib}.so ... not found in the system path",
            "failed to open libnvrtc-builtins",
            "failed to open nvrtc-builtins",
            "CuPy failed to load",
            "Failed to load library libonnxruntime_providers_cuda",
            "Failed to create CUDAExecutionProvider",
            "LoadLibrary failed with error 126 ... onnxruntime_providers_cuda",
            "libdevice not found at",
            "libNVVM cannot be found",
            "CUDA Setup failed despite",
            "undefined symbol: _ZN3c10",
            "undefined symbol: _ZNK3c10",
            "undefined symbol: _ZN2at",
            "undefined symbol: _ZN5torch",
            "CUDNN_STATUS_RUNTIME_PREREQUISITE_MISSING",
        ),
    ),
    # TensorFlow goes on after these, and looks for the runtime even where no GPU is wanted.
    Rule(
        {LIBRARY: 64},
        (
            "Couldn't open CUDA library lib{lib}",
            "Couldn't open CUDA library {lib}",
            "Could not dlopen library 'libcudnn",
            "Could not dlopen library 'libcublas",
            "Could not load dynamic library 'libcudnn",
            "Could not load dynamic library 'libcublas",
            "Could not load dynamic library 'libcusolver",
            "Could not load dynamic library 'libcusparse",
            "Could not load dynamic library 'cudnn64",
            "Could not load dynamic library 'cublas64",
            "Could not load dynamic library 'cusolver64",
            "libcudnn.so.{n}: cannot open shared object file",
            "libcublas.so.{version}: cannot open shared object file",
            "libcublasLt.so.{n}: cannot open shared object file",
            "libnvrtc.so.{version}: cannot open shared object file",
            "lib{lib}.so: cannot open shared object file",
            "named symbol not found",
            "CUDA_ERROR_NOT_FOUND",
        ),
    ),
    Rule(
        {LIBRARY: 66, VISIBILITY: 40},
        (
            "Torch not compiled with CUDA enabled",
            "a CUDA-enabled jaxlib is not installed",
        ),
        "Install a build of the framework with CUDA support; this one is for the CPU only.",
    ),
)

_DRIVERS = (
    Rule(
        {DRIVER: 95},
        (
            "Driver/library version mismatch",
            "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
            "NVMLError_LibRmVersionMismatch",
            "RM has detected an NVML/RM version mismatch",
            "NVRM: API mismatch",
            "does not match DSO version",
            "driver version is insufficient for CUDA runtime version",
            "cudaErrorInsufficientDriver",
            "CUDA_ERROR_INSUFFICIENT_DRIVER",
            "NVIDIA driver on your system is too old",
            "forward compatibility was attempted on non supported HW",
            "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
            "cudaErrorCompatNotSupportedOnDevice",
            "unsupported display driver / cuda driver combination",
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
            "cudaErrorSystemDriverMismatch",
            "PTX was compiled with an unsupported toolchain",
            "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
            "cudaErrorUnsupportedPtxVersion",
            "Unsupported .version {version}; current version is",
            "API call is not supported in the installed CUDA driver",
            "cudaErrorCallRequiresNewerDriver",
            "unsatisfied condition: cuda>=",
            "Possibly insufficient driver version",
            "This container was built for NVIDIA Driver Release",
        ),
    ),
    Rule(
        {DRIVER: 76, VISIBILITY: 45},
        (
            "couldn't communicate with the NVIDIA driver",
            "NVML_ERROR_DRIVER_NOT_LOADED",
            "Driver Not Loaded",
            "NVMLError_DriverNotLoaded",
            "NVMLError_FunctionNotFound",
            "undefined symbol: nvml",
        ),
    ),
    Rule(
        {DRIVER: 80},
        (
            "system not yet initialized",
            "CUDA_ERROR_SYSTEM_NOT_READY",
            "cudaErrorSystemNotReady",
        ),
        "Start nvidia-fabricmanager, in the same version as the driver.",
    ),
    Rule(
        {DRIVER: 72, LIBRARY: 60, VISIBILITY: 40},
        (
            "CUDA driver is a stub library",
            "CUDA_ERROR_STUB_LIBRARY",
            "cudaErrorStubLibrary",
        ),
        "Take the toolkit's `stubs` folder off the library path, so that the driver's libcuda"
        " is loaded.",
    ),
    Rule(
        {DRIVER: 50, VISIBILITY: 40},
        (
            "CUDA unknown error",
            "cuInit: CUDA_ERROR_UNKNOWN",
            "cuInit results in CUDA_ERROR_UNKNOWN",
            "cuInit failed: unknown error",
            "CUDA error: unknown error",
            "cudaErrorUnknown",
            "GPU has fallen off the bus",
            "GPU is lost",
            "Unable to determine the device handle for GPU",
        ),
        "Look in `dmesg` for an Xid error, then reload the nvidia_uvm module or reboot.",
    ),
)

_ACCESS = (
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
            "Multiple ranks are using the same GPU",
            "Multiple Ranks are using the same GPU/Partition",
        ),
    ),
    Rule(
        {DUPLICATE: 56, OWN_CODE: 36, VISIBILITY: 30},
        (
            "ncclInvalidUsage",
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

_PROGRAMS = (
    # After a failed assertion every later call fails too, with whichever error its library has.
    Rule(
        {OWN_CODE: 93},
        (
            "device-side assert triggered",
            "cudaErrorAssert",
            "CUDA_ERROR_ASSERT",
            ", thread: ... Assertion",
            "srcIndex < srcSelectDimSize",
            "t >= 0 && t < n_classes",
        ),
    ),
    Rule(
        {OWN_CODE: 84},
        (
            "Expected all tensors to be on the same device",
            "and weight type (torch.",
            "can't convert cuda:{n} device type tensor to numpy",
            "can't convert CUDA tensor to numpy",
            "Expected object of backend CUDA but got",
            "Expected object of device type cuda but got",
            "mat1 and mat2 shapes cannot be multiplied",
            "mat1 dim 1 must match mat2 dim 0",
            "size mismatch, m1:",
            "must match the size of tensor b",
            "Matrix size-incompatible",
            "cannot pin 'torch.cuda",
            "Implicit conversion to a NumPy array is not allowed",
        ),
    ),
    Rule(
        {OWN_CODE: 74},
        (
            "devices cannot be modified after being initialized",
            "Memory growth cannot differ between GPU devices",
        ),
        "Configure the devices first, before any tensor, model or session is made.",
    ),
    Rule(
        {OWN_CODE: 60, LIBRARY: 32, ARCH: 28, OWN_MEMORY: 26},
        (
            "an illegal memory access was encountered",
            "CUDA_ERROR_ILLEGAL_ADDRESS",
            "cudaErrorIllegalAddress",
            "CUDA error: misaligned address",
            "CUDA_ERROR_MISALIGNED_ADDRESS",
            "unspecified launch failure",
            "CUDA_ERROR_LAUNCH_FAILED",
            "invalid configuration argument",
            "cudaErrorInvalidConfiguration",
            "too many resources requested for launch",
            "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
            "launch timed out and was terminated",
            "CUDA_ERROR_LAUNCH_TIMEOUT",
        ),
    ),
    Rule(
        {OWN_CODE: 42, ARCH: 38, LIBRARY: 30},
        (
            "an illegal instruction was encountered",
            "CUDA_ERROR_ILLEGAL_INSTRUCTION",
            "CUDA error: invalid argument",
            "(11) : invalid argument",
            "CUDA_ERROR_INVALID_VALUE",
        ),
    ),
    Rule(
        {OWN_CODE: 44, FORK: 40, ARCH: 26},
        (
            "invalid resource handle",
            "CUDA_ERROR_INVALID_HANDLE",
            "CUDA_ERROR_INVALID_CONTEXT",
            "invalid device context",
        ),
    ),
    Rule(
        {OWN_CODE: 70},
        (
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "on /job:localhost/replica:0/task:0/device:CPU:0 by allocator",
            "insufficient shared memory (shm)",
        ),
        "The host's memory ran out, not the GPU's. Use fewer workers or smaller batches; in "
        "Docker, raise --shm-size.",
    ),
)

CONTEXT = (
    # Healthy runs print these too. They count only for a cause that a failure already suggests.
    Rule(
        {EXCLUSIVE: 90},
        (
            "Exclusive_Process",
            "Exclusive_Thread",
            "MiB | {n}% E. Process",
            "MiB | {n}% E. Thread",
            "Compute Mode : Prohibited",
        ),
    ),
    Rule(
        {FORK: 80},
        (
            "multiprocessing/popen_fork.py",
            "ForkPoolWorker",
            "ForkProcess-",
            "in DataLoader worker process",
            "os.fork() was called",
            "could not retrieve CUDA device count",
        ),
    ),
    Rule(
        {VISIBILITY: 78},
        (
            "/dev/nvidia0 does not exist",
            "/proc/driver/nvidia/version does not exist",
            'CUDA_VISIBLE_DEVICES="-1"',
        ),
    ),
    Rule(
        {DRIVER: 60},
        (
            "which is older than the ptxas CUDA version",
            "which is older than the PTX compiler version",
        ),
    ),
    Rule(
        {CONTENTION: 68},
        ("Started server with target: grpc:",),
    ),
)

FAILURES = (*_MEMORY, *_MATHS, *_BUILDS, *_DRIVERS, *_ACCESS, *_PROGRAMS)
