"""The file that exists from when the server has passed its probe until it ends."""

import fcntl
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from ckptfix.findings import UsageError, finding
from ckptfix.serving.guardian import remove_ready_file

_MARK = "Written by ckptfix serve, run "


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
