"""ckptfix.json: what `convert` did, and a hash of each file that it wrote."""

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from typing import Any

from ckptfix.findings import Refusal, finding
from ckptfix.storage.checkpoint import MANIFEST, read_document
from ckptfix.storage.documents import Document, encode_document, section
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


def _file_record(name: str, entry: Any) -> FileRecord:
    size, digest = section(entry).get("size"), section(entry).get("xxh3_128")
    # `convert --force` deletes these names, so none may lead out of the folder.
    if not belongs(name) or name.startswith("/") or type(size) is not int or not isinstance(digest, str):
        raise _invalid()
    return FileRecord(size, digest)


def read_manifest(source: Source) -> Manifest | None:
    """Read the checkpoint's manifest, if it has one. Raises Refusal if it is damaged."""
    if MANIFEST not in source.sizes:
        return None
    try:
        document = read_document(source, MANIFEST)
    except Refusal as refusal:
        raise _invalid() from refusal
    if document.get("format_version") != FORMAT_VERSION:
        version = repr(document.get("format_version"))[:20]
        raise _invalid(f"ckptfix.json has format version {version}; this ckptfix reads {FORMAT_VERSION}.")
    kinds = {"ckptfix_version": str, "recipe_revision": int, "steps": list}
    values = {field.name: document.get(field.name) for field in fields(Manifest)}
    if not all(isinstance(value, kinds.get(name, dict)) for name, value in values.items()):
        raise _invalid()
    files = {name: _file_record(name, entry) for name, entry in document["files"].items()}
    return Manifest(**{**values, "files": files})  # type: ignore[arg-type]
