"""Check a converted checkpoint's files against its manifest."""

from ckptfix.context import Context
from ckptfix.findings import Finding, Refusal, finding
from ckptfix.manifest import Manifest
from ckptfix.models.model import RECORD, Model
from ckptfix.storage.checkpoint import CONFIG, MODEL_CARD, ORDER_FILE, read_document
from ckptfix.storage.documents import Document, section
from ckptfix.storage.sources import Source
from ckptfix.storage.writer import hash_file
from ckptfix.validators.reference import is_same_setting
from ckptfix.validators.side_files import usable_files

# No tensor shows whether these are right, so an edit to one would turn sound bytes into garbage unseen.
_LAYOUT_KEYS = {"ckptfix": ("quant_method", "layout", "gate_up"), "humming": ("quant_method", "dtype")}


def layout_of(config: Document) -> Document:
    """Return the part of config.json that says what the bytes mean."""
    settings = section(config, "quantization_config")
    keys = _LAYOUT_KEYS.get(str(settings.get("quant_method")), ())
    return {**{key: settings.get(key) for key in keys}, RECORD: config.get(RECORD)}


def _check_layout(source: Source, manifest: Manifest) -> list[Finding]:
    if CONFIG not in source.sizes:
        return []
    try:
        now = layout_of(read_document(source, CONFIG))
    except Refusal:  # Reading the checkpoint reports that.
        return []
    edited = [key for key, value in manifest.result.layout.items() if now.get(key) != value]
    detail = "Settings that say what the bytes mean were edited after ckptfix wrote them."
    return [finding("hash-mismatch", (CONFIG, *edited), detail)] if edited else []


def holds_weights(file: str) -> bool:
    """Whether a file of an output is one that its weights depend on."""
    return file.endswith(".safetensors") or file == ORDER_FILE


def _changed_files(source: Source, manifest: Manifest, quick: bool, context: Context) -> list[str]:
    """Return the files that are absent, or have another size or other bytes."""
    records = {file: record for file, record in manifest.files.items() if file != MODEL_CARD}  # That is the user's.
    changed = [file for file, record in records.items() if source.sizes.get(file) != record.size]
    to_hash = [file for file in records if file not in changed and not (quick and holds_weights(file))]
    paths = {file: path for file in to_hash if (path := source.path(file))}
    context.progress.start("Checking hashes", sum(source.sizes[file] for file in paths))
    digests = context.team.map(lambda path: hash_file(path, context.progress.advance), list(paths.values()))
    return changed + [file for file, digest in zip(paths, digests, strict=True) if digest != records[file].xxh3_128]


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


def _epsilon_as_written(model: Model) -> Document:
    """A padded model's config says what the epsilon was before padding."""
    original = section(model.record, "original")
    key = model.architecture.family.epsilon_keys[0] if original else ""
    hidden, epsilon = original.get("hidden_size"), original.get(key)
    if not (isinstance(hidden, int) and isinstance(epsilon, float)):
        return {}
    return {key: epsilon * (hidden / model.architecture.sizes["hidden"])}


def _check_edited_config(model: Model, recorded: Document | None) -> list[Finding]:
    """An edit is an error where it changes the model's output."""
    now = model.architecture.settings
    written = _epsilon_as_written(model) if recorded is None else dict.fromkeys(now) | recorded
    edits = []
    for key, value in written.items():
        if not is_same_setting(now.get(key), value):
            detail = f"{key[:60]} is {str(now.get(key))[:60]}, and ckptfix wrote {str(value)[:60]}."
            edits.append(finding("setting-edited", (CONFIG, key), detail))
    if not edits and recorded is None:
        detail = "config.json was edited, and this manifest is too old to say whether that changes the output."
        return [finding("side-file-changed", CONFIG, detail, fix="To check its settings, pass --reference.")]
    return edits or [finding("side-file-changed", CONFIG)]


def check_hashes(
    source: Source, manifest: Manifest, model: Model | None, quick: bool, context: Context
) -> list[Finding]:
    """Report the files that differ from the manifest. With `quick`, the weight files are compared by size alone."""
    findings = []
    for file in _changed_files(source, manifest, quick, context):
        if holds_weights(file) or is_broken(source, file):
            findings.append(finding("hash-mismatch", file))
        elif file == CONFIG and CONFIG in source.sizes and model:
            findings += _check_edited_config(model, manifest.result.settings)
        else:
            findings.append(finding("side-file-changed", file))
    return findings + _check_layout(source, manifest)
