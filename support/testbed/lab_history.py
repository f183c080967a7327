"""A usage file with months in it: an invented lab's samples, added as the monitor adds them."""

import random

from gpusession._usage.recording import record
from gpusession._usage.sample import GpuName, Holding, Sample

HOUR, DAY = 3600, 86400


def gpu_names(count):
    return [GpuName(index, f"GPU-{index:08d}", "Stand-in RTX") for index in range(count)]


def user_names(count):
    return [f"user{number:02d}" for number in range(1, count + 1)]


def write(file, samples, every):
    """Add all samples in one transaction, which saves the disk a flush for each."""
    file.write(lambda db: [record(db, sample, every) for sample in samples])


def lab_samples(gpus, users, since, until, every, seed=0):
    """Jobs of hours or days on whole, half and quarter GPUs. Some idle, and some have no lease."""
    chance = random.Random(seed)
    jobs = {gpu: [] for gpu in gpus}
    for moment in range(since + every, until + 1, every):
        for running in jobs.values():
            running[:] = [job for job in running if job["end"] > moment]
            share = chance.choice([1, 1, 0.5, 0.5, 0.25])
            fits = share + sum(job["share"] for job in running) <= 1
            if fits and chance.random() < every / (4 * HOUR):
                running.append(_job(chance, users, moment, share))
        holdings = {gpu: _holdings(running, moment) for gpu, running in jobs.items()}
        waiting = chance.sample(users, 2) if all(jobs.values()) else []
        yield Sample(moment, holdings, frozenset(waiting))


def crowded_samples(gpus, users, since, until, every):
    """The worst case: at every moment each user is on each GPU in every way, and waits too."""
    part = 1 / (2.1 * len(users))
    holdings = dict.fromkeys(users, Holding(part, part / 3, part, part / 7, part))
    for moment in range(since + every, until + 1, every):
        yield Sample(moment, dict.fromkeys(gpus, holdings), frozenset(users))


def _job(chance, users, start, share):
    [user] = chance.choices(users, [1 / (rank + 3) for rank in range(len(users))])
    length = chance.uniform(4 * HOUR, 4 * DAY)
    idles = chance.random() < 0.25
    return {
        "user": user,
        "share": share,
        "end": start + length,
        "idle_from": start + length * (chance.uniform(0.1, 0.6) if idles else 1),
        "leased": chance.random() > 0.08,
        "used": chance.uniform(0.3, 0.95),
    }


def _holdings(jobs, moment):
    found = {}
    for job in jobs:
        share = job["share"]
        idle = share if moment > job["idle_from"] else 0
        leased = Holding(leased=share, idle=idle, used=share * job["used"], measured=share)
        holding = leased if job["leased"] else Holding(unleased=share * job["used"])
        found[job["user"]] = found.get(job["user"], Holding()).plus(holding)
    return found
