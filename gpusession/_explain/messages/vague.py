"""Failures in a wrapper that `tables` does not know, and failures that give no reason."""

from ..causes import (
    ARCH,
    CONTENTION,
    DRIVER,
    FORK,
    LIBRARY,
    MACHINE,
    OWN_CODE,
    OWN_MEMORY,
    VISIBILITY,
)
from .rule import Rule

RULES = (
    # Any program could print these messages of CUDA's, but here they closely follow its name, or
    # the name of one of its source files. They yield to anything more certain.
    Rule({OWN_MEMORY: 50, CONTENTION: 49}, ("<CUDA|GPU|.cu> .. <: |(|error >out of memory",)),
    Rule(
        {FORK: 46, MACHINE: 40, DRIVER: 38, VISIBILITY: 30},
        ("<CUDA|.cu> .. <: |(|- >initialization error",),
    ),
    Rule({MACHINE: 42, DRIVER: 36, VISIBILITY: 34}, ("<CUDA|.cu> .. <: |(|- >unknown error",)),
    Rule(
        {OWN_CODE: 46, LIBRARY: 28, MACHINE: 26},
        ("<CUDA|GPU|.cu> .. misaligned address", "illegal memory access"),
    ),
    Rule(
        {OWN_CODE: 36, ARCH: 32, LIBRARY: 28},
        (".cu .. <: |(>invalid argument", "kernel launch .. invalid argument"),
    ),
    Rule({OWN_CODE: 50, LIBRARY: 49, ARCH: 40}, ("cuda.compiler.CompileException",)),
    # The last resort: a GPU call failed, and the log does not say how.
    Rule(
        {LIBRARY: 24, CONTENTION: 23, ARCH: 22},
        (
            "cublasSgemm failed",
            "cublasCreate failed",
            "failed to run cuBLAS routine",
            "Could not create cudnn handle",
            "cuDNN failed to initialize",
            "Could not initialize pygpu",
            "error initializing CUBLAS",
        ),
    ),
    Rule(
        {VISIBILITY: 24, DRIVER: 23, MACHINE: 22, FORK: 21},
        (
            "failed call to cuInit",
            "cuInit failed",
            "Error at driver init",
            "Unexpected error from cudaGetDeviceCount",
            "Unable to get the number of gpus available",
            "Failed to initialize CUDA",
            "CUDA initialization <failure|failed|error>",
            "<Could not|Unable to|Cannot> initialize CUDA",
            "cudaGetDeviceCount<|()> failed",
            "Detection of GPUs failed",
            "<Failed to|Unable to|Could not> <initialize|initialise|create> <|the |a ><CUDA|GPU>",
            "CudaSupportError:",
        ),
    ),
    Rule(
        {OWN_CODE: 20, LIBRARY: 19, ARCH: 18, OWN_MEMORY: 17},
        (
            "Error: <CUDA|cuDNN|cuBLAS|NCCL|CUDA driver|CUDA runtime> error",
            "Triton Error [CUDA]",
            "Failed to launch CUDA <kernel|graph>",
            "CUDA kernel <launch |>failed",
            "ggml-cuda.cu:{n}: CUDA error",
        ),
    ),
    # A program's own check of a call failed, and the error itself went unprinted.
    Rule(
        {OWN_MEMORY: 20, LIBRARY: 19, ARCH: 18, OWN_CODE: 17},
        (
            "<cuda.c|cuda.cpp>:{n}: .. check_error",
            "Faiss assertion .. <cudaSuccess|CUBLAS_STATUS_SUCCESS>' failed",
            "Check failed: ~ == <cudaSuccess|CUBLAS_STATUS_SUCCESS|CUDNN_STATUS_SUCCESS>",
            "A GPU-function failed to execute",
            "GPU sync failed",
            "CUDNN error executing",
            "Error Code 1: <Cask|Myelin|Cudnn|Cublas|Cuda Runtime|Cuda Driver>",
            "pycuda._driver.<LogicError|LaunchError|RuntimeError>: cu",
            "cudadrv.driver.<CudaAPIError|LinkerError>:",
        ),
    ),
    # An error of a program's own speaks of the GPU, in words that no rule knows.
    Rule(
        {LIBRARY: 16, VISIBILITY: 15, DRIVER: 14, ARCH: 13},
        (
            "<RuntimeError:|OSError:|Exception:|ERROR]> ~ <CUDA|cuDNN|NVIDIA|GPU> ~ <fail|not "
            "support|not found|error|unavailable|mismatch>",
            # Lines are joined, so without the article this would reach a GPU on the next line.
            "<RuntimeError:|OSError:|Exception:|ERROR]> ~ <failed to|unable to|could not|cannot> ~ "
            "the <CUDA|cuDNN|NVIDIA|GPU>",
        ),
    ),
    Rule(
        {OWN_MEMORY: 16, OWN_CODE: 15, ARCH: 14, LIBRARY: 13},
        ("<CUDA|GPU> ~ <fail|failed> to launch",),
    ),
)
