"""The host's shared memory ran out. Loaders and NCCL pass their data through /dev/shm."""

from ..causes import OWN_CODE, SHARED_MEMORY
from .rule import Rule

RULES = (
    Rule(
        {SHARED_MEMORY: 94},
        (
            "insufficient shared memory (shm)",
            "workers are out of shared memory",
            "DataLoader worker .. is killed by signal: Bus error",
            "Unexpected bus error encountered in worker",
            "unable to <write to|resize|mmap> file </torch_",
            "unable to <allocate|open> shared memory",
            "unable to mmap {n} bytes from file </torch_",
            "Error while <creating|attaching to> shared memory segment",
            "failed to <extend|create shared memory file|open> /dev/shm/",
            "Call to posix_fallocate failed",
            "posix_fallocate failed: No space left",
            "Insufficient space in /dev/shm",
            "/dev/shm .. <No space left|is full|is too small|not enough space>",
            "No space left on device .. /dev/shm",
            "No space left on device .. shared memory",
            "<shared memory|shm_open|shared_memory.py|SemLock> ... No space left on device",
            "<Not enough|insufficient> space <in|on> /dev/shm",
            "exceeds /dev/shm size",
            "Failed to increase the shared memory pool size",
            "Unable to initialize shared memory key",
            "Cannot allocate shared memory",
            "Please check that /dev/shm",
            "Failed to map shared memory",
            "<ran|run> out of shared memory",
            "Increase the shared memory size to fix",
            "Failed to <create|allocate|open> shared memory <segment|region|object|file>",
        ),
    ),
    # A page of a mapped file could not be written, and in a container that file is in /dev/shm.
    Rule(
        {SHARED_MEMORY: 62, OWN_CODE: 34},
        (
            "Bus error (core dumped)",
            "Fatal Python error: Bus error",
            "Caught signal 7 (Bus error",
            "Signal 7 (SIGBUS) received",
            "<terminated with|died with> .. SIGBUS",
            "exitcode: -7",
        ),
    ),
    Rule(
        {SHARED_MEMORY: 52, OWN_CODE: 50},
        ("DataLoader worker (pid(s) .. exited unexpectedly",),
    ),
)
