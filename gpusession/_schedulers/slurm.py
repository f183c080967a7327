"""A Slurm job's GPUs, and each task's part of them."""

import math
import os
import re
from collections.abc import Sequence

from .._core import visibility
from .._core.model import Card
from .base import Assignment, Scheduler


class Slurm(Scheduler):
    manages_devices = True

    def is_present(self) -> bool:
        return bool(_job())

    def device_list(self, cards: Sequence[Card]) -> str | None:
        value, given = super().device_list(cards), _given()
        if value is not None and value != given:
            return value
        if given is None:
            return ""  # Without cgroups it can see other jobs' GPUs.
        # Those numbers are the node's. A cgroup shows only the job's GPUs, and numbers them from 0.
        shown = _not_denied(cards)
        if len(shown) == len(given.split(",")):
            return ",".join(card.uuid for card in shown if not card.fault)
        return given

    def numbering(self, cards: Sequence[Card]) -> Sequence[Card] | None:
        """Slurm numbers by bus, whatever CUDA would make of its list."""
        if any(card.parent for card in cards):
            return None
        return visibility.cuda_order(cards, "PCI_BUS_ID") or _not_denied(cards)

    def allowed(self, cards: Sequence[Card]) -> Sequence[Card]:
        """Without cgroups, a script that sets its own device list could leave the job's GPUs."""
        given = (_given() or "").split(",")
        numbered = all(map(str.isdecimal, given)) and not any(card.parent for card in cards)
        if numbered and len(given) < len(cards) == len(_not_denied(cards)):
            return [card for card in cards if str(card.index) in given]
        return cards

    def allocation(self) -> str:
        return f"Slurm job {_job()}"

    def why_hidden(self) -> str:
        return f"not given to Slurm job {_job()}"

    def why_no_gpu(self) -> tuple[str, str] | None:
        if _given() or not visibility.names_no_gpu(self.device_list(()) or ""):
            return None
        return (
            f"Slurm job {_job()} was given no GPU.",
            "Submit it with --gres=gpu:1 or --gpus=1. If this cluster does not manage its GPUs, "
            "name those that you may use in CUDA_VISIBLE_DEVICES.",
        )

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        gpus, shards = _number("SLURM_GPUS_ON_NODE"), _number("SLURM_SHARDS_ON_NODE")
        tasks = _tasks_here()
        if not shards:
            # Tasks that each waited for a whole GPU would never meet at their first barrier.
            sharers = math.ceil(tasks * count / gpus) if tasks > 1 and gpus else 1
            advice = "Slurm decides which GPUs this job has: see --gres=gpu and --gpus."
            return Assignment(advice, share=1 / sharers if sharers > 1 else None)
        advice = f"This job has {shards} shards of a GPU: ask for more with --gres=shard."
        per_gpu = _shards_per_gpu()
        if per_gpu is None:
            return Assignment(
                advice,
                needs_mem="This Slurm job shares a GPU through shards, and `scontrol show node` "
                "did not say how large one is.",
            )
        part = min(1.0, shards / per_gpu)
        return Assignment(advice, share=part / tasks, most=part)


def _job() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def _given() -> str | None:
    return os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS")


def _not_denied(cards: Sequence[Card]) -> list[Card]:
    """A cgroup's numbering leaves out the cards that it denies. A lost card keeps its number."""
    return [card for card in cards if "Permission" not in (card.fault or "")]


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
