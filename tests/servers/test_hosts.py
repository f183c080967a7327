"""Hosts that cannot serve, and arguments that make no sense."""

import sys

import pytest

from gpusession import InvalidRequestError, NoGpuError
from testbed.standin import GiB, Gpu

from .client import becomes_empty, connect, script, seen_from


def with_site(servers, name, files):
    """Adds a host whose Python finds these files before its packages."""
    site = servers.folder / f"{name}-site"
    for path, text in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(text)
    return servers.add(name, settings={"PYTHONPATH": f"{site}:{servers.client.env['PYTHONPATH']}"})


def lacking(package):
    error = f'ModuleNotFoundError("No module named {package!r}")'
    return {f"{package}/__init__.py": f"raise {error}"}


def test_each_host_that_cannot_serve_is_named_and_the_others_go_on(servers):
    (servers.add("good").folder / ".bashrc").write_text("printf Welcome; echo to all >&2\n")
    servers.take_down("down")
    servers.route("silent", "exec sleep 60")
    servers.add("password", takes_key=False)
    servers.add("small", Gpu(memory=4 * GiB))
    with_site(servers, "bare", lacking("gpusession"))
    with_site(servers, "daskless", lacking("distributed"))
    with_site(servers, "old", {"gpusession/__init__.py": ""})
    metadata = "Name: dask\nVersion: 2001.1\n"
    with_site(servers, "other", {"dask-2001.1.dist-info/METADATA": metadata})
    causes = {
        "down": "No route to host",
        "silent": "timed out",
        "password": "asks for a password",
        "small": "8.0 GiB",
        "bare": "lacks the package gpusession",
        "daskless": "lacks the package distributed",
        "old": "another version of gpusession",
        "other": "dask 2001.1 there and 20",
    }
    user = connect(servers, f"{[*causes, 'good']}, mem='8GiB'")
    said = dict(line.split(" is left out. ") for line in user.said.splitlines() if "left o" in line)
    assert len(said) == len(causes)
    for host, cause in causes.items():
        assert cause in said[f"gpusession: {host}"]
    assert [result["host"] for result in user("client.gather(sweep([0]))")] == ["good"]


def test_it_is_an_error_if_no_host_can_ever_serve(servers):
    small = servers.add("small", Gpu(memory=4 * GiB))
    servers.take_down("down")
    user = script(servers)
    with pytest.raises(NoGpuError, match=r"(?s)None of the hosts.*small: .*8.0 GiB.*down: .*route"):
        user("Cluster(['small', 'down'], mem='8GiB', address='127.0.0.1')")
    assert becomes_empty(small)
    assert user("import psutil; psutil.Process().net_connections()") == []


def test_it_is_an_error_if_no_worker_can_start(servers):
    broken = "import os\nif 'GPUSESSION_JOB' in os.environ: raise OSError('a broken preload')"
    host = with_site(servers, "a", {"preload.py": broken})
    (host.folder / ".bashrc").write_text("export DASK_DISTRIBUTED__WORKER__PRELOAD=preload\n")
    user = connect(servers, "['a']")
    with pytest.raises(NoGpuError, match=r"a: A worker could not start.*a broken preload"):
        user("client.gather(sweep([0]))")


def test_the_scheduler_listens_where_ssh_has_come_from(servers):
    host, user = servers.add("a"), script(servers)
    with pytest.raises(InvalidRequestError, match=r"cannot tell from which address.*address="):
        user("Cluster(['a'])")
    seen_from(host, "127.0.0.7")
    user("cluster = Cluster(['a']); client = Client(cluster)")
    assert user("cluster.scheduler_address").startswith("tls://127.0.0.7:")
    assert len(user("client.gather(sweep([0]))")) == 1


def test_ipv6_and_another_python(servers):
    python = servers.add("a").folder / "my python"
    python.write_text(f'#!/bin/sh\ntouch ~/used\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    user = script(servers)
    user("cluster = Cluster(['a'], python='~/my python', address='::1'); client = Client(cluster)")
    assert len(user("client.gather(sweep([0]))")) == 1
    assert python.with_name("used").exists()


def test_options_reach_the_host_as_they_are(servers):
    host = servers.add("a", Gpu(name="Old"), Gpu(name="New"), Gpu(name="New"), Gpu(name="New"))
    label = f"$(touch {servers.folder}/hit); 'x' --strict"
    user = connect(servers, f"['a'], '25%', count=2, devices='0,2,3', model='new', label={label!r}")
    gpus = user("client.submit(lambda: status().to_dict()['gpus']).result()")
    labels = [[lease["label"] for lease in gpu["leases"]] for gpu in gpus]
    assert labels == [[], [], [label], [label]]
    assert 5 * GiB < gpus[2]["leases"][0]["memory"] <= 6 * GiB
    assert host.history()[0]["label"] == label
    assert not (servers.folder / "hit").exists()


def test_bad_arguments_are_refused_before_ssh_is_started(servers):
    servers.route("a", f"touch {servers.folder}/hit")
    user = script(servers)
    refusals = {
        "['a'], mem='auto'": "one budget for all its tasks",
        "['a'], mem='8G+'": "one budget for all its tasks",
        "['a'], mem='much'": "mem=",
        "['a'], max_workers=0": "max_workers=0",
        "['a'], max_time=0": "max_time=0",
        "['a'], strict='yes'": "strict=",
        "['a'], dashboard_port=':8787'": "dashboard_port=",
        "['a'], python='python; touch hit'": "not the path of a Python",
        "['a'], address='0.0.0.0'": "every address",
        "['a'], address='::'": "every address",
        "['a'], address='0'": "every address",
        "['a'], address=''": "no address",
        "['a', '-oProxyCommand=touch hit']": "not the name of a host",
        "['a', 'b`touch hit`']": "not the name of a host",
        "['a', 'b\\n']": "not the name of a host",
        "['a', 1]": "not the name of a host",
        "[]": "No host",
        "None": "not a list of hosts",
    }
    for arguments, message in refusals.items():
        with pytest.raises(InvalidRequestError, match=message):
            user(f"Cluster({arguments})")
    assert not (servers.folder / "hit").exists()
    assert "Exception ignored" not in user.said
