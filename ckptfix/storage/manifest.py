"""ckptfix.json: what `convert` did, and a hash of each file that it wrote."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields

from ckptfix.findings import Refusal, finding
from ckptfix.storage.checkpoint import MANIFEST, read_document
from ckptfix.storage.documents import Document, encode_document
from ckptfix.storage.manifest_shape import first_misfit
from ckptfix.storage.sources import Source, belongs

FORMAT_VERSION = 1


@dataclass(frozen=True)
class FileRecord:
    """The size and hash of one written file."""

    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Manifest:
    """The contents of ckptfix.json."""

    ckptfix_version: str
    recipe_revision: int
    source: Document
    options: Document
    deployment: Document
    """As asked for. `result.deployment` is what the output was made for, which may be no engine."""
    original_sizes: Document
    steps: list[Document]
    result: Document
    files: dict[str, FileRecord]

    def encode(self) -> bytes:
        return encode_document({"format_version": FORMAT_VERSION, **asdict(self)})


def _invalid(detail: str | None = None) -> Refusal:
    return Refusal(finding("manifest-invalid", MANIFEST, detail))


def parse_manifest(document: Document) -> Manifest:
    """Check a manifest's version and the type of each of its values. Raises Refusal."""
    version = document.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise _invalid(f"ckptfix.json has format version {repr(version)[:20]}; this ckptfix reads {FORMAT_VERSION}.")
    if (place := first_misfit(document)) is not None:
        raise _invalid(f"In ckptfix.json, {place[:100]} is absent or of the wrong type.")
    files = {name: FileRecord(entry["size"], entry["xxh3_128"]) for name, entry in document["files"].items()}
    # `convert --force` deletes these names, so none may lead out of the folder.
    if any(not belongs(name) or name.startswith("/") or "\0" in name for name in files):
        raise _invalid("ckptfix.json lists a file that cannot belong to a checkpoint.")
    values: Document = {field.name: document[field.name] for field in fields(Manifest)} | {"files": files}
    return Manifest(**values)


def read_manifest(source: Source) -> Manifest | None:
    """Read the checkpoint's manifest, if it has one. Raises Refusal if it is damaged."""
    if MANIFEST not in source.sizes:
        return None
    try:
        document = read_document(source, MANIFEST)
    except Refusal as refusal:
        raise _invalid() from refusal
    return parse_manifest(document)
