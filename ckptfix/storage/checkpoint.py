"""Open a checkpoint: its JSON files, and the tensors of all its shards under one set of names."""

import json
from dataclasses import dataclass, field
from functools import partial

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.storage import limits
from ckptfix.storage.arrays import Array, Shard, Stored
from ckptfix.storage.documents import Document, parse_document
from ckptfix.storage.header import read_header
from ckptfix.storage.sources import Source

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
INDEX = "model.safetensors.index.json"
MANIFEST = "ckptfix.json"
MODEL_CARD = "README.md"
ORDER_FILE = "ckptfix.order"
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quantization_config.json")
CONFIG_FILES = (CONFIG, GENERATION_CONFIG, *QUANTIZATION_FILES)


@dataclass
class Checkpoint:
    """Named arrays and the JSON that explains them, whether on disk or only planned."""

    tensors: dict[str, Array]
    documents: dict[str, Document]
    orders: dict[str, Array] = field(default_factory=dict)
    """The contents of ORDER_FILE: how `convert` reordered each expert's intermediate axis."""
    findings: list[Finding] = field(default_factory=list)
    source: Source | None = None
    has_data: bool = False
    """False where values must not be read: under --quick, on the Hub, and in a plan."""

    @property
    def config(self) -> Document:
        return self.documents[CONFIG]


def read_document(source: Source, file: str) -> Document:
    """Read one of the checkpoint's JSON files."""
    limits.enforce(source.sizes[file], limits.JSON_BYTES, "bytes", file)
    return parse_document(source.read(file, 0, source.sizes[file]), file)


def odd_encoding(source: Source, file: str) -> str | None:
    """Return the encoding of a JSON file or a template, unless that is UTF-8 with no byte-order mark."""
    if not file.endswith((".json", ".jinja")) or not 0 < source.sizes[file] <= limits.JSON_BYTES:
        return None
    encoding = json.detect_encoding(source.read(file, 0, 4))
    return None if encoding == "utf-8" else encoding


def _read_shard(source: Source, file: str) -> list[Stored]:
    return read_header(Shard(file, source.path(file)), source.sizes[file], partial(source.read, file))


def _read_index(source: Source, findings: list[Finding]) -> dict[str, str] | None:
    if INDEX not in source.sizes:
        return None
    try:
        index = read_document(source, INDEX).get("weight_map")
    except Refusal as refusal:
        if refusal.findings[0].code == "limit-exceeded":
            raise
        index = None
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        findings.append(finding("index-mismatch", INDEX, "The index is not a JSON map from tensors to files."))
        return None
    limits.enforce(len(index), limits.TENSORS, "tensors", INDEX)
    files = {file: file for file in index.values()}
    if unsafe := sorted(file for file in files if "/" in file or "\\" in file or file in ("", ".", "..")):
        raise Refusal(finding("index-unsafe", (INDEX, *unsafe)))
    for name, file in index.items():  # One string for each file, and not one for each of its tensors.
        index[name] = files[file]
    return index


class _Found:
    """The first tensor of each name, and all the copies of those that are repeated."""

    def __init__(self) -> None:
        self.tensors: dict[str, Stored] = {}
        self.copies: dict[str, list[Stored]] = {}

    def add(self, tensors: list[Stored], file: str) -> None:
        for tensor in tensors:
            if (first := self.tensors.setdefault(tensor.name, tensor)) is not tensor:
                self.copies.setdefault(tensor.name, [first]).append(tensor)
        limits.enforce(len(self.tensors), limits.TENSORS, "tensors", file)


def _read_listed_shards(source: Source, files: list[str]) -> _Found:
    """Every bad file is reported, not just the first."""
    found = _Found()
    failures: list[Finding] = []
    for file in files:
        try:
            tensors = _read_shard(source, file)
        except Refusal as refusal:
            failures += refusal.findings
        else:
            found.add(tensors, file)
    if failures:
        raise Refusal(*failures)
    return found


