"""Errors that a program reports by number alone, as the names that `messages` knows."""

from collections.abc import Iterator

from .phrases import Seen, quote

# The runtime was renumbered in CUDA 10.1 to agree with the driver. Older numbers are listed
# too, since the frameworks of that time printed little else.
_CUDA = {
    2: "cudaErrorMemoryAllocation",
    3: "cudaErrorInitializationError",
    9: "cudaErrorInvalidConfiguration",
    **dict.fromkeys((8, 98), "cudaErrorInvalidDeviceFunction"),
    **dict.fromkeys((10, 101), "invalid device ordinal"),
    **dict.fromkeys((30, 999), "cudaErrorUnknown"),
    34: "cudaErrorStubLibrary",
    35: "cudaErrorInsufficientDriver",
    **dict.fromkeys((38, 100), "cudaErrorNoDevice"),
    46: "cudaErrorDevicesUnavailable",
    **dict.fromkeys((48, 209), "cudaErrorNoKernelImageForDevice"),
    **dict.fromkeys((59, 710), "cudaErrorAssert"),
    **dict.fromkeys((77, 700), "cudaErrorIllegalAddress"),
    200: "cudaErrorInvalidKernelImage",
    216: "cudaErrorDeviceAlreadyInUse",
    218: "cudaErrorInvalidPtx",
    222: "cudaErrorUnsupportedPtxVersion",
    303: "libcuda.so.1: cannot open shared object file",
    701: "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    702: "CUDA_ERROR_LAUNCH_TIMEOUT",
    716: "CUDA_ERROR_MISALIGNED_ADDRESS",
    719: "CUDA_ERROR_LAUNCH_FAILED",
    802: "cudaErrorSystemNotReady",
    803: "cudaErrorSystemDriverMismatch",
    804: "cudaErrorCompatNotSupportedOnDevice",
}
_CUBLAS = {
    1: "CUBLAS_STATUS_NOT_INITIALIZED",
    3: "CUBLAS_STATUS_ALLOC_FAILED",
    7: "CUBLAS_STATUS_INVALID_VALUE",
    8: "CUBLAS_STATUS_ARCH_MISMATCH",
    11: "CUBLAS_STATUS_MAPPING_ERROR",
    13: "CUBLAS_STATUS_EXECUTION_FAILED",
    14: "CUBLAS_STATUS_INTERNAL_ERROR",
    15: "CUBLAS_STATUS_NOT_SUPPORTED",
}
_TABLES = {
    **dict.fromkeys(
        (
            "cuda runtime error ({n})",
            "CUDA error {n}",
            "CUDA error: {n}",
            "CUDA error ({n})",
            "CUDA error code {n}",
            "CUDA error code={n}",
            "CUDA failure {n}",
            "CUDA driver error {n}",
            "CUDA initialization failure with error {n}",
            "CUDA initialization failure with error: {n}",
            "cudaGetDeviceCount returned {n}",
            "cudaSuccess ({n} vs. 0)",
            "cuInit returned {n}",
            "CUDA Runtime Error: {n}",
            "CUDA error: code {n}",
            "cudaError_t: {n}",
            "cuInit: UNKNOWN ERROR ({n})",
            "cuInit failed: {n}",
            "CudaAPIError: [{n}]",
        ),
        _CUDA,
    ),
    **dict.fromkeys(
        (
            "cuBLAS error {n}",
            "cuBLAS error: {n}",
            "CUBLAS failure {n}",
            "CUBLAS_STATUS_SUCCESS ({n} vs. 0)",
            "cublasSgemm failed ({n})",
            "cublasSgemv failed ({n})",
            "cuBLAS API failed with status {n}",
        ),
        _CUBLAS,
    ),
}
PHRASES = tuple(_TABLES)


def named(seen: Seen) -> Iterator[tuple[str, str]]:
    """Yield the name of each numbered error, with the evidence for it."""
    for phrase, table in _TABLES.items():
        for values in seen.get(phrase, ()):
            if name := table.get(int(values[0])):
                yield name, f'"{quote(phrase, values)}", which is {name}'
