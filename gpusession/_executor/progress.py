"""An executor's progress: a bar in a terminal, and a line elsewhere."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress as Bar, TimeElapsedColumn

from .._claim.notice import Notice


class Progress:
    def __init__(self) -> None:
        console = Console(stderr=True, force_jupyter=False)
        columns = BarColumn(), MofNCompleteColumn(), "{task.description}", TimeElapsedColumn()
        # No thread of its own, which would be running at a fork.
        options = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
        self._bar = Bar(*columns, console=console, **options)  # type: ignore[arg-type]
        self._task = self._bar.add_task("")
        self._in_terminal = console.is_terminal and not Notice.in_notebook()
        self._notice = Notice()
        self._step = -1

    def update(self, done: int, total: int, running: int, failed: int) -> None:
        state = f"{running} running" + (f", {failed} failed" if failed else "")
        if self._in_terminal:
            self._bar.update(self._task, completed=done, total=total, description=state)
            self._bar.start()
            self._bar.refresh()
        elif Notice.in_notebook() or 20 * done // total != self._step:
            self._step = 20 * done // total
            self._notice.show(f"[{'#' * self._step:.<20}] {done}/{total}, {state}", [], "")

    def close(self) -> None:
        if self._in_terminal:
            self._bar.stop()
