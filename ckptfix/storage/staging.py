"""Make DST appear whole or not at all: a locked work folder that survives a kill, and the commit.

The work folder is beside DST, and the commit is one rename. Where DST cannot be renamed, as when it is a mounted
volume, the work folder is inside it and the files are moved one by one, config.json last, so nothing loads it early.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ckptfix.context import Team
from ckptfix.findings import EnvironmentFailure, finding
from ckptfix.storage.checkpoint import CONFIG, MANIFEST
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.writer import Advance, hash_file, keep_as_private_as, may_link, sync_folder, write_file

_WORK = ".ckptfix-partial"
_VOLUME_LITTER = {_WORK, "lost+found", ".snapshot", ".DS_Store"}
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def occupants(destination: Path) -> set[str]:
    """List what DST holds, less what a new volume comes with."""
    return {entry.name for entry in destination.iterdir()} - _VOLUME_LITTER if destination.exists() else set()


def work_folder_beside(destination: Path) -> Path:
    """Return where an output is written that can be renamed into place."""
    return destination.parent / f".{destination.name[:200]}{_WORK}"


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


def _is_mount_point(folder: Path) -> bool:
    # A bind mount from the same device looks like a plain folder to `ismount`.
    escaped = str(folder).replace("\\", r"\134").replace(" ", r"\040").replace("\t", r"\011")
    with suppress(OSError):
        if f" {escaped} " in Path("/proc/self/mounts").read_text(errors="surrogateescape"):
            return True
    return os.path.ismount(folder)


def _write_whole(path: Path, text: str) -> None:
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    with temporary.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    temporary.replace(path)
    sync_folder(path.parent)


def _take_over_access(old: Path, new: Path) -> None:
    """Give the folder that replaces another its owner, as far as this user may, and its mode and access lists."""
    status = old.stat()
    for owner in (-1, status.st_uid):
        with suppress(PermissionError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)


@dataclass(frozen=True)
class Staging:
    """The work folder in which an output is written before it is committed."""

    destination: Path
    root: Path

    @classmethod
    def of(cls, destination: Path) -> Staging:
        beside = work_folder_beside(destination)
        if not destination.exists() or (beside / "journal").exists():
            return cls(destination, beside)
        fixed = _is_mount_point(destination) or not os.access(destination.parent, os.W_OK)
        # An empty folder may be someone's working directory or volume, so it is filled rather than replaced.
        in_place = fixed or not occupants(destination) or any((destination / n).exists() for n in (_WORK, "lost+found"))
        return cls(destination, destination / _WORK if in_place else beside)

    @property
    def files(self) -> Path:
        return self.root / "files"

    def _job(self, identity: str) -> Path:
        return self.root / f"job-{identity}"

    def begin(self, identity: str, source_folders: Collection[Path] = ()) -> None:
        """Keep the finished shards of the same job, and nothing else. A new DST is as private as the sources."""
        if not self._job(identity).exists():
            self.clear()
        shutil.rmtree(self.root / "unfinished", ignore_errors=True)
        for folder in (self.files, self._job(identity), self.root / "unfinished"):
            folder.mkdir(exist_ok=True)
        for folder in (self.files, self.root / "unfinished"):
            keep_as_private_as(folder, source_folders)
        if self.destination.exists():  # The new files of a private DST are private while they are written, too.
            with suppress(PermissionError):
                self.root.chmod(self.destination.stat().st_mode | stat.S_IRWXU)
        sync_folder(self.root)

    def finished_hash(self, identity: str, file: PlannedFile) -> str | None:
        receipt = self._job(identity) / file.name.replace("/", "%")
        path = self.files / file.name
        intact = receipt.exists() and path.exists() and (digest := hash_file(path)).encode() == receipt.read_bytes()
        return digest if intact else None

    def write(self, identity: str, file: PlannedFile, team: Team, advance: Advance) -> str:
        """A file gets its real name, and then its receipt, only once it is whole and synced."""
        temporary = self.root / "unfinished" / secrets.token_hex(8)
        path = self.files / file.name
        digest = write_file(file, temporary, team, advance)
        path.parent.mkdir(exist_ok=True)
        temporary.replace(path)
        sync_folder(path.parent)
        _write_whole(self._job(identity) / file.name.replace("/", "%"), digest)
        return digest

    def can_link(self, file: PlannedFile) -> bool:
        return file.original is not None and may_link(file) and file.original.stat().st_dev == self.root.stat().st_dev

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free
        if needed > free:
            detail = f"The output needs {needed:,} more bytes, and {free:,} are free."
            raise EnvironmentFailure(finding("disk-full", str(self.destination), detail))

    def commit(self, old_files: list[str]) -> None:
        """Put the staged files in place of `old_files`, which are those of an earlier conversion."""
        sync_folder(self.files)
        # A receipt must not outlive its file: after an exchange, the old output lies under the same names.
        for job in self.root.glob("job-*"):
            job.rename(self.root / "spent")
        sync_folder(self.root)
        if self.root.parent != self.destination:
            ours = {path for name in old_files for path in (self.destination / name, (self.destination / name).parent)}
            only_ours = all(path in ours for path in self.destination.rglob("*"))
            if not self.destination.exists():
                self.files.rename(self.destination)
                return sync_folder(self.destination.parent)
            if only_ours:
                _take_over_access(self.destination, self.files)
                if _exchange(self.files, self.destination):
                    return sync_folder(self.destination.parent)
        new_files = [str(path.relative_to(self.files)) for path in self.files.rglob("*") if path.is_file()]
        _write_whole(self.root / "journal", json.dumps(sorted(set(old_files) - set(new_files))))
        return self.finish_commit()

    def write_manifest(self, data: bytes) -> None:
        """Add the manifest to the staged files."""
        _write_whole(self.root / MANIFEST, data.decode())
        keep_as_private_as(self.root / MANIFEST, [self.files / CONFIG])
        (self.root / MANIFEST).replace(self.files / MANIFEST)
        sync_folder(self.files)

    def replace_manifest(self, data: bytes) -> None:
        """Give a DST that stays as it is a new manifest in one step, unless the old one was made read-only."""
        temporary = self.root / MANIFEST
        if not (self.destination / MANIFEST).stat().st_mode & stat.S_IWUSR:
            return
        _write_whole(temporary, data.decode())
        shutil.copymode(self.destination / MANIFEST, temporary)
        temporary.replace(self.destination / MANIFEST)
        sync_folder(self.destination)

    @property
    def is_committing(self) -> bool:
        return (self.root / "journal").exists()

    def finish_commit(self) -> None:
        """Carry out a file-by-file commit, from wherever a kill may have left it."""
        journal = self.root / "journal"
        if not self.is_committing:
            return
        self.destination.mkdir(exist_ok=True)
        if (self.files / CONFIG).exists():
            for name in (CONFIG, MANIFEST) if (self.files / MANIFEST).exists() else (CONFIG,):
                (self.destination / name).unlink(missing_ok=True)
            sync_folder(self.destination)
            for name in json.loads(journal.read_text()):
                path = self.destination / name
                if path.parent.resolve().is_relative_to(self.destination) and not path.is_dir():
                    path.unlink(missing_ok=True)
        staged = [path for path in self.files.rglob("*") if path.is_file()]
        for path in sorted(staged, key=lambda path: (path.name == CONFIG, path.name == MANIFEST)):
            target = self.destination / path.relative_to(self.files)
            target.parent.mkdir(exist_ok=True)
            if path.name == CONFIG:
                sync_folder(self.destination)
            path.replace(target)
        sync_folder(self.destination)
        journal.unlink()

    def clear(self) -> None:
        # Receipts go first, so that a kill in the middle leaves none for a file that is gone or foreign.
        for entry in sorted(self.root.iterdir(), key=lambda entry: not entry.name.startswith("job-")):
            if entry.is_dir():
                shutil.rmtree(entry)
            elif entry.name != "lock":
                entry.unlink()

    def tidy(self) -> None:
        """Leave nothing behind, unless a rerun could use it."""
        shutil.rmtree(self.root / "unfinished", ignore_errors=True)
        if not self.is_committing and not any(self.root.glob("job-*/*.safetensors")):
            self.clear()
            # From 3.30, filelock tries again if it has locked a deleted file, and deletes none as it lets go.
            (self.root / "lock").unlink()
            self.root.rmdir()


def _wait_for(lock: FileLock, on_wait: Callable[[], None], deadline: float) -> None:
    try:
        lock.acquire(blocking=False)
    except Timeout:
        on_wait()
        try:
            lock.acquire(timeout=max(0, deadline - time.monotonic()))
        except Timeout:
            raise TimeoutError(errno.ETIMEDOUT, "Another ckptfix is still writing it, and --wait is over") from None


@contextmanager
def locked_staging(
    destination: Path, patience: float = 0, on_wait: Callable[[], None] = lambda: None
) -> Iterator[Staging]:
    """Yield the work folder for DST, once no other process uses it. Raises TimeoutError after `patience` seconds."""
    deadline = time.monotonic() + patience
    while True:
        staging = Staging.of(destination)
        lock = FileLock(staging.root / "lock")
        try:
            staging.root.mkdir(parents=True, exist_ok=True)
            _wait_for(lock, on_wait, deadline)
        except (FileNotFoundError, FileExistsError):
            if not staging.root.parent.is_dir() or staging.root.is_file() or staging.root.is_symlink():
                raise
            continue  # The last holder was removing the folder.
        try:
            if Staging.of(destination) == staging:  # The last holder may have changed where the work folder belongs.
                staging.finish_commit()
                yield staging
                return
        finally:
            with suppress(OSError):
                staging.tidy()
            lock.release()


def sweep(destination: Path) -> None:
    """Clear what a run that died after its commit left behind, which may be a whole replaced checkpoint."""
    with suppress(OSError):
        if Staging.of(destination).root.exists():
            with locked_staging(destination):
                pass
