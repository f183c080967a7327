"""``submit``, ``logs``, ``wait`` and ``cancel``."""

import contextlib
import os
import signal
import sqlite3
import stat
import subprocess
import sys

import psutil
import pytest

from gpusession._launch import naming
from gpusession._queue.jobs_file import read_commands
from gpusession.errors import InvalidRequestError
from testbed.lab import alive, eventually, needs_root
from testbed.standin import GiB


@pytest.fixture
def lab(build):
    return build(1)


def note(lab, word):
    """A command that adds a word to `noted`."""
    return f"echo {word} >> {lab.folder}/noted"


def noted(lab):
    return (lab.folder / "noted").read_text().split() if (lab.folder / "noted").exists() else []


def until(lab, gate):
    return f"while [ ! -e {lab.folder}/{gate} ]; do sleep 0.05; done"


def lines(lab, *commands, options=(), **settings):
    return lab.submit(*options, "--file", "-", stdin="\n".join(commands), **settings)


def in_line(lab):
    return [waiter["label"] for waiter in lab.status()["queue"]]


def test_a_job_runs_as_it_was_submitted_and_its_output_is_logged(lab):
    (place := lab.folder / "a folder").mkdir()
    script = 'echo "$PWD|$WORD|$CUDA_VISIBLE_DEVICES|$1|$(umask)"; echo oops >&2; cat; exit 3'
    umask = os.umask(0o027)
    try:
        done = lab.command(
            "submit",
            "--mem",
            "8G",
            "--",
            "sh",
            "-c",
            script,
            "sh",
            "$(id); *",
            cwd=place,
            WORD="hi",
        )
    finally:
        os.umask(umask)
    assert (done.stdout, done.stderr) == ("1\n", "")
    log = lab.command("logs", "-f", 1).stdout.splitlines()
    assert log[:2] == [f"{place}|hi|0|$(id); *|0027", "oops"]
    assert "exited with code 3" in log[2]
    waited = lab.command("wait", 1)
    assert waited.returncode == 1
    assert waited.stderr == "gpusession: job 1: failed. It exited with code 3. Its error: oops\n"
    [job] = lab.history()
    assert (job["folder"], job["exit"], job["gpus"], job["memory"]) == (str(place), 3, [0], 8 * GiB)
    assert job["submitted"] <= job["started"] <= job["ended"]
    eventually(lambda: not lab.detached())


def test_a_sweep_keeps_its_order_and_needs_one_place_in_line(lab):
    holder = lab.colleague()
    ids = lines(lab, *(note(lab, n) for n in range(1000)))
    assert ids == list(range(1, 1001))
    eventually(lambda: in_line(lab))
    assert (len(lab.detached()), lab.status()["queued_jobs"]) == (2, 1000)
    assert "You have 1000 submitted jobs still to start." in lab.command("status").stdout
    assert lab.command("cancel", 1, *range(13, 1001)).returncode == 0
    holder.kill()
    assert lab.command("wait").returncode == 0
    assert noted(lab) == [str(n) for n in range(1, 12)]


def test_a_sweep_takes_turns_with_a_colleague(lab):
    lines(lab, until(lab, "gate"), *(note(lab, n) for n in range(3)))
    eventually(lambda: lab.leases() and in_line(lab))
    colleague = lab.waiter()
    (lab.folder / "gate").touch()
    colleague.result()
    assert noted(lab) == ["0"]


def test_next_goes_ahead_of_ones_own_jobs_and_low_behind_everyone(lab):
    holder = lab.colleague()
    lines(lab, note(lab, "low"), options=("--priority", "low", "--label", "low"))
    lines(lab, note(lab, "a"), note(lab, "b"), options=("--label", "first"))
    # Two supervisors that are forked together join the line in any order.
    eventually(lambda: in_line(lab) == ["first"])
    lines(lab, note(lab, "other"), options=("--mem", "0.9", "--label", "other"))
    eventually(lambda: in_line(lab) == ["first", "other"])
    colleague = lab.waiter("label='colleague'")
    lines(lab, note(lab, "next"), options=("--next", "--label", "next"))
    eventually(lambda: in_line(lab) == ["next", "other", "colleague"])
    holder.kill()
    colleague.result()
    colleague.kill()
    assert lab.command("wait").returncode == 0
    assert noted(lab) == ["next", "other", "a", "b", "low"]


