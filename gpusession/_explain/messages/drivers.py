"""The driver is too old, half updated or not loaded."""

from ..causes import DRIVER, LIBRARY, MACHINE, OWN_MEMORY, VISIBILITY
from .rule import Rule

RULES = (
    Rule(
        {DRIVER: 95},
        (
            "NVRM: API mismatch",
            "does not match DSO version",
            "NVIDIA driver on your system is too old",
            "ptxas application ptx input .. Unsupported .version",
            "unsatisfied condition: cuda>=",
            "Possibly insufficient driver version",
            "Driver does not support the required nvenc API version",
            "requires NVIDIA Driver release ... UNAVAILABLE",
            "libcuda.so.1: undefined symbol: cu",
            "undefined symbol: cuGetProcAddress",
            "undefined symbol: cuTensorMapEncode",
            "This container was built for NVIDIA Driver Release",
            "NVIDIA driver too old",
            "CUDA Driver version found is {n}. Minimum requirement is",
            "Failed to retrieve cu .. from libcuda.so.1",
            "Driver missing function: cu",
            "is missing from CUDA shared library",
            "libcuda.so{so}: undefined symbol",
            "undefined symbol: <cuLaunch|cuModule|cuCtx|cuLibrary|cuMem|cuStream|cuKernel"
            "|cuGraphAdd|cuGreenCtx>",
            "<CUDA|NVIDIA|GPU|graphics|display> driver <|version ><is too old|is outdated"
            "|is out of date|is insufficient|is too low to>",
            "minimum required Nvidia driver for nvenc is",
            "please update your driver to a newer version",
            "Insufficient <CUDA |>driver version",
            "kernel module has the version",
            "OPTIX_ERROR_UNSUPPORTED_ABI_VERSION",
        ),
    ),
    Rule(
        {DRIVER: 74, MACHINE: 70, VISIBILITY: 50},
        (
            "couldn't communicate with the NVIDIA driver",
            "Driver Not Loaded",
            "undefined symbol: nvml",
            "NVIDIA driver is not loaded",
            "Module nvidia not found in directory",
            "could not insert 'nvidia':",
            "NVIDIA kernel module missing",
        ),
    ),
    Rule(
        {DRIVER: 84, MACHINE: 50},
        (
            "installed in this system is not supported by <the|open>",
            "requires use of the NVIDIA open kernel modules",
            "NVIDIA .. Legacy drivers",
        ),
        "Install a driver of the branch and kind that support this card.",
    ),
    # PyTorch asks NVML for details when it runs out of memory, and MIG or an old driver refuses.
    Rule(
        {DRIVER: 52, OWN_MEMORY: 51, VISIBILITY: 46, MACHINE: 40},
        ("NVML_SUCCESS == .. INTERNAL ASSERT FAILED", "NVML_SUCCESS == DriverAPI"),
    ),
    # The container's runtime looks for the driver on the host, before the container exists.
    Rule(
        {DRIVER: 76, VISIBILITY: 60, MACHINE: 44},
        ("nvidia-container-cli: initialization error: load library failed",),
    ),
    Rule(
        {DRIVER: 78, LIBRARY: 40},
        (
            "<NVIDIA|CUDA|GPU> driver .. <older than the minimum|does not support CUDA"
            "|doesn't support CUDA|does not meet the minimum>",
            "CUDA .. requires <|a |an ><|NVIDIA |newer >driver <version|{n}>",
            "requires a newer <|NVIDIA |CUDA >driver",
            # The container was given only some of the driver's files.
            "already set an error? Error 500",
        ),
    ),
)
