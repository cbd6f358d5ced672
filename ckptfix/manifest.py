"""ckptfix.json: what `convert` did, and a hash of each file that it wrote."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.reports import Comparison, Fidelity, Step
from ckptfix.reports.behaviour import Recalibration, Restoration
from ckptfix.storage.checkpoint import MANIFEST, read_document
from ckptfix.storage.documents import Document, encode_document, section
from ckptfix.storage.sources import Source, belongs

FORMAT_VERSION = 1
_LEFT_OUT_IF_NONE = ("reference_stamp", "settings", "comparison", "recalibration", "restoration")


@dataclass(frozen=True)
class FileRecord:
    """The size and hash of one written file."""

    size: int
    xxh3_128: str


@dataclass(frozen=True)
class Stamp:
    """A checkpoint's name, and text that changes whenever one of its files does."""

    name: str
    stamp: str
    reference_stamp: str | None = None
    """For the source: that of the reference that it was converted with."""


@dataclass(frozen=True)
class StoredComparison:
    """A comparison that the output passed, and what it was made with."""

    reference: Stamp
    min_cosine: float | None
    findings: tuple[Finding, ...]
    not_checked: tuple[str, ...]
    summary: Comparison | None


@dataclass(frozen=True)
class _StoredDeployment:
    """What `StoredResult.deployment` must hold, or `verify` would judge another deployment and not say so."""

    vllm: str | None
    cards: str
    tp: int
    dp: int
    ep: bool
    moe_backend: str | None
    no_plugin: bool
    gpu_memory: int | None = None
    sglang: str | None = None


@dataclass(frozen=True, kw_only=True)
class StoredResult:
    """What came of the conversion. The remedies have no paths, since replicas mount DST in different places."""

    target: str
    fidelity: Fidelity
    added_error: float | None
    changed: bool
    findings: tuple[Finding, ...]
    guessed_repairs: tuple[Finding, ...]
    """The warnings of values that were guessed on the way to this output."""
    layout: Document
    """The part of config.json that says what the bytes mean."""
    settings: Document | None = None
    """Those of config.json that change the model's output. 0.1.0 recorded none."""
    guessed: tuple[str, ...]
    """The deployment's settings that were only assumed."""
    deployment: Document
    """What the output was made for, which may be no engine."""
    worked_around: dict[str, list[str]]
    """For each GPU, the rules that the printed command avoids."""
    comparison: StoredComparison | None = None
    recalibration: Recalibration | None = None
    restoration: Restoration | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of ckptfix.json."""

    ckptfix_version: str
    recipe_revision: int
    source: Stamp
    options: Document
    deployment: Document
    """As asked for. An older manifest lacks the settings that came later."""
    original_sizes: dict[str, int]
    steps: tuple[Step, ...]
    result: StoredResult
    files: dict[str, FileRecord]

    def encode(self) -> bytes:
        def stored(pairs: list[tuple[str, Any]]) -> Document:
            return {name: value for name, value in pairs if value is not None or name not in _LEFT_OUT_IF_NONE}

        return encode_document({"format_version": FORMAT_VERSION, **asdict(self, dict_factory=stored)})


def _as_changes(words: list[str], left_out: list[str]) -> Document:
    changes: Document = {}
    for flag, following in pairwise([*words, "--"]):
        if flag == "--undo":
            changes.setdefault(flag, []).append(following)
        elif flag.startswith("--"):
            changes[flag] = True if following.startswith("--") else following
    for flag in left_out:
        changes.setdefault(flag, None)
    return {flag.removeprefix("--").replace("-", "_"): value for flag, value in changes.items()}


def _upgrade_finding(stored: Document) -> None:
    """Up to 0.2.0 a remedy was kept only if it had a command, and that as the words of its options."""
    if remedy := stored.get("remedy"):
        command = remedy["command"]
        command["changes"] = _as_changes(command["options"], command["without"])
    stored.setdefault("how_to_fix", remedy or {"prose": stored["fix"]})


def upgrade(manifest: Document) -> None:
    """Bring the manifest of any release into today's shape."""
    result = manifest["result"]
    result["deployment"].setdefault("cards", result["deployment"]["gpu"])
    result.setdefault("worked_around", {})
    # 0.1.0 kept no list of guesses, and these words mark them among its findings.
    guesses = [item for item in result["findings"] if item["fix"] == "convert repaired it by a guess."]
    result.setdefault("guessed_repairs", guesses)
    comparison = section(result, "comparison")
    for item in (*result["findings"], *result["guessed_repairs"], *comparison.get("findings", ())):
        _upgrade_finding(item)
    # Up to 0.2.0 a figure that could not be measured was null.
    summary = section(comparison, "summary")
    for figures in (summary, *(layer["worst"] for layer in summary.get("layers", ()))):
        figures.update({name: math.nan for name, value in figures.items() if value is None and name != "expert"})
        for pair in figures.get("worst_rows", ()):
            pair[:] = [math.nan if value is None else value for value in pair]


@cache
def _validator(kind: type) -> Callable[[Document], Any]:
    from pydantic import TypeAdapter  # It is slow to import, and most sources have no manifest.

    return TypeAdapter(kind).validate_python


def _invalid(detail: str | None = None) -> Refusal:
    return Refusal(finding("manifest-invalid", MANIFEST, detail))


def read_manifest(source: Source) -> Manifest | None:
    """Read the checkpoint's manifest, if it has one. Raises Refusal if it is damaged."""
    if MANIFEST not in source.sizes:
        return None
    from pydantic import ValidationError

    try:
        document = read_document(source, MANIFEST)
    except Refusal as refusal:
        raise _invalid() from refusal
    version = document.get("format_version")
    if type(version) is not int or version != FORMAT_VERSION:
        raise _invalid(f"ckptfix.json has format version {repr(version)[:20]}; this ckptfix reads {FORMAT_VERSION}.")
    try:
        upgrade(document)
        manifest: Manifest = _validator(Manifest)(document)
        _validator(_StoredDeployment)(manifest.result.deployment)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise _invalid(f"In ckptfix.json, {place[:100]} is absent or of the wrong type.") from None
    except (AttributeError, KeyError, TypeError):
        raise _invalid("In ckptfix.json, the result or the deployment is absent or of the wrong type.") from None
    # `convert --force` deletes these names, so none may lead out of the folder.
    if any(not belongs(name) or name.startswith("/") or "\0" in name for name in manifest.files):
        raise _invalid("ckptfix.json lists a file that cannot belong to a checkpoint.")
    return manifest
