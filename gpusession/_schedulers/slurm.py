"""Finds a Slurm job's GPUs, and each task's part of them.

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
        return bool(_job_id())

    def device_list(self, cards: Sequence[Card]) -> str | None:
        value = super().device_list(cards)
        given = _assigned_gpus()
        if value is not None and value != given:
            return value
        if given is None:
            return _fallback_device_list() if cards else None
        # Those numbers are the node's. A cgroup shows only the job's GPUs, and numbers them from 0.
        shown = _accessible(cards)
        if given and len(shown) == len(given.split(",")):
            return ",".join(card.uuid for card in shown if not card.fault)
        if given and any(card.parent for card in cards):  # Slurm counts each slice. CUDA does not.
            return ",".join(card.uuid for card in _cards_by_number(given, cards).values())
        return given

    def numbering(self, cards: Sequence[Card]) -> Sequence[Card] | None:
        """Return the cards in the order of the PCI bus, as Slurm numbers them.

        CUDA may read the same list in another order.
        """
        if any(card.parent for card in cards):
            return None
        return visibility.cuda_order(cards, "PCI_BUS_ID") or _accessible(cards)

    def allowed(self, cards: Sequence[Card]) -> Sequence[Card]:
        """Return the job's own cards.

        Without cgroups, a script that sets its own device list could otherwise leave them.
        """
        given = (_assigned_gpus() or "").split(",")
        numbered = all(map(str.isdecimal, given)) and not any(card.parent for card in cards)
        if numbered and len(given) < len(cards) == len(_accessible(cards)):
            return [card for card in cards if str(card.index) in given]
        return cards

    def allocation(self) -> str:
        return f"Slurm job {_job_id()}"

    def why_hidden(self) -> str:
        return f"not given to Slurm job {_job_id()}"

    def why_no_gpu(self) -> tuple[str, str] | None:
        if _assigned_gpus() is None and _is_shell_of_salloc() and not super().device_list(()):
            return (
                f"{_no_answer_message()}.",
                "Start this with `srun`, or set CUDA_VISIBLE_DEVICES.",
            )
        if _assigned_gpus() != "" or not visibility.names_no_gpu(self.device_list(()) or ""):
            return None
        if not _is_started_by_slurm() and (nodes := _job_info().elsewhere):
            return (
                f"Slurm job {_job_id()} is on {nodes}, not on this machine.",
                "Start this with `srun`.",
            )
        if _step_id() and (os.environ.get("SLURM_JOB_GPUS") or _job_info().shares):
            return (
                f"This step was given none of the GPUs of Slurm job {_job_id()}.",
                "Add --gres=gpu:1 to its `srun`.",
            )
        return (
            f"Slurm job {_job_id()} was given no GPU.",
            "Submit it with --gres=gpu:1 or --gpus=1. If this cluster does not manage its GPUs, "
            "name those that you may use in CUDA_VISIBLE_DEVICES.",
        )

    def assignment(self, cards: Sequence[Card], count: int) -> Assignment | None:
        gpus = _int_variable("SLURM_GPUS_ON_NODE")
        tasks = _tasks_on_node()
        has_part = _has_part_of_a_gpu()
        if has_part:
            found = _assignment_of_a_part()
        else:
            found = Assignment("Slurm decides which GPUs this job has: see --gres=gpu and --gpus.")
        if tasks == 1 or not (gpus or has_part):
            return found
        found = found._replace(task=Rank(_int_variable("SLURM_LOCALID"), tasks))
        # Tasks that each waited for a whole GPU would never meet at their first barrier.
        sharers = math.ceil(tasks * count / (gpus or 1))
        if sharers > 1:
            why = f"{sharers} of the step's tasks share each GPU"
            found = found._replace(share=1 / sharers, why_shared=why)
        return found

    def limits(self, cards: Sequence[Card], outer: Mapping[str, str]) -> Sequence[Limit]:
        if not _has_part_of_a_gpu():
            return ()
        job = self.allocation()
        step_share = _step_share()
        shares = _job_info().shares or {}
        numbered = _cards_by_number(_assigned_gpus() or "", cards)
        known = {card.uuid: share for n, card in numbered.items() if (share := shares.get(n))}
        if not known:
            uuids = [card.uuid for card in numbered.values() or cards]
            return _limits_from_shares(dict.fromkeys(uuids, step_share or 1), job)
        found = _limits_from_shares(known, job)
        # The margin is there because MPS's percentage is rounded.
        if step_share and step_share * len(known) < sum(known.values()) - 0.01:
            step = f"step {_step_id() or 'batch'} of {job}"
            found += _limits_from_shares(dict.fromkeys(known, step_share), step)
        return found


def _assignment_of_a_part() -> Assignment:
    """Return the assignment of a job that has shards or units of MPS, not whole GPUs."""
    advice = "For a larger part of a GPU, ask Slurm for more with --gres=shard or --gres=mps."
    if _job_info().kind is None and not _int_variable("SLURM_SHARDS_ON_NODE"):
        advice += (
            f" `scontrol` did not answer, so that part is taken from {_MPS_PERCENTAGE}. "
            "If the job has whole GPUs, set that variable only after the claim."
        )
    shares = _job_info().shares
    if _step_share() is None and (not shares or None in shares.values()):
        problem = "This Slurm job has a part of a GPU, and `scontrol` did not say how large."
        return Assignment(advice, needs_mem=problem)
    return Assignment(advice)


def _limits_from_shares(shares: Mapping[str, float], of: str) -> list[Limit]:
    return [Limit(uuid, Size(share=share), of) for uuid, share in shares.items() if share < 1]


def _job_id() -> str:
    return os.environ.get("SLURM_JOB_ID", "")


def _job_info() -> scontrol.JobInfo:
    return scontrol.ask(_job_id())


def _is_started_by_slurm() -> bool:
    signs = "SLURMD_NODENAME", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"
    return not os.environ.keys().isdisjoint(signs)


def _step_id() -> str | None:
    """Return the number of the step, if `srun` has started this process."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_ordinary = step.isdecimal() and int(step) < _SPECIAL_STEPS
    return step if is_ordinary and not _is_batch_script() else None


