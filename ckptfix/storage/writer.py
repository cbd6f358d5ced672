"""Stream planned files to disk. Workers compute and write pieces; one thread hashes them in order."""

import ctypes
import errno
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from ckptfix.context import Team
from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.formats.memory import contiguous
from ckptfix.storage.arrays import Array, Stored
from ckptfix.storage.plan import BLOCK_BYTES, PlannedFile

Advance = Callable[[int], None]
_BATCH_BYTES = 1 << 22
_NO_KERNEL_COPY = (errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EBADF)
_NO_LINK = (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EMLINK, errno.EROFS)
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None) if sys.platform == "linux" else None
# The kernel lets one thread at a time write to a file, and has the others spin on cores that could be making pieces.
_one_writer = threading.Lock()


def _narrowed(status: os.stat_result, sources: Iterable[Path], permission: int) -> int:
    """Return the mode less the classes of user that lack a `permission`, given as others' bit, on any source."""
    mode = stat.S_IMODE(status.st_mode)
    for source in map(Path.stat, sources):
        if not source.st_mode & permission:
            mode &= ~stat.S_IRWXO
        # The members of another group are "others" to the source.
        if not source.st_mode & (permission << 3 if source.st_gid == status.st_gid else permission):
            mode &= ~stat.S_IRWXG
    return mode


def keep_as_private_as(path: Path, sources: Iterable[Path]) -> None:
    """Close a new file or folder to those whom its sources keep out. Call it before anything is put in."""
    status = path.stat()
    mode = _narrowed(status, sources, stat.S_IXOTH if path.is_dir() else stat.S_IROTH)
    if mode != stat.S_IMODE(status.st_mode):
        path.chmod(mode)


def _start_writeback(descriptor: int, offset: int, count: int) -> None:
    """Let the disk work while the next pieces are made, rather than all at once in the final sync."""
    if _sync_file_range is not None:
        _sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(count), _SYNC_FILE_RANGE_WRITE)


def _copy_in_kernel(piece: Stored, descriptor: int, offset: int) -> int:
    """Copy as much as the kernel will, which shares the blocks where the file system can."""
    aligned = piece.offset % BLOCK_BYTES == offset % BLOCK_BYTES == 0
    if not aligned or piece.shard.path is None or not hasattr(os, "copy_file_range"):
        return 0
    with piece.shard.path.open("rb", buffering=0) as source:
        try:
            return os.copy_file_range(source.fileno(), descriptor, piece.nbytes, piece.offset, offset)
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
            return 0


def _write_piece(piece: Array, data: np.ndarray, descriptor: int, offset: int) -> None:
    done = _copy_in_kernel(piece, descriptor, offset) if isinstance(piece, Stored) else 0
    try:
        while done < data.size:
            with _one_writer:
                done += os.pwrite(descriptor, data[done:].data, offset + done)
    except OSError as error:
        if error.errno != errno.EFAULT:
            raise
        # The data is a mapping of a file that no longer reaches so far.
        raise EnvironmentFailure(finding("source-changed", piece.origin)) from error


def _produce(descriptor: int | None, batch: list[tuple[int, Array]]) -> list[np.ndarray]:
    produced = []
    for offset, piece in batch:
        data = contiguous(piece.read()).reshape(-1).view(np.uint8)
        if descriptor is not None:
            _write_piece(piece, data, descriptor, offset)
        produced.append(data)
    if descriptor is not None:
        _start_writeback(descriptor, batch[0][0], sum(data.size for data in produced))
    return produced


def _batches(file: PlannedFile) -> Iterator[list[tuple[int, Array]]]:
    batch: list[tuple[int, Array]] = []
    for offset, piece in file.pieces():
        batch.append((offset, piece))
        if offset + piece.nbytes - batch[0][0] >= _BATCH_BYTES or len(batch) == 256:
            yield batch
            batch = []
    if batch:
        yield batch


def hash_planned(file: PlannedFile, team: Team, advance: Advance, descriptor: int | None = None) -> str:
    """Return the hash of the file's bytes, which are also written if there is a descriptor."""
    digest = xxhash.xxh3_128()
    with closing(team.stream(partial(_produce, descriptor), _batches(file))) as results:
        for produced in results:
            for data in produced:
                digest.update(data.data)
            advance(sum(data.size for data in produced))
    return digest.hexdigest()


def may_link(file: PlannedFile) -> bool:
    """Never to a blob of a Hub cache, which other programs trust to hold what its name says."""
    if file.original is None or file.original.is_symlink():
        return False
    return not any(folder.name.startswith("models--") for folder in file.original.resolve().parents)


def _link(original: Path, path: Path) -> bool:
    """A hard link, so that the output outlives its source. None can cross file systems, or be made on some."""
    try:
        path.hardlink_to(original)
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
        return False
    return True


def write_file(file: PlannedFile, path: Path, team: Team, advance: Advance) -> str:
    """Write and sync a new file, or link it to its original, and return its hash."""
    if file.original and may_link(file) and _link(file.original, path):
        return hash_file(path, advance)
    with path.open("xb", buffering=0) as stream:
        keep_as_private_as(path, file.sources)
        digest = hash_planned(file, team, advance, stream.fileno())
        os.fsync(stream.fileno())
    return digest


def hash_file(path: Path, advance: Advance = lambda count: None) -> str:
    """Hash a file on disk."""
    digest = xxhash.xxh3_128()
    buffer = memoryview(bytearray(1 << 18))
    with path.open("rb", buffering=0) as stream:
        while count := stream.readinto(buffer):
            digest.update(buffer[:count])
            advance(count)
    return digest.hexdigest()


def sync_folder(folder: Path) -> None:
    """Make a folder's entries durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
