"""A Slurm job's GPUs, and each task's part of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence

from .._core import visibility
from .._core.model import Card
from .._core.request import Request
from ..errors import InvalidRequestError
from .assignment import Assignment

NO_GPU = (
    "Submit it with --gres=gpu:1 or --gpus=1. If this cluster does not manage its GPUs, name those "
    "that you may use in CUDA_VISIBLE_DEVICES."
)


def job() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def device_list(cards: Sequence[Card]) -> str | None:
    """``CUDA_VISIBLE_DEVICES`` as it should be read here, in the order of the PCI bus."""
    value, given = os.environ.get("CUDA_VISIBLE_DEVICES"), _given()
    if job() is None or (value is not None and value != given):
        return value
    if given is None:
        return ""  # Without cgroups it can see other jobs' GPUs.
    # Those numbers are the node's. A cgroup shows only the job's GPUs, and numbers them from 0.
    shown = not_denied(cards)
    return (
        ",".join(c.uuid for c in shown if not c.fault)
        if len(shown) == len(given.split(","))
        else given
    )


def allowed(cards: Sequence[Card]) -> Sequence[Card]:
    """Without cgroups, a script that sets its own device list could leave the job's GPUs."""
    given = (_given() or "").split(",") if job() else [""]
    numbered = all(map(str.isdecimal, given)) and not any(card.parent for card in cards)
    if numbered and len(given) < len(cards) == len(not_denied(cards)):
        return [card for card in cards if str(card.index) in given]
    return cards


def not_denied(cards: Sequence[Card]) -> list[Card]:
    """A cgroup's numbering leaves out the cards that it denies. A lost card keeps its number."""
    return [card for card in cards if "Permission" not in (card.fault or "")]


def gave_no_gpu() -> bool:
    return bool(job()) and _given() is None and visibility.names_no_gpu(device_list(()) or "")


def _given() -> str | None:
    return os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")


def assignment(request: Request, *, fresh: bool) -> Assignment | None:
    if job() is None:
        return None
    gpus, shards = _number("SLURM_GPUS_ON_NODE"), _number("SLURM_SHARDS_ON_NODE")
    tasks = _tasks_here()
    if not shards:
        # Tasks that each waited for a whole GPU would never meet at their first barrier.
        sharers = math.ceil(tasks * request.count / gpus) if tasks > 1 and gpus else 1
        advice = "Slurm decides which GPUs this job has: see --gres=gpu and --gpus."
        return Assignment(advice, share=1 / sharers if sharers > 1 else None)
    advice = f"This job has {shards} shards of a GPU: ask for more with --gres=shard."
    per_gpu = _shards_per_gpu()
    if per_gpu is None:
        if fresh and request.size.whole:
            raise InvalidRequestError(
                "This Slurm job shares a GPU through shards, and `scontrol show node` did not say "
                "how large one is.",
                fix="Give `mem`.",
            )
        return Assignment(advice)
    part = min(1.0, shards / per_gpu)
    return Assignment(advice, share=part / tasks, most=part)


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _tasks_here() -> int:
    """From a list such as ``2(x3),1``, which only a step that `srun` started has."""
    node = _number("SLURM_NODEID")
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(repeats or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _shards_per_gpu() -> float | None:
    """Only the node's configuration has it, as in ``Gres=gpu:a100:4(S:0-1),shard:a100:16``."""
    import subprocess

    command = ["scontrol", "show", "node", os.environ.get("SLURMD_NODENAME", "")]
    try:
        shown = subprocess.run(command, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    listed = re.sub(r"\(.*?\)", "", "".join(re.findall(r"\bGres=(\S+)", shown)))
    totals = {"gpu": 0, "shard": 0}
    for kind, count in re.findall(r"\b(gpu|shard):(?:[^:,]+:)?(\d+)(?:,|$)", listed):
        totals[kind] += int(count)
    return totals["shard"] / totals["gpu"] if all(totals.values()) else None
