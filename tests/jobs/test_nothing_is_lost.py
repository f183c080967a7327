"""Whatever is killed, and whatever happens to the disk, no job is lost or run twice."""

import contextlib
import os
import pty
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from testbed.lab import eventually, needs_namespaces

from .test_submit import in_line, lines, note, noted, until


@pytest.fixture
def lab(build):
    return build(2)


def runners(lab):
    """A supervisor is a fork of its runner, but leads a session of its own."""
    found = []
    for process in lab.detached():
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            forked = "_queue.runner" in " ".join(process.cmdline())
            found += [process] * (forked and os.getsid(process.pid) != process.pid)
    return found


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def supervisor_of(lab):
    command = eventually(lambda: lab.detached("bash"))[0]
    eventually(lambda: command.pid in [lease["pid"] for lease in lab.leases()])
    return command.parent()


@pytest.mark.slow
def test_the_runner_killed_at_any_moment(lab):
    # However fast the machine, a job is still queued at the third kill.
    last = (f"{until(lab, 'gate')}; {note(lab, n)}" for n in range(37, 40))
    lines(lab, *(note(lab, n) for n in range(37)), *last)
    chance, kills = random.Random(0), 0
    wait = [sys.executable, "-m", "gpusession", "wait"]
    with subprocess.Popen(wait, env=lab.env) as waiting:
        while waiting.poll() is None and kills < 12:
            time.sleep(chance.uniform(0, 0.5))
            found = runners(lab)
            with contextlib.suppress(psutil.NoSuchProcess):
                # A supervisor that has only just been forked is not to be mistaken for it.
                found = [p for p in found if p.parent() not in found]
                kill(found)
                kills += len(found)
            if kills > 2:
                (lab.folder / "gate").touch()
    assert (waiting.returncode, kills > 2) == (0, True)
    assert sorted(map(int, noted(lab))) == list(range(40))


def test_without_a_runner_jobs_go_on_and_the_queue_is_said_to_have_stalled(lab):
    lines(lab, until(lab, "gate"), "true", options=("--count", 2))
    eventually(lambda: lab.leases() and in_line(lab))
    kill(runners(lab))
    eventually(lambda: not in_line(lab))
    (lab.folder / "gate").touch()
    eventually(lambda: lab.states() == {1: "done", 2: "queued"})
    for command in (["history"], ["logs", 2], ["cancel", 1], ["status"]):
        done = lab.command(*command)
        assert "queue has stalled" in done.stdout + done.stderr
    lab.submit("true")
    eventually(lambda: set(lab.states().values()) == {"done"})


@pytest.mark.parametrize("ending", ["by itself", "cancel"])
def test_a_job_outlives_its_supervisor_and_keeps_its_lease(lab, ending):
    lines(lab, f"{note(lab, 'ran')}; {until(lab, 'gate')}")
    supervisor = supervisor_of(lab)
    eventually(lambda: lab.history()[0]["state"] == "running" and noted(lab))
    supervisor.kill()
    assert (lab.history()[0]["state"], len(lab.leases())) == ("running", 1)
    lab.command("cancel", 1) if ending == "cancel" else (lab.folder / "gate").touch()
    assert lab.command("wait", 1).returncode == 1
    assert lab.history()[0]["state"] == ("cancelled" if ending == "cancel" else "lost")
    assert (noted(lab), lab.leases()) == (["ran"], [])


@pytest.mark.slow
def test_a_supervisor_killed_in_line_is_replaced(lab):
    holder = lab.colleague("count=2")
    lines(lab, note(lab, "ran"))
    os.kill(eventually(lambda: lab.status()["queue"])[0]["pid"], signal.SIGKILL)
    holder.kill()
    assert (lab.command("wait").returncode, noted(lab)) == (0, ["ran"])


def test_a_closed_terminal(lab):
    screen, terminal = pty.openpty()
    (jobs := lab.folder / "jobs").write_text(f"{until(lab, 'gate')}; {note(lab, 'ran')}\n" * 3)
    script = f"{sys.executable} -m gpusession submit --file {jobs}; sleep 600"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(
        ["setsid", "--ctty", "bash", "-c", script], env=lab.env, **streams
    ) as shell:
        os.close(terminal)
        eventually(lambda: len(lab.leases()) == 2)
        os.close(screen)
    assert shell.returncode == -signal.SIGHUP
    (lab.folder / "gate").touch()
    eventually(lambda: noted(lab) == ["ran"] * 3)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["power cut", "shutdown"])
def test_a_reboot(lab, number):
    lines(lab, *(f"{note(lab, n)}; {until(lab, 'gate')}" for n in range(4)))
    eventually(lambda: len(noted(lab)) == 2 and in_line(lab))
    everything = lab.detached()
    kill(everything, signal.SIGSTOP)
    kill(everything, number)
    kill(everything, signal.SIGCONT)
    eventually(
        lambda: [job["state"] for job in lab.history()] == ["lost", "lost", "queued", "queued"]
    )
    (lab.folder / "gate").touch()
    assert lab.command("wait", 3, 4).returncode == 0
    assert sorted(noted(lab)) == list("0123")


@pytest.mark.slow
def test_twenty_submits_at_once(lab):
    with ThreadPoolExecutor(20) as threads:
        ids = list(threads.map(lambda n: lines(lab, note(lab, n), note(lab, n + 20)), range(20)))
    assert sorted(id for pair in ids for id in pair) == list(range(1, 41))
    eventually(lambda: set(lab.states().values()) == {"done"})
    assert sorted(map(int, noted(lab))) == list(range(40))