def test_a_colleagues_low_job_does_not_slip_into_a_sweep(build):
    lab = build(3)
    holder = lab.colleague("count=3")
    low = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--priority", "low"))
    lines(lab, *["sleep 600"] * 3)
    eventually(lambda: len(in_line(lab)) == 2)
    holder.kill()
    eventually(lambda: len(lab.leases()) == 3)
    assert [waiter["pid"] for waiter in lab.status()["queue"]] == [low.pid]


def test_after_waits_for_success_and_blocks_nobody(build):
    lab = build(2)
    [first] = lines(lab, until(lab, "gate") + "; " + note(lab, "first"))
    [second] = lines(lab, note(lab, "second") + "; false", options=("--after", first))
    [third] = lab.submit("--after", second, "--", "./built-by-the-second")
    [fourth] = lines(lab, "true", options=("--after", first, "--after", third))
    [free] = lines(lab, note(lab, "free"))
    assert lab.command("wait", free).returncode == 0
    (lab.folder / "gate").touch()
    assert "It was to follow job 3" in lab.command("wait", fourth).stderr
    assert noted(lab) == ["free", "first", "second"]
    assert list(lab.states().values()) == ["done", "failed", "cancelled", "cancelled", "done"]


@pytest.mark.slow
def test_jobs_for_a_busy_gpu_do_not_block_those_for_another(build):
    lab = build(2)
    lab.colleague("devices=[0]")
    for size in range(2, 8):
        lab.submit("--devices", 0, "--mem", f"{size}G", "true")
    assert lab.command("wait", *lab.submit("--devices", 1, "true")).returncode == 0
    eventually(lambda: len(in_line(lab)) >= 4)
    assert len(in_line(lab)) == 4


def test_max_running_limits_its_own_batch(lab):
    lines(lab, *[until(lab, "gate")] * 4, options=("--mem", "1G", "--max-running", 2))
    assert lab.command("wait", *lab.submit("--mem", "1G", "sleep", "0.5")).returncode == 0
    assert list(lab.states().values()) == ["running", "running", "queued", "queued", "done"]
    (lab.folder / "gate").touch()
    assert lab.command("wait").returncode == 0


def test_a_timeout_cancels_only_jobs_that_have_to_wait(lab):
    holder = lab.colleague()
    assert (
        lab.command("wait", *lines(lab, "true", "true", options=("--timeout", 0))).returncode == 1
    )
    assert [(job["state"], job["exit"]) for job in lab.history()] == [("cancelled", None)] * 2
    holder.kill()
    assert lab.command("wait", *lab.submit("--timeout", 0, "true")).returncode == 0


def test_max_time_ends_the_whole_tree(lab):
    [slow] = lines(lab, "(setsid sleep 600 &); sleep 600", options=("--max-time", "2s"))
    assert lab.command("wait", slow).returncode == 1
    assert [(job["state"], job["exit"]) for job in lab.history()] == [("timeout", 124)]
    eventually(lambda: not lab.detached())


def test_cancel_ends_a_job_that_lives_on_after_its_main_thread(lab):
    script = """
import ctypes, threading, time
threading.Thread(target=time.sleep, args=[600]).start()
ctypes.CDLL(None).pthread_exit(None)
"""
    [job] = lab.submit("--", sys.executable, "-c", script)
    eventually(lambda: lab.states() == {job: "running"})

    def holder():
        return psutil.Process(lab.leases()[0]["pid"])

    eventually(lambda: holder().status() == psutil.STATUS_ZOMBIE)
    process = holder()
    assert lab.command("cancel", job).returncode == 0
    assert not alive([process])
    assert lab.states() == {job: "cancelled"}


def test_cancel_ends_the_whole_tree_and_all_leaves_other_work_alone(lab):
    session = lab.holder("0.25")
    script = f"(setsid sleep 600 &); env -i sleep 600 & {note(lab, 'up')}; wait"
    lines(lab, script, "true", options=("--mem", 0.75))
    eventually(lambda: noted(lab) and len(lab.history()) == 3)
    holder = psutil.Process(lab.leases()[1]["pid"])
    family = [holder, *holder.children(), *lab.detached("sleep")]
    assert lab.command("cancel", "--all").returncode == 0
    assert not alive(family)
    assert {job["kind"]: job["state"] for job in lab.history()} == {
        "submit": "cancelled",
        "session": "running",
    }
    assert [lease["pid"] for lease in lab.leases()] == [session.pid]


