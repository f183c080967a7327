"""What a log shows of its surroundings."""

from ..causes import ARCH, CONTENTION, DRIVER, EXCLUSIVE, FORK, LIBRARY, SHARED_MEMORY, VISIBILITY
from .rule import Rule

RULES = (
    # Healthy runs print these too. They count only for a cause that a failure already suggests.
    Rule(
        {EXCLUSIVE: 90},
        (
            "Exclusive_Process",
            "Exclusive_Thread",
            "MiB | {n}% E. Process",
            "MiB | {n}% E. Thread",
            "Compute Mode : Prohibited",
        ),
    ),
    Rule(
        {FORK: 80},
        (
            "multiprocessing/popen_fork.py",
            "ForkPoolWorker",
            "ForkProcess-",
            "celery/app/trace.py",
            "billiard/pool.py",
            "in DataLoader worker process",
            "os.fork() was called",
            "could not retrieve CUDA device count",
        ),
    ),
    Rule(
        {VISIBILITY: 78},
        (
            "/dev/nvidia0 does not exist",
            "/proc/driver/nvidia/version does not exist",
            'CUDA_VISIBLE_DEVICES="-1"',
        ),
    ),
    Rule(
        {DRIVER: 60},
        (
            "which is older than the ptxas CUDA version",
            "which is older than the PTX compiler version",
        ),
    ),
    Rule(
        {CONTENTION: 68},
        ("Started server with target: grpc:",),
    ),
    Rule(
        {SHARED_MEMORY: 70},
        (
            "SHMEM allocation limit is set to the default of 64MB",
            "misc/shmutils.cc",
            "include/shm.h",
            "instead of /dev/shm because /dev/shm has only",
        ),
    ),
    # XLA falls back to the driver's compiler, which is often enough.
    Rule(
        {LIBRARY: 64},
        (
            "Can't find libdevice directory",
            "Couldn't <invoke ptxas|get ptxas version|get ptxas/nvlink version>",
        ),
    ),
    Rule(
        {ARCH: 64},
        ("is not a recognized processor for this target", "Compute capability < 7.5 detected"),
    ),
)
