"""A program written against release 46dd17f. It must run unchanged on every later release.

It uses every public name, argument, flag, JSON key and CSV column that this release added. Never
edit it to make it pass. It expects two idle stand-in GPUs of 24 GiB that can park, an empty store,
IPython and a stand-in for MPS. Its argument names the part to run.
"""

import csv
import dataclasses
import gzip
import json
import os
import pickle
import shlex
import subprocess
import sys
import time

import gpusession
from testbed.standin import cuda

GiB = 2**30
COMMAND = [sys.executable, "-m", "gpusession"]
NEEDS = [sys.executable, "-m", "testbed.capped"]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
COLUMNS = (
    "id label command folder state exit signal cause gpus memory peak attempts submitted started "
    "ended log kind note simulated parks"
)


def command(*words, code=0, stdin=""):
    words = [*COMMAND, *map(str, words)]
    done = subprocess.run(words, input=stdin, capture_output=True, text=True)
    assert done.returncode == code, (words, done.returncode, done.stderr)
    return done.stdout


def submit(*words, stdin=""):
    return [int(id) for id in command("submit", *words, stdin=stdin).splitlines()]


def history(*options):
    return {job["id"]: job for job in json.loads(command("history", "--json", *options))["jobs"]}


def raised(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind}")


def has(record, keys):
    assert set(keys.split()) <= set(record), (keys, record)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def start(code, **settings):
    """A process that has run this code, and stays until its input is closed."""
    code = f"import gpusession, sys\n{code}\nprint(flush=True)\nsys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", code], env=os.environ | settings, **pipes)
    assert process.stdout.readline()
    return process


def sessions():
    for model in ("stand-in", ["H100", "RTX"], "H100,RTX"):
        with gpusession.acquire("2GiB", model=model, timeout="10m") as dev:
            assert "RTX" in dev.name
    raised(gpusession.NoGpuError, gpusession.acquire, model="H100")
    error = raised(gpusession.NoGpuError, gpusession.acquire, "99GiB")
    assert isinstance(error.reasons[0], gpusession.Reason)
    reason = gpusession.Reason(index=0, uuid="GPU-0", cause="full", detail="it is full")
    assert str(reason) == "GPU 0: it is full"

    os.environ.update(GPUSESSION_CHECK="off", GPUSESSION_REPORT="card")
    with gpusession.acquire(mem="auto", label="learner", devices=0) as dev:
        assert dev.memory > 20 * GiB
        cuda.context()
        pointer = cuda.alloc(GiB)
        usage = dev.usage()
        cuda.free(pointer)
    assert usage.peak > GiB
    del os.environ["GPUSESSION_CHECK"], os.environ["GPUSESSION_REPORT"]
    with gpusession.acquire(mem="auto", label="learner") as dev:
        assert GiB < dev.memory < 8 * GiB
        dev.resize("8GiB", timeout="1m")
        gpu = gpusession.Gpu(index=0, uuid=dev.uuid, name=dev.name, memory=8 * GiB)
        assert dev.gpus == (gpu,)
    assert isinstance(usage, gpusession.Usage)
    assert gpusession.Usage(current=1, peak=2, budget=3, note=None).peak == 2


def executor():
    from testbed.capped import need

    with gpusession.Executor(
        mem="auto",
        max_workers=1,
        timeout="1h",
        model="RTX",
        priority="low",
        max_time="1h",
        preload=["json"],
    ) as pool:
        first, second = pool.map(need, [1, 1], timeout="2m")
        assert second < 8 * GiB < first

    with gpusession.Executor("2GiB", priority="normal", max_time=0.2, preload="json") as pool:
        error = pool.submit(time.sleep, 60).exception()
    assert isinstance(pickle.loads(pickle.dumps(error)), gpusession.TaskTimeoutError)
    assert isinstance(error, TimeoutError)
    assert isinstance(error, gpusession.GpuSessionError)
    assert str(gpusession.TaskTimeoutError(problem="a", reasons=(), fix="b")) == "a b"

    holder = start("gpusession.acquire(devices=1)")
    with gpusession.Executor(devices=1, timeout=0) as pool:
        raised(gpusession.AcquireTimeoutError, pool.submit(abs, 1).result)
    with gpusession.Executor(devices=1) as pool:
        futures = [pool.submit(abs, -1) for _ in range(3)]
        eventually(lambda: gpusession.status().queued_tasks == 3)
        holder.communicate()
    assert [future.result() for future in futures] == [1] * 3


