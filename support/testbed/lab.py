"""A machine with a ledger of its own, and real processes on it."""

import contextlib
import json
import os
import pickle
import select
import shutil
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

TESTBED = Path(__file__).parent
ROOT = TESTBED.parents[1]
PRELUDE = """
import os, sys, time, threading, warnings
import gpusession
from gpusession import acquire, current, status
from testbed.standin import GiB, MiB, cuda
"""
#: Settings of the developer's own shell that would change what the tests see.
FOREIGN = (
    "CUDA_",
    "GPUSESSION_",
    "XLA_",
    "CUPY_",
    "TF_",
    "PYTORCH_",
    "SLURM",
    "JAX_",
    "LOCAL_",
    "NVIDIA_VISIBLE",
    "PYTHONDONTWRITEBYTECODE",  # Each of a thousand processes would compile the package anew.
    "PYTHONUNBUFFERED",
)

needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="only root can be several users"
)


#: A prefix that gives a command its own PID namespace, as a container has.
CONTAINER = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
needs_namespaces = pytest.mark.skipif(
    not shutil.which("unshare")
    or subprocess.run([*CONTAINER, "true"], capture_output=True).returncode != 0,
    reason="this user may not make namespaces",
)


def eventually(condition, within=30):
    """Wait for something that must happen. The limit is patience, not a measure of speed."""
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def has_ended(process):
    """Whether it has let go of its locks. A zombie keeps them until its last thread has ended."""
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return (is_zombie and process.num_threads() == 1) or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def alive(processes):
    return [process for process in processes if not has_ended(process)]


