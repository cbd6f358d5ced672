"""Spread work over threads and, under torchrun, over ranks. Results always come back in order."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ckptfix.findings import usage_error

Item = TypeVar("Item")
Result = TypeVar("Result")
# More threads than this only queue for the disk, each holding its own buffers.
_MOST_DEFAULT_WORKERS = 16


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

    def close(self) -> None:
        """Leave the job."""


def launched_rank() -> int | None:
    """Return this process's rank, if torchrun started it as one of several."""
    # Training jobs and schedulers also set RANK and WORLD_SIZE, for programs that may call ckptfix on one rank only.
    launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return int(os.environ["RANK"]) if launched else None
