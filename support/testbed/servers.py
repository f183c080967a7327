"""Several hosts on one machine, each with its own stand-in, ledger and store, behind a real sshd.

ssh reaches each sshd through a pipe. ``python -m testbed.servers ARGUMENTS`` runs Python in a
network namespace that has only loopback, and nothing here works outside of one. It needs root.
"""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from testbed.lab import ROOT, Lab
from testbed.standin import Gpu, Machine

#: Every Python of the hosts and the client loads this. Dask's `get_ip` finds an address by
#: connecting a datagram socket, which nothing else here has a reason to do.
_TRIPWIRE = """
import os, sys

def note(kind, text):
    with open(os.path.join(os.path.dirname(__file__), kind), "a") as file:
        file.write(text + "\\n")

def watch(event, arguments):
    if event == "socket.connect" and arguments[0].type == sys.modules["socket"].SOCK_DGRAM:
        note("routes", f"{sys.orig_argv} to {arguments[1]}")
        raise RuntimeError("a route was looked up")

note("watched", repr(sys.orig_argv))
sys.addaudithook(watch)
"""
_SSHD = """
HostKey {keys}/host
AuthorizedKeysFile {authorized}
StrictModes no
UsePAM no
PermitRootLogin yes
PasswordAuthentication yes
PermitUserRC no
LogLevel QUIET
SetEnv {settings}
"""
_SSH = """
Host *
    User root
    IdentityFile {keys}/user
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {keys}/known_hosts
    GlobalKnownHostsFile /dev/null
    HostKeyAlias testbed
    KexAlgorithms curve25519-sha256
    ProxyCommand /bin/sh {folder}/%h.proxy
"""


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate(arguments):
    """Replace this process by a Python with these arguments, in namespaces of its own."""
    setup = 'ip link set lo up && mount -t tmpfs none /run && mkdir -m 755 /run/sshd && exec "$@"'
    namespaces = ["unshare", "--net", "--mount"]
    os.execvp("unshare", [*namespaces, "sh", "-c", setup, "sh", sys.executable, *arguments])


class Servers:
    """`client` is a lab with no GPU, whose `ssh` knows the hosts that `add` has made."""

    def __init__(self, folder):
        assert is_isolated(), "run this through `python -m testbed.servers`"
        self.folder, self.hosts = folder, {}
        self._keys, self._tripwire = self._subfolder("keys"), self._subfolder("tripwire")
        (self._tripwire / "sitecustomize.py").write_text(_TRIPWIRE)
        for name in ("host", "user"):
            generate = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self._keys / name]
            subprocess.run(generate, check=True)
        (self._keys / "known_hosts").write_text(f"testbed {(self._keys / 'host.pub').read_text()}")
        (folder / "ssh_config").write_text(_SSH.format(keys=self._keys, folder=folder))
        ssh = self._subfolder("bin") / "ssh"
        ssh.write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F {folder}/ssh_config "$@"\n')
        ssh.chmod(0o755)
        self.client = self._lab("client", ())
        self.client.env["PATH"] = f"{ssh.parent}:{self.client.env['PATH']}"

    def add(self, name, *gpus, takes_key=True, settings=None, **options):
        """Make a host, by default with one GPU. *settings* are variables for its logins."""
        lab = self.hosts[name] = self._lab(name, gpus or [Gpu()], **options)
        names = [*lab.machine.env, "GPUSESSION_DIR", "GPUSESSION_STATE", "PYTHONPATH", "TMPDIR"]
        env = {key: lab.env[key] for key in names} | {"HOME": lab.folder} | (settings or {})
        config = lab.folder / "sshd_config"
        config.write_text(
            _SSHD.format(
                keys=self._keys,
                authorized=self._keys / "user.pub" if takes_key else "none",
                settings=" ".join(f'"{key}={value}"' for key, value in env.items()),
            )
        )
        self.route(name, f"exec /usr/sbin/sshd -i -e -f {config}")
        return lab

    def route(self, name, command):
        """Have ssh reach a host through this shell command."""
        (self.folder / f"{name}.proxy").write_text(command)

    def delay(self, name, command):
        """Have ssh wait for this shell command before it reaches a host."""
        self.route(name, f"{command}; {(self.folder / f'{name}.proxy').read_text()}")

    def take_down(self, name):
        """Make a host unreachable, and kill all that runs there."""
        self.route(name, "echo No route to host >&2; exit 1")
        victims = self.hosts[name].detached() if name in self.hosts else []
        for act in (psutil.Process.suspend, psutil.Process.kill):  # None sees another one die.
            for process in victims:
                with contextlib.suppress(psutil.Error):
                    act(process)

    def watched(self):
        """The command lines of all Pythons that have had the tripwire."""
        return self._noted("watched")

    def routes_looked_up(self):
        return self._noted("routes")

    def close(self):
        for lab in [self.client, *self.hosts.values()]:
            lab.close()
            for process in lab.detached():
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _noted(self, kind):
        file = self._tripwire / kind
        return file.read_text().splitlines() if file.exists() else []

    def _subfolder(self, name):
        (self.folder / name).mkdir()
        return self.folder / name

    def _lab(self, name, gpus, **options):
        home = self._subfolder(name)
        lab = Lab(home, Machine(home, gpus, seed=name.encode(), **options))
        paths = [self._tripwire, ROOT, Path(__file__).parents[1]]
        lab.env |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "TMPDIR": str(home)}
        return lab


if __name__ == "__main__":
    isolate(sys.argv[1:])
