"""Create files and folders that no one can read who cannot read their sources."""

import os
import stat
from collections.abc import Iterable
from pathlib import Path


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
