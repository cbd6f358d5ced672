"""The engine's parent. When ckptfix ends, by `kill -9` too, it removes the ready file and kills all that is left.

It runs as a script and imports nothing of ckptfix. Its arguments are a pipe that only ckptfix writes to, the ready
file and its text, a folder to remove, the engine's program, and the engine's command.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

FORWARDED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_CANNOT_RUN = 126
_prctl = getattr(ctypes.CDLL(None), "prctl", lambda option, value: None)


def die_with_parent() -> None:
    """Have Linux kill this process when the one that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def remove_ready_file(path: str, text: str) -> None:
    """Remove the file if it is the one that this run made."""
    with suppress(OSError, ValueError):
        if path and Path(path).read_text() == text:
            Path(path).unlink()


def _children() -> list[int]:
    children = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(status.parent.name))
    return children


def _kill_descendants() -> None:
    """Each orphan becomes this process's child, even one that has left the session."""
    while children := _children():
        for child in children:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        os.waitpid(children[0], 0)


def _wait_for(engine: int) -> int:
    """Reap orphans as they end, and return the engine's status as a shell gives it."""
    while True:
        ended, status = os.wait()
        if ended == engine:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def _before_engine() -> None:
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)


def main(lifeline: str, ready_file: str, ready_text: str, folder: str, program: str, *command: str) -> int:
    """Run the engine, and return its status. It starts with the forwarded signals blocked, so that none is lost."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        engine = subprocess.Popen(command, executable=program, preexec_fn=_before_engine)
    except OSError as error:
        sys.stderr.write(f"{program}: {error.strerror}\n")
        return _CANNOT_RUN

    def send(number: int, frame: object = None) -> None:
        with suppress(ProcessLookupError):
            os.kill(engine.pid, number)

    def watch() -> None:
        os.read(int(lifeline), 1)
        remove_ready_file(ready_file, ready_text)
        send(signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
    for number in FORWARDED:
        signal.signal(number, send)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED)
    status = _wait_for(engine.pid)
    remove_ready_file(ready_file, ready_text)
    _kill_descendants()
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
