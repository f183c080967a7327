"""Each task runs in a fresh process, under a lease of its own."""

import signal

import psutil
import pytest

from gpusession import AcquireTimeoutError, Executor, InvalidRequestError, NoGpuError
from gpusession._executor.pickling import Packer, unpack
from testbed.lab import alive, eventually
from testbed.standin import GiB

START = """
from concurrent.futures import wait
from gpusession import Executor
if os.environ.get("WARM"):
    import functools
    Executor = functools.partial(Executor, preload="colorsys")

def until(path):
    while not os.path.exists(path):
        time.sleep(0.02)
    return current().index

def with_a_child():
    import subprocess
    subprocess.Popen(["sleep", "600"])
    time.sleep(600)
"""


@pytest.fixture(params=["cold", pytest.param("warm", marks=pytest.mark.slow)])
def build(build, request, monkeypatch):
    """All that is promised of a task holds however it has started."""
    monkeypatch.setenv("WARM", "yes" * (request.param == "warm"))
    return build


def descendants(job):
    """But for the fork server, if there is one."""
    found = psutil.Process(job.pid).children(recursive=True)
    return [p for p in found if p.ppid() != job.pid or "fork_server" not in " ".join(p.cmdline())]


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
    job("pool.shutdown()")
    assert lab.leases() == lab.status()["queue"] == []
    eventually(lambda: job("threading.active_count()") == 1)  # `shutdown` joins no thread.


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
        pool.submit(id, (n for n in "ab")),
        pool.submit(lambda: (n for n in "ab")),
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
        "Odd('odd')",
        "pickle",
        "pickle",
    ]
    for words, outcome in zip(expected, outcomes, strict=False):
        assert words in outcome
    assert "Traceback" in outcomes[0]
    assert "<lambda>" in outcomes[0]
    assert outcomes[-1] == 10**7


@pytest.mark.slow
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
    assert len(descendants(job)) == 6
    assert job("sum(future.cancel() for future in futures)") == 9998
    eventually(lambda: not lab.status()["queue"])
    gate.touch()
    assert job("len(wait(futures).done)") == 10_000
    assert lab.leases() == descendants(job) == []


def test_max_workers(build):
    lab = build(1)
    job = lab.process()
    job(
        START + "pool = Executor(0.1, 1, 2); [pool.submit(time.sleep, 600) for _ in range(5)]; None"
    )
    eventually(lambda: len(lab.leases()) == 2)
    assert len(descendants(job)) == 2


@pytest.mark.parametrize("ending", ["interrupt in the block", "interrupt at its end", "kill"])
@pytest.mark.slow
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
    eventually(lambda: len(descendants(job)) == 9 and len(lab.leases()) == 2)
    workers = [p for p in family(recursive=True) if "puppet.py" not in " ".join(p.cmdline())]
    if ending == "kill":
        job.kill()
    else:
        job.signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            job.result()
        # Ctrl-C does not wait for the threads that settle the futures.
        eventually(lambda: job("all(future.done() for future in futures)"))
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


def test_a_task_runs_with_what_there_was_at_submit(build):
    lab = build(1)
    for number in range(1, 6):
        (lab.folder / str(number)).mkdir()
    assert lab.process()(f"""{START}
def look(config, same, *, again):
    started_with = b"RATE=%d" % config["lr"] in open("/proc/self/environ", "rb").read()
    started_with |= bool(os.environ["WARM"])  # A fork has the environment of the preload there.
    folder = os.path.basename(os.getcwd())
    return config["lr"], os.environ["RATE"], folder, rate, started_with and config is same is again
config, futures = {{}}, []
with Executor(0.25) as pool:
    for rate in range(1, 6):
        config["lr"], os.environ["RATE"] = rate, str(rate)
        os.chdir(f"{lab.folder}/{{rate}}")
        futures.append(pool.submit(look, config, config, again=config))
[future.result() for future in futures]
""") == [(n, str(n), str(n), n, True) for n in range(1, 6)]


@pytest.mark.parametrize(
    "large",
    ["numpy.random.rand(2**20)", "os.urandom(2**23)", "'ab' * 2**22", "list(range(2**19))"],
)
def test_a_large_argument_is_kept_once_however_many_tasks_have_it(build, large):
    lab = build(1)
    lab.holder()
    assert (
        lab.process()(f"""{START}
import numpy, tracemalloc
large, pool = {large}, Executor()
pool.submit(int)
tracemalloc.start()
for number in range(20):
    pool.submit(print, "x" * number, {{"data": large, "seed": number}})
tracemalloc.get_traced_memory()[0]
""")
        < 1.9 * 2**23  # That is less than two copies. The executor's thread allocates meanwhile.
    )


