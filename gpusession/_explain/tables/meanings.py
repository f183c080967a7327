"""The weights that the rows of the tables refer to by name, since many errors mean the same."""

from ..causes import (
    ARCH,
    CONTENTION,
    DRIVER,
    DUPLICATE,
    EXCLUSIVE,
    FORK,
    HOST_MEMORY_FIX,
    LIBRARY,
    MACHINE,
    OWN_CODE,
    OWN_MEMORY,
    SHARED_MEMORY,
    VISIBILITY,
)

WEIGHTS: dict[str, dict[str, int]] = {
    # Working programs meet these, and go on.
    "harmless": {},
    # Memory.
    "full": {OWN_MEMORY: 56, CONTENTION: 54},
    "own_full": {OWN_MEMORY: 62, CONTENTION: 45},
    "host_memory": {OWN_CODE: 70},
    # The device cannot be reached.
    "no_device": {VISIBILITY: 72, MACHINE: 44, DRIVER: 42, LIBRARY: 30},
    "bad_device": {VISIBILITY: 74, EXCLUSIVE: 48},
    "no_permission": {VISIBILITY: 72, MACHINE: 36, DRIVER: 34},
    "forbidden": {OWN_CODE: 46, VISIBILITY: 44, MACHINE: 36},
    "not_started": {FORK: 68, MACHINE: 40, DRIVER: 38, VISIBILITY: 30},
    "startup": {VISIBILITY: 50, MACHINE: 48, DRIVER: 42, FORK: 36},
    "busy": {EXCLUSIVE: 78, CONTENTION: 50, MACHINE: 40, FORK: 30},
    "taken": {EXCLUSIVE: 92},
    "in_use": {CONTENTION: 60, EXCLUSIVE: 40},
    # A second selection, usually because the first card was taken.
    "second_choice": {EXCLUSIVE: 50, OWN_CODE: 40, VISIBILITY: 36},
    "mps_full": {CONTENTION: 82},
    "no_peer": {OWN_CODE: 46, MACHINE: 44, VISIBILITY: 42, ARCH: 36},
    # The driver and the card.
    "old_driver": {DRIVER: 95},
    # The runtime also says this when it finds no driver at all.
    "old_or_no_driver": {DRIVER: 95, VISIBILITY: 52},
    "stub": {LIBRARY: 74, DRIVER: 66, VISIBILITY: 56},
    "not_loaded": {DRIVER: 74, MACHINE: 70, VISIBILITY: 50},
    "broken": {MACHINE: 96},
    "stuck": {MACHINE: 78, OWN_CODE: 34, DRIVER: 32},
    "no_fabric": {MACHINE: 90, DRIVER: 50},
    "mps_down": {MACHINE: 76, VISIBILITY: 46, EXCLUSIVE: 40},
    "licence": {MACHINE: 76, DRIVER: 44},
    "peer_fault": {MACHINE: 70, OWN_CODE: 50},
    "unknown": {MACHINE: 62, DRIVER: 44, VISIBILITY: 40, OWN_CODE: 30},
    # The build and its libraries.
    "wrong_arch": {ARCH: 92},
    "no_function": {ARCH: 80, LIBRARY: 40},
    "bad_image": {ARCH: 58, DRIVER: 48, LIBRARY: 40},
    "unsupported": {ARCH: 46, OWN_CODE: 45, DRIVER: 44, LIBRARY: 30},
    "mixed": {LIBRARY: 94},
    "missing_library": {LIBRARY: 68, DRIVER: 34},
    "missing_symbol": {LIBRARY: 60, ARCH: 56, DRIVER: 48},
    "jit_missing": {LIBRARY: 68, DRIVER: 60, ARCH: 40},
    "bad_option": {ARCH: 62, LIBRARY: 56, OWN_CODE: 40},
    "not_compiled": {LIBRARY: 52, OWN_CODE: 50, ARCH: 44},
    "not_linked": {LIBRARY: 58, OWN_CODE: 46, ARCH: 44},
    # The program. After a failed assertion every later call fails too, with whichever error its
    # library has.
    "assertion": {OWN_CODE: 93},
    "misuse": {OWN_CODE: 72},
    "shutdown": {OWN_CODE: 34, FORK: 28},
    "bad_value": {OWN_CODE: 42, ARCH: 38, LIBRARY: 30, DRIVER: 28},
    "bad_launch": {OWN_CODE: 66, ARCH: 36},
    "bad_handle": {OWN_CODE: 44, FORK: 40, LIBRARY: 28, ARCH: 26},
    "bad_instruction": {OWN_CODE: 42, ARCH: 38, MACHINE: 34, LIBRARY: 30},
    "kernel_fault": {OWN_CODE: 60, LIBRARY: 32, MACHINE: 30, OWN_MEMORY: 28},
    "launch_failure": {OWN_CODE: 58, MACHINE: 50, LIBRARY: 30, OWN_MEMORY: 28},
    "watchdog": {OWN_CODE: 58, MACHINE: 52},
    "mapping": {OWN_CODE: 46, VISIBILITY: 40, MACHINE: 38, DRIVER: 36},
    # cuBLAS, cuDNN and their kin name the call that met a fault, seldom the fault. A handle needs
    # memory outside the framework's pool, and is the first call to meet an older fault.
    "no_workspace": {CONTENTION: 56, OWN_MEMORY: 52, OWN_CODE: 36, LIBRARY: 30},
    "no_handle": {CONTENTION: 50, OWN_MEMORY: 48, LIBRARY: 44, OWN_CODE: 38},
    "no_dnn": {LIBRARY: 48, CONTENTION: 46, OWN_MEMORY: 40, DRIVER: 36},
    "not_run": {ARCH: 47, LIBRARY: 46, OWN_CODE: 45, OWN_MEMORY: 30},
    "dnn_not_run": {ARCH: 47, LIBRARY: 46, OWN_MEMORY: 45, OWN_CODE: 44},
    "dnn_internal": {OWN_MEMORY: 44, CONTENTION: 42, LIBRARY: 40, OWN_CODE: 30, ARCH: 26},
    "blas_internal": {OWN_CODE: 44, LIBRARY: 42, OWN_MEMORY: 36, ARCH: 28},
    "blas_unsupported": {OWN_CODE: 44, ARCH: 43, LIBRARY: 42, OWN_MEMORY: 28},
    "blas_value": {LIBRARY: 50, OWN_CODE: 48, ARCH: 25},
    "fft_internal": {LIBRARY: 46, ARCH: 42, OWN_MEMORY: 40},
    "bad_parameter": {OWN_CODE: 50, LIBRARY: 34, OWN_MEMORY: 30},
    # NCCL's own errors are vague, so they yield to the warning that it prints before them.
    "nccl_cuda": {DRIVER: 32, OWN_MEMORY: 31, LIBRARY: 30, VISIBILITY: 28},
    "nccl_system": {SHARED_MEMORY: 48, OWN_CODE: 40, MACHINE: 34},
    "nccl_internal": {OWN_CODE: 36, DUPLICATE: 34, LIBRARY: 32, MACHINE: 30},
    "nccl_argument": {OWN_CODE: 48, LIBRARY: 36, DUPLICATE: 30},
    "nccl_usage": {DUPLICATE: 56, OWN_CODE: 36, VISIBILITY: 30},
    "lost_rank": {OWN_CODE: 33, MACHINE: 30, DUPLICATE: 25},
    # NVML ignores CUDA_VISIBLE_DEVICES, so a library often asks it for a device that is not there.
    "nvml_index": {VISIBILITY: 60, OWN_CODE: 36, DRIVER: 34},
    "nvml_unready": {OWN_CODE: 44, VISIBILITY: 42, DRIVER: 40},
    "nvml_unsupported": {ARCH: 40, DRIVER: 38, OWN_CODE: 36, VISIBILITY: 34},
    "nvml_version": {DRIVER: 76, LIBRARY: 50},
    "nvml_unknown": {MACHINE: 62, VISIBILITY: 58, DRIVER: 40},
    "xid_program": {OWN_CODE: 64, MACHINE: 54},
    "xid_aftermath": {OWN_CODE: 34, MACHINE: 32},
}

#: These replace the usual fix of a meaning's first cause.
FIXES = {
    "host_memory": HOST_MEMORY_FIX,
    "stub": "Take the toolkit's `stubs` folder off the library path, so that the driver's libcuda "
    "is loaded.",
    "not_loaded": "Reboot. If the driver still does not load, install it again for the running "
    "kernel, and see whether Secure Boot rejects it.",
    "no_fabric": "Start nvidia-fabricmanager, in the same version as the driver.",
    "mps_down": "Restart the MPS control daemon, or unset CUDA_MPS_PIPE_DIRECTORY to run without "
    "it.",
    "licence": "Have an administrator check the virtual GPU's licence with `nvidia-smi -q`.",
}
