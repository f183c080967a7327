"""Decides from the text of an error whether a job ran out of its own GPU memory.

``mem="auto"`` starts such a job again from the beginning, so this errs towards "no". It does not
use `explain`, whose ranking of causes changes with every rule that is added there.
"""

import re

#: A framework or library has failed to allocate on the GPU.
_ALLOCATION_FAILED = (
    r"CUDA out of memory|OOM when allocating|Out of memory allocating \d"
    r"|[Oo]ut of memory (while )?trying to allocate|(RESOURCE_EXHAUSTED|exhausted): Out of memory"
    r"|(torch|cuda|memory)\.OutOfMemoryError|OutOfMemoryError: (Allocation on device|out of memory)"
    r"|(cudaMalloc|cuMemAlloc)\w*.{0,20}(?i:out.of.memory)|bad_alloc: out_of_memory"
    r"|GPU out of memory|Out of memory error on GPU|CUDA failed with error out of memory"
)
#: The driver's bare refusal, which does not say whose memory has filled the card.
_DRIVER_REFUSED = r"(?i)cuda.{0,60}out.of.memory|Status: out of memory"
#: Lines that continue an error, or that libraries print on the way out.
_AFTER_AN_ERROR = (
    r"\s|-*$|\[Op:|Hint:|Search for `cuda|CUDA kernel errors|For debugging consider|Compile with `"
    r"|For simplicity, JAX|Set the environment variable HYDRA|wandb:|gpusession:|srun:"
    r"|.*(destroy_process_group|resource_tracker)"
)
_SIZE = r"(\d[\d,]*(?:\.\d+)?) (bytes|[KMGT]iB)"
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def is_own_out_of_memory(error: str, *, at_limit: bool) -> bool:
    """Returns whether the job itself was too large, and not a neighbour.

    *at_limit* says that the driver limits the job, as under MPS, or that it was over its budget.
    """
    if re.search(_ALLOCATION_FAILED, error):
        return at_limit or not _was_within_its_cap(error)
    return at_limit and re.search(_DRIVER_REFUSED, error) is not None


def last_error(output: str) -> str:
    """Returns the last thing that a program has said, with the lines that belong to it."""
    lines = output.splitlines()[-40:]
    starts = [n for n, line in enumerate(lines) if not re.match(_AFTER_AN_ERROR, line)]
    if not starts:
        return ""
    return "\n".join(lines[starts[-1] :])


def _was_within_its_cap(error: str) -> bool:
    """PyTorch and CuPy give figures, which can show that the card was full before the cap was."""

    def size(pattern: str) -> float | None:
        match = re.search(pattern.format(_SIZE), error)
        if match is None:
            return None
        return float(match[1].replace(",", "")) * _UNITS[match[2]]

    asked = size("Tried to allocate {}") or size("Out of memory allocating {}")
    cap = size("{} allowed") or size("limit set to: {}")
    free = size("{} (?:is )?free")
    held = size("allocated memory {}") or size("allocated so far: {}") or 0
    cached = size("{} is reserved") or 0
    if asked is None or cap is None or (free is not None and asked <= free):
        return False
    if free is None and not held:  # The message is cut short.
        return False
    return held + cached + asked <= cap
