"""Standard output and error that never raise: a lost log must not stop the work, and a lost report has its own code."""

import io
import os
import sys
from typing import Any

from ckptfix.findings import Finding, finding

_lost_output: list[OSError] = []


class _Descriptor(io.FileIO):
    """Drops what it cannot write, and notes why."""

    def __init__(self, number: int, failures: list[OSError]) -> None:
        super().__init__(number, "w", closefd=False)
        self._failures = failures

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._failures[:] = [error]
            return len(data)


def _text_stream(number: int, failures: list[OSError], like: Any) -> Any:
    stream = io.BufferedWriter(_Descriptor(number, failures))
    return io.TextIOWrapper(stream, getattr(like, "encoding", None), "backslashreplace", line_buffering=True)


def take_over_streams() -> None:
    """Put such streams in place. A closed descriptor is filled, or a file that is opened later would get the log."""
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdout = _text_stream(1, _lost_output, sys.stdout)
    sys.stderr = _text_stream(2, [], sys.stderr)


def keep_output_from_children() -> None:
    """Send what a child writes to descriptor 1 to standard error, and keep standard output for this process."""
    sys.stdout = _text_stream(os.dup(1), _lost_output, sys.stdout)
    os.dup2(2, 1)


def lost_output() -> tuple[Finding, ...]:
    """Return the finding for a standard output that did not take all that was written to it."""
    sys.stdout.flush()
    fix = "Send it to a file with room, or to a program that reads all of it. The work itself was not cut short."
    return tuple(finding("io-failed", "standard output", f"{error.strerror}.", fix=fix) for error in _lost_output)
