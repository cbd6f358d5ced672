"""Whether DST's files are still those that `convert` wrote, judged by the checks of `verify`."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ckptfix.context import Context
from ckptfix.findings import Finding, Refusal, errors
from ckptfix.operations.loading import load
from ckptfix.progress import Progress
from ckptfix.storage.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MODEL_CARD,
    ORDER_FILE,
    QUANTIZATION_FILES,
    open_checkpoint,
)
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.seal import has_seal, seal_of
from ckptfix.storage.sources import Folder
from ckptfix.targets import RECIPE_REVISION
from ckptfix.validators.hashes import check_hashes, holds_weights, is_broken, with_edited_settings
from ckptfix.workers import Team

_DESCRIPTIONS = (CONFIG, INDEX, ORDER_FILE, *QUANTIZATION_FILES)
"""The files that say what the weights are. With one of them changed or added, DST is another checkpoint."""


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


def misleading_strays(folder: Folder, manifest: Manifest) -> list[str]:
    """List the files that ckptfix did not write, and that a loader could take for part of the checkpoint."""
    return [
        file
        for file in folder.sizes
        if file not in manifest.files
        and (
            file in _DESCRIPTIONS
            or (file.startswith("model") and holds_weights(file))
            or (file == GENERATION_CONFIG and is_broken(folder, file))
        )
    ]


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
    if strays := [file for file in misleading_strays(folder, manifest) if _misleads(folder, file)]:
        return Condition(f"an added file that a loader would read ({strays[0]})")
    seal = seal_for(destination, manifest)
    was_sealed = has_seal(destination, seal)
    findings = check_hashes(folder, manifest, was_sealed, context.team, context.progress)
    if changed := [item for item in findings if item.severity == "error" or item.where[0] in _DESCRIPTIONS]:
        return Condition(f"a file that has since changed ({changed[0].where[0]})")
    if manifest.options.get("link"):
        shared = [item.where[0] for item in findings if (destination / item.where[0]).stat().st_nlink > 1]
        if shared:
            return Condition(f"a linked file that has since changed ({shared[0]})")
    return Condition(None, findings, seal, was_sealed)


def edited_files(folder: Folder, manifest: Manifest) -> list[str]:
    """List the files of an output that were changed with no harm, which makes them the user's work."""
    findings = check_hashes(folder, manifest, True, Team(1), Progress())
    if any(item.where[0] == CONFIG for item in findings):
        with suppress(Refusal):
            findings = with_edited_settings(findings, load(folder, headers_only=True).model, manifest)
    damaged = {item.where[0] for item in errors(findings)}
    return sorted({item.where[0] for item in findings} & folder.sizes.keys() - damaged)
