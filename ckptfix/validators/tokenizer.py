"""Whether the tokenizer, the stop tokens and the chat template parse, and fit the model's vocabulary."""

import re
from collections.abc import Iterator
from typing import Any

from ckptfix.findings import Finding, Refusal, finding
from ckptfix.mappers.reading import Reading
from ckptfix.storage.checkpoint import CONFIG, GENERATION_CONFIG, MANIFEST, odd_encoding, read_document
from ckptfix.storage.documents import section, texts, whole_number
from ckptfix.storage.model_files import model_files
from ckptfix.storage.sources import TEMPLATE_FOLDER, Source
from ckptfix.validators.side_files import (
    TEMPLATES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    TOKENIZERS,
    stop_tokens,
    usable_files,
)

TOKENIZER = "tokenizer.json"
_WEB_PAGE = re.compile(r"\s*<(!doctype |html)", re.IGNORECASE)
# transformers adds {% generation %} to Jinja. It compiles as an `if` does.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def text_of(source: Source, file: str) -> str:
    """Read a side file in whatever encoding it has."""
    return source.read(file, 0, source.sizes[file]).decode(odd_encoding(source, file) or "utf-8", "replace")


def _parse_tokenizer(source: Source) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(text_of(source, TOKENIZER))


def read_tokenizer(source: Source) -> Any:
    """Return the checkpoint's tokenizer.json, parsed, or None if it has none that parses."""
    try:
        return _parse_tokenizer(source) if TOKENIZER in source.sizes else None
    except Exception:  # The library raises nothing narrower.
        return None


def _vocabulary(reading: Reading) -> int | None:
    model = reading.model
    rows = [model.matrices[slot.name].shape[0] for slot in model.slots("embedding")]
    return whole_number(model.config.get("vocab_size")) or max(rows, default=None)


def _tokens_in_settings(source: Source) -> set[str]:
    """Return those that tokenizer_config.json adds, and those with which each prompt or answer may start or end."""
    settings = read_document(source, TOKENIZER_CONFIG) if TOKENIZER_CONFIG in usable_files(source) else {}
    tokens = [*section(settings, "added_tokens_decoder").values(), settings.get("bos_token"), settings.get("eos_token")]
    return set(texts([section(token).get("content", token) for token in tokens]))


def _check_tokenizer(reading: Reading, source: Source) -> Iterator[Finding]:
    vocabulary = _vocabulary(reading)
    try:
        tokenizer = _parse_tokenizer(source)
    except OSError:
        raise
    except Exception as error:
        yield finding("tokenizer-invalid", TOKENIZER, f"The tokenizer does not parse: {str(error)[:150]}.")
        return
    known = tokenizer.get_vocab()
    added = _tokens_in_settings(source) - known.keys()  # transformers gives these the next ids.
    numbers = [*known.values(), *range(len(known), len(known) + len(added))]
    beyond = [number for number in numbers if vocabulary and number >= vocabulary]
    if beyond:
        detail = f"The tokenizer has ids up to {max(beyond):,}, and the model has {vocabulary:,} tokens."
        # A text-only model may keep the tokenizer of its multimodal sibling, with a token for images.
        is_known = reading.model.architecture.family.is_inferred and min(beyond) >= tokenizer.get_vocab_size(False)
        yield finding("tokenizer-too-large", TOKENIZER, detail, severity="warning" if is_known else None)


