"""``gpusession monitor``: sample the machine, and keep going whatever fails."""

import functools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from .._caps import console
from .._core.durations import show_duration
from .._status import Status
from .._status.reading import open_machine, shared_status
from ..errors import GpuSessionError, InvalidRequestError
from . import extra, output_file
from .file import PassingFileError, UsageFile
from .recording import record
from .sample import Sample, sample_of

#: While the file cannot be written, this many of the newest samples wait in memory.
MOST_UNSAVED = 1000


class Monitor:
    """Adds samples that stand for *every* seconds to the usage file, and writes the metrics."""

    def __init__(self, every: float, metrics_path: str | None) -> None:
        if metrics_path is not None:
            extra.require("prometheus_client", "--prometheus")
            output_file.check_folder(metrics_path)
        self._every = every
        self._metrics_path = metrics_path
        self._file = UsageFile()
        self._unsaved: deque[Sample] = deque(maxlen=MOST_UNSAVED)
        self._last_time = 0.0
        #: The message of each step that failed at its last try.
        self._problems: dict[str, str] = {}

    def run(self) -> NoReturn:
        """Sample for ever. Only a mistake in the set-up, which is found at the start, ends it."""
        with self._step("saving samples", PassingFileError):
            self._file.write(lambda db: None)
        while True:
            # The monotonic clock keeps the pace, so the other one may jump.
            due = time.monotonic() + self._every
            self.sample()
            time.sleep(max(0.0, due - time.monotonic()))

    def sample(self) -> bool:
        """Take one sample, and return whether all has worked. No step's failure stops the next."""
        status = None
        with self._step("reading the GPUs"):
            status = shared_status(open_machine())
            self._note(sample_of(status))
        if self._metrics_path is not None:
            with self._step("writing the metrics"):
                _write_metrics(self._metrics_path, status)
        if self._unsaved:
            with self._step("saving samples"):
                self._save()
        return not self._problems

    def _note(self, sample: Sample) -> None:
        if sample.time < self._last_time:
            console.say(
                f"the clock was set back by {show_duration(self._last_time - sample.time)} or "
                "more. Time that already has a sample is not counted again."
            )
        self._last_time = sample.time
        self._unsaved.append(sample)

    def _save(self) -> None:
        while self._unsaved:
            self._file.write(functools.partial(record, sample=self._unsaved[0], every=self._every))
            self._unsaved.popleft()

    @contextmanager
    def _step(self, name: str, survives: type[Exception] = GpuSessionError) -> Iterator[None]:
        """Say once that a step has failed, and once that it works again."""
        try:
            yield
        except InvalidRequestError:
            raise
        except (survives, OSError) as error:
            if self._problems.get(name) != str(error):
                console.say(str(error))
            self._problems[name] = str(error)
        else:
            if self._problems.pop(name, None):
                console.say(f"{name} works again.")


def _write_metrics(path: str, status: Status | None) -> None:
    from .metrics import metrics_of

    # node-exporter runs as another user.
    output_file.replace_file(path, metrics_of(status, time.time()), output_file.READABLE_BY_ALL)
