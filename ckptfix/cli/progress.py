"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from ckptfix.cli.output import plain_console
from ckptfix.context import Progress, launched_rank
from ckptfix.reports.words import printable
from ckptfix.units import format_bytes

_SECONDS_BETWEEN_LINES = 10


class _Log(Progress):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._activity = ""
        self._total = self._done = 0
        self._started = self._printed = 0.0

    def start(self, activity: str, total_bytes: int) -> None:
        self.finish()
        self._activity, self._total, self._done = activity, total_bytes, 0
        self._started = self._printed = time.monotonic()

    def advance(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._done < self._total and time.monotonic() - self._printed >= _SECONDS_BETWEEN_LINES:
                self._print()

    def _print(self) -> None:
        self._printed = time.monotonic()
        rate = self._done / max(self._printed - self._started, 1e-6)
        left = timedelta(seconds=round((self._total - self._done) / rate)) if rate else "some time"
        done = f"{format_bytes(self._done)} of {format_bytes(self._total)}"
        self.note(f"{self._activity}: {done}, {format_bytes(rate)}/s, {left} left")

    def finish(self) -> None:
        if self._activity == "Writing" or (self._activity and time.monotonic() - self._started >= 1):
            self._print()
        self._activity = ""

    def note(self, message: str) -> None:
        rank = launched_rank()
        sys.stderr.write(("" if rank is None else f"[rank {rank}] ") + printable(message) + "\n")


class _Bar(Progress):
    def __init__(self) -> None:
        self._bar: Any = None

    def start(self, activity: str, total_bytes: int) -> None:
        from rich import progress

        self.finish()
        figures = (progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn())
        title = progress.TextColumn("{task.description}", markup=False)
        bar = progress.Progress(
            title,
            progress.BarColumn(24),
            *figures,
            console=plain_console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = bar.add_task(printable(activity), total=total_bytes)
        self._bar = bar
        bar.start()

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.advance(self._task, count)

    def finish(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = None

    def note(self, message: str) -> None:
        (plain_console(stderr=True) if self._bar is None else self._bar.console).print(printable(message))


@contextmanager
def progress_display() -> Iterator[Progress]:
    """Show progress on standard error while the block runs."""
    display = _Bar() if sys.stderr.isatty() and launched_rank() is None else _Log()
    try:
        yield display
    finally:
        display.finish()
