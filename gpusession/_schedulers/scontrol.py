"""Asks Slurm's controller for a job's GPUs on this node, and for the size of its shards."""

import math
import os
import re
import time
from typing import NamedTuple

#: Seconds after which a question that got no answer is asked again.
_RETRY_INTERVAL = 60
_TIMEOUT = 20
_MULTIPLIERS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
#: By job, when the controller was asked and what it said.
_cache: dict[str, tuple[float, "JobInfo"]] = {}


class JobInfo(NamedTuple):
    """What the controller has said about a job. With every field at its default, it was silent."""

    #: The job's share of each of its GPUs here, by Slurm's number. None if it did not say.
    shares: dict[int, float | None] | None = None
    #: If the job has no part of this node, the nodes that it does have.
    elsewhere: str = ""
    #: How many shards, or units of MPS, make a whole GPU.
    per_gpu: float | None = None
    #: What the job asked for: "gpu", "shard" or "mps".
    kind: str | None = None


def ask(job: str) -> JobInfo:
    """Return what the controller says about a job on this node.

    The result is kept for the life of the process, since the whole cluster has one controller.
    """
    asked_at, info = _cache.get(job, (-math.inf, JobInfo()))
    if info == JobInfo() and time.monotonic() - asked_at > _RETRY_INTERVAL:
        import socket

        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
        info = parse(_show(job, node), node)
        _cache[job] = time.monotonic(), info
    return info


def parse(output: str, node: str) -> JobInfo:
    """Parse the detailed output of ``show aliases``, ``show job`` and ``show node``."""
    aliases = (line.removeprefix("scontrol:") for line in output.splitlines() if "=" not in line)
    names = {node, *(alias.strip() for alias in aliases)}
    node_gres = "".join(re.findall(r"(?m)^(?:scontrol: )*NodeName=.*? Gres=(\S+)", output))
    per_gpu = _units_per_gpu(node_gres)
    allocations = re.findall(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S*)", output)
    if not allocations:
        return JobInfo(per_gpu=per_gpu)
    for nodes, gres in allocations:
        if any(_in_node_list(name, nodes) for name in names):
            kinds = re.findall(r"(?:^|,)(gpu|shard|mps)\b", gres)
            kind = kinds[-1] if kinds else None
            return JobInfo(shares=_parse_shares(gres, per_gpu), per_gpu=per_gpu, kind=kind)
    elsewhere = ",".join(nodes for nodes, _ in allocations)
    return JobInfo(shares={}, elsewhere=elsewhere, per_gpu=per_gpu)


def _show(job: str, node: str) -> str:
    """Run `scontrol` and return its output, which is empty if it could not be run."""
    import subprocess

    questions = ["aliases", f"job {job}", f"node {node}"]
    if not re.fullmatch(r"\d+ [\w.-]+", f"{job} {node}"):
        return ""
    try:
        return subprocess.run(
            ["scontrol", "--details", "--oneliner"],
            input="".join(f"show {question}\n" for question in questions),
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _parse_shares(gres: str, per_gpu: float | None) -> dict[int, float | None] | None:
    """Return a job's share of each GPU by Slurm's number, or None if the GPUs have no numbers.

    *gres* is like ``gpu:a100:2(IDX:0,3)``, ``shard:2(IDX:1)`` or, since Slurm 23.11,
    ``shard:5(4/4,1/4)``.
    """
    found: dict[int, float | None] = {}
    for kind, rest, detail in re.findall(r"(?:^|,)(gpu|shard|mps)\b([^(,]*)\(([^)]*)\)", gres):
        if parts := re.findall(r"(\d+)/(\d+)", detail):
            found |= {n: int(own) / int(of) for n, (own, of) in enumerate(parts) if int(own)}
        elif numbers := _expand_ranges(detail.removeprefix("IDX:")):
            count = rest.rpartition(":")[2]
            share: float | None = None
            if kind == "gpu":
                share = 1.0
            elif per_gpu and count.isdecimal():
                share = int(count) / len(numbers) / per_gpu
            found |= dict.fromkeys(numbers, share)
        else:  # The node's GPUs are only counted, and have no numbers.
            return None
    return found


def _units_per_gpu(gres: str) -> float | None:
    """Return how many shards, or units of MPS, make one of a node's GPUs.

    *gres* is like ``gpu:a100:4(S:0-1),shard:a100:24K``. If the models differ, the largest number is
    returned.
    """
    gpus: dict[str, int] = {}
    parts: dict[str, int] = {}
    pattern = r"\b(gpu|shard|mps):(?:([^:,]+):)?(\d+)([KMG]?)(?:,|$)"
    for kind, model, count, unit in re.findall(pattern, re.sub(r"\(.*?\)", "", gres)):
        totals = gpus if kind == "gpu" else parts
        totals[model] = totals.get(model, 0) + int(count) * _MULTIPLIERS[unit]
    if not (sum(gpus.values()) and sum(parts.values())):
        return None
    if all(gpus.get(model) for model in parts):
        return max(count / gpus[model] for model, count in parts.items())
    return sum(parts.values()) / sum(gpus.values())


def _in_node_list(name: str, nodes: str) -> bool:
    """Return whether a node is in a list such as ``gpu[01-03,07],login``."""
    for entry in re.findall(r"(?:[^,[]|\[[^]]*\])+", nodes):
        pieces = re.split(r"\[([^]]*)\]", entry)
        literals, brackets = pieces[::2], pieces[1::2]
        match = re.fullmatch(r"(\d+)".join(map(re.escape, literals)), name)
        if match is None:
            continue
        pairs = zip(match.groups(), brackets, strict=True)
        if all(int(number) in _expand_ranges(ranges) for number, ranges in pairs):
            return True
    return False


def _expand_ranges(ranges: str) -> list[int]:
    """Return the numbers in a list such as ``0-2,5``, or none if it is not such a list."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", ranges):
        return []
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [n for first, last in pairs for n in range(int(first), int(last or first) + 1)]
