"""What DST holds, and whether it is the conversion that is being asked for."""

from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.storage.checkpoint import MODEL_CARD
from ckptfix.storage.documents import Document, encode_document, section
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Folder, Inode, Source, portable_name
from ckptfix.storage.staging import occupants
from ckptfix.storage.writer import hash_file
from ckptfix.targets import RECIPE_REVISION
from ckptfix.targets.options import Options


@dataclass(frozen=True)
class Job:
    """Everything that decides the output's bytes."""

    source: Document
    options: Document
    deployment: Document

    @classmethod
    def of(
        cls, source: Source, reference: Source | None, options: Options, deployment: Deployment, linked: set[Inode]
    ) -> "Job":
        described = {"name": portable_name(source), "stamp": source.stamp(linked)}
        if reference:
            described["reference_stamp"] = reference.stamp(linked)
        return cls(described, asdict(options), deployment.settings())

    def has_source_of(self, manifest: Manifest) -> bool:
        """Whether the source is the manifest's, as it was then."""
        return all(manifest.source[key] == self.source[key] for key in ("name", "stamp"))

    def has_inputs_of(self, manifest: Manifest) -> bool:
        """Whether the reference is known too: one that was compared later was found to give the same bytes."""
        compared = section(manifest.result, "comparison", "reference").get("stamp")
        known = (manifest.source.get("reference_stamp"), *filter(None, [compared]))
        return self.has_source_of(manifest) and self.source.get("reference_stamp") in known

    def is_recorded_in(self, manifest: Manifest) -> bool:
        """Whether the inputs and the recipe are the manifest's. If not, the bytes may still come out the same."""
        return self.has_inputs_of(manifest) and manifest.recipe_revision == RECIPE_REVISION

    def identity(self, files: list[PlannedFile]) -> str:
        """Name this job for a rerun that resumes it. The engine's flags are not in a job, and can change its plan."""
        planned = {file.name: file.size for file in files}
        return xxhash.xxh3_128_hexdigest(encode_document({**asdict(self), "recipe": RECIPE_REVISION, "files": planned}))


def check_separate(destination: Path, source: Source, role: str) -> None:
    """Refuse a DST that is inside the source, or that holds it."""
    if not isinstance(source, Folder):
        return
    root, fix = source.root.resolve(), "Choose a DST elsewhere; the source is never written to."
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


def first_difference(before: Document, now: Document) -> str | None:
    """Name an option that had another value before, with that value."""
    for key in now:
        if before.get(key) != now[key]:
            option = "gpu" if key == "cards" else key.replace("_", "-")
            return f"another --{option} ({str(before.get(key))[:60]})"
    return None


def edited_card(destination: Path, manifest: Manifest | None) -> bytes | None:
    """Return DST's model card if the user wrote or changed it, so that a new conversion keeps their text."""
    if manifest is None or not (path := destination / MODEL_CARD).is_file():
        return None
    record = manifest.files.get(MODEL_CARD)
    return None if record and hash_file(path) == record.xxh3_128 else path.read_bytes()


def stale(destination: Path, reason: str) -> Refusal:
    """Build the error for a DST that holds another conversion."""
    return Refusal(finding("destination-stale", str(destination), f"DST holds a conversion with {reason}."))
