"""A Slurm job's GPUs, and each task's part of them.

A process that Slurm has started finds them in its environment. One that has come by ssh, or from
the shell of `salloc`, has only the job's number, and the controller has to be asked.
"""

import functools
import math
import os
import re
from collections.abc import Mapping, Sequence

from .._caps import console
from .._core import visibility
from .._core.model import Card, Limit
from .._core.sizes import Size
from .._os import processes
from . import scontrol
from .base import Assignment, Rank, Scheduler

_MPS_PERCENTAGE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
#: The numbers from here on stand for the batch script, an interactive shell and the like.
_SPECIAL_STEPS = 0xFFFFFFF0


class Slurm(Scheduler):
    manages_devices = True

    def is_present(self) -> bool:
        return bool(_job())

    def device_list(self, cards: Sequence[Card]) -> str | None:
        value, given = super().device_list(cards), _given()
        if value is not None and value != given:
            return value
        if given is None:
            return _without_word_from_slurm() if cards else None
        # Those numbers are the node's. A cgroup shows only the job's GPUs, and numbers them from 0.
        shown = _not_denied(cards)
        if given and len(shown) == len(given.split(",")):
            return ",".join(card.uuid for card in shown if not card.fault)
        if given and any(card.parent for card in cards):  # Slurm counts each slice. CUDA does not.
            return ",".join(card.uuid for card in _cards(given, cards).values())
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
        if _given() is None and _is_shell_of_salloc() and not super().device_list(()):
            return f"{_no_word()}.", "Start this with `srun`, or set CUDA_VISIBLE_DEVICES."
        if _given() != "" or not visibility.names_no_gpu(self.device_list(()) or ""):
            return None
        if not _is_started_by_slurm() and (nodes := _ask().elsewhere):
            return (
                f"Slurm job {_job()} is on {nodes}, not on this machine.",
                "Start this with `srun`.",
            )
        if _step() and (os.environ.get("SLURM_JOB_GPUS") or _ask().shares):
            return (
                f"This step was given none of the GPUs of Slurm job {_job()}.",
                "Add --gres=gpu:1 to its `srun`.",
            )
        return (
            f"Slurm job {_job()} was given no GPU.",
            "Submit it with --gres=gpu:1 or --gpus=1. If this cluster does not manage its GPUs, "
            "name those that you may use in CUDA_VISIBLE_DEVICES.",
        )

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        gpus, tasks = _number("SLURM_GPUS_ON_NODE"), _tasks_here()
        found = Assignment("Slurm decides which GPUs this job has: see --gres=gpu and --gpus.")
        if has_part := _has_part_of_a_gpu():
            advice = (
                "For a larger part of a GPU, ask Slurm for more with --gres=shard or --gres=mps."
            )
            if _ask().kind is None and not _number("SLURM_SHARDS_ON_NODE"):
                advice += (
                    f" `scontrol` did not answer, so that part is taken from {_MPS_PERCENTAGE}. "
                    "If the job has whole GPUs, set that variable only after the claim."
                )
            found = Assignment(advice)
            if _steps_share() is None and None in (_ask().shares or {0: None}).values():
                problem = (
                    "This Slurm job has a part of a GPU, and `scontrol` did not say how large."
                )
                found = Assignment(advice, needs_mem=problem)
        if tasks == 1 or not (gpus or has_part):
            return found
        # Tasks that each waited for a whole GPU would never meet at their first barrier.
        sharers = math.ceil(tasks * count / (gpus or 1))
        found = found._replace(task=Rank(_number("SLURM_LOCALID"), tasks))
        why = f"{sharers} of the step's tasks share each GPU"
        return found._replace(share=1 / sharers, why_shared=why) if sharers > 1 else found

    def limits(self, cards: Sequence[Card], outer: Mapping[str, str]) -> Sequence[Limit]:
        if not _has_part_of_a_gpu():
            return ()
        job, ours, shares = self.allocation(), _steps_share(), _ask().shares or {}
        numbered = _cards(_given() or "", cards)
        known = {card.uuid: share for n, card in numbered.items() if (share := shares.get(n))}
        if not known:
            everywhere = dict.fromkeys(
                (card.uuid for card in numbered.values() or cards), ours or 1
            )
            return _limits(everywhere, job)
        found = _limits(known, job)
        if ours and ours * len(known) < sum(known.values()) - 0.01:  # MPS's percentage is rounded.
            found += _limits(dict.fromkeys(known, ours), f"step {_step() or 'batch'} of {job}")
        return found


