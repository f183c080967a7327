"""One user's night on a lab: what they do, and a record of it from which the outcome follows."""

import dataclasses
import math
import os
import random
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from .store import ENDED, read_jobs, unsent_notifications
from .sweeps import Work

#: Seconds. It is patience, and no measure of speed.
_LONGEST_NIGHT = 120


@dataclasses.dataclass
class Plan:
    """What was asked of one job, and what has been done to it since."""

    work: Work
    options: dict[str, object]
    #: When a `cancel` that covered it returned.
    cancelled_by: float | None = None
    was_killed: bool = False
    #: Whether it was under way when some supervisor was killed.
    may_be_lost: bool = False
    #: The id of the first job of its `submit` or `retry`.
    batch: int = 0
    #: The job that it repeats, and the one that repeats it.
    retry_of: int | None = None
    retried_as: int | None = None
    #: For each hold, when the `edit` returned, and when the one that released it was given.
    holds: list[list[float]] = dataclasses.field(default_factory=list)
    #: The budget in GiB that an `edit` has given it.
    edited_size: int | None = None
    #: When each `edit` returned that said that it had started or ended.
    too_late: list[float] = dataclasses.field(default_factory=list)

    @property
    def is_held(self):
        return bool(self.holds) and self.holds[-1][1] == math.inf


def _ids_in(texts):
    """Reads text such as ``3-7 9``."""
    ranges = [word.split("-") for text in texts for word in text.split()]
    return [id for ends in ranges for id in range(int(ends[0]), int(ends[-1]) + 1)]


