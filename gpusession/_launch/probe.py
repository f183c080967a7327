"""Asking another Python about its environment, or having it try a framework."""

import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from .._boot import _gpusession_builds as builds, _gpusession_probe as script
from .child import Child


class ProbeResult(NamedTuple):
    #: None if it did not end in time.
    code: int | None
    output: str
    #: Its version, the folder that each framework is in, and its `sys.path`.
    python: str | None = None
    sites: Mapping[str, str] = {}
    path: Sequence[str] = ()
    #: The newest CUDA of the driver library that it loads.
    driver: Sequence[int] | None = None
    #: The kind, path and version of each CUDA library that it had loaded.
    libraries: Sequence[tuple[str, str, str | None]] = ()
    #: One entry of the matrix product.
    result: float | None = None

    def build(self, name: str) -> dict[str, Any]:
        return builds.read(name, self.sites[name]) | {"driver": self.driver}


class Probe:
    """Starts the other Python at once, so that the caller can do other work before `result`."""

    def __init__(self, python: str, *arguments: str) -> None:
        # A file, because a pipe would stay open for as long as anything that it has started.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            argv = [python, script.__file__, *arguments]
            self._child = Child.without_terminal(argv, stdout=self._output, stderr=self._output)
        except BaseException:
            self._output.close()
            raise

    def result(self, timeout: float) -> ProbeResult:
        with self._output:
            try:
                code = self._child.wait(timeout)
            finally:
                self._child.kill()
                self._child.wait(5)  # One that is stuck in the driver never ends.
            self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - 2**20))
            lines = self._output.read().decode(errors="replace").splitlines()
        report: dict[str, Any] = {}
        for line in lines:
            if line.startswith(script.MARK):
                with suppress(ValueError):
                    report |= json.loads(line.removeprefix(script.MARK))
        output = "\n".join(line for line in lines if line and not line.startswith(script.MARK))
        return ProbeResult(code, output, **report)