def test_a_large_argument_that_changes_is_not_mistaken_for_its_old_self(build):
    assert build(1).process()(f"""{START}
import numpy
data, futures = numpy.zeros((2**10, 2**9), order="F"), []
with Executor(0.25) as pool:
    for number in range(4):
        data[3, 7] = number
        futures.append(pool.submit(lambda data: (data.__iadd__(0).sum(), data.shape), data))
[future.result() for future in futures]
""") == [(n, (1024, 512)) for n in range(4)]


def test_tasks_begin_in_order_each_under_its_own_name(build):
    assert build(1).process()(f"""{START}
import functools
def prepare(_=None): return time.monotonic(), status().gpus[0].leases[0].label
def evaluate(): return prepare()
class Model:
    def __call__(self): return prepare()
tasks = prepare, evaluate, functools.partial(prepare, 1), Model(), evaluate
[label for _, label in sorted(future.result() for future in list(map(Executor().submit, tasks)))]
""") == ["prepare", "evaluate", "prepare", "Model", "evaluate"]


def test_a_result_is_not_lost_with_standard_output(build):
    assert build(1).process()(f"""{START}
def spoil(how):
    exec(how, {{"sys": sys, "os": os}})
    return how
list(Executor(0.25).map(spoil, ["sys.stdout.close()", "sys.stdout = object()", "os.close(1)"]))
""") == ["sys.stdout.close()", "sys.stdout = object()", "os.close(1)"]


def test_whatever_a_callback_or_a_result_does_every_future_ends(build):
    lab = build(1)
    job = lab.process()
    errors, called = job(f"""{START}
class Exits:
    def __reduce__(self): return sys.exit, (1,)
class Odd(Exception):
    def __reduce__(self): return sys.exit, (1,)
def throw(): raise Odd("odd")
called = []
with Executor(0.5) as pool:
    futures = [pool.submit(task) for task in (Exits, throw, int, int, int, int)]
    futures[2].add_done_callback(lambda _: sys.exit())
    futures[2].add_done_callback(lambda _: called.append("after the exit"))
    futures[3].add_done_callback(lambda _: called.append(futures[-1].result()))
    futures[4].add_done_callback(lambda _: pool.shutdown())
[future.exception() and str(future.exception()) for future in futures], called
""")
    assert ("SystemExit" in errors[0], "Odd: odd" in errors[1]) == (True, True)
    assert (errors[2:], set(called)) == ([None] * 4, {"after the exit", 0})
    assert "SystemExit" in job.said
    assert lab.leases() == []


def test_a_fault_of_the_executor_itself_ends_every_future(build):
    lab = build(1)
    errors = lab.process()(f"""{START}
from gpusession._executor.worker import Worker
Worker.call = None
with Executor(0.5) as pool:
    futures = [pool.submit(int) for _ in range(8)]
[str(future.exception()) for future in futures]
""")
    assert all("executor has failed" in error for error in errors)
    assert lab.leases() == lab.status()["queue"] == []


def test_a_task_whose_folder_has_gone_fails_alone(build):
    lab = build(1)
    (gone := lab.folder / "gone").mkdir()
    gate = str(lab.folder / "gate")
    assert lab.process()(f"""{START}
with Executor(max_workers=1) as pool:
    futures = [pool.submit(until, {gate!r})]
    os.chdir({str(gone)!r}); futures.append(pool.submit(int))
    os.chdir("/"); os.rmdir({str(gone)!r}); futures.append(pool.submit(int))
    os.mkdir({gate!r})
[type(future.exception()).__name__ for future in futures]
""") == ["NoneType", "FileNotFoundError", "NoneType"]


@pytest.mark.slow
def test_the_workers_of_a_stopped_sweep_are_passed(build):
    lab = build(4)
    holder, job = lab.holder("count=4"), lab.process()
    job(START + "results = Executor().map(abs, range(-6, 0)); None")
    eventually(lambda: len(lab.status()["queue"]) == 4)
    colleague = lab.waiter("count=4")
    job.signal(signal.SIGSTOP)
    eventually(lambda: [w["stopped"] for w in lab.status()["queue"]] == [True] * 4 + [False])
    holder.kill()
    colleague.result()
    assert [waiter["stopped"] for waiter in lab.status()["queue"]] == [True] * 4
    colleague.kill()
    job.signal(signal.SIGCONT)
    assert job("list(results)") == [6, 5, 4, 3, 2, 1]


STOP_AT_THE_GRANT = """
import signal
from gpusession._executor.dispatcher import Dispatcher
start_attempt = Dispatcher._start_attempt
def stop_first(*args):
    Dispatcher._start_attempt = start_attempt
    signal.raise_signal(signal.SIGSTOP)
    start_attempt(*args)
Dispatcher._start_attempt = stop_first
"""


