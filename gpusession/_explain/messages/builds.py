"""The build does not fit the card."""

from ..causes import ARCH, DRIVER, LIBRARY, OWN_CODE, VISIBILITY
from .rule import Rule

RULES = (
    Rule(
        {ARCH: 92},
        (
            "is not compatible with the current PyTorch installation",
            "PyTorch no longer supports this GPU",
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
            "your GPU has capability ... (too old)",
            "your GPU has capability ... (too new)",
            "is too old to be supported by the triton GPU compiler",
            "PTX .version ... does not support .target",
            "SM version specified by .target is higher",
            "is for sm{n}-sm{n}, but was built for",
            "is not compatible with devices with SM",
            "no kernel found to launch",
            "likely mismatch of architecture",
            "GPU architecture in your current machine is .. not compatible",
            "Mismatched GPU Architecture",
            "ggml was not compiled with support for this arch",
            "compute capability not in compiled architectures",
            "requires Ampere or a newer GPU",
            "only supports sm{n} and above",
            "is less than the minimum supported by NVRTC",
            "GPU compute capability {capability} is not supported",
            "not supported in this architecture. The supported fp8",
            "Unsupported <SM|CUDA arch|GPU arch|compute capability|CUDA compute capability"
            "|CUDA architecture>",
            "Target GPU SM {n} is not supported",
            "SM {n} is not supported by this TensorRT",
            "not supported on .target 'sm_",
            "engine plan file is generated on an incompatible device",
            "expecting compute {capability} got compute",
            "not compiled for SM_{n}",
            "was not compiled for SM {n}",
            "No compiled .. for CUDA device capability",
            "Arch conditional MMA instruction used without targeting",
            "Cannot select: intrinsic %llvm.nvvm",
            "requires device with capability .. but your GPU has",
        ),
    ),
    # Alone this is a slow start, but it explains a failure that follows.
    Rule(
        {ARCH: 66},
        (
            "was not built with CUDA kernel binaries compatible with compute capability",
            "does not include support for the CUDA architecture of the GPU",
        ),
    ),
    Rule(
        {ARCH: 58, DRIVER: 48, LIBRARY: 40},
        ("gpusession.errors.IncompatibleError",),
    ),
    # Libraries word their checks of the card in many ways. Some only warn, and take a slower path.
    Rule(
        {ARCH: 61},
        (
            "<requires|require|needs> <|a |a GPU with |GPUs with |a device with ><|CUDA >compute "
            "capability",
            "<requires|only supports|only supported on|only support> <|NVIDIA |an |a ><sm{n}"
            "|sm_{n}|Ampere|Hopper|Blackwell|Turing|Volta>",
            "compute capability .. <is not supported|is too low|is too old|is unsupported|is "
            "required|or higher is required>",
            "only supported on .. <compute capability|devices with compute>",
            "sm_{n} is not <supported|compatible|defined>",
            "<GPU|device|card> <does not|doesn't> support <bfloat16|bf16|fp8|fp16|float16>",
            "Your setup doesn't support bf16",
            "requires GPUs with sm{n}",
            "Error: Unsupported architecture",
            "compute capability {version} < {version}",
            "GPU <architecture |>is <not supported|no longer supported|too old>",
            "Expected is_sm{n} .. to be true",
        ),
    ),
    # The kernel was tuned for a card with more memory on its chip. This is not /dev/shm.
    Rule(
        {ARCH: 60, OWN_CODE: 58},
        (
            "out of resource: <shared memory|threads|tensor memory>",
            "uses too much shared data",
            "Shared memory size limit exceeded",
            "exceeds device/fn maxSharedMem",
        ),
        "The kernel needs more on-chip memory than this card has. Use smaller blocks or fewer "
        "stages, or a version of the library that supports the card.",
    ),
    # A kernel that was not compiled for this card is missing from the library.
    Rule({ARCH: 70, LIBRARY: 60}, ("named symbol not found at line",)),
    # CTranslate2 says this of an old card, and of the CPU when it could not use any card.
    Rule(
        {ARCH: 70, LIBRARY: 50, VISIBILITY: 48},
        ("target device or backend do not support efficient",),
    ),
)
