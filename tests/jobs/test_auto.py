"""``mem="auto"`` through every door."""

import os
import signal
import subprocess
import sys

import numpy
import pytest

from gpusession import InvalidRequestError
from gpusession._core.request import parse_request
from gpusession._core.sizing import with_margin
from gpusession._executor.naming import identity_of_call
from gpusession._launch import naming
from testbed import capped
from testbed.lab import eventually
from testbed.standin import GiB, Gpu, MiB

JOB = sys.executable, "-m", "testbed.capped"
IMPORT = "from testbed.capped import *\n"
OOM = capped.MESSAGE.format(9, 2)
TERMINATED = "signal.signal(15, lambda *_: exit(1)); os.kill(os.getppid(), 15); time.sleep(9)"


def fitting(gibibytes):
    return with_margin(gibibytes * GiB + 500 * MiB)


def run(lab, *words, **options):
    return lab.command("run", "--mem", "auto", "--label", "job", "--", *words, **options)


@pytest.fixture
def taught(build):
    """A machine on which the job has needed 1 GiB."""
    lab = build(1)
    assert "a whole GPU, since it has no successful run" in run(lab, *JOB, 1).stderr
    return lab


@pytest.mark.slow
def test_run_follows_a_need_that_triples_and_then_falls(taught):
    said = run(taught, *JOB, 1).stderr
    assert said.count('mem="auto"') == 1
    assert "with these arguments needed up to 1.5 GiB" in said
    grown = run(taught, *JOB, 1, NEED="3")
    assert (grown.returncode, grown.stderr.count("queued again")) == (0, 1)
    for _ in range(4):
        run(taught, *JOB, 1)
    jobs = taught.history()[1:]
    assert [job["attempts"] for job in jobs] == [1, 2, 1, 1, 1, 1]
    assert [job["memory"] for job in jobs] == [
        fitting(1),
        2 * fitting(1),
        *[fitting(3)] * 3,
        fitting(1),
    ]
    assert {(job["state"], job["cause"], job["note"]) for job in jobs} == {("done", None, None)}


@pytest.mark.slow
def test_one_that_no_card_holds_fails_after_the_largest_with_its_own_error(build):
    lab = build(Gpu(4 * GiB), Gpu(12 * GiB))
    assert lab.command("run", "--mem", "2G", "--label", "job", *JOB, 1).returncode == 0
    [id] = lab.submit("--mem", "auto", "--label", "job", "--timeout", "1", *JOB, 50)
    assert lab.command("wait").returncode == 1
    job = lab.history()[-1]
    assert (job["state"], job["cause"], job["exit"]) == ("failed", "own_out_of_memory", 1)
    assert (job["attempts"], job["gpus"], job["memory"] > 11 * GiB) == (4, [1], True)
    assert lab.command("logs", id).stdout.count("OutOfMemoryError: CUDA out of memory") == 4


@pytest.mark.parametrize(
    ("code", "attempts"),
    [
        ("try: need(2)\nexcept Exception: traceback.print_exc(); sys.exit(1)", 2),
        ("try: need(2)\nexcept Exception as e: raise RuntimeError('step 1') from e", 2),
        (f"subprocess.run({[*JOB, '2']}, check=True)", 2),
        ("try: need(2)\nexcept Exception: traceback.print_exc(); raise ValueError('NaN')", 1),
        (f"print({OOM!r}, file=sys.stderr); sys.exit('the loss is NaN')", 1),
        (f"print({OOM!r}, file=sys.stderr); os.kill(os.getpid(), 9)", 1),
        (f"subprocess.run({[*JOB, '2']}); 1 / 0", 1),
        (f"subprocess.run({[*JOB, '2']}); sys.exit('the loss is NaN')", 1),
        (f"subprocess.run({[*JOB, '2']}); subprocess.run({[*JOB, '1']}); sys.exit(1)", 1),
        (f"print({OOM!r}, file=sys.stderr); {TERMINATED}", 1),
        ("p = Process(target=need, args=[2]); p.start(); p.join(); exit(p.exitcode)", 2),
        ("need(1.3); sys.exit(1)", 1),
        ("raise MemoryError('out of memory')", 1),
        ("raise RuntimeError('CUDA error: out of memory')", 1),
    ],
)
@pytest.mark.slow
def test_only_its_own_lack_of_memory_is_retried(taught, code, attempts):
    imports = "import signal, subprocess, traceback; from multiprocessing import Process"
    done = run(taught, sys.executable, "-c", f"{IMPORT}{imports}\n{code}")
    assert (taught.history()[-1]["attempts"], done.returncode == 0) == (attempts, attempts > 1)


