"""cuBLAS, cuDNN and their kin failed. They name the call that met a fault, seldom the fault."""

from ..causes import ARCH, CONTENTION, DRIVER, LIBRARY, OWN_CODE, OWN_MEMORY
from .rule import Rule

RULES = (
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
            "(cublas) Alloc failed",
            "the resource allocation failed",
        ),
    ),
    Rule(
        {CONTENTION: 50, OWN_MEMORY: 48, LIBRARY: 44, OWN_CODE: 38},
        (
            "CUBLAS_STATUS_NOT_INITIALIZED",
            "CUSPARSE_STATUS_NOT_INITIALIZED",
            "CUSOLVER_STATUS_NOT_INITIALIZED",
            "cublas runtime error : library not initialized",
            "(cublas) Library not initialized",
            "Blas handle not initialized",
            "the library was not initialized",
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
            "(cublas) Execution failed",
            "an access to GPU memory space failed",
            "cublas runtime error : an internal operation failed",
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
