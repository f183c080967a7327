"""Each task runs in a fresh process, under a lease of its own."""

import signal

import psutil
import pytest

from gpusession import Executor, InvalidRequestError, NoGpuError
from testbed.lab import eventually
from testbed.standin import GiB

START = """
from concurrent.futures import wait
from gpusession import Executor

def until(path):
    while not os.path.exists(path):
        time.sleep(0.02)
    return current().index

def with_a_child():
    import subprocess
    subprocess.Popen(["sleep", "600"])
    time.sleep(600)
"""


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_as_many_run_at_once_as_fit_each_in_a_fresh_process(build):
    lab = build(2)
    job, gate = lab.process(), lab.folder / "gate"
    job(
        START
        + f"""
def fill(number):
    cuda.context(); cuda.alloc(current().memory - 500 * MiB)
    return number, until({str(gate)!r}), os.getpid()
pool = Executor(mem=0.25)
results = pool.map(lambda number: fill(number), range(20)); None
"""
    )
    eventually(lambda: len(lab.leases()) == 8 and lab.status()["queue"])
    gate.touch()
    numbers, gpus, pids = zip(*job("list(results)"), strict=True)
    assert (list(numbers), set(gpus), len(set(pids))) == (list(range(20)), {0, 1}, 20)
    assert lab.machine.refusals == 0
    assert job("pool.shutdown(); threading.active_count()") == 1
    assert lab.leases() == lab.status()["queue"] == []


def test_a_failure_fails_its_own_future_only(build):
    outcomes = build(1).process()(
        START
        + """
import ctypes
class Odd(Exception):
    def __init__(self, a, b): super().__init__(a)
def throw(error): raise error
with Executor(mem=0.25) as pool:
    futures = [
        pool.submit(lambda: 1 / 0),
        pool.submit(lambda: os.kill(os.getpid(), 9)),
        pool.submit(lambda: ctypes.string_at(0)),
        pool.submit(os._exit, 3),
        pool.submit(sys.exit, 4),
        pool.submit(lambda: throw(Odd("odd", 2))),
        pool.submit(id, threading.Lock()),
        pool.submit(lambda: threading.Lock()),
        pool.submit(lambda size: len(size) * bytes(1), bytes(10**7)),
    ]
errors = [future.exception() for future in futures[:-1]]
[*(f"{error!r} {error.__cause__}" for error in errors), len(futures[-1].result())]
"""
    )
    expected = [
        "ZeroDivisionError",
        "SIGKILL",
        "SIGSEGV",
        "code 3",
        "SystemExit(4)",
        "Odd: odd",
        "pickle",
        "pickle",
    ]
    for words, outcome in zip(expected, outcomes, strict=False):
        assert words in outcome
    assert "Traceback" in outcomes[0]
    assert "<lambda>" in outcomes[0]
    assert outcomes[-1] == 10**7


def test_ten_thousand_tasks_are_a_few_processes_and_can_be_cancelled(build):
    lab = build(1)
    job, gate = lab.process(), lab.folder / "gate"
    job(
        START
        + "pool = Executor(0.5)\n"
        + f"futures = [pool.submit(until, {str(gate)!r}) for _ in range(10_000)]"
    )
    eventually(
        lambda: job("sum(f.running() for f in futures)") == 2 and len(lab.status()["queue"]) == 4
    )
    assert len(psutil.Process(job.pid).children()) == 6
    assert job("sum(future.cancel() for future in futures)") == 9998
    eventually(lambda: not lab.status()["queue"])
    gate.touch()
    assert job("len(wait(futures).done)") == 10_000
    assert lab.leases() == psutil.Process(job.pid).children() == []


def test_max_workers(build):
    lab = build(1)
    job = lab.process()
    job(
        START + "pool = Executor(0.1, 1, 2); [pool.submit(time.sleep, 600) for _ in range(5)]; None"
    )
    eventually(lambda: len(lab.leases()) == 2)
    assert len(psutil.Process(job.pid).children()) == 2


@pytest.mark.parametrize("ending", ["interrupt in the block", "interrupt at its end", "kill"])
def test_nothing_outlives_ctrl_c_or_the_parent(build, ending):
    lab = build(1)
    job = lab.process()
    last = "futures[0].result()" if "in the" in ending else "pass"
    job.start(
        START
        + f"""
with Executor(0.5) as pool:
    futures = [pool.submit(with_a_child) for _ in range(8)]
    if os.fork() == 0:
        time.sleep(600)
    {last}
"""
    )
    family = psutil.Process(job.pid).children
    eventually(lambda: len(family(recursive=True)) == 9 and len(lab.leases()) == 2)
    workers = [p for p in family(recursive=True) if "puppet.py" not in " ".join(p.cmdline())]
    if ending == "kill":
        job.kill()
    else:
        job.signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            job.result()
        assert job("all(future.done() for future in futures)")
    eventually(lambda: not alive(workers))
    assert lab.leases() == lab.status()["queue"] == []


def test_a_script_that_ends_waits_for_its_tasks_but_not_after_ctrl_c(build):
    lab = build(1)
    script = "import gpusession, time; pool = gpusession.Executor(progress=True); pool.submit({})\n"
    done = lab.run("-c", script.format("print, 'ran'"))
    assert (done.stdout, "1/1" in done.stderr) == ("ran\n", True)
    done = lab.run("-c", script.format("time.sleep, 600") + "raise KeyboardInterrupt")
    assert done.returncode in (-signal.SIGINT, 1)  # Python gives 1 if any `exec` came after it.
    assert ("KeyboardInterrupt" in done.stderr, lab.leases()) == (True, [])


def test_workers_are_not_confined_by_the_callers_pin(build):
    lab = build(3)
    job = lab.holder("devices=[0]", uses=GiB, CUDA_VISIBLE_DEVICES="0,2")
    assert (
        job(START + "Executor().submit(lambda: (cuda.context(), current().index)[1]).result()") == 2
    )


def test_a_request_that_only_the_callers_lease_blocks_fails_at_once(build):
    lab = build(1)
    job = lab.holder("0.6")
    with pytest.raises(NoGpuError, match="caller's own session"):
        job(START + "futures = list(map(Executor(0.5).submit, [int] * 1000)); futures[-1].result()")
    lab.waiter()  # It waits for the caller, who waits for the task.
    assert job("Executor(0.25).submit(int).result()") == 0


def test_it_says_for_whom_it_waits_while_nothing_runs(build):
    lab = build(1)
    holder = lab.holder("label='bert'")
    job = lab.process().wait_in_line(START + "list(Executor().map(abs, range(-6, 0)))")
    assert '"bert"' in job.said
    holder.kill()
    assert job.result() == [6, 5, 4, 3, 2, 1]


def test_bad_arguments_fail_at_construction():
    for arguments in ({"mem": 8}, {"max_workers": 0}):
        with pytest.raises(InvalidRequestError, match=next(iter(arguments))):
            Executor(**arguments)
    with Executor() as pool:
        pass
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)


def test_a_tasks_own_tasks_share_its_lease(build):
    assert build(1).process()(
        START
        + """
def outer(_):
    with Executor(0.25) as pool:
        return sum(pool.map(abs, [-1, -2, -3]))
list(Executor(0.5).map(outer, range(2)))
"""
    ) == [6, 6]


def test_workers_do_not_import_from_the_current_folder(build):
    lab = build(1)
    (lab.folder / "select.py").write_text("raise SystemExit")
    assert (
        lab.process()(START + f"os.chdir({str(lab.folder)!r}); Executor().submit(int).result()")
        == 0
    )
