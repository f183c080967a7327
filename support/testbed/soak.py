"""Many processes of several users claim, fill and release GPUs, and are killed at random.

The observer never reads the ledger. Each holder takes its whole budget from the stand-in driver,
which counts any request that does not fit; and at the end all GPUs must be free for one claim.
Meanwhile a few low jobs give way, are resumed and have their tracers killed. None may be lost.

    python -m testbed.soak --processes 300 --grants 5000
"""

import argparse
import contextlib
import fcntl
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import gpusession
from testbed.standin import Gpu, Machine, MiB, cuda

GPUS, CONTEXT = 8, 500 * MiB
REQUESTS = [{"mem": 0.25}] * 6 + [{"mem": 0.5}, {"mem": "3GiB"}, {"mem": 0.25, "count": 2}, {}]
GRANTED, FAILED = 1, 2
LOW_JOBS = 3
FAULTS = ("over_admissions", "errors", "leaked", "memory_left", "traps", "lost_jobs")


def job(chance, note):
    """One claim. It is a process of its own, since one that has used a GPU is bound to it."""
    request = chance.choice(REQUESTS)
    with gpusession.acquire(**request, policy=chance.choice(["spread", "pack"])) as dev:
        note(GRANTED)
        blocks = []
        with contextlib.suppress(cuda.CudaError):  # The driver has counted it.
            for ordinal, gpu in enumerate(dev.gpus):
                cuda.context(ordinal)
                blocks.append(cuda.alloc(gpu.memory - CONTEXT))
        time.sleep(chance.uniform(0.05, 0.4))
        for block in blocks:
            cuda.free(block)


def start(number, outcomes):
    if pid := os.fork():
        return pid
    try:
        sys.stderr = None  # Hundreds of waiting messages.
        if os.geteuid() == 0:
            os.umask((0o077, 0o022, 0o002)[number % 3])
            os.setuid(1001 + number % 3)
        job(random.Random(number), lambda outcome: outcomes.__setitem__(number, outcome))
    except BaseException:
        outcomes[number] = FAILED
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(0)


def take_out_the_lock():
    """Every process is told that it has the ledger's lock."""
    flock = fcntl.flock

    def lenient(fd, operation):
        if not os.readlink(f"/proc/self/fd/{fd}").endswith("/lock"):
            flock(fd, operation)

    fcntl.flock = lenient


def launch(options):
    """Runs under the stand-in driver, and prints what it counted."""
    # A grant and a refusal load all the code, which other users may be unable to import.
    gpusession.acquire(0.1).release()
    with contextlib.suppress(gpusession.NoGpuError):
        gpusession.acquire("1TiB")
    if options.without_lock:
        take_out_the_lock()
    chance, outcomes = random.Random(0), mmap.mmap(-1, 2**20)
    alive, started, kills = set(), 0, 0

    def count(outcome):
        return outcomes[:started].count(outcome)

    warm_at = time.monotonic() + options.warm_up
    deadline, early_grants = warm_at + options.seconds, 0
    while count(GRANTED) < options.grants and time.monotonic() < deadline:
        if time.monotonic() < warm_at:
            early_grants = count(GRANTED)
        while len(alive) < options.processes:
            alive.add(start(started, outcomes))
            started += 1
        if chance.random() < 0.15:
            os.kill(chance.choice(sorted(alive)[: chance.choice([30, None])]), signal.SIGKILL)
            kills += 1
        alive.discard(os.wait()[0])
        while alive and (pid := os.waitpid(-1, os.WNOHANG)[0]):
            alive.discard(pid)
    rate = 60 * (count(GRANTED) - early_grants) / (time.monotonic() - warm_at)
    for pid in alive:
        os.kill(pid, signal.SIGKILL)
    for pid in alive:
        os.waitpid(pid, 0)
    counts = {"grants": count(GRANTED), "errors": count(FAILED), "started": started, "kills": kills}
    print(json.dumps(counts | {"grants_a_minute": round(rate)}))


def disturb_low_jobs(lab, ids, crowd):
    """The crowd never leaves a pause, so they would stay parked unless they were resumed."""
    chance = random.Random(0)
    while crowd.poll() is None:
        lab.command("resume", chance.choice(ids))
        time.sleep(chance.uniform(0, 4))
        if chance.random() < 0.3:
            kill_tracers(lab)


def kill_tracers(lab):
    import psutil

    for process in lab.detached():
        with contextlib.suppress(psutil.Error):
            if "tracer_main" in " ".join(process.cmdline()):
                process.kill()


def soak(*arguments):
    from testbed.lab import Lab  # Here, since the hundreds of processes have no use for pytest.

    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        machine = Machine(folder, [Gpu()] * GPUS, context=CONTEXT, linger=0.05, parking=0.05)
        with contextlib.closing(Lab(Path(folder), machine)) as lab:
            busy = sys.executable, "-m", "testbed.busy", lab.folder / "steps", 524
            ids = [
                lab.submit("--priority", "low", "--mem", "1G", *busy)[0] for _ in range(LOW_JOBS)
            ]
            while any(state != "running" for state in lab.states().values()):
                time.sleep(0.1)
            command = [sys.executable, __file__, "--launch", *map(str, arguments)]
            start = time.monotonic()
            crowd = subprocess.Popen(command, env=lab.env, stdout=subprocess.PIPE)
            disturb_low_jobs(lab, ids, crowd)
            result = json.loads(crowd.communicate()[0])
            seconds = round(time.monotonic() - start)
            (lab.folder / "stop").touch()
            lab.command("wait")
            claim = f"import gpusession; gpusession.acquire(count={GPUS}, timeout=3)"
            return result | {
                "parks": machine.parks,
                "traps": machine.traps,
                "lost_jobs": sum(lab.states()[id] != "done" for id in ids),
                "leaked": lab.run("-c", claim).returncode != 0,
                "over_admissions": machine.refusals,
                "memory_left": sum(map(machine.used, range(GPUS))),
                "seconds": seconds,
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--processes", type=int, default=300)
    parser.add_argument("--grants", type=int, default=5000)
    parser.add_argument("--seconds", type=int, default=3600, help="give up after this long")
    parser.add_argument("--warm-up", type=int, default=0, help="seconds left out of the rate")
    parser.add_argument("--without-lock", action="store_true", help="show that the test can fail")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch(options)
    else:
        print(result := soak(*sys.argv[1:]))
        sys.exit(result["grants"] < options.grants or any(result[fault] for fault in FAULTS))
