"""The files beside the weights that a server needs: tokenizer, chat template, custom code and stop tokens."""

from collections.abc import Iterator

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.models.architecture import Family, text_config_of
from ckptfix.remedies import Command, Remedy
from ckptfix.storage.checkpoint import CONFIG, GENERATION_CONFIG, read_document
from ckptfix.storage.documents import LFS_POINTER, Document, section, texts
from ckptfix.storage.sources import Source

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATES = ("chat_template.jinja", "chat_template.json")
TOKENIZER_FILES = (
    *TOKENIZERS,
    *TEMPLATES,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
_POINTER_BYTES = 200


def code_files(config: Document) -> list[str]:
    """Return the Python files that `auto_map` names. They are copied, never run."""
    classes = [value for part in (config, *config.values()) for value in section(part, "auto_map").values()]
    references = [reference for value in classes for reference in texts(value)]
    return sorted({reference.rpartition(".")[0] + ".py" for reference in references if "--" not in reference})


def usable_files(source: Source) -> dict[str, Source]:
    """Return the files that hold their contents, and not nothing or a Git LFS pointer to them."""

    def is_pointer(file: str, size: int) -> bool:
        if size >= _POINTER_BYTES or source.path(file) is None:
            return False
        return source.read(file, 0, size).startswith(LFS_POINTER)

    return {file: source for file, size in source.sizes.items() if size and not is_pointer(file, size)}


def _has_template(files: dict[str, Source]) -> bool:
    if any(name in files for name in TEMPLATES):
        return True
    if TOKENIZER_CONFIG not in files:
        return False
    try:
        return bool(read_document(files[TOKENIZER_CONFIG], TOKENIZER_CONFIG).get("chat_template"))
    except Refusal:
        return False


def holds_only_side_files(source: Source) -> bool:
    """Whether this is a tokenizer with no weights beside it."""
    has_weights = any(file.endswith(".safetensors") for file in (*source.sizes, *source.dangling))
    return not has_weights and any(name in source.sizes for name in TOKENIZERS)


def _absent(config: Document, files: dict[str, Source]) -> list[str]:
    absent = []
    if not any(name in files for name in TOKENIZERS):
        absent.append(TOKENIZERS[0])
    if not _has_template(files):
        absent.append(TEMPLATES[0])
    return absent + [name for name in code_files(config) if name not in files]


def check_side_files(
    config: Document, files: dict[str, Source], source: Source, reference: Source | None = None
) -> Iterator[Finding]:
    """Report absent or hollow side files. `files` are the usable ones, each with the checkpoint that it is in."""
    absent = _absent(config, files)
    left = _absent(config, usable_files(reference) | files) if reference and absent else absent
    if offered := [name for name in absent if name not in left]:
        fix = Remedy("Take it from the reference:", Command("convert", needs_reference=True))
        yield finding("side-file-missing", offered, fix=fix)
    if left:
        lacks_too = "The reference lacks it too. Copy it from the original model."
        yield finding("side-file-missing", left, fix=lacks_too if reference else None)
    unusable = {*source.sizes, *source.dangling} - usable_files(source).keys() - files.keys()
    if hollow := sorted(name for name in unusable if not name.endswith(".safetensors")):
        detail = "The file is empty, a Git LFS pointer, or a link to nothing."
        yield finding("side-file-missing", hollow, detail, fix="Download it: hf download ORG/NAME")


def stop_tokens(documents: dict[str, Document]) -> list[object]:
    """Return the tokens at which generation stops."""
    config = {**(text_config_of(documents[CONFIG]) or {}), **documents[CONFIG]}
    tokens = documents.get(GENERATION_CONFIG, {}).get("eos_token_id", config.get("eos_token_id"))
    return [token for token in (tokens if isinstance(tokens, list) else [tokens]) if token is not None]


def missing_stop_tokens(
    documents: dict[str, Document], family: Family, reference: Source | None = None
) -> list[object]:
    """Return the stop tokens that are absent: those that the reference has, and those that the family implies."""
    tokens = stop_tokens(documents)
    wanted: list[object] = []
    if reference:
        files = [file for file in (CONFIG, GENERATION_CONFIG) if file in reference.sizes]
        wanted += stop_tokens({CONFIG: {}} | {file: read_document(reference, file) for file in files})
    for token, implied in family.implied_stop_tokens.items():
        if token in (*tokens, *wanted) and implied not in wanted:
            wanted.append(implied)
    return [token for token in wanted if token not in tokens]


def check_stop_tokens(documents: dict[str, Document], family: Family) -> Iterator[Finding]:
    """Report the stop tokens that the family needs and the checkpoint lacks."""
    for token in missing_stop_tokens(documents, family):
        detail = f"{family.title}'s stop token for tool calls, {token}, is not in eos_token_id."
        yield finding("stop-token-missing", (GENERATION_CONFIG, "eos_token_id"), detail)


def check_stop_tokens_against(documents: dict[str, Document], family: Family, reference: Source) -> Iterator[Finding]:
    """Report the stop tokens that the reference has and the checkpoint lacks."""
    known = missing_stop_tokens(documents, family)
    if lost := [token for token in missing_stop_tokens(documents, family, reference) if token not in known]:
        detail = f"The reference has stop tokens that are gone here: {str(lost)[:80]}."
        fix = Remedy("Run:", Command("convert", needs_reference=True))
        yield finding("stop-token-missing", (GENERATION_CONFIG, "eos_token_id"), detail, fix=fix)


def check_hollow_reference(reference: Source | None) -> Iterator[Finding]:
    """Report a reference that has a config and no weights. It may be a failed download, meant for a comparison."""
    if reference and holds_only_side_files(reference) and CONFIG in reference.sizes:
        yield finding("reference-without-weights", "--reference")
