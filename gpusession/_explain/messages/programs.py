"""The program's own mistakes."""

from ..causes import (
    HOST_MEMORY_FIX,
    MACHINE,
    OWN_CODE,
    SHARED_MEMORY,
)
from .rule import Rule

RULES = (
    # After a failed assertion every later call fails too, with whichever error its library has.
    Rule(
        {OWN_CODE: 93},
        (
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
            "indices should be either on cpu or on the same device",
            "Input and <parameter|hidden> tensors are not at the same device",
            "Expected a 'cuda' device type for generator",
            "Pointer argument .. cannot be accessed from Triton",
            "Error: .. must be <on CUDA|a CUDA tensor>",
            "FlashAttention only <support|supports> fp16",
            "FlashAttention <forward|backward> only supports head dimension",
            "Invalid __<global|shared|local>__ <read|write> of size",
            "cudnn RNN backward can only be called in training mode",
            "mat1 and mat2 must have the same dtype",
            "Error: expected scalar type .. but found",
            "Cannot copy out of meta tensor",
            "is on CPU, but expected .. to be on GPU",
            "Expected object of type torch. .. but found type torch.",
            "_cuda' not implemented for",
            "CUDA Exception: Warp",
            "CUDA_EXCEPTION_{n}, <Warp|Lane|Device>",
            "Given groups={n}, weight of size",
            "Expected to have finished reduction in the prior iteration",
            "Expected to mark a variable ready only once",
            "Detected mismatch between collectives on ranks",
            "probability tensor contains either",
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
        {OWN_CODE: 70},
        (
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "on /job:localhost/replica:0/task:0/device:CPU:0 by allocator",
            "model requires more system memory",
            "Out of memory: Killed process",
            "oom-kill event",
            "oom_kill event",
            "Task was killed due to the node running low on memory",
            "DataLoader worker .. is killed by signal: Killed",
        ),
        HOST_MEMORY_FIX,
    ),
    # The ranks did not meet: one of them failed or fell behind, or the network is set up wrongly.
    Rule(
        {OWN_CODE: 44, MACHINE: 36, SHARED_MEMORY: 26},
        (
            "Watchdog caught collective operation timeout",
            "NCCL <operations have failed or timed out|communicator was aborted>",
            "NCCL WARN .. <Connection closed by remote peer|Connection refused|No route to host>",
            "NCCL WARN .. no <socket |>interface found",
            "NET/Socket : .. message truncated",
        ),
        "Look for an earlier error in the other ranks' logs, and check that every rank makes the "
        "same calls. Between machines, set NCCL_SOCKET_IFNAME to an interface that joins them.",
    ),
)
