"""The client's side of one host: the connection to its agent, and its workers' states."""

import asyncio
import enum
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field

from ..._caps import console
from ..._os import ssh
from ..._os.native import system
from . import messages
from .messages import HEARTBEAT, Message, Settings

# The agent leaves the home folder first, since a file there could hide a module.
_AGENT = f"import os; os.chdir(os.sep); from {__package__}.agent import serve; serve()"
#: Seconds for each of an agent's first two answers, which wait for its imports and its checks.
_ANSWER_TIMEOUT = 30
#: Seconds before a lost host is tried again, and between the later tries.
_FIRST_RETRY, _LATER_RETRY = 2, 60
#: Seconds before a worker is asked for again, after a wait that has timed out.
_AFTER_TIMEOUT = 5


class Stage(enum.Enum):
    WAITING = enum.auto()
    #: It has its lease, and waits to hear whether it is still needed.
    GRANTED = enum.auto()
    STARTING = enum.auto()
    WORKING = enum.auto()
    #: Its results are being saved, or it is on its way out. It still has its lease.
    LEAVING = enum.auto()
    #: It was told to stop before it had started.
    WITHDRAWN = enum.auto()


@dataclass
class Launch:
    """One worker, from its place in line to the end of its lease."""

    name: str
    stage: Stage = Stage.WAITING
    #: When it last had something to do, by the monotonic clock.
    busy_at: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def note_work(self) -> None:
        self.stage, self.busy_at = Stage.WORKING, time.monotonic()


