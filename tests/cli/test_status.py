"""`gpusession status`: its page, its JSON and its errors."""

import json
import signal
import socket
import subprocess
import sys
import time

import pytest
from rich.cells import cell_len

from testbed.lab import needs_root
from testbed.standin import GiB, Gpu


@pytest.fixture
def lab(build):
    lab = build(Gpu(display=GiB), Gpu(lost=True))
    lab.holder("'12GiB', label='[bold]' + '\u5b66' * 50", uses=4 * GiB)
    lab.outsider(0, GiB)
    lab.waiter("label='next'")
    return lab


def test_it_fits_80_columns_and_shows_everything(lab):
    shown = lab.command("status", COLUMNS="200").stdout
    assert max(map(cell_len, shown.splitlines())) <= 80
    for text in ("7.0 used, 7.5 reserved, 9.3 GiB free", "4.5 GiB of 12.0 GiB", "[bold]\u5b66"):
        assert text in shown
    for text in ("(no lease)", "(display)", "GPU is lost", "Queue", "a whole GPU"):
        assert text in shown


def test_colour_and_encoding_follow_the_terminal(lab):
    assert "\x1b[" in lab.command("status", FORCE_COLOR="1", TERM="xterm", NO_COLOR="").stdout
    assert "\x1b" not in lab.command("status", FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").stdout
    assert "#=" in lab.command("status", PYTHONIOENCODING="ascii").stdout


def test_json_has_the_promised_keys_and_watch_repeats_it(lab):
    command = [sys.executable, "-m", "gpusession", "status", "--json", "--watch"]
    with subprocess.Popen(command, env=lab.env, stdout=subprocess.PIPE) as watch:
        first, second = (json.loads(watch.stdout.readline()) for _ in range(2))
        watch.send_signal(signal.SIGTERM)
    good, lost = first["gpus"]
    assert {"index", "uuid", "name", "total", "used", "available", "leases"} <= set(good)
    assert {"pid", "user", "label", "memory", "used"} <= set(good["leases"][0])
    assert good["total"] == 24 * GiB
    assert good["capacity"] == 22.75 * GiB
    assert lost["total"] is None
    assert first["queue"][0]["label"] == "next"
    assert second["gpus"][0]["leases"][0]["age"] > good["leases"][0]["age"]


@pytest.mark.parametrize(
    ("arguments", "text"), [(["staus"], "staus"), ([], "COMMAND"), (["status"], "mismatch")]
)
def test_a_failure_is_one_line(build, arguments, text):
    done = build(1, init_error=18).command(*arguments)
    assert done.returncode == 2
    assert len(done.stderr.splitlines()) == 1
    assert text in done.stderr


def test_rows_can_be_told_apart_at_80_columns(build):
    lab = build(1)
    labels = [f"sweep/resnet50/lr=0.001/{'x' * width}seed={n}" for n in (1, 2) for width in (0, 90)]
    for label in labels:
        lab.holder(f"0.2, label={label!r}")
    shown = lab.command("status", COLUMNS="80").stdout
    assert max(map(len, shown.splitlines())) <= 80
    for label in labels:
        assert label in "".join(shown.split())


def test_a_machine_without_gpus_is_not_a_blank_line(build):
    lab = build()
    assert "finds no GPU" in lab.command("status").stdout
    assert "finds no GPU" in lab.process()("repr(status())")


@needs_root
def test_a_process_without_a_lease_is_named_with_its_user_and_program(build):
    lab = build(1)
    outsider = lab.outsider(0, GiB)
    outsider("import pathlib; pathlib.Path('/proc/self/comm').write_text('serve\\x1b[2J')")
    outsider("os.setuid(54321)")
    [found] = lab.status()["gpus"][0]["outsiders"]
    assert (found["user"], found["program"]) == ("uid 54321", "serve?[2J")
    assert "uid 54321  serve?[2J" in lab.command("status").stdout
    assert "uid 54321  serve?[2J" in lab.process()("repr(status())")


def test_a_pid_of_another_namespace_gets_no_user(build):
    lab = build(1, pids="foreign")
    lab.outsider(0, GiB)
    [found] = lab.status()["gpus"][0]["outsiders"]
    assert (found["user"], found["program"]) == (None, None)


def test_json_names_the_host_and_the_time(build):
    before = time.time()
    report = json.loads(build(1).command("status", "--json").stdout)
    assert report["host"] == socket.gethostname()
    assert before <= report["time"] <= time.time()