def kill(processes):
    """It returns once they have let go of their locks."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    eventually(lambda: not alive(processes))


class Puppet:
    """Call it with code to run there. Its errors are raised here."""

    def __init__(self, env, log, prefix=(), python=sys.executable, prelude=PRELUDE):
        self._log = log
        their_commands, commands = os.pipe()
        answers, their_answers = os.pipe()
        theirs = (their_commands, their_answers)
        with open(log, "w") as stderr, open(log.with_suffix(".out"), "w") as stdout:
            self.process = subprocess.Popen(
                [*prefix, python, TESTBED / "puppet.py", *map(str, theirs)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=theirs,
                start_new_session=True,
            )
        for fd in theirs:
            os.close(fd)
        self._commands = os.fdopen(commands, "wb", buffering=0)
        self._answers = os.fdopen(answers, "rb", buffering=0)
        self.pid = self.process.pid
        self._prelude = prelude

    def __call__(self, code):
        return self.start(code).result()

    def start(self, code):
        self._commands.write(pickle.dumps(self._prelude + textwrap.dedent(code)))
        self._prelude = ""
        return self

    def done(self, within=0):
        return bool(select.select([self._answers], [], [], within)[0])

    def result(self, within=120):
        assert self.done(within), f"no answer; it said: {self.said}"
        try:
            succeeded, value = pickle.load(_Exact(self._answers))
        except EOFError:
            raise AssertionError(f"it died; it said: {self.said}") from None
        if not succeeded:
            print(self._log.with_suffix(".out").read_text())
            raise value
        return value

    def wait_in_line(self, code):
        """Start code that has to wait, and return once it says so."""
        before = self.said.count("waiting for")
        self.start(code)
        eventually(lambda: self.said.count("waiting for") > before or self.done())
        assert not self.done(), f"it did not wait: {self.result()!r}"
        return self

    @property
    def said(self):
        return self._log.read_text()

    def signal(self, number):
        os.kill(self.pid, number)
        if number == getattr(signal, "SIGSTOP", None):  # It stops only when it next has a CPU.
            eventually(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.process.wait()
        self._commands.close()
        self._answers.close()


class _Exact:
    """Unbuffered, so that `select` sees all that is unread, but without short reads."""

    def __init__(self, pipe):
        self.readline = pipe.readline
        self._pipe = pipe

    def read(self, size):
        data = b""
        while len(data) < size and (more := self._pipe.read(size - len(data))):
            data += more
        return data


class Lab:
    """With no `machine`, its processes see the real one."""

    def __init__(self, folder, machine=None):
        self.folder = folder
        self.machine = machine
        self.ledger = folder / "ledger"
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(FOREIGN)}
        paths = [str(TESTBED.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        self.env |= {"GPUSESSION_DIR": str(self.ledger), "PYTHONPATH": os.pathsep.join(paths)}
        self.state = folder / "state"
        self.env["GPUSESSION_STATE"] = str(self.state)
        self.env |= machine.env if machine else {}
        self._puppets = []
        self._observer = None

    def process(self, *, prefix=(), python=sys.executable, prelude=PRELUDE, **settings):
        log = self.folder / f"{len(self._puppets)}.err"
        self._puppets.append(Puppet(self.env | settings, log, prefix, python, prelude))
        return self._puppets[-1]

    def holder(self, arguments="", *, uses=None, **settings):
        """A process with a session `dev`, and with `uses` a context and so many bytes besides."""
        process = self.process(**settings)
        process(f"dev = acquire({arguments})")
        if uses is not None:
            process(f"cuda.context(); pointer = cuda.alloc({uses}) if {uses} else None")
        return process

    def colleague(self, arguments="", **options):
        """A holder with a store of its own. In ours, it would take an id after a second."""
        return self.holder(arguments, GPUSESSION_STATE=str(self.folder / "colleague"), **options)

    def waiter(self, arguments="", **settings):
        return self.process(**settings).wait_in_line(f"dev = acquire({arguments}); dev.index")

    def user(self, uid, umask=0o022, **settings):
        """It imports all it needs first, since this Python may be in a folder of root's."""
        process = self.process(**settings)
        process("""
            import contextlib, importlib
            status()
            for late in ("_claim.line", "_core.turns", "_core.load", "_figures"):
                with contextlib.suppress(ImportError):  # A release has other modules.
                    importlib.import_module(f"gpusession.{late}")
        """)
        process(f"os.umask({umask}); os.setgid({uid}); os.setuid({uid})")
        return process

    def outsider(self, gpu, nbytes):
        process = self.process(CUDA_VISIBLE_DEVICES=self.machine.uuids[gpu])
        process(f"cuda.context(); pointer = cuda.alloc({nbytes}) if {nbytes} else None")
        return process

    def run(self, *command, stdin=None, timeout=150, cwd=None, **settings):
        return subprocess.run(
            [sys.executable, *map(str, command)],
            env=self.env | settings,
            input=stdin or "",
            capture_output=True,
            text=True,
            timeout=timeout,
            cwd=cwd,
        )

    def command(self, *arguments, **options):
        return self.run("-m", "gpusession", *arguments, **options)

    def status(self):
        self._observer = self._observer or self.process()
        return self._observer("status().to_dict()")

    def leases(self):
        return [lease for gpu in self.status()["gpus"] for lease in gpu["leases"]]

    def submit(self, *arguments, **options):
        done = self.command("submit", *arguments, **options)
        assert done.returncode == 0, done.stderr
        return list(map(int, done.stdout.split()))

    def history(self, *arguments):
        done = self.command("history", "--json", *arguments)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["jobs"]

    def states(self):
        """By id. It reads the store directly, which is far quicker than `history`."""
        with contextlib.closing(sqlite3.connect(self.state / "jobs.db", timeout=30)) as db:
            return dict(db.execute("SELECT id, state FROM jobs ORDER BY id"))

    def detached(self, name=None):
        """Its runners, supervisors and submitted jobs, which are no children of ours."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                ours = process.environ().get("GPUSESSION_STATE") == str(self.state)
                ours = ours and name in (None, process.name())
                found += [process] * (ours and all(p.pid != process.pid for p in self._puppets))
        return found

    def kill_the_queue(self):
        """Its runner, its supervisors and its running jobs, as when the machine goes down."""
        while left := self.detached():
            for process in left:  # First, so that none of them sees another die and records that.
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            kill(left)

    def wait_until_recorded(self, id):
        """A lease shows its job's id once both the ledger and the store have the command's PID."""
        eventually(lambda: id in [lease["job"] for lease in self.leases()])

    def files(self):
        return sorted(set(os.listdir(self.ledger)) - {"lock"}) if self.ledger.exists() else []

    def close(self):
        while self._puppets:
            self._puppets.pop().close()
        while (self.state / "runners").exists() and (left := self.detached()):
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
