"""Run the engine: in this process's place, or as a child that gets its signals and never outlives it."""

import fcntl
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import IO, NoReturn, TypeVar

from ckptfix.engines.engine import HOLD_MODULE
from ckptfix.findings import UsageError, finding
from ckptfix.serving import guardian, hold
from ckptfix.serving.guardian import remove_ready_file

_MARK = "Written by ckptfix serve, run "
Result = TypeVar("Result")

_GRACE_SECONDS, _GRACE_WITH_NO_CLIENTS = 10, 1
_POLL_SECONDS = 0.05


class ReadyFile:
    """Its text says which run made it, and that run holds a lock on it."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.text = f"{_MARK}{secrets.token_hex(8)}\n"
        self._descriptor: int | None = None

    def _is_abandoned(self) -> bool:
        if self.path.is_symlink() or not self.path.is_file():
            return False
        with self.path.open("r+b") as stream, suppress(BlockingIOError):
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return stream.read(len(_MARK)) == _MARK.encode()
        return False

    def _taken(self) -> UsageError:
        return UsageError(finding("ready-file-taken", str(self.path)))

    def prepare(self) -> None:
        """Remove one that a power cut has left, and refuse now a path that could not be used later."""
        if self._is_abandoned():
            self.path.unlink()
        if os.path.lexists(self.path):
            raise self._taken()
        tempfile.TemporaryFile(dir=self.path.parent).close()

    def create(self) -> None:
        try:
            self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileExistsError:
            raise self._taken() from None
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        os.write(self._descriptor, self.text.encode())

    def remove(self) -> None:
        remove_ready_file(str(self.path), self.text)
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


@dataclass(frozen=True)
class Hold:
    """A private folder on the engine's Python path, and the secret by which the probe gets through."""

    folder: Path
    secret: str = field(repr=False)

    @property
    def env(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(self.folder), os.environ.get("PYTHONPATH"))))
        return {"PYTHONPATH": path, hold.SECRET_VARIABLE: self.secret}

    @property
    def headers(self) -> dict[str, str]:
        return {hold.HEADER: self.secret}

    def let_clients_in(self) -> None:
        (self.folder / hold.RELEASE_FILE).touch()


@contextmanager
def holding_clients() -> Iterator[Hold]:
    """Yield a hold, whose folder lasts as long as the block."""
    with tempfile.TemporaryDirectory(prefix="ckptfix-hold-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        shutil.copyfile(hold.__file__, folder / f"{HOLD_MODULE}.py")
        package = folder / f"{HOLD_MODULE}-1.dist-info"
        package.mkdir()
        (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {HOLD_MODULE}\nVersion: 1\n")
        entry = f"{HOLD_MODULE} = {HOLD_MODULE}:{hold.register_warmup.__name__}"
        (package / "entry_points.txt").write_text(f"[sglang.srt.plugins]\n{entry}\n")
        yield Hold(folder, secrets.token_hex(16))


def become(program: str, command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process with the engine."""
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the engine would inherit that.
        signal.signal(number, signal.SIG_DFL)
    os.execve(program, list(command), {**os.environ, **env})


def _block_signals() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, guardian.FORWARDED)


class EngineProcess:
    """The engine under its guardian. They have a session of their own, so that Ctrl-C reaches them only once."""

    def __init__(
        self,
        program: str,
        command: Sequence[str],
        env: Mapping[str, str],
        ready: ReadyFile | None = None,
        folder: Path | None = None,
        log: IO[bytes] | None = None,
    ) -> None:
        """The guardian removes the ready file and the folder, should this process be killed."""
        self.was_signalled = False
        self.has_clients = False
        lifeline, self._lifeline = os.pipe()
        to_remove = [str(ready.path) if ready else "", ready.text if ready else "", str(folder or "")]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", guardian.__file__, str(lifeline), *to_remove, program, *command],
                env={**os.environ, **env},
                stdout=log,
                stderr=log,
                pass_fds=[lifeline],
                start_new_session=True,
                preexec_fn=_block_signals,
            )
        finally:
            os.close(lifeline)

    @property
    def pid(self) -> int:
        """The guardian's. Every process of the engine is below it."""
        return self._process.pid

    def forward(self, number: int, frame: FrameType | None) -> None:
        """Pass a signal on."""
        self.was_signalled = True
        self._process.send_signal(number)

    def status(self, timeout: float | None) -> int | None:
        """Wait for the engine to end, and return its exit status as a shell gives it; or None if it still runs."""
        try:
            code = self._process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        return code if code >= 0 else 128 - code

    def run_until_engine_exits(self, work: Callable[[threading.Event], Result]) -> Future[Result] | None:
        """Do the work while watching the engine. Return its outcome, or None as soon as the engine has ended."""
        outcome: Future[Result] = Future()
        has_ended = threading.Event()

        def run() -> None:
            try:
                outcome.set_result(work(has_ended))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, daemon=True).start()  # A request to a dead server may hang, and is abandoned.
        try:
            while not outcome.done():
                if self.status(_POLL_SECONDS) is not None:
                    return None
        finally:
            has_ended.set()
        # A dying server drops its connections a moment before its process ends.
        return None if outcome.exception() and self.status(1) is not None else outcome

    def stop(self) -> None:
        """End the engine, by force if it lingers, and any worker that it leaves behind."""
        self._process.terminate()
        self.status(_GRACE_SECONDS if self.has_clients else _GRACE_WITH_NO_CLIENTS)
        os.close(self._lifeline)
        self.status(_GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.status(None)


@contextmanager
def running(
    program: str, command: Sequence[str], env: Mapping[str, str], ready: ReadyFile | None, folder: Path | None
) -> Iterator[EngineProcess]:
    """Run the engine for as long as the block lasts."""
    engine = EngineProcess(program, command, env, ready, folder)
    numbers = guardian.FORWARDED if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, engine.forward) for number in numbers}
    try:
        yield engine
    finally:
        if ready:
            ready.remove()
        engine.stop()
        for number, handler in handlers.items():
            signal.signal(number, handler)
