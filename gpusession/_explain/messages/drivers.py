"""The driver is too old, half updated or broken."""

from ..causes import DRIVER, LIBRARY, VISIBILITY
from .rule import Rule

RULES = (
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
            "Driver does not support the required nvenc API version",
            "requires NVIDIA Driver release ... UNAVAILABLE",
            "libcuda.so.1: undefined symbol: cu",
            "undefined symbol: cuGetProcAddress",
            "undefined symbol: cuTensorMapEncode",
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