@pytest.mark.slow
def test_a_broken_ledger_does_not_empty_the_queue(lab):
    lines(lab, until(lab, "gate"), "true", "true", options=("--max-running", 1))
    lab.wait_until_recorded(1)  # Until then its supervisor may make the lock anew.
    (lab.ledger / "lock").unlink()
    (lab.ledger / "lock").mkdir()
    (lab.folder / "gate").touch()
    eventually(lambda: "cannot start yet" in lab.command("history").stdout)
    (lab.ledger / "lock").rmdir()
    assert lab.command("wait").returncode == 0


@needs_namespaces
@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        ("cat /dev/zero > {0}/ballast", "rm {0}/ballast"),
        ("mount -o bind,ro {0} {0}", "umount -l {0}"),
    ],
    ids=["full", "read-only"],
)
@pytest.mark.slow
def test_a_disk_that_cannot_be_written_for_a_while(lab, fault, cure):
    lab.state.mkdir()
    inside = lab.process(prefix=("unshare", "--mount"))
    inside(f"""
        import json, subprocess
        def command(*words):
            words = sys.executable, "-m", "gpusession", *words
            done = subprocess.run(words, capture_output=True, text=True)
            return done.returncode, done.stdout, done.stderr
        def states():
            return [job["state"] for job in json.loads(command("history", "--json")[1])["jobs"]]
        os.system("mount -t tmpfs -o size=4m,mode=700 none {lab.state}")
        for script in ({until(lab, "gate")!r}, {note(lab, "second")!r}):
            command("submit", "--count", "2", "sh", "-c", script)
    """)
    eventually(lambda: lab.leases() and in_line(lab))
    inside(f"os.system({fault.format(lab.state)!r})")
    code, ids, said = inside("command('submit', 'true')")
    assert (code, ids, "job store" in said) == (2, "", True)
    (lab.folder / "gate").touch()
    eventually(lambda: not lab.leases())
    code, _, said = inside("command('run', '--label', 'x', 'true', 'too long to fit' * 8000)")
    assert (code, said.count("missing from `gpusession history`")) == (0, 1)
    assert (inside("states()[1:]"), noted(lab)) == (["queued"], [])
    inside(f"os.system({cure.format(lab.state)!r})")
    assert inside("command('wait')[0], states()") == (0, ["done", "done"])
    assert noted(lab) == ["second"]


def test_a_long_chain_is_cancelled_whole_and_strands_no_other_job(lab):
    [head] = lines(lab, f"{until(lab, 'gate')}; exit 1", options=("--mem", "1G"))
    lab.process(prelude="from gpusession._store.database import Store\n")(f"""
        from gpusession._store import queues, transitions, jobs
        def add_links(db):
            [head] = jobs.by_ids(db, [{head}])
            batch, before = queues.batch(db, head.batch), head.id
            for _ in range(2000):
                link = queues.add_batch(db, batch._replace(after=[before]), {{}}, 0)
                new = transitions.NewJob(head.kind, head.submitted, "", "true", "/", ["true"])
                before = transitions.add(db, new._replace(batch=link)).id
        Store().write(add_links)
    """)
    [unrelated] = lines(lab, note(lab, "unrelated"))
    (lab.folder / "gate").touch()
    eventually(lambda: not lab.detached())
    states = lab.states()
    assert states.pop(head) == "failed"
    assert states.pop(unrelated) == "done"
    assert list(states.values()) == ["cancelled"] * 2000


#: Makes one of a supervisor's own steps raise, as a bug of ours would.
SABOTAGE = """
import os, sys
def sabotage(event, arguments):
    if event == "os.chdir" and "_queue.runner" in " ".join(sys.orig_argv):
        {}
sys.addaudithook(sabotage)
"""


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("raise KeyError('a bug')", "KeyError: 'a bug'"),
        pytest.param("os.abort()", "supervisor was killed by SIGABRT", marks=pytest.mark.slow),
    ],
)
def test_a_fault_in_a_supervisor_fails_its_job_with_that_error(lab, fault, error):
    (lab.folder / "sitecustomize.py").write_text(SABOTAGE.format(fault))
    lines(lab, "true", PYTHONPATH=f"{lab.folder}:{lab.env['PYTHONPATH']}")
    eventually(lambda: lab.states() == {1: "failed"})
    assert error in lab.history()[0]["error"]


def test_jobs_run_in_a_folder_that_was_made_again_while_they_waited(lab):
    holder = lab.colleague("count=2")
    (place := lab.folder / "work").mkdir()
    lines(lab, "touch a", "touch b", "touch c", cwd=place)
    eventually(lambda: in_line(lab))
    place.rmdir()
    place.mkdir()
    holder.kill()
    eventually(lambda: not lab.detached())
    assert sorted(os.listdir(place)) == ["a", "b", "c"]


def test_cancel_ends_a_command_that_has_closed_its_descriptors_and_lost_its_supervisor(lab):
    program = "import os; os.closerange(3, 1024); os.execvp('sleep', ['sleep', '600'])"
    [id] = lab.submit(sys.executable, "-c", program)
    [command] = eventually(lambda: lab.detached("sleep"))
    lab.wait_until_recorded(id)
    command.parent().kill()
    eventually(lambda: not lab.leases())
    assert lab.history()[0]["state"] == "running"
    assert lab.command("cancel", id).stderr == ""
    assert not lab.detached("sleep")
    assert lab.states() == {id: "cancelled"}
