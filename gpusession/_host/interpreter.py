"""Asking another Python about its environment."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from .._boot import _gpusession_probe as probe
from .native import system


class Answer(NamedTuple):
    #: None if it did not end in time.
    code: int | None
    report: Mapping[str, Any]
    output: str


class Question:
    """It runs from now on, so the caller can do something else before `answer`."""

    def __init__(self, python: str, *arguments: str) -> None:
        # A file, because a pipe would stay open for as long as anything that it has started.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                [system.program(python), probe.__file__, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                start_new_session=True,
            )
        except BaseException:
            self._output.close()
            raise

    def answer(self, timeout: float) -> Answer:
        with self._output:
            try:
                code: int | None = self._process.wait(timeout)
            except subprocess.TimeoutExpired:
                code = None
            finally:
                self._end()
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2**20))
            lines = self._output.read().decode(errors="replace").splitlines()
        report: dict[str, Any] = {}
        for line in lines:
            if line.startswith(probe.MARK):
                with suppress(ValueError):
                    report |= json.loads(line.removeprefix(probe.MARK))
        output = "\n".join(line for line in lines if line and not line.startswith(probe.MARK))
        return Answer(code, report, output)

    def _end(self) -> None:
        if self._process.returncode is None:
            system.kill_group(self._process.pid)
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # One that is stuck in the driver never ends.
                self._process.wait(5)
