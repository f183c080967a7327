"""The monitor goes on, counts nothing twice, and leaves a gap for what it has not seen."""

import json
import os
import random
import shutil
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from gpusession._os.native import system
from gpusession._usage.file import UsageFile
from gpusession.errors import InvalidRequestError
from testbed.lab import eventually, needs_namespaces, needs_root
from testbed.standin import Gpu, Machine

pytestmark = pytest.mark.slow

ME = system.user()
HOUR = 3600
START = time.time() - 100 * HOUR
#: Has a monitor die in the middle of a transaction, with some of it in the file already.
DIE_IN_MID_WRITE = """
import os
from gpusession._usage.file import UsageFile
def work(db):
    db.execute("PRAGMA cache_size=1")
    db.execute("UPDATE holdings SET leased = 1000")
    db.executemany("INSERT INTO users (name) VALUES (?)", [(str(n) * 999,) for n in range(999)])
    os.kill(os.getpid(), 9)
UsageFile().write(work)
"""


def sampled_seconds(books):
    done = books.lab.command("usage", "--json")
    return json.loads(done.stdout)["sampled_hours"] * HOUR if done.returncode == 0 else 0


def reader(books, uid=60001):
    """A process of another user. It imports first, as its Python may be in a folder of root's."""
    process = books.lab.process()
    process("import io, json, contextlib, sqlite3, gpusession._cli.usage, gpusession._cli.monitor")
    process("from gpusession._cli import main; main(['status'])")
    process(f"os.setgid({uid}); os.setuid({uid})")
    return process


def usage_as(process):
    return process("""
        with contextlib.redirect_stdout(io.TextIOWrapper(text := io.BytesIO())) as wrapper:
            main(['usage', '--json'])
        json.loads(text.getvalue())
    """)


