"""However a cluster ends, it leaves no worker, waiter or lease."""

import contextlib
import os
import signal

import psutil
import pytest

from gpusession import NoGpuError
from testbed.lab import eventually

from .client import becomes_empty, connect, script, starts

#: The task has a child in a session of its own, as a training under torchrun has.
SWEEP = """
def long_task(number):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    return task(number, FOLDER, until="go")
futures = client.map(long_task, range(3))
"""


def at_work(servers, host):
    """Waits until one worker runs a task and the next one stands in line."""
    eventually(lambda: starts(servers) and host.status()["queue"])


@pytest.fixture
def host(servers):
    return servers.add("a")


@pytest.fixture
def user(servers, host):
    user = connect(servers, "['a']")
    user(SWEEP)
    at_work(servers, host)
    return user


def child(user, name):
    family = psutil.Process(user.pid).children(recursive=True)
    return [process for process in family if process.name() == name]


def kill_if_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def test_the_client_is_killed(servers, host, user):
    user.kill()
    assert becomes_empty(host, within=15)
    assert [job["state"] for job in host.history()] == ["cancelled"]
    assert eventually(lambda: not servers.client.detached())


def test_the_client_falls_silent(host, user):
    """Neither ssh nor any connection is closed, as when a laptop is put to sleep."""
    user.signal(signal.SIGSTOP)
    assert becomes_empty(host, within=60)


def test_ssh_falls_silent(servers, host, user):
    servers.route("a", "echo No route to host >&2; exit 1")
    with contextlib.ExitStack() as cleanup:
        for sshd in child(user, "sshd") + child(user, "sshd-session"):
            sshd.suspend()
            cleanup.callback(kill_if_alive, sshd)
        with pytest.raises(NoGpuError, match="a: ssh has failed: No route to host"):
            user("client.gather(futures)")
        assert becomes_empty(host, within=40)


def test_ssh_is_killed_and_the_sweep_goes_on_after_a_new_login(servers, host, user):
    before = host.detached()
    [ssh] = child(user, "ssh")
    ssh.kill()
    assert eventually(lambda: not set(before) & set(host.detached()), within=15)
    (servers.folder / "go").touch()
    assert [result["number"] for result in user("client.gather(futures)")] == [0, 1, 2]
    assert "a is lost" in user.said


@pytest.mark.parametrize("role", ["agent", "launcher"])
def test_a_process_on_the_host_is_killed(servers, host, user, role):
    worker = psutil.Process(host.leases()[0]["pid"])
    before = {worker, *worker.children()}
    worker.parents()[role == "agent"].kill()
    assert eventually(lambda: not before & set(host.detached()), within=15)
    (servers.folder / "go").touch()
    assert len(user("client.gather(futures)")) == 3


def test_ctrl_c_ends_all_at_once(servers, host):
    user = script(servers)
    user.start(
        "with Cluster(['a'], address='127.0.0.1') as cluster, Client(cluster) as client:"
        + SWEEP.replace("\n", "\n    ")
        + "client.gather(futures)"
    )
    at_work(servers, host)
    os.killpg(user.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        user.result()
    assert host.leases() == []
    assert becomes_empty(host, within=10)  # `close` gives the agent's own exit only 2 s.
    assert [job["state"] for job in host.history()] == ["cancelled"]
    assert servers.client.detached() == []


def test_ctrl_c_while_logging_in_leaves_no_ssh(servers):
    servers.route("silent", "exec sleep 60")
    user = script(servers).start("Cluster(['silent'], address='127.0.0.1')")
    eventually(lambda: servers.client.detached("sleep"))
    os.killpg(user.pid, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        user.result()
    assert eventually(lambda: not servers.client.detached())


def test_a_script_that_never_closes_its_cluster_exits_cleanly(servers, host, user):
    user.start("sys.exit(0)")
    assert user.process.wait(30) == 0
    assert host.leases() == []
    assert becomes_empty(host, within=10)
    assert "Traceback" not in user.said
