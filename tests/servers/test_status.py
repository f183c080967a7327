"""``status --hosts``, through the real ssh and sshd."""

import json
import os
import signal
import subprocess
import sys

import pytest

from testbed.lab import eventually
from testbed.standin import GiB, Gpu


def ask(servers, hosts, *more):
    done = servers.client.command("status", "--json", f"--hosts={hosts}", *more)
    return done.returncode, {report["host"]: report for report in json.loads(done.stdout)["hosts"]}


def test_each_host_gives_its_own_report(servers):
    servers.add("a", Gpu(name="Small"))
    busy = servers.add("b", Gpu(name="Large", memory=80 * GiB))
    busy.holder("'8G', label='training'")
    code, reports = ask(servers, "b,root@a")
    assert code == 0
    assert list(reports) == ["b", "root@a"]
    assert reports["b"].keys() == {"error", *busy.status()}
    assert reports["b"]["error"] is None
    assert [lease["label"] for lease in reports["b"]["gpus"][0]["leases"]] == ["training"]
    assert reports["root@a"]["gpus"][0]["name"] == "Small"


def test_the_page_has_a_section_for_each_host_and_a_row_for_one_that_is_down(servers):
    host = servers.add("a")
    host.holder("label='training'")
    host.waiter("0.5, label='next'")
    servers.take_down("b")
    done = servers.client.command("status", "--hosts", "b,a", COLUMNS="200")
    lines = done.stdout.splitlines()
    assert done.returncode == 1
    assert lines[0] == "a"
    assert lines[1].startswith("GPU 0  Stand-in RTX, 24.0 GiB")
    assert "training" in lines[3]
    assert "next" in lines[5]
    assert lines[-1].startswith("b  ssh has failed: No route to host")


def test_each_failure_is_named_and_the_others_still_answer(servers):
    servers.add("good")
    (servers.add("chatty").folder / ".bashrc").write_text("printf 'Welcome {you}'\n")
    (servers.add("hung").folder / ".bashrc").write_text("read -t 20\nsleep 20\n")
    servers.add("password", takes_key=False)
    servers.add("driverless", init_error=9)
    servers.route("silent", "exec sleep 60")
    servers.take_down("down")
    code, reports = ask(servers, "silent,hung,good,chatty,password,driverless,down")
    errors = {host: report["error"] for host, report in reports.items()}
    assert code == 1
    assert errors["good"] is None
    assert errors["chatty"] is None
    assert "asks for a password" in errors["password"]
    assert "driver" in errors["driverless"]
    assert "timed out" in errors["silent"]
    assert errors["hung"] == "It did not answer within 8 s."
    assert reports["down"].keys() == {"host", "error"}


def test_hosts_are_asked_at_once(servers):
    """Neither host lets ssh in until the other has been asked."""
    for name, other in ("ab", "ba"):
        servers.add(name)
        wait = f"until [ -e {servers.folder}/{other}.asked ]; do sleep 0.05; done"
        servers.delay(name, f"touch {servers.folder}/{name}.asked; {wait}")
    assert ask(servers, "a,b")[0] == 0


def test_an_unknown_host_key_is_not_accepted(servers):
    servers.add("a")
    (servers.folder / "keys/known_hosts").write_text("")
    assert "host key is new or has changed" in ask(servers, "a")[1]["a"]["error"]


def test_another_python_is_used_whatever_its_path_contains(servers):
    python = servers.add("a").folder / "my $(touch hit); 'env'"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    assert ask(servers, "a", f"--python=~/{python.name}")[0] == 0
    assert "cannot be run there" in ask(servers, "a", "--python=/no/python")[1]["a"]["error"]


@pytest.mark.parametrize(
    "option",
    [
        "--hosts=-oProxyCommand=touch hit",
        "--hosts=a;touch hit",
        "--hosts=$(touch hit)",
        "--hosts=-l@a",
        "--hosts=root@-v",
        "--hosts=a,,a",
        "--hosts=",
        "--python=-c",
    ],
)
def test_what_is_no_name_is_refused_before_ssh_is_started(servers, option):
    servers.route("a", "touch hit")
    done = servers.client.command("status", "--hosts=a", option, cwd=servers.folder)
    assert done.returncode == 2
    assert "is not the" in done.stderr
    assert not (servers.folder / "hit").exists()


def test_localhost_needs_no_ssh_and_other_hosts_say_that_they_do(servers):
    lab = servers.add("a")
    assert lab.command("status", "--hosts", "localhost", PATH="/nowhere").returncode == 0
    assert "`ssh` is not installed" in lab.command("status", "--hosts", "a", PATH="/nowhere").stderr


def test_ctrl_c_leaves_no_ssh(servers):
    servers.route("silent", "exec sleep 60")
    argv = [sys.executable, "-m", "gpusession", "status", "--hosts", "silent"]
    with subprocess.Popen(argv, env=servers.client.env) as command:
        eventually(lambda: servers.client.detached("sleep"))
        os.kill(command.pid, signal.SIGINT)
    assert eventually(lambda: not servers.client.detached())