class Host:
    def __init__(self, name: str, python: str, on_change: Callable[[], None]) -> None:
        self.name, self._python, self._on_change = name, python, on_change
        self.launches: dict[str, Launch] = {}
        #: Why it cannot serve, as of the latest try.
        self.error: str | None = None
        #: Why its latest wait has timed out, if it has.
        self.timed_out: str | None = None
        #: Our address as the host's sshd sees it.
        self.client_address = ""
        self._is_ready = False
        self._next_request = 0.0
        self._numbers = itertools.count(1)
        self._process: asyncio.subprocess.Process | None = None
        # These exist while there is a process.
        self._stdout: asyncio.StreamReader
        self._relay: asyncio.Task[None]
        self._heartbeat: asyncio.Task[None]
        self._last_words: deque[str] = deque(maxlen=5)
        self._has_said_hello = False

    @property
    def can_queue(self) -> bool:
        return self._is_ready and not self.error and time.monotonic() >= self._next_request

    def at(self, *stages: Stage) -> list[Launch]:
        return [launch for launch in self.launches.values() if launch.stage in stages]

    async def connect(self) -> None:
        """Starts the agent and compares versions. If that fails, `error` says why."""
        self.error, self._has_said_hello = None, False
        self._last_words.clear()
        argv = ssh.python_command(self.name, self._python, ["-c", _AGENT])
        pipe = asyncio.subprocess.PIPE
        try:
            self._process = await asyncio.create_subprocess_exec(
                *argv, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            self.error = f"`{argv[0]}` cannot be started on this machine: {error.strerror}."
            return
        assert self._process.stdout is not None
        assert self._process.stderr is not None
        self._stdout = self._process.stdout
        self._relay = asyncio.create_task(self._relay_output(self._process.stderr))
        self._heartbeat = asyncio.create_task(self._beat())
        if hello := await self._answer():
            self._has_said_hello, self.client_address = True, hello["client_address"]
            theirs = hello["versions"]
            differences = [
                f"{name} {theirs.get(name)} there and {version} here"
                for name, version in messages.versions().items()
                if theirs.get(name) != version
            ]
            if differences:
                self.error = f"It has other versions: {'; '.join(differences)}."
                await self.disconnect()

    async def configure(self, settings: Settings) -> None:
        """Has the agent check the request and the way to the scheduler, unless it has failed."""
        if self.error:
            return
        self._send("settings", settings=settings._asdict())
        if answer := await self._answer():
            self._is_ready, self.error = answer["op"] == "ready", answer.get("error")
            if self.error:
                await self.disconnect()

    async def follow(self, settings: Settings) -> None:
        """Follows the agent's messages for good, and logs in again whenever it is lost."""
        while True:
            while message := await self._read():
                self._note(message)
                self._on_change()
            cause = await self._cause_of_end()
            console.say(f"{self.name} is lost, and its tasks will run again. {cause}")
            if self.error:
                return
            await asyncio.sleep(_FIRST_RETRY)
            while not await self._reconnect(settings):
                await asyncio.sleep(_LATER_RETRY)

    def forget_timeout(self) -> None:
        """Lets the next tasks have a wait of their own, at once."""
        self.timed_out, self._next_request = None, 0.0

    def queue(self) -> None:
        name = f"{self.name}-{next(self._numbers)}"
        self.launches[name] = Launch(name)
        self._send("queue", name=name)

    def start(self, launch: Launch) -> None:
        launch.stage = Stage.STARTING
        self._send("start", name=launch.name)

    def stop(self, launch: Launch) -> None:
        has_started = launch.stage not in (Stage.WAITING, Stage.GRANTED, Stage.WITHDRAWN)
        launch.stage = Stage.LEAVING if has_started else Stage.WITHDRAWN
        self._send("stop", name=launch.name)

    async def disconnect(self, patience: float = 2) -> None:
        """Has the agent end its workers. It does so even if we do not wait for that."""
        self._is_ready = False
        if process := self._process:
            self._send("close")  # A forked child of ours may be keeping the pipe open.
            try:
                await wait_until(process.wait(), patience)
            finally:
                if process.returncode is None:
                    system.kill_group(process.pid)
            await wait_until(asyncio.gather(process.wait(), self._relay), 1)
            self._heartbeat.cancel()
            assert process.stdin is not None
            process.stdin.close()
            self._process = None
        while self.launches:
            self.launches.popitem()[1].ended.set()
        self._on_change()

    async def _reconnect(self, settings: Settings) -> bool:
        before = self.error
        await self.connect()
        await self.configure(settings)
        if not self.error:
            console.say(f"{self.name} is back.")
        elif self.error != before:
            console.say(f"{self.name} is left out for now. {self.error}")
        return not self.error

    def _note(self, message: Message) -> None:
        op, launch = message["op"], self.launches[message["name"]]
        if op == "ended":
            self.launches.pop(launch.name).ended.set()
            if message["code"] > 0:
                self._give_up(f"A launcher has failed with code {message['code']}.")
        elif op == "granted" and launch.stage is Stage.WAITING:
            launch.stage, self.timed_out = Stage.GRANTED, None
        elif op == "timed out":
            self.timed_out, self._next_request = message["error"], time.monotonic() + _AFTER_TIMEOUT
        elif op == "failed" and launch.stage in (Stage.WAITING, Stage.STARTING):
            self._give_up(f"A worker could not start. {message['error']}")

    def _give_up(self, error: str) -> None:
        if not self.error:
            self.error = error
            console.say(f"{self.name} gets no more workers. {error}")

    def _send(self, op: str, **fields: object) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(messages.encode(op, **fields))

    async def _read(self) -> Message | None:
        """Returns the next message, or None once the connection has ended."""
        while line := await _read_line(self._stdout):
            if message := messages.decode(line):
                return message
        return None

    async def _answer(self) -> Message | None:
        """Returns the next message. If none comes, it disconnects and sets `error`."""
        try:
            if message := await asyncio.wait_for(self._read(), _ANSWER_TIMEOUT):
                return message
            self.error = await self._cause_of_end()
        except asyncio.TimeoutError:
            self.error = f"It did not answer within {_ANSWER_TIMEOUT} s."
            await self.disconnect(patience=0)
        return None

    async def _cause_of_end(self) -> str:
        process = self._process
        assert process is not None
        await self.disconnect()
        return ssh.describe_failure(process.returncode, "\n".join(self._last_words), self._python)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT)
            self._send("heartbeat")

    async def _relay_output(self, stream: asyncio.StreamReader) -> None:
        """Shows what the host prints. What comes before "hello" is ssh's, or a login script's."""
        while line := await _read_line(stream):
            text = line.decode(errors="replace").rstrip("\r\n")
            self._last_words.append(text)
            if self._has_said_hello:
                console.write(f"[{self.name}] {text}\n")


async def wait_until(event: Awaitable[object], seconds: float) -> None:
    """Waits for *event*, but for no longer than this."""
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event, seconds)


async def _read_line(stream: asyncio.StreamReader) -> bytes:
    """Returns a line, a part of one that is very long, or nothing at the end."""
    try:
        return await stream.readuntil()
    except asyncio.IncompleteReadError as end:
        return end.partial
    except asyncio.LimitOverrunError as overrun:
        return await stream.read(overrun.consumed)