def test_again_repeats_a_job_with_its_folder_and_environment(lab):
    lab.submit("--mem", "2G", "--", "sh", "-c", "echo $WORD >> noted", cwd=lab.folder, WORD="old")
    lab.submit("--again", 1, "--mem", "4G", WORD="new")
    lab.command("wait")
    assert (noted(lab), [job["memory"] // GiB for job in lab.history()]) == (["old"] * 2, [2, 4])


def test_a_job_that_submits_passes_on_no_lease_pin_or_cap(build):
    lab = build(3)
    inner = f"{sys.executable} -m gpusession submit --count 2 -- env"
    outer = (
        "run",
        "--mem",
        "2G",
        "--",
        sys.executable,
        "-m",
        "gpusession",
        "run",
        "sh",
        "-c",
        inner,
    )
    assert lab.command(*outer, CUDA_VISIBLE_DEVICES="1,2").returncode == 0
    [id] = (job["id"] for job in lab.history() if job["kind"] == "submit")
    env = dict(
        line.partition("=")[::2] for line in lab.command("logs", "-f", id).stdout.splitlines()
    )
    assert (env["CUDA_VISIBLE_DEVICES"], env["PYTHONPATH"].count("_boot")) == ("1,2", 1)
    assert int(env["CUPY_GPU_MEMORY_LIMIT"]) > 20 * GiB


def test_the_runner_inherits_no_descriptor_and_no_ignored_signal(lab):
    read, write = os.pipe()
    script = "grep SigIgn /proc/self/status; sleep 600"
    words = ["nohup", sys.executable, "-m", "gpusession", "submit", "sh", "-c", script]
    subprocess.run(words, env=lab.env, pass_fds=[write], capture_output=True, check=True)
    os.close(write)
    assert os.read(read, 1) == b""
    os.close(read)
    ignored = int(eventually(lambda: lab.command("logs", 1).stdout).split()[1], 16)
    assert not ignored & (1 << signal.SIGHUP - 1 | 1 << signal.SIGINT - 1 | 1 << signal.SIGPIPE - 1)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["submit"], 2, "exactly one"),
        (["submit", "--file", "-", "true"], 2, "exactly one"),
        (["submit", "--file", "/no/such/file"], 2, "No such file"),
        (["submit", "--mem", "8", "true"], 2, "'8GiB'"),
        (["submit", "--mem", "99G", "true"], 2, "can never give"),
        (["submit", "--max-running", "0", "true"], 2, "--max-running"),
        (["submit", "--max-time", "soon", "true"], 2, "not a length of time"),
        (["submit", "pyhton"], 127, "command not found"),
        (["submit", "--after", "7", "true"], 2, "no job 7"),
        (["submit", "--again", "7"], 2, "no job 7"),
        *(([command, "7"], 2, "no job 7") for command in ("logs", "wait", "cancel")),
        (["logs", "9" * 30], 2, "no job 9"),
        (["logs", "seven"], 2, "seven"),
        (["cancel"], 2, "--all"),
    ],
)
def test_a_mistake_is_named_and_queues_nothing(lab, arguments, code, words):
    done = lab.command(*arguments)
    assert (done.returncode, done.stdout, words in done.stderr) == (code, "", True)
    assert lab.history() == []


