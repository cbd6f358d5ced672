"""What DST holds: an earlier conversion, the state of its files, and what the user has put there."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from ckptfix.context import Context, Progress, Team
from ckptfix.findings import Finding, Refusal, errors, finding, usage_error
from ckptfix.manifest import Manifest, read_manifest
from ckptfix.operations.loading import load
from ckptfix.storage.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODEL_CARD,
    ORDER_FILE,
    QUANTIZATION_FILES,
    open_checkpoint,
)
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.seal import has_seal, seal_of
from ckptfix.storage.sources import Folder, Source
from ckptfix.storage.staging import occupants
from ckptfix.storage.writer import hash_file, hash_planned
from ckptfix.targets import RECIPE_REVISION
from ckptfix.validators.hashes import check_hashes, holds_weights, is_broken

_DESCRIPTIONS = (CONFIG, INDEX, ORDER_FILE, *QUANTIZATION_FILES)
"""The files that say what the weights are. With one of them changed or added, DST is another checkpoint."""


def check_separate(destination: Path, source: Source, role: str) -> None:
    """Refuse a DST that is inside the source, or that holds it."""
    if not isinstance(source, Folder):
        return
    root = source.root.resolve()
    fix = "Choose a DST elsewhere; the source is never written to."
    if destination.is_relative_to(root):
        raise usage_error(str(destination), f"DST is {role}, or inside it.", fix)
    if any(path.resolve().is_relative_to(destination) for path in (root, *map(source.path, source.sizes))):
        raise usage_error(str(destination), f"{role} is inside DST, or links to files there.", fix)


def earlier_conversion(destination: Path) -> Manifest | None:
    """Read DST's manifest, or return None if DST is absent or empty. Raises Refusal if ckptfix did not write it."""
    if not (present := occupants(destination)):
        return None
    if (manifest := read_manifest(Folder(destination))) is None:
        raise Refusal(finding("destination-occupied", (str(destination), *sorted(present)[:10])))
    return manifest


def edited_card(destination: Path, manifest: Manifest | None) -> bytes | None:
    """Return DST's model card if the user wrote or changed it, so that a new conversion keeps their text."""
    if manifest is None or not (path := destination / MODEL_CARD).is_file():
        return None
    record = manifest.files.get(MODEL_CARD)
    return None if record and hash_file(path) == record.xxh3_128 else path.read_bytes()


@dataclass(frozen=True)
class Condition:
    """The state of an output's files."""

    damage: str | None = None
    """Why they are no longer that output."""
    edits: list[Finding] = field(default_factory=list)
    """Warnings of the side files that the user has edited, and may."""
    seal: int = 0
    was_sealed: bool = False
    """Whether an earlier run of this recipe found these very files current."""


def seal_for(destination: Path, manifest: Manifest) -> int:
    """Return the seal of an output as it is now. The other files are small, and are hashed at every rerun."""
    return seal_of(destination, filter(holds_weights, manifest.files), (manifest.files, RECIPE_REVISION))


def _misleading_strays(folder: Folder, manifest: Manifest) -> list[str]:
    """List the files that ckptfix did not write, and that a loader could take for part of the checkpoint."""

    def could_mislead(file: str) -> bool:
        if file == GENERATION_CONFIG:
            return is_broken(folder, file)
        return file in _DESCRIPTIONS or (file.startswith("model") and holds_weights(file))

    return [file for file in folder.sizes if file not in manifest.files and could_mislead(file)]


def _misleads(folder: Folder, stray: str) -> bool:
    """Another export's shard is ignored where the index has all its tensors, and taken in where it has not."""
    try:
        return not stray.endswith(".safetensors") or bool(errors(open_checkpoint(folder, headers_only=True).findings))
    except Refusal:
        return True


def condition_of(destination: Path, manifest: Manifest, context: Context) -> Condition:
    """Check DST's files. The weights are hashed unless their seal shows that nothing has touched them."""
    folder = Folder(destination)
    if gone := [file for file in manifest.files if file not in folder.sizes and file != MODEL_CARD]:
        return Condition(f"a file that is gone ({gone[0]})")
    if strays := [file for file in _misleading_strays(folder, manifest) if _misleads(folder, file)]:
        return Condition(f"an added file that a loader would read ({strays[0]})")
    seal = seal_for(destination, manifest)
    was_sealed = has_seal(destination, seal)
    findings = check_hashes(folder, manifest, None, was_sealed, context)
    if changed := [item for item in findings if item.severity == "error" or item.where[0] in _DESCRIPTIONS]:
        return Condition(f"a file that has since changed ({changed[0].where[0]})")
    if manifest.options.get("link"):
        shared = [item.where[0] for item in findings if (destination / item.where[0]).stat().st_nlink > 1]
        if shared:
            return Condition(f"a linked file that has since changed ({shared[0]})")
    return Condition(None, findings, seal, was_sealed)


def _edited_files(folder: Folder, manifest: Manifest) -> list[str]:
    """List the files of an output that were changed with no harm, which makes them the user's work."""
    model = None
    with suppress(Refusal):
        model = load(folder, headers_only=True).model
    findings = check_hashes(folder, manifest, model, True, Context(Team(1), Progress()))
    damaged = {item.where[0] for item in errors(findings)}
    return sorted({item.where[0] for item in findings} & folder.sizes.keys() - damaged)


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
        folder = Folder(destination)
        planned = {file.name: file for file in files}
        strays = _misleading_strays(folder, old)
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

        return cls(destination, kept_as(strays), kept_as(_edited_files(folder, old)))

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
