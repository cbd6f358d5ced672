"""Keep what the user has put into DST when a conversion replaces it."""

import errno
import os
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.operations.integrity import edited_files, misleading_strays
from ckptfix.storage.checkpoint import MODEL_CARD
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Folder
from ckptfix.storage.writer import hash_file, hash_planned
from ckptfix.workers import Team


def _holds(path: Path, file: PlannedFile | None) -> bool:
    """Whether the user's file is just what would be written, as a tokenizer copied from the original model is."""
    if file is None or not path.is_file() or path.stat().st_size != file.size:
        return False
    return hash_file(path) == hash_planned(file, Team(1), lambda count: None)


def _free_name(destination: Path, file: str) -> str:
    names = (f"{file}.yours" + (f".{number}" if number > 1 else "") for number in count(1))
    return next(name for name in names if not os.path.lexists(destination / name))


@dataclass(frozen=True)
class UsersFiles:
    """The user's files that are in the way of a new conversion, each with the name that it is kept under."""

    destination: Path
    strays: dict[str, str]
    edited: dict[str, str]

    @classmethod
    def in_the_way(cls, destination: Path, old: Manifest, files: list[PlannedFile]) -> "UsersFiles":
        """Raises Refusal where one has the name of a new file: only the user knows which of the two should serve."""
        if not os.access(destination, os.W_OK):
            raise PermissionError(errno.EACCES, "DST is read-only", str(destination))
        folder, planned = Folder(destination), {file.name: file for file in files}
        strays = misleading_strays(folder, old)
        replaceable = {*old.files, *strays, MODEL_CARD}  # The new card has the user's text in it.

        def is_taken(name: str) -> bool:
            path = destination / name
            if path.is_dir() or (os.path.lexists(path.parent) and not path.parent.is_dir()):
                return True
            return os.path.lexists(path) and name not in replaceable and not _holds(path, planned[name])

        if taken := list(filter(is_taken, planned)):
            detail = "DST holds files or folders of yours under names that the new conversion needs."
            fix = "Move them out of DST, and run the command again; ckptfix never deletes what it did not write."
            raise Refusal(finding("destination-occupied", taken, detail, fix=fix))

        def kept_as(names: list[str]) -> dict[str, str]:
            differing = (name for name in names if not _holds(destination / name, planned.get(name)))
            return {name: _free_name(destination, name) for name in differing}

        return cls(destination, kept_as(strays), kept_as(edited_files(folder, old)))

    @property
    def findings(self) -> list[Finding]:
        names = [*self.strays.values(), *self.edited.values()]
        return [finding("files-set-aside", names)] if names else []

    def set_aside(self) -> None:
        """An edited file is copied, so that the old output stays whole until the commit."""
        for name, kept in self.strays.items():
            (self.destination / name).rename(self.destination / kept)
        for name, kept in self.edited.items():
            shutil.copy2(self.destination / name, self.destination / kept)