def _is_batch_script() -> bool:
    """Return whether this process belongs to a job's batch script, not to a step.

    A job that was submitted from inside a step inherits that step's variables. So this goes by the
    title of Slurm's own process, such as ``slurmstepd: [12.batch]``, where that can be read.
    """
    title = _title_of_parent(_int_variable("SLURM_TASK_PID"))
    if title.startswith(b"slurmstepd"):
        return b".batch" in title
    job_gpus = os.environ.get("SLURM_JOB_GPUS", "?")
    step_gpus = os.environ.get("SLURM_STEP_GPUS", job_gpus)
    return os.environ.get("CUDA_VISIBLE_DEVICES") == job_gpus and step_gpus != job_gpus


@functools.cache
def _title_of_parent(pid: int) -> bytes:
    return processes.read(processes.stat(pid).parent, "cmdline") if pid else b""


def _assigned_gpus() -> str | None:
    """Return Slurm's numbers for this process's GPUs, or None if they are not known."""
    if not _is_started_by_slurm():
        shares = _job_info().shares
        return None if shares is None else ",".join(map(str, sorted(shares)))
    if os.environ.get("SLURM_STEP_GPUS") and not _is_batch_script():
        return os.environ["SLURM_STEP_GPUS"]
    # A step inherits the batch script's list, even on another node or with --gres=none.
    if _step_id() and "SLURM_GPUS_ON_NODE" not in os.environ:
        return ""
    return os.environ.get("SLURM_JOB_GPUS", "")


def _is_shell_of_salloc() -> bool:
    """Return whether a process that Slurm has not started comes from the shell of `salloc`.

    That shell is seldom on the job's node.
    """
    return "SLURM_JOB_NODELIST" in os.environ


def _no_answer_message() -> str:
    return f"`scontrol` did not say which GPUs Slurm job {_job_id()} has"


def _fallback_device_list() -> str | None:
    """Return the device list to assume when neither the environment nor `scontrol` gives one."""
    if _is_shell_of_salloc():
        return ""
    # Slurm has adopted an ssh session. Sites that do so also hide the other jobs' GPUs.
    console.warn(
        f"{_no_answer_message()}, so every GPU that is visible here is taken to be its own."
    )
    return None


def _cards_by_number(given: str, cards: Sequence[Card]) -> dict[int, Card]:
    """Map each of Slurm's numbers in *given* to its card."""
    numbers = sorted(map(int, re.findall(r"\d+", given)))
    shown = _accessible(cards)
    order = visibility.cuda_order(shown, "PCI_BUS_ID") or shown
    if len(order) == len(numbers):
        return dict(zip(numbers, order, strict=True))
    return {number: order[number] for number in numbers if number < len(order)}


def _has_part_of_a_gpu() -> bool:
    hinted = _int_variable("SLURM_SHARDS_ON_NODE") or _int_variable(_MPS_PERCENTAGE)
    if _is_started_by_slurm() and not hinted:
        return False
    # A job with whole GPUs may have set that percentage, or inherited either from its submitter.
    if kind := _job_info().kind:
        return kind != "gpu"
    return bool(hinted)


def _step_share() -> float | None:
    """Return the step's share of each of its GPUs, as the environment gives it.

    A step may have less than its job.
    """
    shards = _int_variable("SLURM_SHARDS_ON_NODE")
    info = _job_info()
    if info.kind == "shard" or (shards and info.kind is None):
        if not shards or not info.per_gpu:
            return None
        gpus = _int_variable("SLURM_GPUS_ON_NODE") or 1
        return shards / info.per_gpu / gpus
    percentage = _int_variable(_MPS_PERCENTAGE)
    return percentage / 100 if percentage else None


def _accessible(cards: Sequence[Card]) -> list[Card]:
    """Return the cards that no cgroup denies to this process.

    A cgroup's numbering leaves out the cards that it denies. A lost card keeps its number.
    """
    return [card for card in cards if "Permission" not in (card.fault or "")]


def _int_variable(name: str) -> int:
    """Return an environment variable as a whole number, or zero if it is not one."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _tasks_on_node() -> int:
    """Return how many of the step's tasks run on this node.

    It reads a list such as ``2(x3),1``, which only a step that `srun` started has.
    """
    if _is_batch_script():
        return 1
    node = _int_variable("SLURM_NODEID")
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(repeats or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1
