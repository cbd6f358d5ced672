"""Call a function in a process of its own, so that neither torch nor a share of the GPU stays with this one."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from ckptfix.context import HOST, Context, Host, Progress, Team, working
from ckptfix.findings import CkptfixError, EnvironmentFailure, finding
from ckptfix.serving.guardian import die_with_parent
from ckptfix.storage.arrays import CUT_SHORT

Result = TypeVar("Result")
# The path is set before any import, as `python -c` would look in the working folder, which may be a checkpoint.
_START = "import sys; sys.path[:] = sys.argv[1:]; from ckptfix.serving.child import main; main()"
# With small pages, torch spends a third of its time on page faults in the temporaries of a long prompt.
_HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1"}


class _Relay(Progress):
    """Sends each call to the parent."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._pipe = pipe
        self._one_at_a_time = threading.Lock()

    def send(self, *message: Any) -> None:
        with self._one_at_a_time:
            self._pipe.write(pickle.dumps(message))
            self._pipe.flush()

    def start(self, activity: str, total_bytes: int) -> None:
        self.send("start", activity, total_bytes)

    def advance(self, count: int) -> None:
        self.send("advance", count)

    def note(self, message: str) -> None:
        self.send("note", message)

    def finish(self) -> None:
        self.send("finish")


def main() -> None:
    """Be the child."""
    relay = _Relay(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # What a library prints must not get among the messages.
    function, workers = pickle.load(sys.stdin.buffer)
    HOST.set(Host(Team, relay))
    try:
        with working("the forward pass", workers) as context:
            relay.send("return", function(context))
    except CkptfixError as error:
        relay.send("raise", error)


def _result_of(child: "subprocess.Popen[bytes]", progress: Progress) -> Any:
    assert child.stdout
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            kind, *values = pickle.load(child.stdout)
            if kind == "return":
                return values[0]
            if kind == "raise":
                raise values[0]
            getattr(progress, kind)(*values)
    if child.wait() == -signal.SIGBUS:
        raise EnvironmentFailure(finding("source-changed", (), CUT_SHORT))
    detail = f"The process that runs the tokens ended with status {child.returncode}."
    fix = "Allow it more memory, or read its error above. To do without, pass --no-trial --no-forward --no-probe."
    raise EnvironmentFailure(finding("forward-failed", (), detail, fix=fix))


@contextmanager
def started_in_child(function: Callable[[Context], Result], context: Context) -> Iterator[Callable[[], Result]]:
    """Start a function that can be pickled, and stop it at the end of the block.

    What this yields waits for it, shows its progress meanwhile, and returns its result or raises its CkptfixError.
    """
    path = [*filter(os.path.isabs, sys.path), str(Path(__file__).parents[2])]
    with subprocess.Popen(
        [sys.executable, "-c", _START, *path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**_HUGE_PAGES, **os.environ},
        start_new_session=True,
        preexec_fn=die_with_parent,
    ) as child:
        assert child.stdin
        try:
            with suppress(BrokenPipeError), child.stdin:
                pickle.dump((function, context.team.workers), child.stdin)
            yield partial(_result_of, child, context.progress)
        finally:
            child.kill()


def call_in_child(function: Callable[[Context], Result], context: Context) -> Result:
    """Return what the function returns there, or raise its CkptfixError."""
    with started_in_child(function, context) as result:
        return result()
