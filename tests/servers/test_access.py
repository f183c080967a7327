"""Who can reach a cluster, and what it listens on."""

import contextlib
import stat

import psutil
import pytest

from testbed.lab import eventually

from .client import connect, script, starts


def processes(user, host):
    return [psutil.Process(user.pid), *host.detached()]


def listening(user, host):
    connections = (c for process in processes(user, host) for c in process.net_connections())
    return sorted(f"{c.laddr.ip}:{c.laddr.port}" for c in connections if not c.raddr)


@pytest.fixture
def host(servers):
    return servers.add("a")


@pytest.fixture
def user(servers, host):
    user = connect(servers, "['a']")
    user("futures = sweep([0, 1], until='go')")
    eventually(lambda: starts(servers) and host.status()["queue"])
    return user


def addresses(user):
    """Those of the scheduler, the keeper and the worker."""
    return user("[cluster.scheduler_address, *client.scheduler_info()['workers']]")


def test_only_the_scheduler_and_its_workers_listen(host, user):
    expected = sorted(address.removeprefix("tls://") for address in addresses(user))
    assert len(expected) == 3
    assert listening(user, host) == expected
    assert all(address.startswith("127.0.0.1:") for address in expected)
    assert user("cluster.dashboard_link") == ""


def test_a_dashboard_that_is_asked_for_is_on_loopback(servers, host):
    user = script(servers)
    user("cluster = Cluster(['a'], address='127.0.0.7', dashboard_port=0)")
    link = user("cluster.dashboard_link")
    others = [one for one in listening(user, host) if not one.startswith("127.0.0.7:")]
    assert [f"http://{address}/status" for address in others] == [link]
    assert link.startswith("http://127.0.0.1:")


def test_only_the_clusters_own_key_connects(servers, user):
    stranger = script(servers)
    stranger(f"""
        import asyncio, distributed
        from distributed.security import Security

        async def answer(address, security, timeout):
            arguments = security.get_connection_args("client")
            node = distributed.rpc(address, connection_args=arguments, timeout=timeout)
            try:
                async with node:
                    return (await node.identity())["type"]
            except OSError:
                return "refused"

        def answers(scheme, cert=None, key=None, timeout=1):
            trusted = {user("cluster.security.tls_ca_file")!r} if cert else None
            keys = dict(tls_ca_file=trusted, tls_client_cert=cert, tls_client_key=key)
            security = Security(require_encryption=False, **keys)
            places = [address.replace("tls", scheme) for address in {addresses(user)}]
            return [asyncio.run(answer(place, security, timeout)) for place in places]

        other = Security.temporary()
    """)
    keys = user("cluster.security.tls_client_cert, cluster.security.tls_client_key")
    assert "refused" not in stranger(f"answers('tls', *{keys}, timeout=30)")
    assert stranger("answers('tcp')") == ["refused"] * 3
    assert (
        stranger("answers('tls', other.tls_client_cert, other.tls_client_key)") == ["refused"] * 3
    )


def test_the_key_is_in_no_command_line_environment_or_file(servers, host, user):
    secret = user("cluster.security.tls_client_key").splitlines()[1]
    for process in [*processes(user, host), *servers.client.detached()]:
        assert secret not in f"{process.cmdline()} {process.environ()}"
    for path in servers.folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # The ledger's drafts come and go.
            if stat.S_ISREG(path.lstat().st_mode):
                assert secret.encode() not in path.read_bytes()


def test_no_process_looks_up_a_route(servers, host, user):
    """`conftest` checks that after every test. This shows that it would notice."""
    watched = "\n".join(servers.watched())
    for program in ("puppet.py", "_dask.agent", "_dask.launcher", "_dask.worker"):
        assert program in watched
    assert servers.routes_looked_up() == []
    with pytest.raises(RuntimeError, match="a route was looked up"):
        user("import socket; socket.socket(type=socket.SOCK_DGRAM).connect(('127.0.0.1', 9))")
    assert len(servers.routes_looked_up()) == 1
    (servers.folder / "tripwire/routes").unlink()
