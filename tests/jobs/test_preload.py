"""Warm starts. `test_executor` also runs each of its own tests with one."""

import gzip
import os
import signal

import psutil
import pytest

from gpusession import Executor, InvalidRequestError
from testbed.lab import alive, eventually
from testbed.standin import GiB
from tests.caps.test_jax import POOL_LIMIT

NOTES_ITS_IMPORT = """
import os
with open(os.path.join(os.path.dirname(__file__), "imports"), "a") as file:
    file.write(".")
SEEN = os.environ.get("COLOUR")
os.environ["SET_BY_IMPORT"] = "kept"
calls = []
"""
STARTS_A_THREAD = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""
GENERATORS = """
import random, numpy.random
SEED = {}
own, generator = random.Random(SEED), numpy.random.default_rng(SEED)
if SEED:
    random.seed(1), numpy.random.seed(1)
states = random.getstate(), numpy.random.get_state()
random.seed(2), numpy.random.seed(2)
random.setstate(states[0]), numpy.random.set_state(states[1])
"""


@pytest.fixture
def lab(build):
    return build(2)


def caller(lab, module="", **settings):
    (lab.folder / "heavy.py").write_text(module)
    job = lab.process(**settings)
    job(f"from gpusession import Executor; sys.path.append({str(lab.folder)!r})")
    return job


def test_it_imports_once_and_each_task_has_its_own_process_lease_and_surroundings(lab):
    outcomes = caller(lab, NOTES_ITS_IMPORT, COLOUR="first", GONE="yes")(f"""
        def task(number):
            import heavy
            heavy.calls.append(number)
            cuda.context(); cuda.alloc(current().memory - 500 * MiB)
            names = "COLOUR", "GONE", "SET_BY_IMPORT"
            return os.getpid(), heavy.calls, heavy.SEEN, os.getcwd(), *map(os.getenv, names)
        with Executor(0.5, preload=["heavy"]) as pool:
            futures = [pool.submit(task, 0)]
            os.environ["COLOUR"] = "second"; del os.environ["GONE"]; os.chdir({str(lab.folder)!r})
            futures += [pool.submit(task, number) for number in range(1, 8)]
        [future.result() for future in futures]
    """)
    assert (lab.folder / "imports").read_text() == "."
    assert (len({outcome[0] for outcome in outcomes}), lab.machine.refusals) == (8, 0)
    assert outcomes[7][1:] == ([7], "first", str(lab.folder), "second", None, "kept")
    assert [job["state"] for job in lab.history()] == ["done"] * 8


@pytest.mark.parametrize(
    ("options", "settings", "queues"),
    [
        ("0.5, preload='heavy'", {}, ["2", "1"]),
        ("0.5, preload='heavy'", {"CUDA_DEVICE_MAX_CONNECTIONS": "32"}, ["32", None]),
        ("0.5, count=2, preload='heavy'", {}, [None, None]),
        ("preload='heavy'", {}, [None, None]),
        ("0.5", {}, [None, None]),
    ],
)
def test_only_a_warm_task_that_shares_one_gpu_gets_fewer_work_queues(
    lab, options, settings, queues
):
    names = ["CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_DEVICE_MAX_COPY_CONNECTIONS"]
    job = caller(lab, **settings)
    assert job(f"list(Executor({options}).map(os.getenv, {names}))") == queues


@pytest.mark.parametrize("chosen", [None, 5000])
def test_a_task_collects_garbage_as_often_as_after_a_cold_start(lab, chosen):
    job = caller(lab, f"import gc; gc.set_threshold({chosen})" if chosen else "")
    usual, seen = job("""
        import gc
        gc.get_threshold()[0], Executor(preload="heavy").submit(gc.get_threshold).result()[0]
    """)
    assert seen == (chosen or usual)


def test_a_preloaded_framework_is_pinned_and_capped(lab):
    job = caller(lab)
    assert job(f"""
        def task():
            assert "jax" in sys.modules
            exec({POOL_LIMIT!r}, names := {{}})
            return names["limit"], os.environ["CUDA_VISIBLE_DEVICES"]
        Executor("8GiB", count=2, preload="jax").submit(task).result()
    """) == (7 * GiB, "0,1")
    assert job.said == ""


@pytest.mark.parametrize("seeded", [False, True])
def test_random_numbers_are_as_after_a_cold_start(lab, seeded):
    job = caller(lab, GENERATORS.format(2**127 if seeded else None))
    job("""
        def draw(_):
            import heavy, numpy, random
            return [x.random() for x in (random, numpy.random, heavy.own, heavy.generator)]
    """)
    warm = job("list(Executor(0.1, preload='heavy').map(draw, range(3)))")
    assert [len(set(numbers)) for numbers in zip(*warm, strict=True)] == [1 if seeded else 3] * 4
    assert (warm[0] == job("Executor().submit(draw, 0).result()")) == seeded
    assert "preload is not used" not in job.said


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("from testbed.standin import cuda; cuda.init()", "importing heavy starts CUDA"),
        (STARTS_A_THREAD, "leaves a thread running"),
        ("data = open(__file__)", "heavy.py open, which the tasks would share"),
        ("import os; os.environ['GPUSESSION_LEASE']", "importing heavy raised KeyError"),
        ("import os; os.getenv('GPUSESSION_LEASE') or os._exit(3)", "exited with code 3"),
    ],
)
def test_where_a_fork_would_be_unsafe_tasks_start_cold_and_it_is_said_once(lab, module, why):
    job = caller(lab, module)
    assert job("""
        def task(_):
            import heavy
            return os.getppid(), cuda.context()
        with Executor(0.25, preload="heavy") as pool:
            parents = {parent for parent, _ in pool.map(task, range(2))}
        parents
    """) == {job.pid}
    assert (job.said.count("gpusession:"), why in job.said) == (1, True)


