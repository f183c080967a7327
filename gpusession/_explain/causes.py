"""The causes, each with the check that confirms it and its usual fix."""

from dataclasses import dataclass

CONTENTION = "gpu_contention"
OWN_MEMORY = "own_out_of_memory"
ARCH = "arch_mismatch"
LIBRARY = "library_mismatch"
DRIVER = "driver_mismatch"
EXCLUSIVE = "exclusive_mode"
FORK = "forked_after_init"
VISIBILITY = "visibility"
DUPLICATE = "duplicate_gpu"
OWN_CODE = "not_gpu_setup"
MACHINE = "machine_fault"
SHARED_MEMORY = "shared_memory"


@dataclass(frozen=True)
class Cause:
    """One possible reason for a failure.

    Attributes:
        cause: Its name, such as ``"gpu_contention"``.
        evidence: What in the log points to it.
        check: How to confirm it, or to tell it from the other causes listed.
        fix: What to do if it is confirmed.
    """

    cause: str
    evidence: str
    check: str
    fix: str


@dataclass(frozen=True)
class Clue:
    """Evidence for a cause. A weight of 80 or more names it; about 50 makes it one of several."""

    cause: str
    weight: int
    evidence: str
    fix: str = ""


CHECKS = {
    CONTENTION: "Run `gpusession status` or `nvidia-smi` as the job starts. Another process, "
    "perhaps a notebook or a worker of yours, holds much of the card.",
    OWN_MEMORY: "Run the job alone on an idle card. It still fails, and works with a smaller "
    "batch or input.",
    ARCH: "`gpusession doctor` compares the framework's build with each card. Even a tiny matrix "
    "product fails on an idle card, unless only an extension is at fault.",
    LIBRARY: "`gpusession doctor` lists the CUDA libraries that are really loaded. Try again with "
    "LD_LIBRARY_PATH unset, or in a fresh environment.",
    DRIVER: "Run `nvidia-smi`. It fails, or shows a CUDA version older than the framework's.",
    EXCLUSIVE: "`nvidia-smi --query-gpu=index,compute_mode --format=csv` shows Exclusive_Process "
    "or Prohibited for the card.",
    FORK: "The error comes from a child process, and goes away with no workers (num_workers=0).",
    VISIBILITY: "Where the job runs, compare `nvidia-smi -L` and CUDA_VISIBLE_DEVICES with the "
    "device that the code asks for. Visible devices are numbered from 0.",
    DUPLICATE: "Print each rank's LOCAL_RANK, current device and CUDA_VISIBLE_DEVICES. Two ranks "
    "have the same card.",
    OWN_CODE: "Run the same step on the CPU, or with CUDA_LAUNCH_BLOCKING=1, to get the real "
    "error and its line.",
    MACHINE: "Run `nvidia-smi` and `gpusession doctor` on the host, and look for Xid or NVRM lines "
    "in `dmesg`. Programs that used to work fail too.",
    SHARED_MEMORY: "Run `df -h /dev/shm` where the job runs. It is small (Docker gives 64 MB) or "
    "full.",
}

FIXES = {
    CONTENTION: "Start every job on the card with `gpusession run --mem SIZE` or `acquire(mem=...)`"
    ", so that each is capped and waits for room. Stop stale processes of your own.",
    OWN_MEMORY: "Use a smaller batch, model or precision, and drop tensors that you no longer "
    "need. If the job is capped, ask for a larger `mem`.",
    ARCH: "Install a build of the framework, and of its extensions, made for this card's compute "
    "capability, or use a card that the build supports.",
    LIBRARY: "Install the CUDA libraries that the build expects, from one source, and take other "
    "copies off LD_LIBRARY_PATH (PATH on Windows).",
    DRIVER: "If the driver was just updated, reboot. Otherwise install a newer driver, or a "
    "framework built for the CUDA version that this one supports.",
    EXCLUSIVE: "Claim a whole card with `acquire()` before CUDA starts, or have an administrator "
    "run `nvidia-smi -c DEFAULT`.",
    FORK: "Start workers with the `spawn` method, or do not touch CUDA before the fork; even "
    "`torch.cuda.is_available()` starts it.",
    VISIBILITY: "Correct CUDA_VISIBLE_DEVICES or the device index. Start a container with "
    "`--gpus all`, and ask the scheduler for a GPU.",
    DUPLICATE: "Start no more ranks than there are GPUs, and select the device from LOCAL_RANK "
    "before the first collective call.",
    OWN_CODE: "This is the program's own code or data, not the GPU's set-up: look at its indices, "
    "labels, shapes, types and devices.",
    MACHINE: "Have an administrator reload the nvidia_uvm module, reset the card or reboot. If the "
    "fault returns, check the card's power, cooling and seating, and use another meanwhile.",
    SHARED_MEMORY: "Start the container with `--shm-size=8g` or `--ipc=host`; in Kubernetes, mount "
    "a memory-backed volume at /dev/shm. Otherwise free some of it, or use fewer loader workers.",
}
HOST_MEMORY_FIX = "The host's memory ran out, not the GPU's. Use fewer workers or smaller batches."
