"""Run the command line, but die or fail at the Nth call that changes the disk.

python -m tests.sabotage HOW N ARGUMENTS...    HOW is kill, ENOSPC, EIO, TERM, INT, hang, or count

N may be followed by the one kind of call to count, as in 3:replace.
"""

import errno
import itertools
import os
import pathlib
import signal
import sys
import time

from ckptfix.cli import main
from ckptfix.storage import staging

_CALLS = [(os, "pwrite"), (os, "copy_file_range"), (os, "fsync"), (staging, "_exchange")]
_CALLS += [(pathlib.Path, name) for name in ("rename", "replace", "unlink")]


def sabotage(how, place):
    count, _, kind = place.partition(":")
    at, counter = int(count), itertools.count(1)

    def wrap(function):
        def call(*arguments, **named):
            number = next(counter)
            if how == "count":
                print(f"call {number} {function.__name__}", file=sys.stderr)
            elif number == at and how in ("ENOSPC", "EIO"):
                raise OSError(getattr(errno, how), os.strerror(getattr(errno, how)))
            elif number == at and how == "hang":
                print("hanging", file=sys.stderr, flush=True)
                time.sleep(600)
            elif number == at:
                os.kill(os.getpid(), getattr(signal, f"SIG{how.upper()}"))
            return function(*arguments, **named)

        return call

    for owner, name in _CALLS:
        if kind in (name, "") and hasattr(owner, name):  # conda's Python has no copy_file_range.
            setattr(owner, name, wrap(getattr(owner, name)))


if __name__ == "__main__":
    how, at, *sys.argv[1:] = sys.argv[1:]
    if os.environ.get("RANK", "1") == "1":
        sabotage(how, at)
    main()