def test_what_a_module_has_set_up_lasts_for_all_tasks(lab):
    module = "import sys, tempfile; sys.path.insert(0, '/a'); work = tempfile.TemporaryDirectory()"
    outcomes = caller(lab, module)("""
        def task(_):
            import heavy
            return sys.path[0], os.path.isdir(heavy.work.name), heavy.work.name
        with Executor(max_workers=1, preload="heavy") as pool:
            outcomes = list(pool.map(task, range(2)))
        outcomes
    """)
    assert [outcome[:2] for outcome in outcomes] == [("/a", True)] * 2
    assert not os.path.exists(outcomes[0][2])


def test_a_killed_fork_server_costs_no_task(lab):
    job, gate = caller(lab), lab.folder / "gate"
    job(f"""
        def task(number):
            while not os.path.exists({str(gate)!r}):
                time.sleep(0.02)
            return number
        results = Executor(preload="heavy").map(task, range(8)); None
    """)
    eventually(lambda: len(lab.leases()) == 2)
    [server] = psutil.Process(job.pid).children()
    server.kill()
    gate.touch()
    assert job("list(results)") == list(range(8))
    assert job.said.count("was killed by SIGKILL") == 1


def test_a_worker_whose_server_died_before_naming_it_takes_no_task(lab):
    die = "lambda: (time.sleep(0.5), os._exit(1))"  # By then the worker has a group of its own.
    job = caller(lab, f"import os, time; os.register_at_fork(after_in_parent={die})")
    assert job("Executor(preload='heavy').submit(os.getppid).result(timeout=30)") == job.pid


@pytest.mark.parametrize("ending", ["pool.shutdown()", "del pool", "os._exit(0)"])
def test_the_fork_server_waits_between_tasks_and_ends_with_its_executor(lab, ending):
    job = caller(lab)
    job("pool = Executor(preload='heavy')")
    [server] = {job("pool.submit(os.getppid).result()") for _ in range(2)}
    process = psutil.Process(server)
    assert (server != job.pid, lab.leases()) == (True, [])
    job.start(ending)
    eventually(lambda: not alive([process]))


def test_ctrl_c_does_not_wait_for_a_slow_import(lab):
    job = caller(lab, "import time; time.sleep(600)")
    job.start("""
        try:
            with Executor(preload="heavy") as pool:
                future = pool.submit(int)
        except KeyboardInterrupt:
            pass
        future.cancelled()
    """)
    servers = eventually(psutil.Process(job.pid).children)
    assert not job.done(0.5)
    job.signal(signal.SIGINT)
    assert job.result()
    assert not alive(servers)


def test_a_task_writes_where_its_caller_does_and_its_exit_loses_nothing(lab):
    caller(lab, "print('imported')")(f"""
        def task():
            import atexit, gzip
            sys.kept = gzip.open("unclosed", "wt"); sys.kept.write("whole")
            threading.Timer(0.2, print, ["thread"]).start()
            atexit.register(print, "handler")
        os.chdir({str(lab.folder)!r})
        with Executor(preload="heavy") as pool:
            pool.submit(int).result()
            os.dup2(os.open("output", os.O_WRONLY | os.O_CREAT), 1)
            pool.submit(task).result()
    """)
    assert (lab.folder / "output").read_text() == "thread\nhandler\n"
    assert gzip.decompress((lab.folder / "unclosed").read_bytes()) == b"whole"


@pytest.mark.parametrize(("work", "times"), [(0, 1), (1.5, 0)])
@pytest.mark.slow
def test_it_is_suggested_once_when_imports_take_most_of_the_time(lab, work, times):
    (lab.folder / "cupy.py").write_text("import time; time.sleep(0.6)")
    job = lab.process(GPUSESSION_SIMULATE="8x1GiB")
    job(f"""
        sys.path.insert(0, {str(lab.folder)!r})
        task = lambda _: (time.sleep({work}), __import__("cupy").__name__)
        list(gpusession.Executor().map(task, range(5)))
    """)
    assert job.said.count("Executor(preload=['cupy'])") == times


@pytest.mark.parametrize("preload", [["no_such_module"], "torch,jax", [psutil], 3, True])
def test_a_bad_preload_fails_at_construction(preload):
    with pytest.raises(InvalidRequestError, match="preload"):
        Executor(preload=preload)
