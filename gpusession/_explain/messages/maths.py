"""cuBLAS, cuDNN and their kin failed. They name the call that met a fault, seldom the fault."""

from ..causes import ARCH, CONTENTION, DRIVER, LIBRARY, OWN_CODE, OWN_MEMORY
from ..tables.meanings import WEIGHTS
from .rule import Rule

RULES = (
    Rule(
        {CONTENTION: 50, OWN_MEMORY: 48, LIBRARY: 44, OWN_CODE: 38},
        ("Blas handle not initialized",),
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
            "Failed to initialize <BLAS|BLASLT> support",
            "Unable to get Blas support",
        ),
    ),
    # XLA starts cuDNN before the program has computed anything.
    Rule(
        {LIBRARY: 48, CONTENTION: 46, DRIVER: 41, OWN_MEMORY: 40},
        (
            "DNN library initialization failed",
            "DNN library is not found",
            "Failed to initialize DNN support",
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
            "cuSolver internal error",
            "Unable to find a valid cuDNN algorithm",
            "No algorithm worked!",
            "Failed to determine best cudnn convolution algorithm",
            "No cuDNN plans can be built",
            "No <valid engine configs|execution plans support the graph>",
            "Autotuning failed for HLO",
            "No valid config found!",
            "All algorithms tried for .. failed",
        ),
    ),
    # TensorFlow checks shapes before it calls cuBLAS, which leaves the installation.
    Rule(
        {ARCH: 49, LIBRARY: 47},
        ("failed to run cuBLAS routine: CUBLAS_STATUS_NOT_SUPPORTED",),
    ),
    Rule(
        {LIBRARY: 46, ARCH: 42, OWN_MEMORY: 40},
        ("unable to find an engine to execute this computation",),
    ),
    # bitsandbytes says this when cuBLASLt has no 8-bit kernel for the card or the shapes.
    Rule(
        {ARCH: 50, OWN_MEMORY: 44, LIBRARY: 43, OWN_CODE: 36},
        ("cublasLt ran into an error", "Matmul Algo Heuristic didn't return algorithms"),
    ),
    # llama.cpp prints cuBLAS's messages as errors of CUDA.
    Rule(WEIGHTS["blas_internal"], ("CUDA error: an internal operation failed",)),
    Rule(
        WEIGHTS["blas_unsupported"], ("CUDA error: the requested functionality is not supported",)
    ),
)
