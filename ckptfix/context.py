"""What an operation works with: its threads or the ranks of a torchrun job, and a progress display."""

import gc
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from ckptfix.findings import (
    CkptfixError,
    EnvironmentFailure,
    environment_failures,
    finding,
    missing_package,
    usage_error,
)

Item = TypeVar("Item")
Result = TypeVar("Result")
# More threads than this only queue for the disk, each holding its own buffers.
_MOST_DEFAULT_WORKERS = 16
# A rank may wait as long as another takes to write its shards. A dead rank closes its sockets, which is seen at once.
_PATIENCE = timedelta(days=1)


def _quota(group: Path) -> float:
    with suppress(OSError, ValueError, ZeroDivisionError):
        version_2 = group / "cpu.max"
        files = [version_2] if version_2.exists() else [group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"]
        quota, period = map(int, " ".join(file.read_text() for file in files).split())
        return quota / period if quota > 0 else math.inf
    return math.inf


def available_cpus(mount: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Count the cores that this process may run on, within the CPU quota of its container."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    groups = [Path()]
    with suppress(OSError):
        for line in membership.read_text().splitlines():
            own = Path(line.split(":", 2)[-1].lstrip("/"))
            groups += [own, *own.parents]
    quota = min(_quota(root / group) for root in (mount, mount / "cpu") for group in groups)
    return max(1, math.ceil(min(cores, quota)))


class Team:
    """The threads of one process. `distributed.Ranks` extends it to many processes."""

    rank = 0
    size = 1

    def __init__(self, workers: int | None = None, processes_here: int = 1) -> None:
        if workers is not None and (type(workers) is not int or not 1 <= workers <= 1024):
            raise usage_error("--workers", "--workers must be a whole number from 1 to 1024.")
        self.workers = workers or max(1, min(available_cpus() // processes_here, _MOST_DEFAULT_WORKERS))

    def stream(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result, None, None]:
        """Results on this rank alone, with few enough held at once that memory stays bounded."""
        if self.workers == 1:
            yield from map(function, items)
            return
        pool = ThreadPoolExecutor(self.workers)
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > self.workers + 1:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Every result, on every rank."""
        shares = self.gather(lambda: list(self.stream(function, items[self.rank :: self.size])))
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        """Run `work` on each rank and give all the results to all. If one fails, all do."""
        return [work()]

    def on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Run `work` on rank 0, and give its result to all."""
        return self.gather(lambda: [work()] if self.rank == 0 else [])[0][0]

    def alone(self) -> "Team":
        """Return this rank's threads, for work that the other ranks do not join."""
        return Team(self.workers)

    def close(self) -> None:
        """Leave the job."""


def launched_rank() -> int | None:
    """Return this process's rank, if torchrun started it as one of several."""
    # Training jobs and schedulers also set RANK and WORLD_SIZE, for programs that may call ckptfix on one rank only.
    launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return int(os.environ["RANK"]) if launched else None


@contextmanager
def _lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        detail = f"Contact with another rank was lost: {str(error).splitlines()[0][:200]}"
        raise EnvironmentFailure(finding("rank-failed", (), detail)) from error


class Ranks(Team):
    """A team whose members are the ranks of a torchrun job."""

    def __init__(self, workers: int | None = None) -> None:
        super().__init__(workers, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
        try:
            from torch import distributed
        except ImportError as error:
            raise missing_package(error) from error
        self._distributed = distributed
        with _lost_ranks():
            distributed.init_process_group("gloo", timeout=_PATIENCE)
        self.rank = distributed.get_rank()
        self.size = distributed.get_world_size()

    def gather(self, work: Callable[[], Result]) -> list[Result]:
        outcome: Any
        try:
            with environment_failures(f"rank {self.rank}"):
                outcome = work()
        except CkptfixError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        with _lost_ranks():
            self._distributed.all_gather_object(outcomes, outcome)
        for outcome in outcomes:
            if isinstance(outcome, CkptfixError):
                raise outcome
        return outcomes

    def close(self) -> None:
        self._distributed.destroy_process_group()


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
    host = HOST.get()
    thresholds = gc.get_threshold()
    # A large model is a million small objects with no cycles, which the collector would walk again and again.
    gc.set_threshold(max(thresholds[0], 100_000), *thresholds[1:])
    try:
        with environment_failures(place), closing(host.make_team(workers)) as team:
            yield Context(team, host.progress)
    finally:
        gc.set_threshold(*thresholds)