class Night:
    def __init__(self, lab, seed):
        self.lab = lab
        self.random = random.Random(seed)
        #: By the job's id.
        self.plans: dict[int, Plan] = {}
        self.killed_supervisors = 0
        self._has_killed = False
        #: The first job of each batch that has `--notify`.
        self.notifying: list[int] = []
        self._waits = []

    def starts(self, id):
        """Returns how many times the job has begun, by its own count."""
        path = self.lab.folder / f"{id}.starts"
        return len(path.read_text().splitlines()) if path.exists() else 0

    def notifications(self, batch):
        """Returns the time and the summary of each notification that was sent for the batch."""
        paths = self.lab.folder.glob(f"{batch}.*.sent")
        return [(path.stat().st_mtime, path.read_text()) for path in paths]

    # What the user does.

    def submit(self, make_sweep):
        sweep = make_sweep(self.random, list(self.plans))
        first = len(self.plans) + 1
        plans = [Plan(work, dict(sweep.options), batch=first) for work in sweep.works]
        flags = ["--label", f"{make_sweep.__name__}-{first}", *self._notify(first)]
        for flag, values in sweep.options.items():
            for value in values if isinstance(values, list) else [values]:
                flags += [flag, value]
        lines = "".join(f"echo >> $GPUSESSION_JOB_ID.starts; {plan.work.line}\n" for plan in plans)
        ids = self.lab.submit(*flags, "--file", "-", stdin=lines, cwd=self.lab.folder)
        self.plans.update(zip(ids, plans, strict=True))
        print("submitted", ids, *flags)
        return ids

    def _notify(self, first):
        self.notifying.append(first)
        return "--notify", f"cat > {first}.$$ && mv {first}.$$ {first}.$$.sent"

    def edit(self, ids, *flags):
        """Learns from what the command says which jobs it has changed."""
        began = time.time()
        done = self.lab.command("edit", *ids, *flags)
        changed = _ids_in(re.findall(r"gpusession: changed jobs? ([\d -]+)\.", done.stderr))
        too_late = _ids_in(re.findall(r"jobs? ([\d -]+), which had already", done.stderr))
        assert sorted(changed + too_late) == sorted(ids), done.stderr
        assert done.returncode == (1 if too_late else 0)
        for id in too_late:
            self.plans[id].too_late.append(time.time())
        for plan in (self.plans[id] for id in changed):
            if "--mem" in flags:
                plan.options["--mem"] = flags[flags.index("--mem") + 1]
                plan.edited_size = int(plan.options["--mem"].removesuffix("G"))
            if "--priority" in flags:
                plan.options["--priority"] = flags[flags.index("--priority") + 1]
            if "--hold" in flags and not plan.is_held:
                plan.holds.append([time.time(), math.inf])
            if "--release" in flags and plan.is_held:
                plan.holds[-1][1] = began
        print("edited", changed, "but not", too_late, *flags)

    def retry_failed(self):
        first = len(self.plans) + 1
        done = self.lab.command("retry", "--failed", *self._notify(first))
        assert done.returncode == 0, done.stderr
        ids = done.stdout.split()
        if not ids:
            self.notifying.pop()
            return
        for job in self.lab.history(*ids):
            old = self.plans[job["retry_of"]]
            assert old.retried_as is None
            old.retried_as = job["id"]
            after = [self._latest_retry(id) for id in old.options.get("--after", ())]
            self.plans[job["id"]] = Plan(
                old.work,
                {**old.options, "--after": after, "--max-running": None},
                batch=first,
                retry_of=job["retry_of"],
                edited_size=old.edited_size,
            )
        print("retried", {int(id): self.plans[int(id)].retry_of for id in ids})

    def _latest_retry(self, id):
        while self.plans[id].retried_as:
            id = self.plans[id].retried_as
        return id

    def cancel(self, ids):
        done = self.lab.command("cancel", *ids)
        assert done.returncode == 0, done.stderr
        for id in ids:
            self.plans[id].cancelled_by = self.plans[id].cancelled_by or time.time()
        print("cancelled", ids)

    def wait_for(self, condition):
        """After a kill the queue may need a person, as when a supervisor dies while it parks."""
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, self.lab.command("status").stdout
            if self._has_killed:
                self.follow_advice()
            time.sleep(0.1)

    def follow_advice(self):
        """Runs the commands that `status` names, and no others that could move the queue on."""
        self.lab.history()  # If the runner is dead too, only a reader notices that a job is lost.
        status = self.lab.command("status")
        assert status.returncode == 0, status.stderr
        for advice in re.findall(r"`gpusession (wait|resume \d+)`", status.stdout + status.stderr):
            print("was advised to", advice)
            if advice == "wait":  # It blocks, and other advice may have to be followed meanwhile.
                argv = [sys.executable, "-m", "gpusession", "wait"]
                self._waits.append(subprocess.Popen(argv, env=self.lab.env))
            else:
                self.lab.command(*advice.split())

    # What befalls the queue. Each does nothing if there is no such process just now.

    def kill_the_runner(self):
        self._kill_one("runner", self._queue_processes(leaders=False))

    def kill_a_supervisor(self, of=None):
        """*of* is the id of a job that is under way. Without it, any supervisor will do."""
        supervisors = self._queue_processes(leaders=True)
        if of is not None:
            supervisors = [psutil.Process(read_jobs(self.lab)[of].pid).parent()]
        if self._kill_one("supervisor", supervisors):
            self.killed_supervisors += 1
            for id, job in read_jobs(self.lab).items():
                if job.state in ("running", "parked", "lost"):
                    self.plans[id].may_be_lost = True

    def kill_a_job(self):
        ours = {process.pid for process in self.lab.detached()}
        jobs = [job for job in read_jobs(self.lab).values() if job.pid in ours]
        if jobs:
            job = self.random.choice(jobs)
            self.plans[job.id].was_killed = True
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            print("killed job", job.id)

    def _queue_processes(self, *, leaders):
        """A supervisor is a fork of the runner, and differs in that it leads a session."""
        found = []
        for process in self.lab.detached():
            with suppress(psutil.Error, ProcessLookupError):
                is_of_queue = "gpusession._queue.runner" in " ".join(process.cmdline())
                if is_of_queue and (os.getsid(process.pid) == process.pid) == leaders:
                    found.append(process)
        return found

    def _kill_one(self, name, processes):
        if not processes:
            return False
        victim = self.random.choice(processes)
        with suppress(psutil.NoSuchProcess):
            victim.kill()
        print("killed", name, victim.pid)
        self._has_killed = True
        return True

    # The morning.

    def sleep(self, meanwhile=None):
        """Returns the store's jobs once all have ended and every notification is sent.

        *meanwhile* is called once a second.
        """
        deadline = time.monotonic() + _LONGEST_NIGHT
        while True:
            jobs = read_jobs(self.lab)
            left = {id: (job.state, job.note) for id, job in jobs.items() if job.state not in ENDED}
            left |= dict.fromkeys(unsent_notifications(self.lab), "not notified")
            if not left:
                return jobs
            assert time.monotonic() < deadline, f"these jobs never ended: {left}"
            if meanwhile:
                meanwhile()
            time.sleep(1 if meanwhile else 0.1)

    def close(self):
        for process in self._waits:
            process.kill()
            process.wait()
