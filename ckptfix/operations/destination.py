"""What DST holds, and whether it is the conversion that is being asked for."""

from dataclasses import asdict, dataclass
from pathlib import Path

import xxhash

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.storage.checkpoint import CONFIG, INDEX, MANIFEST, QUANTIZATION_FILES
from ckptfix.storage.documents import Document, encode_document
from ckptfix.storage.manifest import Manifest, read_manifest
from ckptfix.storage.sources import Folder, Source
from ckptfix.storage.staging import occupants
from ckptfix.targets import RECIPE_REVISION
from ckptfix.targets.options import Options
from ckptfix.validators.hashes import changed_files, holds_weights


@dataclass(frozen=True)
class Job:
    """Everything that decides the output's bytes."""

    source: Document
    options: Document
    deployment: Document

    @classmethod
    def of(cls, source: Source, reference: Source | None, options: Options, deployment: Deployment) -> "Job":
        described = {"name": portable_name(source), "stamp": source.stamp()}
        if reference:
            described["reference_stamp"] = reference.stamp()
        return cls(described, asdict(options), deployment.settings())

    def is_recorded_in(self, manifest: Manifest) -> bool:
        """Whether the source and the recipe are the manifest's. If not, the bytes may still come out the same."""
        return manifest.source == self.source and manifest.recipe_revision == RECIPE_REVISION

    @property
    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(encode_document({**asdict(self), "recipe": RECIPE_REVISION}))


def portable_name(source: Source) -> str:
    """Return a Hub id, or a folder's own name: replicas may mount one source at different paths."""
    return source.root.resolve().name if isinstance(source, Folder) and not source.commit else source.name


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


def why_stale(destination: Path, manifest: Manifest, job: Job, context: Context) -> str | None:
    """Why DST is not this job's output, leaving aside whether the source and the recipe are the same."""
    for before, now in ((manifest.options, job.options), (manifest.deployment, job.deployment)):
        if differing := [key for key in now if before.get(key) != now[key]]:
            return f"another --{differing[0].replace('_', '-')} ({str(before.get(differing[0]))[:60]})"
    folder, written = Folder(destination), (destination / MANIFEST).stat()
    # The manifest is written last, so only a file that is newer can have changed; hashing the rest would take minutes.
    statuses = {file: folder.path(file).stat() for file in manifest.files if file in folder.sizes}
    touched = [
        f for f, s in statuses.items() if s.st_mtime_ns >= written.st_mtime_ns or s.st_ctime_ns > written.st_ctime_ns
    ]
    changed = changed_files(folder, manifest, touched, context.team, context.progress)
    broken = [
        file
        for file in changed
        if holds_weights(file) or file in (CONFIG, INDEX, *QUANTIZATION_FILES) or file not in folder.sizes
    ]
    return f"a file that has since changed or gone ({broken[0]})" if broken else None


def stale(destination: Path, reason: str) -> Refusal:
    """Build the error for a DST that holds another conversion."""
    return Refusal(finding("destination-stale", str(destination), f"DST holds a conversion with {reason}."))