def _adopt_unlisted_shard(source: Source, file: str, found: _Found, index: dict[str, str]) -> bool:
    """Take in a shard that the index forgot; a stale export or an adapter in the same folder is left out."""
    try:
        tensors = _read_shard(source, file)
    except Refusal:
        return False
    if any(tensor.name in found.tensors for tensor in tensors):
        return False
    if not file.startswith("model") and not any(tensor.name in index for tensor in tensors):
        return False
    found.add(tensors, file)
    return True


def _choose_copy(copies: list[Stored], indexed_file: str | None, has_data: bool) -> Stored | None:
    """The indexed copy; failing that, the only distinct one that is not all zeros."""
    copies = [copy for copy in copies if copy.shard.name == indexed_file] or copies
    if len(copies) == 1 or not has_data:
        return copies[0]
    filled = [copy for copy in copies if copy.shard.read(copy.offset, copy.nbytes).any()] or copies

    def contents(copy: Stored) -> tuple[str, tuple[int, ...], memoryview]:
        return copy.dtype, copy.shape, copy.shard.read(copy.offset, copy.nbytes).data

    return filled[0] if all(contents(copy) == contents(filled[0]) for copy in filled[1:]) else None


def _compare_with_index(tensors: dict[str, Stored], index: dict[str, str], source: Source) -> list[Finding]:
    lost = [name for name in index if name not in tensors]
    if absent := sorted({index[name] for name in lost} - source.sizes.keys()):
        raise Refusal(finding("shard-missing", absent))
    misplaced = [name for name, tensor in tensors.items() if index.get(name) != tensor.shard.name]
    by_detail = {
        "The index lists tensors that no shard holds.": lost,
        "The index omits tensors, or places them in another shard.": misplaced,
    }
    return [finding("index-mismatch", names, detail) for detail, names in by_detail.items() if names]


def _read_tensors(source: Source, has_data: bool, findings: list[Finding]) -> dict[str, Stored]:
    index = _read_index(source, findings)
    present = [file for file in source.sizes if file.endswith(".safetensors")]
    limits.enforce(len(present), limits.SHARDS, "shards", source.name)
    listed = set(present if index is None else index.values())
    if dangling := [file for file in source.dangling if file in listed or (not index and ".safetensors" in file)]:
        raise Refusal(finding("shard-missing", dangling, "The shard is a link to a file that does not exist."))
    if not present and not index:
        raise Refusal(finding("shard-missing", source.name, "There is no .safetensors file; pickles are not read."))
    found = _read_listed_shards(source, [file for file in present if file in listed])
    for file in present:
        if file not in listed and not _adopt_unlisted_shard(source, file, found, index or {}):
            findings.append(finding("shard-ignored", file))
    for name, copies in found.copies.items():
        chosen = _choose_copy(copies, (index or {}).get(name), has_data)
        found.tensors[name] = chosen or copies[0]
        where = (name, *(copy.shard.name for copy in copies))
        findings.append(finding("tensor-duplicate" if chosen else "tensor-ambiguous", where))
    if index is not None:
        findings += _compare_with_index(found.tensors, index, source)
    return found.tensors


def open_checkpoint(source: Source, *, headers_only: bool = False) -> Checkpoint:
    """Read the JSON files and headers. Raises Refusal where they cannot be read; lesser faults go into `findings`."""
    if CONFIG not in source.sizes:
        raise Refusal(finding("config-missing", (CONFIG, source.name)))
    documents = {file: read_document(source, file) for file in CONFIG_FILES if file in source.sizes}
    findings: list[Finding] = []
    has_data = not headers_only and source.path(CONFIG) is not None
    tensors: dict[str, Array] = {**_read_tensors(source, has_data, findings)}
    orders = _read_shard(source, ORDER_FILE) if ORDER_FILE in source.sizes else []
    return Checkpoint(tensors, documents, {order.name: order for order in orders}, findings, source, has_data)