CLEAN = "python a.py --name 'x # y'\npython b.py   --lr 1\n"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.rstrip(),
        "#!/bin/sh\n# it's a sweep\n\n  \t\n  " + CLEAN.replace("\n", " \n\n"),
        CLEAN.replace("b.py ", "b.py \\\r\n"),
        CLEAN.replace("b.py ", "b.py \\\n  # --decay 2 \\\n"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_jobs(tmp_path, saved):
    (path := tmp_path / "jobs.txt").write_bytes(saved.encode())
    assert read_commands(str(path)) == CLEAN.splitlines()


def test_the_shell_gets_a_files_bytes_in_any_locale(lab):
    (path := lab.folder / "jobs.txt").write_bytes('echo "l\'été" >name'.encode())
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    lab.submit("--file", path, cwd=lab.folder, **ascii_only)
    assert lab.command("wait").returncode == 0
    assert (lab.folder / "name").read_bytes() == "l'été\n".encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "Line 1 .* not UTF-8"),
        (CLEAN.encode("utf-16-le"), "Line 1 .* not as UTF-16"),
        ("true\necho caf\xe9".encode("latin-1"), "Line 2 .* not UTF-8"),
        (b"true\necho 'one\ntwo'", "Line 2 .* not a whole shell command"),
        (b"for x in 1 2; do\n  echo $x\ndone", "Line 1 .* not a whole shell command"),
        (b"true \\", "backslash"),
        (b"true \\\n", "backslash"),
        (b"python a.py >log 2>&1 &  # as before", "Line 1 .* ends in `&`"),
        (b"cd runs\npython a.py", "Line 1 .* no effect"),
        (b"true\nexport LR=3", "Line 2 .* no effect"),
        (b"cat <<END\ntext\nEND", "Line 1 .* not a whole shell command"),
        (b"# nothing\n", "no command"),
        (b"x" * 100_001, "longer than"),
        (b"x\n" * 100_001, "more than 100,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_whole(tmp_path, content, words):
    (path := tmp_path / "jobs.txt").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=f"{words}.*Nothing was queued"):
        read_commands(str(path))


@needs_root
def test_nobody_else_can_read_commands_environment_or_logs(lab):
    lab.state.mkdir(mode=0o755)
    umask = os.umask(0)
    try:
        lines(lab, "echo hunter2; sleep 600", "true --key hunter2", TOKEN="hunter2")
    finally:
        os.umask(umask)
    eventually(lambda: in_line(lab) and lab.leases())
    assert {stat.S_IMODE(p.stat().st_mode) for p in [lab.state, *lab.state.rglob("*")]} == {
        0o600,
        0o700,
    }
    assert not any(b"hunter2" in record.read_bytes() for record in lab.ledger.glob("*.json"))
    with pytest.raises(PermissionError):
        lab.user(1001)(f"open({str(lab.state / 'jobs.db')!r})")


