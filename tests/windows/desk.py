"""A Windows machine with a ledger of its own, and real processes on it.

`testbed.lab` does the same on Linux, with descriptors and signals that Windows lacks.
"""

import json
import os
import queue
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

REMOTE = [sys.executable, str(Path(__file__).with_name("remote.py"))]
GPUSESSION = [sys.executable, "-m", "gpusession"]
GiB = 2**30


class Refused(Exception):
    """What a process raised, as ``Name: message``."""


def eventually(condition, within=30):
    deadline = time.monotonic() + within
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


class Process:
    """A Python process that runs the code with which this object is called."""

    def __init__(self, argv, env, log):
        self._log = log
        with open(log, "w") as stderr:
            self.popen = subprocess.Popen(
                argv, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr
            )
        self._answers = queue.Queue()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def __call__(self, code):
        return self.start(code).result()

    def start(self, code):
        os.write(self.popen.stdin.fileno(), json.dumps(textwrap.dedent(code)).encode() + b"\n")
        return self

    def done(self):
        return not self._answers.empty()

    def result(self):
        answer = self._answers.get(timeout=60)
        assert answer, f"it died; it said: {self.said}"
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["value"]

    @property
    def said(self):
        return self._log.read_text()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def close(self):
        self.kill()
        self.popen.stdin.close()
        self._listener.join(10)
        self.popen.stdout.close()

    def _listen(self):
        for line in self.popen.stdout:
            self._answers.put(json.loads(line))
        self._answers.put(None)


class Desk:
    def __init__(self, folder):
        self.folder = folder
        self.ledger = folder / "ledger"
        self.env = {**os.environ, "GPUSESSION_DIR": str(self.ledger)}
        self.env["GPUSESSION_STATE"] = str(folder / "state")
        self._processes = []
        self._observer = None

    def process(self, prefix=(), **settings):
        log = self.folder / f"{len(self._processes)}.err"
        self._processes.append(Process([*prefix, *REMOTE], self.env | settings, log))
        return self._processes[-1]

    def holder(self, arguments, **settings):
        process = self.process(**settings)
        process(f"dev = acquire({arguments})")
        return process

    def waiter(self, arguments):
        process = self.process().start(f"dev = acquire({arguments}); dev.index")
        eventually(lambda: "waiting for" in process.said or process.done())
        assert not process.done(), f"it did not wait: {process.result()!r}"
        return process

    def command(self, *arguments, **settings):
        return subprocess.run(
            [*GPUSESSION, *map(str, arguments)],
            env=self.env | settings,
            input="",
            capture_output=True,
            text=True,
            timeout=60,
        )

    def status(self):
        self._observer = self._observer or self.process()
        return self._observer("status().to_dict()")

    def leases(self):
        return [lease for gpu in self.status()["gpus"] for lease in gpu["leases"]]

    def close(self):
        while self._processes:
            self._processes.pop().close()
