"""The many ways in which a program's own checks say the same few things.

Most count only just after the word "Error", since a program that can do without a GPU says much
the same in a warning.
"""

from ..causes import (
    ARCH,
    CONTENTION,
    DRIVER,
    EXCLUSIVE,
    LIBRARY,
    MACHINE,
    OWN_CODE,
    OWN_MEMORY,
    VISIBILITY,
)
from .rule import Rule

_ERROR = "<Error:|Exception:|ERROR]>"

RULES = (
    # A build for the CPU alone fails these checks too.
    Rule(
        {VISIBILITY: 70, LIBRARY: 46, DRIVER: 44, MACHINE: 36},
        (
            f"{_ERROR} <CUDA|GPU|A GPU> <is not available|not available|is unavailable|unavailable"
            "|device not found|not found|is required>",
            "Torch is not able to use GPU",
            "but torch.cuda.is_available() is False",
            "CUDA is required but not available",
        ),
    ),
    Rule(
        {VISIBILITY: 60, DRIVER: 42, LIBRARY: 37, MACHINE: 34},
        (
            f"{_ERROR} ~ no <available|usable|valid> <GPU|CUDA device|CUDA GPU>",
            f"{_ERROR} ~ no compatible GPU",
            f"{_ERROR} ~ no <GPU|CUDA device> ~ <found|available|detected|visible>",
            "<CUDA|GPU> ~ requested but no ~ <found|available>",
            f"{_ERROR} ~ no <CUDA enabled|CUDA capable|NVIDIA|OpenCL> <device|GPU>",
            f"{_ERROR} ~ <CUDA|GPU> is not <available|detected>",
            f"{_ERROR} ~ <find|detect> <a|any|any available> <GPU|CUDA device|NVIDIA GPU>",
            f"{_ERROR} ~ <requires|needs> <a|a CUDA|an NVIDIA|at least one> GPU",
            # A program's own check. A traceback shows the line, whatever its message says.
            "assert <torch.cuda.is_available|tf.test.is_gpu_available>() .. AssertionError",
            "assert <torch.cuda.is_available|tf.test.is_gpu_available>(), ... AssertionError",
            "assert torch.cuda.device_count() .. AssertionError",
            "assert <|len(>tf.config.<|experimental.>list_physical_devices('GPU') .. "
            "AssertionError",
            f"{_ERROR} torch.cuda.is_available() ~ False",
            f"{_ERROR} Not enough GPU hardware devices",
            "Cannot use GPU because there is no GPU",
            "there must be at least one GPU available",
            "found no CUDA devices",
            "No OpenCL <device|platform> found",
            "Invalid OpenCL platform ID",
            "dlopen 'lib<cuda|nvcuvid|nvidia-ml>.so{so}' failed",
            # PyTorch builds an extension for the cards that it sees, and saw none.
            "arch_list[-1] += '+PTX' .. IndexError",
        ),
    ),
    # The job asked for more cards than it can see.
    Rule(
        {VISIBILITY: 78, OWN_CODE: 30},
        (
            "<available|visible> GPUs {version} is less than",
            f"{_ERROR} ... than <|the |max |total ><number of available|number of visible"
            "|available|local> GPU",
            f"{_ERROR} ... <exceeds|than or equal to|than> the number of <GPUs|visible devices"
            "|CUDA devices|available devices>",
            "but <|there are |found >only {n} <GPU|CUDA device> ~ <available|visible|found>",
            f"{_ERROR} ~ <not enough|insufficient> GPUs",
            "did not correspond to any of the {n} detected device",
            "Could not find/initialize a specified accelerator device",
            "<gpus|physical_devices|gpu_devices>[ .. IndexError: list index out of range",
            "Invalid CUDAPlace(",
            "Illegal value for DeviceIndex",
        ),
    ),
    Rule(
        {DRIVER: 62, VISIBILITY: 60, MACHINE: 40, LIBRARY: 36},
        (
            f"{_ERROR} ~ <No|No valid> <CUDA|NVIDIA> driver",
            "No <|valid >CUDA driver <found|detected>",
            "Unable to query CUDA driver version",
            "Could not find module 'nvcuda.dll",
            "nvidia-container-cli .. initialization error: driver <error|rpc error>",
        ),
    ),
    # These programs try each card in turn, and do not say why it refused them.
    Rule(
        {EXCLUSIVE: 54, VISIBILITY: 52, DRIVER: 46, CONTENTION: 44},
        (
            "No compatible CUDA device is available",
            "The requested CUDA device could not be loaded",
            "make_default_context() wasn't able to create a context",
            "Failed to create CUDA context",
            "Error acquiring GPU",
        ),
    ),
    Rule(
        {ARCH: 62, LIBRARY: 40},
        (
            f"{_ERROR} ~ <find|no> ~ for compute capability {{n}}",
            f"{_ERROR} ~ <unsupported|incompatible> <GPU|CUDA device|graphics card>",
            "GPU architectures are not supported",
            "<compiled|built> without support for ~ GPU arch",
            "Minimum compute capability for",
            "but that includes the following incompatible devices",
        ),
    ),
    Rule(
        {OWN_MEMORY: 54, CONTENTION: 52},
        (
            f"{_ERROR} ~ <not enough|insufficient> <|free >memory on <GPU|the GPU|device|the "
            "device|accelerator>",
            f"{_ERROR} ~ <GPU|CUDA> ~ failed to allocate",
            "<CUDA|GPU> ~ <fail|fails> to allocate",
            f"{_ERROR} ~ <GPU memory|VRAM> is <not enough|insufficient|exhausted|full>",
            f"{_ERROR} ~ not fit <in|into|on> <|the ><GPU|VRAM>",
            "as there is only {n} MB of free GPU memory",
        ),
    ),
    Rule(
        {OWN_MEMORY: 41, CONTENTION: 40, LIBRARY: 39, DRIVER: 30},
        (
            "<cuBLAS|cuDNN|cuSOLVER|cuSPARSE> <initialization|init|handle creation> failed",
            "<Cannot create|Failed to create|Error creating|Unable to create> <cuBLAS|cuDNN> "
            "handle",
        ),
    ),
    # TensorFlow 1 makes a context on every card with its first session.
    Rule(
        {CONTENTION: 44, DRIVER: 40, EXCLUSIVE: 38, VISIBILITY: 30},
        ("InternalError: Failed to create session",),
    ),
)
