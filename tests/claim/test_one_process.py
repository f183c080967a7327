"""One process has one session, and never changes GPU once CUDA has started."""

import os
import signal

import pytest

from gpusession import AcquireTimeoutError, InvalidRequestError, ReselectionError
from testbed.lab import eventually
from testbed.standin import GiB

FORK = """
import pickle
def in_a_fork(function):
    read, write = os.pipe()
    if os.fork() == 0:
        try:
            result = function()
        except Exception as error:
            result = error
        os.write(write, pickle.dumps(result))
        os._exit(0)
    os.wait()
    return pickle.loads(os.read(read, 65536))
"""


def test_importing_loads_nothing_heavy(build):
    loaded = build(1).run("-c", "import sys, gpusession; print(*sys.modules)").stdout.split()
    assert "gpusession" in loaded
    assert not {"pynvml", "filelock", "ctypes", "gpusession._session"} & set(loaded)


def test_a_claim_does_not_start_cuda(build):
    job = build(1).process()
    loaded = job("acquire(0.5); set(sys.modules)")  # A second later, its record loads more.
    not_initialised = 3
    probe = (
        "import ctypes; ctypes.CDLL('libcuda.so.1').cuDeviceGetCount(ctypes.byref(ctypes.c_int()))"
    )
    assert job(probe) == not_initialised
    assert not {"psutil", "rich", "cloudpickle", "numpy", "typing_extensions"} & loaded


def test_release_with_cuda_untouched_undoes_everything(build):
    job = build(2).process(
        PYTORCH_ALLOC_CONF="expandable_segments:True", CUPY_GPU_MEMORY_LIMIT="9%"
    )
    state = "dict(os.environ), len(sys.meta_path), threading.active_count()"
    before = job(state)
    job("with acquire(0.5, devices=[0]): pass")
    assert job(state) == before
    assert job("acquire(devices=[1]).index") == 1


def test_cuda_started_on_one_gpu_is_claimed_where_it_is(build):
    lab = build(2)
    job = lab.process(CUDA_VISIBLE_DEVICES="1")
    job("cuda.context(); cuda.alloc(GiB); os.environ['CUDA_VISIBLE_DEVICES'] = '0'")
    assert job("acquire(timeout=0).index") == 1


def test_a_failed_claim_after_cuda_started_leaves_nothing(build):
    lab = build(1)
    lab.holder("0.9")
    files = lab.files()
    with pytest.raises(AcquireTimeoutError):
        lab.process()("cuda.context(); acquire(0.5, timeout=0)")
    assert lab.files() == files


def test_cuda_started_on_several_gpus_by_an_unknown_library_is_refused(build):
    lab = build(2)
    job = lab.process()
    with pytest.raises(ReselectionError, match=r"already been started.*GPU 0, 1.*before anything"):
        job("cuda.init(); acquire(0.3)")
    assert lab.files() == []
    assert job("len(acquire(0.3, count=2).gpus)") == 2


def test_cuda_started_by_another_thread_during_the_wait_is_refused(build):
    lab = build(2)
    holder = lab.holder("count=2")
    job = lab.process()
    job("import signal; signal.signal(signal.SIGUSR1, lambda *_: cuda.context())")
    job.wait_in_line("acquire(0.3)").signal(signal.SIGUSR1)
    eventually(lambda: lab.machine.processes(0))
    holder.kill()
    with pytest.raises(ReselectionError, match="while acquire"):
        job.result()
    assert lab.leases() == []
    assert job("os.getenv('CUDA_VISIBLE_DEVICES')") is None


def test_a_released_process_stays_bound(build):
    lab = build(2)
    job = lab.holder("0.5, devices=[1]", uses=GiB)
    job("dev.release()")
    assert lab.leases() == []
    with pytest.raises(ReselectionError, match="GPU 1"):
        job("acquire(0.5, devices=[0])")
    assert job("acquire(timeout=0).index") == 1


def test_a_second_acquire_is_the_same_session(build):
    lab = build(2)
    job = lab.holder("'4GiB', devices=[1]")
    assert job("acquire() is dev, dev.memory") == (True, 4 * GiB)
    assert job("acquire('8GiB') is dev, dev.memory") == (True, 8 * GiB)
    assert [lease["memory"] for lease in lab.leases()] == [8 * GiB]
    for other in ("devices=[0]", "count=2"):
        with pytest.raises(ReselectionError, match="session on GPU 1"):
            job(f"acquire({other})")


def test_only_the_outermost_block_releases(build):
    job = build(1).process()
    assert job("""
        with acquire(0.5) as outer:
            with acquire(), outer:
                pass
            inside = current() is outer
        inside, current()
    """) == (True, None)
    assert job("with acquire(0.3): acquire(0.5)\ncurrent()") is None
    assert job("dev = acquire(0.5)\nwith acquire(): pass\ncurrent() is dev")
    assert job("with acquire():\n    dev.release()\n    gone = current()\ngone") is None
    with pytest.raises(InvalidRequestError, match="has ended"):
        job("dev.resize(0.1)")


