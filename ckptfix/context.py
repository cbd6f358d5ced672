"""What the command line adds to a call of a public function: a progress display, and the ranks of a torchrun job."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from ckptfix.findings import environment_failures
from ckptfix.progress import Progress
from ckptfix.workers import Team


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
