"""The files of the kernel cache. They hold machine code, so none is used that another user could have written."""

import logging
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import xxhash

_HERE = Path(__file__).parent
_DIGEST_BYTES = 16


def _is_safe(status: os.stat_result) -> bool:
    """Whoever owns the package can change what it runs anyway."""
    is_trusted = status.st_uid in (os.geteuid(), 0, _HERE.stat().st_uid)
    return is_trusted and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@cache
def _note_unsafe(folder: Path) -> None:
    message = "%s is not used as the kernel cache, since another user can write to it. Own it, and chmod go-w it."
    logging.getLogger("ckptfix").warning(message, folder)


def _is_unsafe(folder: Path) -> bool:
    return os.path.isdir(folder) and not _is_safe(folder.stat())  # noqa: PTH112 - Path.is_dir raises where access is denied.


def _folders() -> Iterator[Path]:
    if chosen := os.environ.get("CKPTFIX_CACHE_DIR") or os.environ.get("NUMBA_CACHE_DIR"):
        if _is_unsafe(Path(chosen)):
            _note_unsafe(Path(chosen))
        yield Path(chosen)
    yield _HERE / "__pycache__"
    with suppress(RuntimeError):  # A container's user may have no home.
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ckptfix"
    with suppress(OSError):
        private = Path(tempfile.gettempdir()) / f"ckptfix-kernels-{os.geteuid()}"
        private.mkdir(mode=0o700, exist_ok=True)
        if not private.is_symlink():  # Anyone could have made one.
            yield private


def _digest(file: str, code: bytes) -> bytes:
    """With the name in it, so that one kernel's file does not pass for another's."""
    return xxhash.xxh3_128_digest(file.encode() + b"\0" + code)


def read_cached(file: str) -> bytes | None:
    """Return the code in the first safe and whole file of this name."""
    for folder in _folders():
        with suppress(OSError):
            if _is_unsafe(folder):
                continue
            with (folder / file).open("rb") as stream:
                stored = stream.read() if _is_safe(os.fstat(stream.fileno())) else b""
            if stored[:_DIGEST_BYTES] == _digest(file, stored[_DIGEST_BYTES:]):
                return stored[_DIGEST_BYTES:]
    return None


def write_cached(file: str, code: bytes) -> None:
    """Keep code in the first folder that is safe and writable, if there is one."""
    for folder in _folders():
        temporary = folder / f"{file}.{secrets.token_hex(4)}"
        try:
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            if _is_unsafe(folder):
                continue
            temporary.touch(mode=0o644, exist_ok=False)
            temporary.write_bytes(_digest(file, code) + code)
            temporary.replace(folder / file)
            return
        except OSError:
            with suppress(OSError):
                temporary.unlink()
