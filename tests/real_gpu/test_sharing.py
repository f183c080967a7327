"""Claims and caps on a real card. Run with ``-s`` for the figures in the docs."""

import itertools
import re

import pytest

from gpusession import ReselectionError
from testbed.lab import ROOT, eventually
from testbed.standin import GiB, MiB
from tests.claim.test_one_process import FORK
from tests.claim.test_pin import ALLOWED, VISIBLE, bare

from .card import FILL, FRAMEWORKS, Meter, capacity, processes


def test_eight_jobs_that_each_need_27_percent_all_finish(lab):
    need = int(0.27 * capacity())
    work = f"""
with acquire(mem={need + GiB + 128 * MiB}):
    data = block({need})
    right = product()
    time.sleep(1)
    del data
right
"""
    jobs = [lab.process().start(FRAMEWORKS["torch"] + work) for _ in range(8)]
    finished = []
    while jobs:
        job = eventually(lambda: next((job for job in jobs if job.done()), None), within=120)
        finished.append((job.result(), "waiting for" in job.said))
        jobs.remove(job)
        job.kill()
    assert [right for right, _ in finished] == [True] * 8
    assert any(waited for _, waited in finished)


def test_three_jax_processes_work_side_by_side(lab):
    work = f"data = [block(GiB // 4) for _ in range({int(0.3 * capacity()) * 4 // GiB})]; product()"
    jobs = [lab.holder("0.33, timeout=0").start(FRAMEWORKS["jax"] + work) for _ in range(3)]
    assert [job.result() for job in jobs] == [True] * 3
    assert all(processes()[job.pid] > 0.29 * capacity() for job in jobs)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_filling_a_budget_reaches_it_and_never_passes_it(lab, framework):
    cases = list(itertools.product((True, False), ("before", "after")))
    at_once = max(1, min(len(cases), capacity() // (8 * GiB)))
    for first in range(0, len(cases), at_once):
        jobs = {}
        with Meter() as meter:
            for growth, order in cases[first : first + at_once]:
                steps = [FRAMEWORKS[framework], f"dev = acquire('8GiB', growth={growth})\n"]
                code = "".join(steps if order == "before" else reversed(steps))
                jobs[growth, order] = lab.process().start(code + FILL + "product()")
            assert all(job.result() for job in jobs.values())
            early = processes()
            filled = [job.result() for job in [job.start("fill()") for job in jobs.values()]]
        for ((growth, order), job), data in zip(jobs.items(), filled, strict=True):
            peak = meter.peaks[job.pid]
            print(
                f"{framework} {growth=} imported {order}: data {data / MiB} peak {peak / MiB} MiB"
            )
            assert 0.85 * 8 * GiB <= data <= peak <= 8 * GiB
            assert early[job.pid] < 2 * GiB if growth else early[job.pid] > 0.85 * 8 * GiB
            assert job("dev.usage().current") == processes()[job.pid]
            assert "gpusession:" not in job.said
            job.kill()


def test_full_neighbours_do_not_disturb_a_matrix_product(lab):
    jobs = [lab.holder("0.25, timeout=0") for _ in range(4)]
    for job, code in zip(jobs, FRAMEWORKS.values(), strict=False):
        job.start(code + FILL + "product() and fill()")
    jobs[3](FRAMEWORKS["torch"] + FILL)
    assert all(job.result() > 0.25 * capacity() - 2 * GiB for job in jobs[:3])
    assert jobs[3]("product() and fill() > dev.memory - 2 * GiB")


def test_two_frameworks_split_a_budget_or_are_told_to(lab):
    both = (
        FILL
        + FRAMEWORKS["torch"]
        + "first = fill(); kept = blocks"
        + FRAMEWORKS["cupy"]
        + "first, fill()"
    )
    split = lab.holder("'8GiB', backend={'torch': 3, 'cupy': 1}").start(both)
    unsplit = lab.holder("'4GiB'").start(both)
    assert split.result() == (5376 * MiB, 1792 * MiB)
    assert processes()[split.pid] <= 8 * GiB
    assert unsplit.result() == (3 * GiB, 3 * GiB)
    eventually(lambda: "CuPy and PyTorch both hold GPU memory" in unsplit.said)
    assert "gpusession:" not in split.said


def test_a_claim_after_cuda_has_started_and_a_resize(lab):
    late = FILL + "product(); dev = acquire('4GiB'); fill()"
    torch, cupy = (lab.process().start(FRAMEWORKS[name] + late) for name in ("torch", "cupy"))
    jax = lab.process(XLA_PYTHON_CLIENT_PREALLOCATE="false")
    jax(FRAMEWORKS["jax"] + "product(); dev = acquire('4GiB')")
    assert "JAX is not held to the budget" in jax.said
    for job in (torch, cupy):
        assert 2.8 * GiB < job.result() <= 3 * GiB
        assert 4.8 * GiB < job("acquire('6GiB'); fill()") <= 5 * GiB
        job("del blocks; dev.release()")
        assert processes()[job.pid] < GiB


def test_a_scripts_own_settings_do_not_lift_the_cap(lab):
    greedy = "os.environ.update(XLA_CLIENT_MEM_FRACTION='.9', CUPY_GPU_MEMORY_LIMIT='90%')"
    jobs = [
        lab.holder("'4GiB'").start(greedy + code + FILL + "fill()") for code in FRAMEWORKS.values()
    ]
    assert all(2.8 * GiB < job.result() <= 3 * GiB for job in jobs)


def test_the_probe_sees_cuda_started_by_a_mere_question(lab):
    job = lab.process()
    assert job("""
        import torch, cupy, jax, numba.cuda
        from gpusession._caps import driver
        with acquire(0.3):
            pass
        before = driver.started()
        torch.cuda.is_available()
        before, driver.started(), torch.cuda.is_initialized()
    """) == (False, True, False)
    assert isinstance(job(FORK + "in_a_fork(acquire)"), ReselectionError)


def test_numba_is_pinned(lab):
    job = lab.holder("0.3")
    assert job("import numba.cuda; [gpu.uuid for gpu in numba.cuda.gpus] == [dev.uuid]")


def test_inherited_lists_are_read_as_the_real_driver_reads_them(lab):
    uuid = lab.env["CUDA_VISIBLE_DEVICES"]
    values = [
        "0",
        "0,77",
        " 0",
        "0 ",
        "0,",
        "0x",
        "+0",
        "00",
        "0.5",
        "77,0",
        "-1",
        "",
        "all",
        "'0'",
        "0,0",
    ]
    values += [
        uuid[:9],
        uuid[:5],
        uuid.upper(),
        uuid[4:],
        uuid.lower(),
        f" {uuid}",
        f"{uuid} ",
        "GPU-",
    ]
    values += [
        f"{uuid},{uuid}",
        f"0,{uuid}",
        f"{uuid},0",
        f"{uuid}x",
        f"GPU-{bare(uuid)}",
        f"{uuid[:9]} ",
    ]
    jobs = {value: lab.process(CUDA_VISIBLE_DEVICES=value).start(ALLOWED) for value in values}
    ours = {value: list(map(bare, job.result())) for value, job in jobs.items()}
    drivers = {value: job.start(VISIBLE) for value, job in jobs.items()}
    drivers = {value: job.result() for value, job in drivers.items()}
    assert {value: drivers[value] for value in values if ours[value] != drivers[value]} == {}


def test_the_readme_sweep(lab):
    sweep = lab.run(ROOT / "tasks.py", "demo")
    print(sweep.stdout, sweep.stderr)
    assert sweep.returncode == 0
    assert sweep.stdout.count("accuracy") >= 6
    assert "simulated" not in sweep.stdout
    # Two run at once, and the next two may have begun before the first result is printed.
    assert int(re.findall(r"(\d) waiting for room", sweep.stdout)[0]) in (2, 3, 4)