def _templates(source: Source, files: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each template that the engine would use, with its file. One in a file of its own overrules the config's."""
    own = [file for file in files if file == TEMPLATES[0] or file.startswith(f"{TEMPLATE_FOLDER}/")]
    for file in own:
        try:
            yield file, source.read(file, 0, source.sizes[file]).decode(odd_encoding(source, file) or "utf-8")
        except UnicodeDecodeError:
            yield file, None
    if TEMPLATES[0] in own:
        return
    for file in (TOKENIZER_CONFIG, TEMPLATES[1]):
        template = read_document(source, file).get("chat_template") if file in files else None
        if isinstance(template, list):
            yield from ((file, section(entry).get("template")) for entry in template)
        elif template:
            yield file, template


def _check_template(file: str, template: Any) -> Iterator[Finding]:
    """The template is compiled, and never run."""
    import jinja2
    from jinja2 import nodes

    if not isinstance(template, str) or _WEB_PAGE.match(template):
        yield finding("chat-template-invalid", file, "The chat template is a web page, or is not text in UTF-8.")
        return
    plain = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", template)
    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"], optimized=False)
    try:
        tree = environment.parse(plain)
        environment.compile(tree)
    except (jinja2.TemplateSyntaxError, SyntaxError, ValueError, RecursionError) as error:
        reason = str(error).partition("\n")[0][:150].rstrip(".")
        yield finding("chat-template-invalid", file, f"The chat template does not compile: {reason}.")
        return
    if not any(name.name == "messages" for name in tree.find_all(nodes.Name)):
        yield finding("chat-template-invalid", file, "The chat template never reads the messages.", severity="warning")


def _check_documents(source: Source, files: list[str]) -> Iterator[Finding]:
    for file in files:
        if file in TOKENIZER_FILES and file.endswith(".json") and file != TOKENIZER:
            try:
                read_document(source, file)
            except Refusal as refusal:
                yield from refusal.findings


def _is_web_page(source: Source, file: str) -> bool:
    return bool(_WEB_PAGE.match(source.read(file, 0, 100).decode("latin-1")))


def check_tokenizer(reading: Reading, source: Source, quick: bool = False) -> Iterator[Finding]:
    """Report the faults in the tokenizer's files, which are those of `source`. With `quick`, only in the small ones."""
    files = sorted(usable_files(source))
    used = next((file for file in TOKENIZERS if file in source.sizes), None)
    if used and source.path(used) and (used not in files or _is_web_page(source, used)):
        yield finding("tokenizer-invalid", used, "The tokenizer is empty, a Git LFS pointer or a web page.")
        return
    documents = [file for file in files if not quick or file in (TOKENIZER_CONFIG, *TEMPLATES)]
    if unreadable := list(_check_documents(source, documents)):
        yield from unreadable
        return
    if TOKENIZER in files and not quick:
        yield from _check_tokenizer(reading, source)
    for file, template in _templates(source, files):
        yield from _check_template(file, template)


def _is_token(token: object, vocabulary: int) -> bool:
    number = whole_number(token)
    return number is not None and 0 <= number < vocabulary


def check_stop_token_range(reading: Reading) -> Iterator[Finding]:
    """Report stop tokens that the model can never write."""
    documents = reading.checkpoint.documents
    vocabulary = _vocabulary(reading)
    tokens = stop_tokens(documents)
    if vocabulary and (wrong := [token for token in tokens if not _is_token(token, vocabulary)]):
        file = GENERATION_CONFIG if "eos_token_id" in documents.get(GENERATION_CONFIG, {}) else CONFIG
        detail = f"eos_token_id has {ascii(wrong)[:80]}, and the model's tokens are 0 to {vocabulary - 1}."
        # A model that was cut down for tests keeps its family's stop tokens, and has no tokenizer to go with them.
        source = reading.checkpoint.source
        usual = reading.model.architecture.family.implied_stop_tokens
        is_cut_down = source and TOKENIZER not in source.sizes and any(token in wrong for token in usual)
        yield finding("stop-token-invalid", (file, "eos_token_id"), detail, severity="warning" if is_cut_down else None)


def check_encodings(source: Source) -> Iterator[Finding]:
    """Report the JSON files and templates that ckptfix reads and an engine does not."""
    files = [file for file in sorted(model_files(source)) if file != MANIFEST]
    if odd := [file for file in files if odd_encoding(source, file)]:
        yield finding("json-encoding", odd)