def test_two_real_monitors_that_are_killed_at_random_count_no_more_than_the_time(books):
    books, chance = books(1), random.Random(0)
    books.lab.holder("0.5")
    began = time.time()
    monitors = [books.start("0.01"), books.start("0.03")]
    eventually(lambda: sampled_seconds(books))
    for _ in range(12):
        time.sleep(chance.uniform(0.3, 0.7))
        victim = chance.randrange(2)
        monitors[victim].kill()
        monitors[victim] = books.start("0.02")
    report = books.usage()
    assert 0 < report["sampled_hours"] * HOUR <= time.time() - began
    assert report["users"][0]["gpu_hours"] == pytest.approx(report["sampled_hours"] / 2, rel=1e-3)
    with closing(sqlite3.connect(books.path, timeout=30)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_two_monitors_count_as_one(books):
    books = books(1)
    books.lab.holder()
    first, second = books.stepped(HOUR), books.stepped(HOUR / 2)
    for hour in range(1, 4):
        second.at(START + (hour - 0.4) * HOUR)
        first.at(START + hour * HOUR)
        second.at(START + (hour - 0.01) * HOUR)  # It was slower to write.
    assert books.users()[ME]["gpu_hours"] == pytest.approx(2.9)


@needs_root
def test_everyone_can_read_even_after_a_kill_in_mid_write(books):
    books = books(1)
    books.lab.holder()
    monitor = books.stepped(HOUR, books.metrics)
    monitor("os.umask(0o077)")
    monitor.at(START)
    assert books.metrics.stat().st_mode & 0o777 == 0o644
    colleague = reader(books)
    assert usage_as(colleague)["users"][0]["gpu_hours"] == pytest.approx(1)
    whole = books.path.read_bytes()
    assert books.lab.run("-c", DIE_IN_MID_WRITE).returncode == -signal.SIGKILL
    assert books.path.read_bytes() != whole
    assert usage_as(colleague)["users"][0]["gpu_hours"] == pytest.approx(1)
    monitor.at(START + HOUR)
    assert usage_as(colleague)["users"][0]["gpu_hours"] == pytest.approx(2)
    assert colleague("main(['monitor'])") == 2
    assert "may not write it" in colleague.said


@needs_namespaces
def test_a_full_disk_is_said_once_and_loses_nothing(books):
    books = books(1)
    books.lab.holder()
    disk = books.path.parent
    disk.mkdir()
    script = f'mount -t tmpfs -o size=256k tmpfs {disk} && exec "$@"'
    monitor = books.stepped(
        HOUR, disk / "m.prom", prefix=("unshare", "-m", "sh", "-c", script, "-")
    )
    assert monitor.at(START)
    with pytest.raises(OSError, match="No space"):
        monitor(f"import pathlib; pathlib.Path('{disk}/filler').write_bytes(bytes(2**20))")
    assert [monitor.at(START + hour * HOUR) for hour in (1, 2, 3)] == [False] * 3
    assert monitor.said.count("is full") == 1
    assert monitor.said.count("No space left") == 1
    assert sorted(monitor(f"os.listdir('{disk}')")) == ["filler", "m.prom", "usage.db"]
    assert "gpusession_up 1.0" in monitor(f"pathlib.Path('{disk}/m.prom').read_text()")
    monitor(f"os.remove('{disk}/filler')")
    assert monitor.at(START + 4 * HOUR)
    assert "saving samples works again" in monitor.said
    books.path.write_bytes(monitor(f"pathlib.Path('{books.path}').read_bytes()"))
    assert books.users()[ME]["gpu_hours"] == pytest.approx(5)


def test_a_lost_gpu_is_unknown_and_not_free(books):
    books = books(Gpu(), Gpu(), Gpu(lost=True))
    monitor = books.stepped(HOUR, books.metrics)
    monitor.at(START)
    books.lab.machine.lose(1)
    assert monitor.at(START + HOUR)
    gpus = books.usage("--until", f"{time.time() - START - HOUR}s")["gpus"]
    assert [gpu["index"] for gpu in gpus] == [0, 1, 2]
    assert [gpu["free_gpu_hours"] for gpu in gpus] == pytest.approx([2, 1, 0], abs=0.01)
    assert [gpu["unknown_hours"] for gpu in gpus] == pytest.approx([0, 1, 2], abs=0.01)
    metrics = books.metrics.read_text()
    assert 'gpusession_gpu_up{gpu="1",uuid="unknown-1"} 0.0' in metrics
    assert 'gpusession_gpu_used_bytes{gpu="1"' not in metrics


def test_it_waits_for_a_driver_that_starts_late(books):
    books = books(1, init_error=9)
    assert books.lab.command("monitor", "--once").returncode == 2
    monitor = books.start("0.05", "--prometheus", books.metrics)
    assert b"kernel module is not loaded" in monitor.stderr.readline()
    eventually(books.metrics.exists)
    assert "gpusession_up 0.0" in books.metrics.read_text()
    assert books.usage()["sampled_hours"] == 0
    books.lab.machine.start_driver()
    assert b"reading the GPUs works again" in monitor.stderr.readline()
    assert eventually(lambda: sampled_seconds(books))


def test_a_clock_that_jumps_makes_a_gap_or_counts_nothing(books):
    books = books(1)
    books.lab.holder()
    monitor = books.stepped(HOUR)
    for hour in (1, 2, 3, 2, 3, 4):
        monitor.at(START + hour * HOUR)
    assert monitor.said.count("the clock was set back by 1h00m") == 1
    assert books.users()[ME]["gpu_hours"] == pytest.approx(4)
    for hour in (9000, 5, 20):  # It is a year ahead for a moment, and later leaps forward.
        monitor.at(START + hour * HOUR)
    assert books.users()[ME]["gpu_hours"] == pytest.approx(6)


def test_a_reboot_leaves_a_gap_and_gpus_are_known_by_uuid(books):
    books = books(2)
    lab = books.lab
    lab.holder("devices=[0]")
    books.stepped(HOUR).at(START)
    lab.close()
    shutil.rmtree(lab.ledger)
    replaced = Machine(lab.folder, [Gpu(name="new")], seed=b"new")
    lab.env |= replaced.env
    books.stepped(HOUR).at(START + 10 * HOUR)
    report = books.usage()
    assert report["sampled_hours"] == pytest.approx(2)
    hours = {gpu["uuid"]: (gpu["gpu_hours"], gpu["sampled_hours"]) for gpu in report["gpus"]}
    old = lab.machine.uuids
    assert hours == {old[0]: (1, 1), old[1]: (0, 1), replaced.uuids[0]: (0, 1)}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_starts_a_new_file_for_one_that_is_moved_and_ends_cleanly(books, number):
    books = books(1)
    monitor = books.start("0.05")
    eventually(lambda: sampled_seconds(books))
    books.path.rename(books.lab.folder / "old.db")
    eventually(lambda: sampled_seconds(books))
    monitor.send_signal(number)
    assert monitor.wait() == 0
    assert os.listdir(books.path.parent) == ["usage.db"]


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        ("PRAGMA user_version = 2", "format 2, from a later release"),
        ("PRAGMA application_id = 0", "a database of another kind"),
        (None, "is damaged"),
    ],
)
def test_a_file_that_is_not_understood_is_named_and_left_alone(books, spoil, text):
    books = books(1)
    books.file.write(lambda db: None)
    if spoil:
        with closing(sqlite3.connect(books.path)) as db:
            db.execute(spoil)
    else:
        books.path.write_text("my notes\n" * 100)
    before = books.path.read_bytes()
    for command in ("monitor", "usage"):
        done = books.lab.command(command)
        assert done.returncode == 2
        assert text in done.stderr
    assert books.path.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "settings", "text"),
    [
        ("usage", {}, "Run `gpusession monitor`"),
        ("usage --since soon", {}, "is not a time"),
        ("usage --since 1d --until 2d", {}, "is not before"),
        ("usage --html nowhere/page.html", {}, "a folder that exists"),
        ("monitor --every 0", {}, "not between"),
        ("monitor --every inf", {}, "not between"),
        ("monitor --prometheus .", {}, "a folder that exists"),
        ("monitor", {"GPUSESSION_USAGE": "."}, "not a plain file"),
        ("monitor", {"GPUSESSION_SIMULATE": "many"}, "does not describe"),
    ],
)
def test_a_mistake_is_one_line(books, arguments, settings, text):
    lab = books(1).lab
    done = lab.command(*arguments.split(), cwd=lab.folder, **settings)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert text in done.stderr


def test_simulated_gpus_need_a_file_of_their_own(monkeypatch):
    monkeypatch.delenv("GPUSESSION_USAGE", raising=False)
    monkeypatch.setenv("GPUSESSION_SIMULATE", "1x8GiB")
    with pytest.raises(InvalidRequestError, match="a file of their own"):
        UsageFile()


def test_only_the_metrics_and_the_page_need_the_extra(books):
    bare = books(1).lab.process()
    bare("sys.modules.update(matplotlib=None, prometheus_client=None)")
    bare(
        "from gpusession._cli import main; os.chdir(os.path.dirname(os.environ['GPUSESSION_DIR']))"
    )
    assert bare("main(['monitor', '--once']), main(['usage'])") == (0, 0)
    assert bare("main(['monitor', '--prometheus', 'm']), main(['usage', '--html', 'p'])") == (2, 2)
    assert bare.said.count("its extra `monitor`") == 2