def queue():
    options = "--mem", "4G", "--count", 1, "--devices", 1, "--model", "RTX", "--timeout", "1h"
    options += "--max-time", "1h", "--priority", "normal", "--label", "first", "--strict"
    [first] = submit(*options, "--", "sh", "-c", "echo hello; test -e $GPUSESSION_STATE/jobs.db")
    lines = f"# a sweep\n{shlex.join(NEEDS)} 1\n\nexit 3\n"
    [auto, failing] = submit("--mem", "auto", "--max-running", 1, "--file", "-", stdin=lines)
    with open("jobs.txt", "w") as file:
        file.write("sleep 60\n")
    [late] = submit("--next", "--mem", "2G", "--max-time", 0.2, "--file", "jobs.txt")
    [follower] = submit("--after", first, "--after", auto, "--mps", "--mem", "4G", "true")
    [doomed] = submit("--after", failing, "true")
    assert "hello" in command("logs", "--follow", first)
    assert command("logs", "-f", first) == command("logs", first)
    command("wait", first, follower)
    command("wait", code=1)
    [again] = submit("--again", first, "--label", "again")
    command("wait")

    one, two, three = submit("--count", 2, "--file", "-", stdin="sleep 60\n" * 3)
    command("cancel", three, two)
    command("cancel", "--all")
    command("cancel", code=2)
    command("logs", 999, code=2)

    jobs = history("--since", "12h")
    expected = dict.fromkeys([first, auto, follower, again], "done")
    expected |= dict.fromkeys([doomed, one, two, three], "cancelled")
    expected |= {failing: "failed", late: "timeout"}
    assert {id: jobs[id]["state"] for id in expected} == expected
    assert expected.keys() & history("--failed").keys() == {failing, late}
    job = jobs[first]
    has(job, COLUMNS)
    assert (job["kind"], job["label"], job["folder"]) == ("submit", "first", os.getcwd())
    assert (job["gpus"], job["memory"], job["attempts"], job["parks"]) == ([1], 4 * GiB, 1, 0)
    assert (job["exit"], job["signal"], job["cause"], job["simulated"]) == (0, None, None, False)
    assert job["submitted"] <= job["started"] <= job["ended"] <= time.time()
    with open(job["log"]) as log:
        assert "hello" in log.read()
    assert (jobs[again]["label"], jobs[again]["command"]) == ("again", job["command"])
    assert (jobs[failing]["command"], jobs[failing]["exit"]) == ("exit 3", 3)
    assert jobs[auto]["peak"] > GiB
    assert str(failing) in jobs[doomed]["note"]

    header, *rows = csv.reader(command("history", "--csv").splitlines())
    assert header[:20] == COLUMNS.split()
    [row] = (dict(zip(header, row, strict=True)) for row in rows if row[0] == str(first))
    assert (row["state"], row["exit"], row["gpus"], row["signal"]) == ("done", "0", "1", "")
    assert (row["memory"], row["simulated"]) == (str(4 * GiB), "False")
    time.strptime(row["started"], "%Y-%m-%d %H:%M:%S")
    assert "exit 3" in command("history")


def parking():
    busy = sys.executable, "-m", "testbed.busy", "steps", 500
    [id] = submit("--priority", "low", "--mem", "20G", "--devices", 1, *busy)
    eventually(lambda: os.path.exists("steps") and gpusession.status().gpus[1].leases[0].can_park)
    command("park", id)
    [lease] = gpusession.status().gpus[1].leases
    assert (lease.priority, lease.memory, lease.parked_memory) == ("low", 0, 20 * GiB)
    assert lease.parked_seconds >= 0
    assert history()[id]["state"] == "parked"
    command("resume", id)
    eventually(lambda: history()[id]["state"] == "running")
    command("cancel", id)
    assert history()[id]["parks"] == 1
    command("park", id, code=2)
    command("resume", 999, code=2)

    notebook = start("""
from IPython import InteractiveShell
from testbed.standin import cuda
shell = InteractiveShell.instance()
cell = "import gpusession; dev = gpusession.acquire(devices=1, park_after='0.2s');"
shell.run_cell(cell).raise_error()
cuda.context()
shell.run_cell("%%parked\\nsaved = 1").raise_error()
""")
    command("run", "--devices", 1, "--timeout", "30s", "true")
    notebook.kill()
    notebook.communicate()
    raised(gpusession.InvalidRequestError, gpusession.acquire, park_after=900)


