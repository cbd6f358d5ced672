"""What an operation works with: its threads or the ranks of a torchrun job, and a progress display."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ckptfix.findings import environment_failures
from ckptfix.workers import Team


class Progress:
    """Receives an operation's progress, and shows nothing. The command line puts a display in its place."""

    def start(self, activity: str, total_bytes: int) -> None:
        """A new stage begins."""

    def advance(self, count: int) -> None:
        """So many more bytes are done. Any thread may call this."""

    def note(self, message: str) -> None:
        """Something worth a line in the log."""

    def finish(self) -> None:
        """The current stage is over."""


@dataclass(frozen=True)
class Context:
    """The threads and the progress display that one operation works with."""

    team: Team
    progress: Progress
    patience: float = math.inf
    """The seconds that it waits for another process's lock."""


@dataclass(frozen=True)
class Host:
    """How the caller wants operations to run. The command line sets its own."""

    make_team: Callable[[int | None], Team]
    progress: Progress


HOST: ContextVar[Host] = ContextVar("host", default=Host(Team, Progress()))  # noqa: B039 - it is frozen.


@contextmanager
def working(place: object, workers: int | None = None) -> Iterator[Context]:
    """Run an operation on `place`, which an operating system error names if it names no file itself."""
    host, thresholds = HOST.get(), gc.get_threshold()
    # A large model is a million small objects with no cycles, which the collector would walk again and again.
    gc.set_threshold(max(thresholds[0], 100_000), *thresholds[1:])
    try:
        with environment_failures(place), closing(host.make_team(workers)) as team:
            yield Context(team, host.progress)
    finally:
        gc.set_threshold(*thresholds)
