"""The process that ssh starts on each host. It starts launchers, and ends when the client does.

With one login for each host, a worker that queues again costs no new one. sshd does not end a
command when its connection is lost, so the agent watches for the end of its input, and for silence.
"""

import asyncio
import os
import select
import sys
import time
from contextlib import suppress

from distributed.comm import connect, get_address_host

from ..._caps import console
from ..._launch.spec import parse_spec
from ..._os import helper
from ..._os.channel import Closed
from ..._os.process_tree import ProcessTree
from ..._session import check_possible
from ...errors import GpuSessionError
from . import messages, network
from .messages import LONGEST_SILENCE, Message, Settings


class _ClientGone(Exception):
    pass


def serve() -> None:
    agent = _Agent()
    with suppress(_ClientGone, BrokenPipeError):
        agent.run()
    agent.close()


class _Agent:
    def __init__(self) -> None:
        # What workers print must not mix with the messages.
        self._output = os.dup(1)
        os.dup2(2, 1)
        self._unread = b""
        self._heard_at = time.monotonic()
        self._settings: Settings
        self._launchers: dict[str, helper.Helper] = {}
        #: What marks each worker's processes.
        self._tokens: dict[str, str] = {}

    def run(self) -> None:
        # sshd names the client's address first.
        client_address = os.environ.get("SSH_CONNECTION", "").partition(" ")[0]
        self._send("hello", versions=messages.versions(), client_address=client_address)
        while True:
            channels = {one.channel.fileno(): name for name, one in self._launchers.items()}
            patience = self._heard_at + LONGEST_SILENCE - time.monotonic()
            readable = select.select([0, *channels], [], [], max(0, patience))[0]
            if 0 in readable:
                self._read_client()
            elif patience <= 0:
                raise _ClientGone
            for fd in channels.keys() & readable:
                self._read_launcher(channels[fd])

    def close(self) -> None:
        """Has all launchers end their workers, and waits for that."""
        for launcher in self._launchers.values():
            launcher.channel.close()
        for launcher in self._launchers.values():
            launcher.process.wait()

    def _send(self, op: str, **fields: object) -> None:
        os.write(self._output, messages.encode(op, **fields))

    def _read_client(self) -> None:
        data = os.read(0, 2**16)
        if not data:
            raise _ClientGone
        self._heard_at = time.monotonic()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            if message := messages.decode(line + b"\n"):
                self._obey(message)

    def _obey(self, message: Message) -> None:
        op = message["op"]
        if op == "close":
            raise _ClientGone
        if op == "settings":
            self._accept(Settings(**message["settings"]))
        elif op == "queue":
            launcher = helper.start("integrations._dask.launcher")
            launcher.channel.send((message["name"], self._settings))
            self._launchers[message["name"]] = launcher
        elif op in ("start", "stop") and message["name"] in self._launchers:
            self._launchers[message["name"]].channel.send(op)

    def _accept(self, settings: Settings) -> None:
        """Finds out now, and not after a wait of hours, whether a worker could ever run here."""
        try:
            check_possible(parse_spec([sys.executable], settings.options, None).request)
            address = asyncio.run(_address_towards_scheduler(settings))
        except GpuSessionError as error:
            self._send("refused", error=str(error))
            return
        if settings.folder and not os.path.isdir(settings.folder):
            console.say(f"there is no {settings.folder} here, so tasks run in your home folder.")
        self._settings = settings._replace(address=address)
        self._send("ready")

    def _read_launcher(self, name: str) -> None:
        launcher = self._launchers[name]
        report = launcher.channel.receive()
        if isinstance(report, Closed):
            del self._launchers[name]
            launcher.channel.close()
            code = launcher.process.wait()
            token = self._tokens.pop(name, None)
            if code and token:  # Its worker has died with it, but not its tasks' own processes.
                ProcessTree(None, token=token).kill()
            self._send("ended", name=name, code=code)
        elif report["op"] == "running":
            self._tokens[name] = report["token"]
        else:
            self._send(name=name, **report)


async def _address_towards_scheduler(settings: Settings) -> str:
    security = network.security(settings.certificate, settings.key)
    try:
        comm = await connect(settings.scheduler, 10, **security.get_connection_args("worker"))
    except OSError as error:
        raise GpuSessionError(
            f"It cannot connect to the scheduler at {settings.scheduler}: "
            f"{error.__cause__ or error}.",
            fix=f"Check the firewall. {network.ASK_FOR_ADDRESS}",
        ) from None
    address: str = get_address_host(comm.local_address)
    await comm.close()
    return address
