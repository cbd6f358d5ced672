"""Run a command and measure it from outside, start-up included."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    private_bytes: int
    """The peak of anonymous memory. Mapped checkpoint files are page cache, which the kernel takes back at will."""


def _private_bytes(pid: int) -> int:
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("RssAnon:"):
                return 1024 * int(line.split()[1])
    return 0


def run(command: Sequence[object], then_sync: bool = False, **options: Any) -> Cost:
    """`options` are Popen's. Standard output is thrown away, so that `cat` can be the command."""
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=log, **options)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _private_bytes(process.pid))
            time.sleep(min(0.01, (time.perf_counter() - started) / 100))
        if then_sync:
            os.sync()
        seconds, (_, status, usage) = time.perf_counter() - started, ended
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{shlex.join(map(str, command))} failed:\n{log.read().decode()[-3000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak)


def best(costs: Sequence[Cost]) -> Cost:
    """The least times, since a shared machine only ever adds to them, and the most memory."""
    return Cost(
        min(cost.seconds for cost in costs),
        min(cost.cpu_seconds for cost in costs),
        max(cost.private_bytes for cost in costs),
    )


def in_turn(jobs: Mapping[str, Callable[[], Cost]], repeats: int) -> dict[str, Cost]:
    """Run all the jobs, and then all again, so that a slow minute does not fall on one of them alone."""
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(repeats)]
    return {name: best([costs[name] for costs in rounds]) for name in jobs}


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())


def cache_only(folders: Sequence[Path], among: Path) -> None:
    """Read these checkpoints into the page cache and let go of the others, so that every job starts alike."""
    for file in sorted(among.glob("*/*.safetensors"), key=lambda file: file.parent in folders):
        with file.open("rb", buffering=0) as stream:
            if file.parent not in folders:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                buffer = bytearray(1 << 24)
                while stream.readinto(buffer):
                    pass