@pytest.mark.slow
def test_input_is_given_again_or_else_there_is_no_retry(taught):
    (path := taught.folder / "input").write_text("one\n")
    reads, ignores = f"cat; {' '.join(JOB)} $0", f"{' '.join(JOB)} $0"

    def attempts(script, need, before):
        words = f"{before} {sys.executable} -m gpusession run --mem auto --label job sh -c"
        words = ["bash", "-c", f"{words} '{script}' {need}"]
        done = subprocess.run(words, env=taught.env, capture_output=True, text=True)
        return taught.history()[-1]["attempts"], done.stdout, "read from a pipe" in done.stderr

    assert attempts(reads, 2, f"<{path}") == (2, "one\none\n", False)
    assert attempts(ignores, 3, "< <(exec sleep 9 2>&-)") == (2, "", False)
    assert attempts(reads, 5, "echo one |") == (1, "one\n", True)
    assert attempts(reads, 20, "(sleep 1; echo one) |") == (1, "one\n", True)


def test_waiting_siblings_are_sized_again_and_keep_their_place(build):
    lab = build(1)
    first = lab.holder("'auto', label='job'", uses=GiB)
    siblings = [lab.waiter("'auto', label='job'") for _ in range(3)]
    colleague = lab.waiter("'20GiB'")
    first("dev.usage(); cuda.free(pointer); dev.release()")
    assert [(job.result(), job("dev.memory")) for job in siblings] == [(0, fitting(1))] * 3
    assert not colleague.done()


def test_a_submitted_sweep_takes_a_whole_gpu_once(build):
    lab = build(1)
    lab.submit("--mem", "auto", "--file", "-", stdin=f"{' '.join(JOB)} 1\n" * 3)
    assert lab.command("wait").returncode == 0
    assert [job["memory"] for job in lab.history()][1:] == [fitting(1)] * 2


def test_an_executor_learns_retries_and_remembers_each_call(build):
    lab = build(Gpu(12 * GiB))
    sweep = f"""{IMPORT}
with gpusession.Executor(mem="auto") as pool:
    futures = [pool.submit(need, size) for size in (1, 1.1, 3, 50)]
[type(future.exception()).__name__ for future in futures]
"""
    assert lab.process()(sweep) == ["NoneType"] * 3 + ["OutOfMemoryError"]
    first = lab.history()
    assert (first[0]["memory"] > 11 * GiB, first[1]["memory"]) == (True, fitting(1))
    assert [job["attempts"] > 1 for job in first] == [False, False, True, True]
    lab.process()(sweep)
    second = lab.history()[4:]
    assert [job["attempts"] for job in second] == [1] * 4
    assert (second[0]["memory"], second[2]["memory"]) == (fitting(1), fitting(3))
    assert (second[3]["state"], second[3]["cause"]) == ("failed", "own_out_of_memory")


def test_a_task_that_waits_for_another_attempt_ends_with_ctrl_c(taught):
    taught.holder("'20GiB'")
    job = taught.process()
    job(IMPORT + "pool = gpusession.Executor('auto', label='job'); future = pool.submit(need, 9)")
    eventually(lambda: "waiting for" in job.said)
    job.start("try: pool.shutdown()\nexcept KeyboardInterrupt: pass\nstr(future.exception())")
    assert not job.done(0.5)
    job.signal(signal.SIGINT)
    assert "Ctrl-C" in job.result()
    assert [job["state"] for job in taught.history() if job["kind"] == "task"] == ["cancelled"]


def test_a_job_that_is_queued_again_can_be_cancelled(taught):
    taught.holder("'20GiB'")
    [id] = taught.submit("--mem", "auto", "--label", "job", *JOB, 9)
    eventually(lambda: "queued again" in taught.command("history").stdout)
    assert taught.command("cancel", id).returncode == 0
    assert taught.states()[id] == "cancelled"


@pytest.mark.parametrize(
    "body",
    [
        "with gpusession.acquire('auto', label='job'): need(2)",
        "gpusession.acquire('auto', label='job'); need(2)",
        "gpusession.acquire('auto', label='job')\ntry: need(2)\nexcept Exception as e: sys.exit(e)",
    ],
)
@pytest.mark.slow
def test_acquire_gives_the_next_run_more(taught, body):
    runs = [taught.run("-c", f"{IMPORT}import gpusession\n{body}") for _ in range(2)]
    assert [done.returncode for done in runs] == [1, 0]
    assert "ran out of memory with" in runs[1].stderr
    assert [job["state"] for job in taught.history()] == ["done", "failed", "done"]


@pytest.mark.slow
def test_a_spike_between_two_seconds_is_seen(build):
    lab = build(1)
    job = lab.holder("'auto'", uses=0)
    job(IMPORT + "time.sleep(1.2); need(6, 0.3); dev.release()")
    assert lab.history()[0]["peak"] == 6 * GiB + 500 * MiB