def _limits(shares: Mapping[str, float], of: str) -> list[Limit]:
    return [Limit(uuid, Size(share=share), of) for uuid, share in shares.items() if share < 1]


def _job() -> str:
    return os.environ.get("SLURM_JOB_ID", "")


def _ask() -> scontrol.Answer:
    return scontrol.ask(_job())


def _is_started_by_slurm() -> bool:
    signs = "SLURMD_NODENAME", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
    return not os.environ.keys().isdisjoint(signs)


def _step() -> str | None:
    """The number of the step, if `srun` has started this process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_ordinary = step.isdecimal() and int(step) < _SPECIAL_STEPS
    return step if is_ordinary and not _is_batch_script() else None


def _is_batch_script() -> bool:
    """A job that was submitted from inside a step inherits that step's variables.

    So this goes by the title of Slurm's own process, such as ``slurmstepd: [12.batch]``.
    """
    if (title := _title_of_parent(_number("SLURM_TASK_PID"))).startswith(b"slurmstepd"):
        return b".batch" in title
    listed = os.environ.get("SLURM_JOB_GPUS", "?")
    return (
        os.environ.get("CUDA_VISIBLE_DEVICES")
        == listed
        != os.environ.get("SLURM_STEP_GPUS", listed)
    )


@functools.cache
def _title_of_parent(pid: int) -> bytes:
    return processes.read(processes.stat(pid).parent, "cmdline") if pid else b""


def _given() -> str | None:
    """Slurm's numbers for this process's GPUs. None if they are not known."""
    if not _is_started_by_slurm():
        shares = _ask().shares
        return None if shares is None else ",".join(map(str, sorted(shares)))
    if os.environ.get("SLURM_STEP_GPUS") and not _is_batch_script():
        return os.environ["SLURM_STEP_GPUS"]
    # A step inherits the batch script's list, even on another node or with --gres=none.
    if _step() and "SLURM_GPUS_ON_NODE" not in os.environ:
        return ""
    return os.environ.get("SLURM_JOB_GPUS", "")


def _is_shell_of_salloc() -> bool:
    """It is seldom on the job's node."""
    return "SLURM_JOB_NODELIST" in os.environ


def _no_word() -> str:
    return f"`scontrol` did not say which GPUs Slurm job {_job()} has"


def _without_word_from_slurm() -> str | None:
    if _is_shell_of_salloc():
        return ""
    # Slurm has adopted an ssh session. Sites that do so also hide the other jobs' GPUs.
    console.warn(f"{_no_word()}, so every GPU that is visible here is taken to be its own.")
    return None


def _cards(given: str, cards: Sequence[Card]) -> dict[int, Card]:
    """By Slurm's number."""
    numbers, shown = sorted(map(int, re.findall(r"\d+", given))), _not_denied(cards)
    order = visibility.cuda_order(shown, "PCI_BUS_ID") or shown
    if len(order) == len(numbers):
        return dict(zip(numbers, order, strict=True))
    return {number: order[number] for number in numbers if number < len(order)}


def _has_part_of_a_gpu() -> bool:
    hinted = _number("SLURM_SHARDS_ON_NODE") or _number(_MPS_PERCENTAGE)
    if _is_started_by_slurm() and not hinted:
        return False
    # A job with whole GPUs may have set that percentage, or inherited either from its submitter.
    return _ask().kind != "gpu" if _ask().kind else bool(hinted)


def _steps_share() -> float | None:
    """Of each of its GPUs, by the environment. A step may have less than its job."""
    shards, answer = _number("SLURM_SHARDS_ON_NODE"), _ask()
    if answer.kind == "shard" or (shards and answer.kind is None):
        gpus = _number("SLURM_GPUS_ON_NODE") or 1
        return shards / answer.per_gpu / gpus if shards and answer.per_gpu else None
    return _number(_MPS_PERCENTAGE) / 100 or None


def _not_denied(cards: Sequence[Card]) -> list[Card]:
    """A cgroup's numbering leaves out the cards that it denies. A lost card keeps its number."""
    return [card for card in cards if "Permission" not in (card.fault or "")]


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _tasks_here() -> int:
    """From a list such as ``2(x3),1``, which only a step that `srun` started has."""
    node = _number("SLURM_NODEID")
    listed = "" if _is_batch_script() else os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(repeats or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1
