"""Proof that an output's weight files are still those that were written or hashed, so a rerun need not read them.

Whatever writes to a file moves its change time, which no program can set back, and a copy has another inode. So a
digest of those facts stands for the bytes. It is kept as the fraction of a second in ckptfix.json's modification
time: the files stay the same bytes on every machine, and it works on NFS, which has no extended attributes.
"""

import os
import stat
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import xxhash

from ckptfix.storage.checkpoint import MANIFEST

_SECOND = 10**9
# File times move in steps of up to this, and a write within the step of the last one would not show.
_CLOCK_STEP = 0.01


def seal_of(folder: Path, files: Iterable[str], claim: object) -> int:
    """Digest the identity of these files as they are now, together with what is claimed of them."""
    statuses = [(folder / file).stat() for file in files]
    facts = [(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    # Never zero, which is what a file system with whole seconds gives back.
    return 1 + xxhash.xxh3_64_intdigest(ascii((facts, claim)).encode()) % (_SECOND - 1)


def has_seal(folder: Path, seal: int) -> bool:
    """Whether the folder bears this seal."""
    return (folder / MANIFEST).stat().st_mtime_ns % _SECOND == seal


def put_seal(folder: Path, seal: int) -> None:
    """Put the seal on, unless the manifest is read-only or another user's. Then each rerun hashes the files."""
    with suppress(OSError):
        status = (folder / MANIFEST).stat()
        if status.st_mode & stat.S_IWUSR and status.st_mtime_ns % _SECOND != seal:
            time.sleep(_CLOCK_STEP)
            seconds = min(status.st_mtime_ns, time.time_ns() - _SECOND) // _SECOND  # tar warns of a time to come.
            os.utime(folder / MANIFEST, ns=(status.st_atime_ns, seconds * _SECOND + seal))