def test_growth_that_does_not_fit_raises_at_once_unless_told_to_wait(build):
    lab = build(1)
    job, neighbour = lab.holder("'8GiB'"), lab.holder("'12GiB'")
    with pytest.raises(AcquireTimeoutError):
        job("acquire('16GiB')")
    assert job("dev.memory") == 8 * GiB
    job.wait_in_line("acquire('16GiB', timeout=60).memory")
    neighbour.kill()
    assert job.result() == 16 * GiB


def test_threads_share_one_lease(build):
    lab = build(4)
    job = lab.process()
    assert (
        job("""
        from concurrent.futures import ThreadPoolExecutor
        together = threading.Barrier(8)
        def work(_):
            for _ in range(30):
                with acquire(0.25) as dev:
                    assert current() is dev
                    assert os.environ["CUDA_VISIBLE_DEVICES"] == str(dev.index)
            together.wait()
            return acquire(0.25)
        sys.setswitchinterval(1e-5)
        len(set(ThreadPoolExecutor(8).map(work, range(8))))
    """)
        == 1
    )
    assert len(lab.leases()) == 1


def test_a_fork_after_cuda_started_points_to_spawn(build):
    job = build(1).process()
    job(FORK)
    assert job("status(); in_a_fork(lambda: acquire(0.3).index)") == 0
    job("cuda.init()")
    for depth in ("acquire", "lambda: in_a_fork(acquire)"):
        error = job(f"in_a_fork({depth})")
        assert isinstance(error, ReselectionError)
        assert "spawn" in str(error)


def test_a_child_cannot_end_its_parents_lease(build):
    lab = build(1)
    job = lab.holder("0.5")
    job(FORK)
    assert (
        job("in_a_fork(lambda: (dev.release(), dev.__exit__(None, None, None), current()))")
        == (None,) * 3
    )
    assert [lease["pid"] for lease in lab.leases()] == [job.pid]


def test_a_forked_worker_does_not_keep_a_dead_parents_lease(build):
    lab = build(1)
    job = lab.holder()
    worker = job("pid = os.fork()\nif pid == 0: time.sleep(600)\npid")
    job.kill()
    assert lab.holder("timeout=30")("dev.index") == 0
    os.kill(worker, 0)  # It was alive all along.


def test_no_thread_of_ours_runs_during_a_fork(build):
    """Threads are counted here as well, since Python warns of them only from 3.12 on."""
    job = build(1).process(prelude="import os, threading, warnings\n")
    job(FORK)
    job("""
        counts = []
        os.register_at_fork(before=lambda: counts.append(len(os.listdir("/proc/self/task"))))
        import gpusession
        gpusession.acquire(0.5)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(50):
                in_a_fork(int)
    """)
    assert job("set(counts), [str(warning.message) for warning in caught]") == ({1}, [])
    assert job("[thread.name for thread in threading.enumerate()]") == ["MainThread", "gpusession"]


@pytest.mark.parametrize("double", ["MagicMock()", "types.ModuleType('double')", "None"])
def test_a_test_double_is_no_framework(build, double):
    job = build(1).process()
    job(f"""
        import types; from unittest.mock import MagicMock
        names = "torch", "cupy", "tensorflow", "theano", "jaxlib.xla_client", "IPython"
        for name in (*names, "pyspark.taskcontext", "joblib.executor"):
            sys.modules[name] = {double}
    """)
    backend = None if double == "None" else "cupy"
    assert job(f"with acquire(0.5, backend={backend!r}, growth=False) as dev: pass\ndev.index") == 0
    assert job.said == ""


def test_a_simulation_leaves_a_bound_process_as_it_was(build):
    lab = build(1)
    job = lab.holder("'8GiB'", uses=GiB)
    job("dev.release(); from gpusession.testing import simulate")
    state = "dict(os.environ), len(sys.meta_path), status().gpus[0].outsiders"
    before = job(state)
    assert job("with simulate(): simulated = acquire(0.5).simulated\nsimulated")
    assert job(state) == before
    assert [outsider.kind for outsider in before[-1]] == ["released"]
    assert job("acquire(timeout=0).index") == 0


@pytest.mark.parametrize("how", ["script", "module", "code"])
def test_a_lease_is_named_after_its_program(build, how):
    lab, code = (
        build(1),
        "import gpusession as g; g.acquire(); print(g.status().gpus[0].leases[0].label)",
    )
    (lab.folder / "pkg").mkdir()
    (script := lab.folder / "pkg/train.py").write_text(code)
    words, label = {
        "script": ([script, "--password", "secret"], "train.py"),
        "module": (["-m", "pkg.train"], "pkg.train"),
        "code": (["-c", code], "python"),
    }[how]
    done = lab.run(*words, PYTHONPATH=f"{lab.folder}:{lab.env['PYTHONPATH']}")
    assert done.stdout == f"{label}\n"
