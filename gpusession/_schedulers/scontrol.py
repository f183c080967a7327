"""What only Slurm's controller knows: a job's GPUs on this node, and how large its shards are."""

import math
import os
import re
import time
from typing import NamedTuple

#: Seconds after which a question that got no answer is asked again.
_RETRY = 60
_answers: dict[str, tuple[float, "Answer"]] = {}


class Answer(NamedTuple):
    #: The job's share of each of its GPUs here, by Slurm's number. None if it did not say.
    shares: dict[int, float | None] | None = None
    #: If the job has no part of this node, the nodes that it does have.
    elsewhere: str = ""
    #: How many shards, or units of MPS, make a whole GPU.
    per_gpu: float | None = None
    #: What the job asked for: "gpu", "shard" or "mps".
    kind: str | None = None


def ask(job: str) -> Answer:
    """Once in a process, since each question is a request to the cluster's one controller."""
    when, answer = _answers.get(job, (-math.inf, Answer()))
    if answer == Answer() and time.monotonic() - when > _RETRY:
        import socket

        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
        answer = parse(_show(job, node), node)
        _answers[job] = time.monotonic(), answer
    return answer


def parse(shown: str, node: str) -> Answer:
    """The output of ``show aliases``, ``show job`` and ``show node``, with details."""
    aliases = (line.removeprefix("scontrol:") for line in shown.splitlines() if "=" not in line)
    names = {node, *(line.strip() for line in aliases)}
    per_gpu = _per_gpu("".join(re.findall(r"(?m)^(?:scontrol: )*NodeName=.*? Gres=(\S+)", shown)))
    places = re.findall(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES=(\S*)", shown)
    for nodes, gres in places:
        if any(_is_among(name, nodes) for name in names):
            kinds = re.findall(r"(?:^|,)(gpu|shard|mps)\b", gres)
            return Answer(_shares(gres, per_gpu), "", per_gpu, kinds[-1] if kinds else None)
    return Answer({} if places else None, ",".join(nodes for nodes, _ in places), per_gpu)


def _show(job: str, node: str) -> str:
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
            timeout=20,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _shares(gres: str, per_gpu: float | None) -> dict[int, float | None] | None:
    """From ``gpu:a100:2(IDX:0,3)``, ``shard:2(IDX:1)`` or, since 23.11, ``shard:5(4/4,1/4)``."""
    found: dict[int, float | None] = {}
    for kind, rest, detail in re.findall(r"(?:^|,)(gpu|shard|mps)\b([^(,]*)\(([^)]*)\)", gres):
        if parts := re.findall(r"(\d+)/(\d+)", detail):
            found |= {n: int(own) / int(of) for n, (own, of) in enumerate(parts) if int(own)}
        elif numbers := _numbers(detail.removeprefix("IDX:")):
            count = rest.rpartition(":")[2]
            each = int(count) / len(numbers) / per_gpu if per_gpu and count.isdecimal() else None
            found |= dict.fromkeys(numbers, 1.0 if kind == "gpu" else each)
        else:  # The node's GPUs are only counted, and have no numbers.
            return None
    return found


def _per_gpu(gres: str) -> float | None:
    """From ``gpu:a100:4(S:0-1),shard:a100:24K``. If models differ, the one with the most counts."""
    gpus: dict[str, int] = {}
    parts: dict[str, int] = {}
    pattern = r"\b(gpu|shard|mps):(?:([^:,]+):)?(\d+)([KMG]?)(?:,|$)"
    for kind, model, count, unit in re.findall(pattern, re.sub(r"\(.*?\)", "", gres)):
        totals = gpus if kind == "gpu" else parts
        totals[model] = totals.get(model, 0) + int(count) * 1024 ** " KMG".index(unit or " ")
    if not (sum(gpus.values()) and sum(parts.values())):
        return None
    if all(gpus.get(model) for model in parts):
        return max(count / gpus[model] for model, count in parts.items())
    return sum(parts.values()) / sum(gpus.values())


def _is_among(name: str, nodes: str) -> bool:
    """*nodes* is a list such as ``gpu[01-03,07],login``."""
    for entry in re.findall(r"(?:[^,[]|\[[^]]*\])+", nodes):
        texts, ranges = (pieces := re.split(r"\[([^]]*)\]", entry))[::2], pieces[1::2]
        match = re.fullmatch(r"(\d+)".join(map(re.escape, texts)), name)
        if match and all(
            int(n) in _numbers(r) for n, r in zip(match.groups(), ranges, strict=True)
        ):
            return True
    return False


def _numbers(ranges: str) -> list[int]:
    """From ``0-2,5``."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", ranges):
        return []
    pairs = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [n for first, last in pairs for n in range(int(first), int(last or first) + 1)]