@pytest.mark.slow
def test_inside_a_slurm_job_the_queue_is_its_own(lab):
    holder, slurm = lab.colleague(), {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0"}
    assert "end with Slurm job 7" in lab.command("submit", "true", **slurm).stderr
    eventually(lambda: in_line(lab))
    lab.kill_the_queue()
    holder.kill()
    outside = lab.command("wait", 1)
    assert (outside.returncode, "queue of Slurm job 7 has stalled" in outside.stderr) == (1, True)
    assert lab.command("wait", **slurm).returncode == 0
    assert lab.states() == {1: "done"}


def test_a_comment_is_not_continued(tmp_path):
    (path := tmp_path / "jobs.txt").write_text("echo '&' # one \\\necho \\&\n")
    assert read_commands(str(path)) == ["echo '&' # one \\", "echo \\&"]


@pytest.mark.parametrize(
    ("line", "label"),
    [
        ("KEY=secret python train.py --token secret", "python train.py"),
        ("KEY='a secret' B=$(cat secret) sleep 3", "sleep"),
        ("cd runs&&export KEY=secret; python -m pkg.train | tee log", "python -m pkg.train"),
        ("KEY='" + "secret " * 500 + "' true", "sh"),
    ],
    ids=range(4),
)
def test_a_label_has_nothing_but_the_program(line, label):
    assert naming.label(naming.main_command(line)) == label


def test_a_submitted_script_can_wait_for_its_own_jobs(lab):
    command = f"{sys.executable} -m gpusession"
    [outer] = lab.submit(
        "--mem", "2G", "sh", "-c", f"{command} submit --mem 2G true && {command} wait"
    )
    assert (lab.command("wait", outer).returncode, lab.states()) == (0, {1: "done", 2: "done"})


@pytest.mark.slow
def test_again_still_follows_a_job_that_has_not_ended(lab):
    [first] = lab.submit("sleep", "60")
    [second] = lab.submit("--after", first, "true")
    [third] = lab.submit("--again", second)
    lab.command("cancel", first)
    assert lab.command("wait", third).returncode == 1
    assert "starts anyway" in lab.command("submit", "--again", second).stderr


@pytest.mark.slow
def test_a_job_is_killed_even_if_cancel_is_interrupted(lab):
    [id] = lab.submit("sh", "-c", "trap 'echo no' TERM; echo on; while :; do sleep 0.1; done")
    log = lab.state / "logs" / f"{id}.log"
    eventually(lambda: log.exists() and "on" in log.read_text())
    with subprocess.Popen(
        [sys.executable, "-m", "gpusession", "cancel", "1"], env=lab.env
    ) as cancel:
        eventually(lambda: "no" in log.read_text())
        cancel.kill()
    eventually(lambda: lab.states()[id] == "cancelled")


def test_an_error_that_was_handled_is_not_the_cause(lab):
    lab.submit(sys.executable, "-c", "print('CUDA out of memory, so halving'); open('none')")
    lab.command("wait")
    assert [(job["state"], job["cause"]) for job in lab.history()] == [("failed", None)]


def test_a_job_of_a_later_release_is_named_as_one(lab):
    lab.colleague()
    [id] = lab.submit("true")
    lab.kill_the_queue()
    with contextlib.closing(sqlite3.connect(lab.state / "jobs.db")) as db, db:
        for table in ("jobs", "batches"):
            db.execute(f"UPDATE {table} SET options = ?", ['{"colour": 1}'])
    assert "later release" in lab.command("wait").stderr
    assert "later release" in lab.command("submit", "--again", id).stderr


def test_a_line_fails_if_a_command_of_its_pipeline_does_and_runs_as_it_does_alone(lab):
    (lab.folder / "settings").write_text("false | true\n")
    codes = {
        "(exit 3) | tee log": 3,
        f"(exit 4) | tee log && {note(lab, 'after')}": 4,
        "(cd /; sh -c 'exit 5' | cat)": 5,
        'for code in 6 0; do (exit "$code") | cat; done': 6,
        "(exit 7) | yes | head -1": 7,
        f"yes | head -1 && {note(lab, 'sigpipe')}": 0,
        "echo $(false | wc -l)": 0,
        "source ./settings && echo | cat": 0,
        "echo | grep x || true": 0,
        "{ false || true; } | cat": 0,
        "set -eu; echo | cat; true last; test $_ = last": 0,
    }
    lines(lab, *codes, cwd=lab.folder)
    assert lab.command("wait").returncode == 1
    assert {job["command"]: job["exit"] for job in lab.history()} == codes
    assert len(lab.history("--failed")) == 5
    assert noted(lab) == ["after", "sigpipe"]


def test_one_shell_checks_all_the_lines_of_a_file(tmp_path, monkeypatch):
    started, run = [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: started.append(a) or run(*a, **k))
    commands = [f'python train.py --name "it\'s {n}"' for n in range(10_000)]
    (tmp_path / "jobs").write_text("\n".join(commands))
    assert read_commands(str(tmp_path / "jobs")) == commands
    assert len(started) == 1


def test_a_long_continued_command_is_refused_for_its_length(tmp_path):
    (tmp_path / "jobs").write_text("true\necho \\\n" + "--option value \\\n" * 20_000 + "end")
    with pytest.raises(InvalidRequestError, match=r"Line 2 .* longer than 100,000 bytes"):
        read_commands(str(tmp_path / "jobs"))


@pytest.mark.parametrize(
    "line",
    [
        "source train.sh",
        ". ./sweep.sh 3",
        "set.py --fast",
        "wait-for-data",
        "cd runs && python train.py",
        "SEED=1 python train.py",
        "RESULT=$(python train.py)",
        "export > environment.txt",
    ],
)
def test_a_line_that_may_do_something_is_not_refused(tmp_path, line):
    (tmp_path / "jobs").write_text(line)
    assert read_commands(str(tmp_path / "jobs")) == [line]


def test_a_limit_too_large_for_the_store_gets_one_line(lab):
    done = lab.command("submit", "--max-running", "9" * 20, "true")
    assert done.returncode == 2
    assert done.stderr.startswith("gpusession: --max-running is too large")
