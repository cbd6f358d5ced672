"""Where a checkpoint's files are: a local folder, or a Hub repository of which only parts are fetched."""

import errno
import os
import stat
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import xxhash

from ckptfix.findings import Finding

PathLike = str | os.PathLike[str]
Inode = tuple[int, int]
"""A file's device and number."""
TEMPLATE_FOLDER = "additional_chat_templates"
# Weights in other containers would only bloat the output, and a pickle is never opened.
FOREIGN_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".gguf", ".onnx", ".h5", ".msgpack", ".bin.index.json")


class Place(NamedTuple):
    """Where an engine finds a checkpoint."""

    name: str
    """A folder, or a Hub id."""
    revision: str | None = None


class Source(Protocol):
    """The files of a checkpoint, wherever they are."""

    name: str
    sizes: dict[str, int]
    """The size of each file that belongs to the checkpoint."""
    dangling: list[str]
    place: Place

    def path(self, file: str) -> Path | None:
        """None where the file is not on this machine."""

    def read(self, file: str, offset: int, count: int) -> bytes: ...

    def stamp(self, linked: Container[Inode] = ()) -> str:
        """Text that changes whenever any file does. An output shares the `linked` files, and watches those itself."""

    def download(self) -> "Folder":
        """The same checkpoint, whole, on this machine."""


def name_of(place: Place) -> str:
    """Spell a place as ckptfix takes it."""
    return f"{place.name}@{place.revision}" if place.revision else place.name


def belongs(file: str) -> bool:
    """Whether a path inside a model's folder is part of the checkpoint, as `original/` and `._*` are not."""
    folder, _, name = file.rpartition("/")
    return folder in ("", TEMPLATE_FOLDER) and name[:1] not in (".", "") and not name.endswith(FOREIGN_WEIGHTS)


class Folder:
    """A checkpoint on this machine."""

    follows_links = False
    """Whether a copy gets what the engine reads, wherever a link to it leads. That is for a copy that stays private."""

    def __init__(
        self, root: Path, place: Place | None = None, commit: str | None = None, note: Finding | None = None
    ) -> None:
        self.root = root
        self.place = place or Place(str(root))
        self.commit = commit
        self.name = name_of(self.place)
        self.note = note
        self.sizes: dict[str, int] = {}
        self.dangling: list[str] = []
        for file in self._files():
            try:
                status = (root / file).stat()
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ELOOP):
                    raise
                self.dangling.append(file)
                continue
            if stat.S_ISREG(status.st_mode):
                self.sizes[file] = status.st_size

    def _files(self) -> list[str]:
        files = [entry.name for entry in self.root.iterdir()]
        if (self.root / TEMPLATE_FOLDER).is_dir():
            files += [f"{TEMPLATE_FOLDER}/{entry.name}" for entry in (self.root / TEMPLATE_FOLDER).iterdir()]
        return sorted(filter(belongs, files))

    def path(self, file: str) -> Path:
        return self.root / file

    def read(self, file: str, offset: int, count: int) -> bytes:
        with self.path(file).open("rb") as stream:
            stream.seek(offset)
            return stream.read(count)

    def download(self) -> "Folder":
        return self

    def stamp(self, linked: Container[Inode] = ()) -> str:
        if self.commit:
            return self.commit
        facts = []
        for file in self._files():
            if self.path(file).is_file():
                status = self.path(file).stat()
                # The change time catches an edit that restored the size and the modification time. Linking moves it.
                changed = () if (status.st_dev, status.st_ino) in linked else (status.st_ctime_ns,)
                facts.append((file, status.st_size, status.st_mtime_ns, *changed))
        return xxhash.xxh3_128_hexdigest(ascii(facts).encode())


def inodes_of(paths: Iterable[Path]) -> set[Inode]:
    """Identify these files, whatever their names."""
    return {(status.st_dev, status.st_ino) for status in map(Path.lstat, paths)}


def portable_name(source: Source) -> str:
    """Return a Hub id, or a folder's own name: replicas may mount one source at different paths."""
    return source.root.resolve().name if isinstance(source, Folder) and not source.commit else source.name
