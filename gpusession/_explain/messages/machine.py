"""The card, its links or the kernel's driver are in a bad state, whatever the program does."""

from ..causes import DRIVER, MACHINE, OWN_CODE, VISIBILITY
from ..tables.meanings import FIXES, WEIGHTS
from .rule import Rule

RULES = (
    Rule(
        {MACHINE: 96},
        (
            "fallen off the bus",
            "Unable to determine the device handle for GPU",
            "Reboot the system to recover this GPU",
            "RmInitAdapter failed",
            "rm_init_adapter failed",
            "uncorrectable <ECC|NVLink|double bit|DRAM|SRAM> error <detected|encountered|occurred>",
            "double bit ECC error <detected|occurred|encountered>",
            "Timeout <waiting for RPC from|after {n}s of waiting for RPC response from> .. GSP",
            "GPU recovery action changed",
            "Node Reboot Required",
            "NVLink: fatal error detected",
            "Error while waiting for GPU progress",
            "DCGM_FR_<VOLATILE_DBE_DETECTED|UNCONTAINED_ERROR|ROW_REMAP_FAILURE>",
            "Row Remapper Error",
            "Remapping Failure Occurred : Yes",
            "<GPU|CUDA> .. ECC error <detected|encountered>",
            "Unable to change power state from D3cold to D0, device inaccessible",
            "ERR! {n}C P{n} ERR!",
            "ERR! ERR! ERR!",
            "SXid (PCI: .. Fatal",
        ),
    ),
    Rule(
        WEIGHTS["no_fabric"],
        (
            "Failed to start .. fabric manager",
            "nvidia-fabricmanager.service: <Failed|Control process exited>",
            "Fabric Manager <is not running|not running|is not installed>",
            "Failed to bind NVLink SHARP (NVLS) Multicast memory",
            "P2P is disabled between NVLINK connected GPUs",
        ),
        FIXES["no_fabric"],
    ),
    Rule(
        {MACHINE: 74, DRIVER: 40, VISIBILITY: 36},
        (
            "<could not insert|Failed to load|Unable to load> <the |>nvidia<_|->uvm",
            "/dev/nvidia-uvm<:| failed:> <No such file|Input/output error>",
            "NVRM: The NVIDIA probe routine <failed|was not called>",
            "NVRM: This PCI I/O region assigned to your NVIDIA device is invalid",
            "NVRM: <No NVIDIA GPU found|None of the NVIDIA devices were initialized>",
            "NVRM: GPU .. Failed to <copy vbios|enable MSI>",
            "nvidia-container-cli: <initialization|detection> error: .. timed out",
            "WARNING: infoROM is corrupted",
            "marking .. as unhealthy ... Xid",
        ),
    ),
    # An Xid that the table does not list is most often a fault of one of the card's engines.
    Rule({MACHINE: 33, OWN_CODE: 26, DRIVER: 24}, ("NVRM: Xid", "XidCriticalError")),
    # PyTorch blames the environment, but the usual reason is a module that broke in a suspend.
    Rule(WEIGHTS["unknown"], ("CUDA unknown error",)),
    # nvidia-smi ignores CUDA_VISIBLE_DEVICES, so only a cgroup or a fault can hide a card from it.
    Rule({MACHINE: 62, VISIBILITY: 60, DRIVER: 50}, ("No devices were found",)),
    Rule(
        {MACHINE: 52, OWN_CODE: 46},
        ("NET/IB: Got <completion with error|completion from peer|async event>",),
        "Have an administrator check the InfiniBand links. NCCL_IB_DISABLE=1 does without them.",
    ),
)
