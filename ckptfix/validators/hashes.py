"""Check a converted checkpoint's files against its manifest."""

from collections.abc import Iterable

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.models.model import RECORD, Model
from ckptfix.progress import Progress
from ckptfix.storage.checkpoint import CONFIG, MODEL_CARD, ORDER_FILE, read_document
from ckptfix.storage.documents import Document, section
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.sources import Source
from ckptfix.storage.writer import hash_file
from ckptfix.validators.reference import is_same_setting
from ckptfix.validators.side_files import usable_files
from ckptfix.workers import Team

# No tensor shows whether these are right, so an edit to one would turn sound bytes into garbage unseen.
_LAYOUT_KEYS = {"ckptfix": ("quant_method", "layout", "gate_up"), "humming": ("quant_method", "dtype")}


def layout_of(config: Document) -> Document:
    """Return the part of config.json that says what the bytes mean."""
    settings = section(config, "quantization_config")
    keys = _LAYOUT_KEYS.get(str(settings.get("quant_method")), ())
    return {**{key: settings.get(key) for key in keys}, RECORD: config.get(RECORD)}


def _check_layout(source: Source, manifest: Manifest) -> list[Finding]:
    try:
        now = layout_of(read_document(source, CONFIG)) if CONFIG in source.sizes else {}
    except Refusal:  # Reading the checkpoint reports that.
        return []
    edited = [key for key, value in section(manifest.result, "layout").items() if now and now.get(key) != value]
    detail = "Settings that say what the bytes mean were edited after ckptfix wrote them."
    return [finding("hash-mismatch", (CONFIG, *edited), detail)] if edited else []


def holds_weights(file: str) -> bool:
    """Whether a file of an output is one that its weights depend on."""
    return file.endswith(".safetensors") or file == ORDER_FILE


def changed_files(
    source: Source, manifest: Manifest, to_hash: Iterable[str], team: Team, progress: Progress
) -> list[str]:
    """Return the files that are absent or have another size, and those among `to_hash` whose bytes differ."""
    records = {file: record for file, record in manifest.files.items() if file != MODEL_CARD}  # That is the user's.
    changed = [file for file, record in records.items() if source.sizes.get(file) != record.size]
    paths = {file: path for file in to_hash if file in records and file not in changed and (path := source.path(file))}
    progress.start("Checking hashes", sum(source.sizes[file] for file in paths))
    digests = team.map(lambda path: hash_file(path, progress.advance), list(paths.values()))
    return changed + [
        file for file, digest in zip(paths, digests, strict=True) if digest != manifest.files[file].xxh3_128
    ]


def is_broken(source: Source, file: str) -> bool:
    """Whether a side file is empty or unreadable JSON, as no edit that was meant leaves it."""
    if file not in source.sizes:
        return False
    try:
        if file.endswith(".json"):
            read_document(source, file)
    except Refusal:
        return True
    return file not in usable_files(source)


def check_hashes(source: Source, manifest: Manifest, quick: bool, team: Team, progress: Progress) -> list[Finding]:
    """Report the files that differ from the manifest. With `quick`, the weight files are compared by size alone."""
    to_hash = [file for file in manifest.files if not (quick and holds_weights(file))]
    findings = [
        finding("hash-mismatch" if holds_weights(file) or is_broken(source, file) else "side-file-changed", file)
        for file in changed_files(source, manifest, to_hash, team, progress)
    ]
    return findings + _check_layout(source, manifest)


def _written_settings(model: Model, manifest: Manifest) -> Document:
    """The first release recorded no settings, but its config says what the epsilon was before padding."""
    original = section(model.record, "original")
    if "settings" in manifest.result or not isinstance(hidden := original.get("hidden_size"), int):
        return section(manifest.result, "settings")
    key = model.architecture.family.epsilon_keys[0]
    epsilon = original.get(key)
    return {key: epsilon * (hidden / model.architecture.sizes["hidden"])} if isinstance(epsilon, float) else {}


def with_edited_settings(findings: Iterable[Finding], model: Model, manifest: Manifest) -> list[Finding]:
    """Where config.json has changed, put an error in place of that warning for each setting that changes the output."""
    findings, changed = list(findings), finding("side-file-changed", CONFIG)
    if changed not in findings:
        return findings
    now, written = model.architecture.settings, _written_settings(model, manifest)
    edits = [
        finding(
            "setting-edited",
            (CONFIG, key),
            f"{key[:60]} is {str(now.get(key))[:60]}, and ckptfix wrote {str(written.get(key))[:60]}.",
        )
        for key in (now | written if "settings" in manifest.result else written)
        if not is_same_setting(now.get(key), written.get(key))
    ]
    if not edits and "settings" not in manifest.result:
        detail = "config.json was edited, and this manifest is too old to say whether that changes the output."
        edits = [finding("side-file-changed", CONFIG, detail, fix="To check its settings, pass --reference.")]
    return [item for item in findings if item != changed] + (edits or [changed])
