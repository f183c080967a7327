"""The launcher of one worker. Like `gpusession run`, it waits for a lease and runs one attempt."""

import json
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress

from ..._boot._gpusession_reports import JOB_VARIABLE
from ..._claim.caller import Caller
from ..._core.lifecycle import Finish, Kind, State, Stop
from ..._launch import command
from ..._launch.child import Child
from ..._launch.lease_handle import OwnLease
from ..._launch.spec import Spec, parse_spec
from ..._os.channel import Channel
from ..._os.process_tree import ProcessTree
from ..._store.recorder import Recorder
from ..._store.transitions import NewJob
from ...errors import AcquireTimeoutError, GpuSessionError
from .messages import Settings

assert sys.platform != "win32"


def serve(channel_fd: str) -> None:
    agent = Channel(int(channel_fd))
    order = agent.receive()
    if not isinstance(order, tuple):  # The agent has gone.
        return
    name, settings = order
    argv = [sys.executable, "-u", "-m", f"{__package__}.worker"]
    spec = parse_spec(argv, settings.options, settings.folder)
    spec = spec._replace(request=spec.request._replace(gives_way_itself=True))
    with suppress(KeyboardInterrupt):  # It was told to stop while it stood in line.
        _Launcher(agent, name, settings, spec).run()


class _Launcher:
    #: No signal is passed on to the worker.
    signals: Mapping[int, float] = {}

    def __init__(self, agent: Channel, name: str, settings: Settings, spec: Spec) -> None:
        self._agent, self._name, self._settings, self._spec = agent, name, settings, spec
        self._is_waiting = True
        self._is_answered, self._must_stop = threading.Event(), threading.Event()
        self._worker: subprocess.Popen[bytes] | None = None
        #: It marks the worker's processes.
        self._token = ""

    def run(self) -> None:
        caller = Caller()
        try:
            lease = self._claim(caller)
        except GpuSessionError as error:
            op = "timed out" if isinstance(error, AcquireTimeoutError) else "failed"
            self._agent.send({"op": op, "error": str(error)})
            return
        # Several hosts can grant at once, and only the client knows how many workers it may have.
        self._agent.send({"op": "granted"})
        self._is_answered.wait()
        if self._must_stop.is_set():
            lease.release()
        else:
            self._run_worker(lease, caller)

    def spawn(self, keep_open: list[int]) -> Child:
        self._token = os.path.basename(os.environ.get(JOB_VARIABLE, ""))
        self._agent.send({"op": "running", "token": self._token})
        # The pipe carries the key, and then stays open. The worker dies when it closes.
        self._worker = subprocess.Popen(
            self._spec.argv, stdin=subprocess.PIPE, pass_fds=keep_open, start_new_session=True
        )
        assert self._worker.stdin is not None
        order = json.dumps([self._name, self._settings._asdict()])
        self._worker.stdin.write(f"{order}\n".encode())
        self._worker.stdin.flush()
        return Child(self._worker, leads_group=True)

    def reason_to_stop(self) -> tuple[Stop, str] | None:
        if self._worker and self._worker.returncode is not None:
            # What its tasks have left running must not outlive the lease.
            ProcessTree(None, token=self._token).kill()
        elif self._must_stop.is_set():
            return Stop.CANCEL, "Its cluster has ended it, or has gone."
        return None

    def can_repeat(self) -> bool:
        return False

    def _claim(self, caller: Caller) -> OwnLease:
        signal.signal(signal.SIGINT, self._interrupt_wait)
        threading.Thread(target=self._listen, name="gpusession-agent", daemon=True).start()
        try:
            return command.claim(self._spec, caller)
        finally:
            self._is_waiting = False

    def _run_worker(self, lease: OwnLease, caller: Caller) -> None:
        spec, folder = self._spec, self._settings.folder
        text, label = shlex.join(spec.argv), spec.request.label
        job = NewJob(Kind.RUN, caller.asked_at, label, text, folder, spec.argv, spec.options)
        conclusion = command.CommandAttempt(spec, lease, Recorder(job), self).run()
        if isinstance(conclusion, Finish) and conclusion.state is State.FAILED:
            self._agent.send({"op": "failed", "error": conclusion.error})

    def _listen(self) -> None:
        while self._agent.receive() == "start":
            self._is_answered.set()
        self._must_stop.set()
        self._is_answered.set()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _interrupt_wait(self, number: int, frame: object) -> None:
        if self._is_waiting:
            self._is_waiting = False
            raise KeyboardInterrupt