def status():
    claim = "from testbed.standin import cuda; gpusession.acquire('4G', devices=1); cuda.context()"
    idler = start(claim, GPUSESSION_IDLE="0.2s")
    waiter = subprocess.Popen([*COMMAND, "run", "--devices", "1", "--priority", "low", "true"])
    eventually(lambda: gpusession.status().queue)
    [id] = submit("--devices", 1, "true")
    eventually(lambda: gpusession.status().gpus[1].leases[0].blocks)

    found = gpusession.status()
    for report in (json.loads(command("status", "--json")), found.to_dict()):
        has(report, "gpus queue simulated ledger locked_by queued_jobs queued_tasks stalled")
        gpu = report["gpus"][1]
        has(gpu, "index uuid name total used reserved available mode leases outsiders fault")
        has(gpu["leases"][0], "pid user label memory used age parts over idle_seconds blocks")
        has(gpu["leases"][0], "strayed priority can_park parked_seconds parked_memory")
        has(report["queue"][0], "pid user label request age stopped priority")
    assert isinstance(found, gpusession.Status)
    assert (found.locked_by, found.stalled) == (None, False)
    assert (found.queued_jobs, found.queued_tasks) == (1, 0)
    assert isinstance(found.gpus[1], gpusession.GpuStatus)
    [lease] = found.gpus[1].leases
    assert isinstance(lease, gpusession.LeaseStatus)
    assert (lease.idle_seconds > 0, lease.strayed, lease.priority) == (True, (), "normal")
    assert (lease.can_park, lease.parked_seconds, lease.parked_memory) == (False, None, None)
    [low] = (each for each in found.queue if each.pid == waiter.pid)
    assert isinstance(low, gpusession.WaiterStatus)
    assert low.priority == "low"
    assert dataclasses.astuple(gpusession.Outsider(pid=1, used=2, kind="compute"))[:2] == (1, 2)
    idler.communicate()
    assert waiter.wait() == 0
    command("wait", id)


def commands():
    options = "--model", "RTX", "--priority", "normal", "--timeout", "90s", "--mem", "auto"
    command("run", *options, "--max-time", "0.2s", "--", "sleep", 60, code=124)
    command("doctor", "--timeout", "no time", code=2)

    with open("a.log", "w") as plain, gzip.open("b.log.gz", "wt") as packed:
        plain.write("All is well.")
        packed.write(OUT_OF_MEMORY)
    report = json.loads(command("explain", "--json", "a.log", "b.log.gz", "missing.log", code=2))
    quiet, failed, missing = report["files"]
    assert (quiet["file"], quiet["causes"], quiet["error"]) == ("a.log", [], None)
    has(failed["causes"][0], "cause evidence check fix")
    assert (missing["causes"], "missing.log" in missing["error"]) == (None, True)
    assert "b.log.gz" in command("explain", "*.log*")
    cause = gpusession.explain(OUT_OF_MEMORY)[0]
    assert isinstance(cause, gpusession.Cause)
    assert gpusession.Cause(cause="a", evidence="b", check="c", fix="d").check == "c"

    assert json.loads(command("spark-discover", "--indices"))["addresses"] == ["0", "1"]
    assert "--indices" in command("spark-discover", "--script", "--indices")


#: Each runs in a process of its own, since a process that has started CUDA keeps its GPU.
PARTS = sessions, executor, queue, parking, status, commands

if __name__ == "__main__":
    {part.__name__: part for part in PARTS}[sys.argv[1]]()
    print("it ran to its end")
