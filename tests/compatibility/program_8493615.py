"""A program written against release 8493615. It must run unchanged on every later release.

It uses every public name, argument, flag and JSON key of that release. Never edit it to make it
pass. It expects two idle stand-in GPUs of 24 GiB, with JAX and a stand-in for MPS installed.
"""

import concurrent.futures
import dataclasses
import json
import os
import pickle
import subprocess
import sys
import time
import warnings

import gpusession

GiB = 2**30
COMMAND = [sys.executable, "-m", "gpusession"]
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def command(*words, code=0, stdin=""):
    done = subprocess.run([*COMMAND, *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == code, (words, done.returncode, done.stderr)
    return done.stdout


def raised(kind, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except kind as error:
        return error
    raise AssertionError(f"{function} did not raise {kind}")


def has(record, keys):
    assert set(keys.split()) <= set(record), (keys, record)


def sessions():
    assert isinstance(gpusession.__version__, str)
    dev = gpusession.acquire(
        mem="4GiB",
        count=2,
        growth=True,
        timeout=5,
        devices=[1, 0],
        backend="jax",
        label="first",
        policy="pack",
        fallback="cpu",
        mps=False,
    )
    assert isinstance(dev, gpusession.Session)
    assert gpusession.current() is dev
    assert (dev.index, dev.memory, dev.device, dev.simulated) == (1, 4 * GiB, "cuda:0", False)
    first = dev.gpus[0]
    assert (first.index, first.uuid, first.name, first.memory) == (1, dev.uuid, dev.name, 4 * GiB)
    dev.resize(mem="6GiB", timeout=1)
    usage = dev.usage()
    assert (usage.current, usage.peak, usage.budget, usage.note) == (0, 0, 6 * GiB, None)
    has(dataclasses.asdict(usage), "current peak budget note")
    assert "first" in repr(dev)
    assert "first" in dev._repr_html_()
    dev.release()
    assert gpusession.current() is None

    for mem in (None, 0.25, "0.25", "25%", "8G", "8 gb", "2048MiB", 2 * GiB):
        with gpusession.acquire(mem, devices="0", backend={"jax": 1}, policy="spread") as dev:
            assert dev.memory >= 2 * GiB
    with gpusession.acquire(0.25, mps=True):
        assert "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" in os.environ


def simulation():
    from gpusession.testing import simulate

    with simulate(gpus="1x8GiB"), gpusession.acquire(0.5, growth=False) as dev:
        assert (dev.simulated, dev.device, dev.memory) == (True, "cpu", 4 * GiB)
        assert dev.jax.platform == "cpu"
        raised(gpusession.IncompatibleError, lambda: dev.cupy)
        for name in ("torch", "tensorflow"):
            assert isinstance(getattr(gpusession.Session, name), property)
    assert simulate()(lambda: len(gpusession.status().gpus))() == 4


def errors():
    error = raised(gpusession.NoGpuError, gpusession.acquire, "99GiB")
    error = pickle.loads(pickle.dumps(error))
    assert error.problem in str(error)
    assert error.fix in str(error)
    reason = error.reasons[0]
    assert (reason.index, reason.uuid[:4], reason.cause) == (0, "GPU-", "too_small")
    assert reason.detail in str(reason)
    assert str(gpusession.GpuSessionError(problem="a", reasons=(), fix="b")) == "a b"
    assert isinstance(raised(ValueError, gpusession.acquire, 8), gpusession.InvalidRequestError)
    with gpusession.acquire(0.25, devices=0):
        raised(gpusession.ReselectionError, gpusession.acquire, devices=1)
    assert issubclass(gpusession.AcquireTimeoutError, TimeoutError)
    assert issubclass(gpusession.LedgerError, gpusession.errors.GpuSessionError)
    assert issubclass(gpusession.GpuSessionWarning, RuntimeWarning)
    warnings.simplefilter("error", gpusession.GpuSessionWarning)


def executor():
    from gpusession.integrations.spark import task

    with gpusession.Executor(
        mem="4GiB",
        count=1,
        max_workers=2,
        growth=True,
        devices=[1],
        backend="jax",
        label="sweep",
        policy="pack",
        mps=False,
        progress=True,
    ) as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert pool.submit(lambda a, b: gpusession.current().index + a + b, 1, b=2).result() == 4
    pool = gpusession.Executor(0.25, 1, 2)
    assert list(pool.map(abs, [-1], timeout=60, chunksize=1)) == [1]
    assert list(pool.map(fn=abs)) == []
    pool.shutdown(wait=True, cancel_futures=True)
    assert task(function=lambda n: gpusession.acquire(devices=n).index)(1) == 1


def status():
    start = "from testbed.standin import cuda; cuda.context(); print(flush=True); input()"
    part = "import gpusession; gpusession.acquire('2G'); print(flush=True); input()"
    options = "--mem", "4G", "--count", "1", "--devices", "0", "--timeout", "9", "--label", "job"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [
        subprocess.Popen([sys.executable, "-c", start], **pipes),
        subprocess.Popen([*COMMAND, "run", *options, "--", sys.executable, "-c", part], **pipes),
    ]
    for job in jobs:
        job.stdout.readline()
    jobs.append(subprocess.Popen([*COMMAND, "run", "--devices", "0", "true"], **pipes))
    while not gpusession.status().queue:
        time.sleep(0.05)

    with subprocess.Popen([*COMMAND, "status", "--json", "--watch"], **pipes) as watch:
        watched = json.loads(watch.stdout.readline())
        watch.kill()
    found = gpusession.status()
    for report in (watched, json.loads(command("status", "--json")), found.to_dict()):
        has(report, "gpus queue simulated ledger")
        gpu = report["gpus"][0]
        has(gpu, "index uuid name total used reserved available mode leases outsiders fault")
        for lease in (gpu["leases"][0], gpu["leases"][0]["parts"][0]):
            has(lease, "pid user label memory used age parts over")
        has(gpu["outsiders"][0], "pid used kind")
        has(report["queue"][0], "pid user label request age stopped")
    assert (found.gpus[0].leases[0].label, found.gpus[0].leases[0].memory) == ("job", 4 * GiB)
    assert (found.gpus[0].outsiders[0].kind, found.queue[0].request) == ("compute", "a whole GPU")
    for text in (command("status"), repr(found), found._repr_html_()):
        assert "job" in text
    for job in jobs:
        job.communicate(b"\n")
        assert job.returncode == 0


def commands():
    assert command("--version").strip() == gpusession.__version__
    assert "run" in command("--help")
    command("run", "--mps", "--strict", "--mem", "25%", "--", "sh", "-c", "exit 7", code=7)
    command("run", "--mem", "8", "true", code=125)
    command("run", "--", "/", code=126)
    command("run", "--", "no-such-program", code=127)

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    words = "doctor", "--json", "--python", sys.executable, "--timeout", "60"
    report = json.loads(command(*words, code=1))
    del os.environ["CUDA_VISIBLE_DEVICES"]
    has(report, "findings facts")
    has(report["findings"][0], "cause severity evidence fix")

    with open("train.log", "w") as log:
        log.write(OUT_OF_MEMORY)
    for source in (["train.log"], ["-"], []):
        report = json.loads(command("explain", "--json", *source, stdin=OUT_OF_MEMORY))
        has(report["causes"][0], "cause evidence check fix")
    for log in (OUT_OF_MEMORY, OUT_OF_MEMORY.encode(), RuntimeError(OUT_OF_MEMORY)):
        cause = gpusession.explain(text_or_exception=log)[0]
        assert cause.cause == "own_out_of_memory"
        assert all([cause.evidence, cause.check, cause.fix])

    report = json.loads(command("spark-discover", "--json"))
    assert (report["name"], len(report["addresses"])) == ("gpu", 2)
    assert command("spark-discover", "--script").startswith("#!")


if __name__ == "__main__":
    for part in (sessions, errors, executor, status, commands, simulation):
        part()
    print("it ran to its end")