def stopped_at_the_grant(lab, executor):
    """A sweep of one task, which was granted GPU 0 of 2 and has lost it to a colleague."""
    first, second = lab.colleague("devices=[0]"), lab.colleague("devices=[1]")
    job = lab.process()
    job(f"{START}{STOP_AT_THE_GRANT}future = {executor}.submit(lambda: current().index)")
    eventually(lambda: lab.status()["queue"])
    first.kill()
    eventually(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    lab.colleague("devices=[0]")
    job.signal(signal.SIGCONT)
    return job, second


@pytest.mark.slow
def test_a_task_that_gave_its_lease_back_is_timed_and_recorded_from_its_next_grant(build):
    lab = build(2)
    job, second = stopped_at_the_grant(lab, "Executor(max_time=5)")
    assert job("len(wait([future], 6).done)") == 0
    second.kill()
    assert job("future.result()") == 1
    [task] = lab.history()
    assert (task["state"], task["gpus"], task["attempts"]) == ("done", [1], 1)
    assert task["started"] - task["submitted"] > 6


@pytest.mark.slow
def test_a_task_that_gave_its_lease_back_can_still_time_out_in_line(build):
    lab = build(2)
    job, _ = stopped_at_the_grant(lab, "Executor(timeout=10)")
    assert job("type(future.exception())") is AcquireTimeoutError
    assert lab.status()["queue"] == []


def test_a_timeout_limits_each_tasks_wait(build):
    lab = build(1)
    holder, job = lab.holder(), lab.process()
    job(START + "pool = Executor(timeout='1.5s')")
    errors = job("[type(f.exception()) for f in [pool.submit(int) for _ in range(50)]]")
    assert errors == [AcquireTimeoutError] * 50
    holder.kill()
    assert job("list(pool.map(abs, [-1], timeout='1m'))") == [1]


def test_records_are_shared_whatever_stands_before_them():
    packer, records = Packer(), [{"name": str(n), "value": n} for n in range(20_000)]
    calls = [packer.pack(print, [list(map(str, range(n))), records], {}) for n in range(20)]
    kept = {id(piece): len(piece.data) for call in calls for piece in call}
    assert sum(kept.values()) < 2.5 * sum(len(piece.data) for piece in calls[0])
    assert unpack(b"".join(piece.data for piece in calls[1])) == (print, [["0"], records], {})


@pytest.mark.slow
def test_slow_callbacks_take_turns(build):
    assert (
        build(1).process()(f"""{START}
count = [0]
def add_one(future):
    seen = count[0]; time.sleep(1.2); count[0] = seen + 1
with Executor(0.25) as pool:
    for _ in range(3):
        pool.submit(int).add_done_callback(add_one)
count[0]
""")
        == 3
    )


def test_a_task_of_a_stopped_sweep_gives_up_its_lease_however_large_its_result(build):
    lab = build(1)
    job, gate, began = lab.process(), lab.folder / "gate", lab.folder / "began"
    task = f"lambda: (open({str(began)!r}, 'w').close(), until({str(gate)!r}), bytes(10**7))"
    job(f"{START}future = Executor().submit({task})")
    eventually(began.exists)
    job.signal(signal.SIGSTOP)
    gate.touch()
    eventually(lambda: not lab.leases())
    job.signal(signal.SIGCONT)
    assert job("len(future.result()[-1])") == 10**7


@pytest.mark.slow
def test_a_slow_callback_costs_no_other_task_its_result(build):
    """The second task returns as the callback begins, and its limit passes during the callback."""
    lab = build(1)
    caller = lab.process()
    caller(START)
    caller(f"""
        os.chdir({str(lab.folder)!r})
        with Executor("2GiB", max_time=4) as pool:
            first = pool.submit(until, "began")
            first.add_done_callback(lambda _: (os.mkdir("called"), time.sleep(4.5)))
            second = pool.submit(lambda: os.mkdir("began") or until("called"))
    """)
    assert caller("first.result(), second.result()") == (0, 0)


@pytest.mark.parametrize("release", ["dev.release()", ""], ids=["released", "live"])
def test_a_task_can_use_sys_exit_after_a_session_has_watched_it(build, release):
    caller = build(2).process()
    caller(START)
    caller(f"""
        before = sys.exit, sys.stderr.write
        dev = acquire("auto")
        {release}
        from sys import exit
        with Executor("2GiB") as pool:
            future = pool.submit(lambda: exit.__name__)
    """)
    assert caller("future.result()") == "exit"
    assert caller("dev.release(); (sys.exit, sys.stderr.write) == before")
    assert caller("sys.exit.__module__") == "sys"