def test_with_no_usable_store_it_takes_a_whole_gpu_and_says_so(taught):
    (taught.state / "jobs.db").write_bytes(b"damaged" * 100)
    done = run(taught, *JOB, 20)
    assert (done.returncode, "a whole GPU, since its history cannot be read" in done.stderr) == (
        0,
        True,
    )


def test_it_keeps_within_an_inherited_lease_and_beside_its_callers(taught):
    sweep = IMPORT + "gpusession.Executor('auto').submit(need, 1).result()"
    assert 18 * GiB < taught.holder("'4GiB'")(sweep) < 19 * GiB
    inner = f"{IMPORT}import gpusession; print(gpusession.acquire('auto', label='new').memory)"
    assert (
        taught.command("run", "--mem", "5G", sys.executable, "-c", inner).stdout == f"{5 * GiB}\n"
    )


def test_a_live_session_keeps_its_size(build):
    job = build(1).holder("'4GiB'")
    assert job("acquire(' Auto').memory") == 4 * GiB
    assert "a session is live already" in job.said
    with pytest.raises(InvalidRequestError, match="only a new session"):
        job("dev.resize('auto')")


def test_a_command_is_known_by_its_folder_and_script():
    def known(words, folder="/a", **options):
        return naming.identity_of_command(words, folder, options)

    plain = known(["python", "train.py", "--lr", "1"])
    assert known(["/bin/bash", "-c", "python  train.py --lr 1"]) == plain
    other = known(["python3", "./train.py"])
    assert (other.job == plain.job, other.arguments == plain.arguments) == (True, False)
    assert plain.job not in {
        known(["python", "b/train.py"]).job,
        known(["python", "train.py"], "/b").job,
    }
    assert known(["a"], label="x").job == known(["b"], "/b", label="x").job


def test_a_call_is_known_by_what_it_is_given():
    class Settings:
        def __init__(self, width):
            self.width, self.again = width, self

    def known(width, data=b"ab"):
        arguments = [memoryview(data), {"tags": set("abc")}, lambda: Settings(width), Settings(1)]
        return identity_of_call(parse_request(), "/a", os.getcwd, arguments)

    assert known(1) == known(1, b"cd")
    assert len({known(1), known(2), known(1, b"abc"), *map(known, numpy.arange(2))}) == 5


def test_a_shell_that_goes_on_is_not_retried_but_a_pipeline_is(taught):
    job = " ".join(JOB)
    for line in (f"{job} 2; cp none x", f"{job} 2 2>&1 | tee {taught.folder}/log"):
        taught.submit("--mem", "auto", "--label", "job", "--file", "-", stdin=line)
        taught.command("wait")
    found = [(job["state"], job["attempts"], job["memory"]) for job in taught.history()[1:]]
    assert found == [("failed", 1, fitting(1)), ("done", 2, 2 * fitting(1))]


@pytest.mark.slow
def test_an_error_that_a_script_hides_still_teaches(taught):
    for _ in range(2):
        run(taught, "sh", "-c", f"{' '.join(JOB)} 2 2>&1 | cat")
    assert [job["memory"] for job in taught.history()[1:]] == [fitting(1), 2 * fitting(1)]


def test_a_script_that_claims_for_itself_gets_room_for_that(build):
    lab = build(1)
    script = f"{IMPORT}import gpusession; gpusession.acquire(0.3); need(1)"
    assert [run(lab, sys.executable, "-c", script).returncode for _ in range(2)] == [0, 0]
    assert lab.history()[-1]["memory"] < 10 * GiB


def test_a_task_that_sets_its_own_size_is_not_retried(taught):
    task = "lambda: (gpusession.current().resize('2GiB'), need(5))"
    with pytest.raises(capped.OutOfMemoryError):
        taught.process()(
            f"{IMPORT}gpusession.Executor('auto', label='job').submit({task}).result()"
        )
    assert taught.history()[-1]["attempts"] == 1


def test_a_script_that_exits_with_an_error_does_not_lower_the_size(taught):
    script = f"{IMPORT}import gpusession; gpusession.acquire('auto'); need(0.1); sys.exit(3)"
    taught.run("-c", script)
    assert [(job["state"], job["exit"]) for job in taught.history()[1:]] == [("failed", 3)]
    assert "a whole GPU" in taught.run("-c", script).stderr


def test_the_last_jobs_of_a_sweep_are_retried_with_nobody_there(build):
    lab = build(1)
    lines = "".join(f"{' '.join(JOB)} {size}\n" for size in (2, 2.5, 6, 7))
    lab.submit("--mem", "auto", "--file", "-", stdin=lines)
    eventually(lambda: list(lab.states().values()) == ["done"] * 4, within=90)
    assert max(job["attempts"] for job in lab.history()) > 1
    eventually(lambda: not lab.detached())
