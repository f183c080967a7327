"""The program's own mistakes, and failures that give no reason."""

from ..causes import ARCH, CONTENTION, DRIVER, FORK, LIBRARY, OWN_CODE, OWN_MEMORY, VISIBILITY
from .rule import Rule

RULES = (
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
            "InvalidArgumentError: Incompatible shapes",
            "InvalidArgumentError: indices[",
            "which is outside the valid range of",
            "index out of range in self",
            "IndexError: Target {n} is out of bounds",
            "Expected tensor for argument ... to have the same device",
            "module must have its parameters and buffers on device",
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
        {VISIBILITY: 24, DRIVER: 23, FORK: 22},
        (
            "failed call to cuInit",
            "cuInit failed",
            "Error at driver init",
            "Unexpected error from cudaGetDeviceCount",
            "Unable to get the number of gpus available",
            "Failed to initialize CUDA",
        ),
    ),
)
