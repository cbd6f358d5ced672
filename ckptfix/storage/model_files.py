"""Which of a folder's files belong to the model. An output is often published, so it gets no others."""

import re
from pathlib import Path

from ckptfix.storage import limits
from ckptfix.storage.checkpoint import CONFIG, MANIFEST, MODEL_CARD, ORDER_FILE
from ckptfix.storage.sources import TEMPLATE_FOLDER, Folder, Source

_KNOWN = re.compile(
    rf"""
    .+\.safetensors(\.index\.json)? | {MANIFEST} | {ORDER_FILE} | {MODEL_CARD}
    | ((generation|tokenizer|hf_quant|quant|quantize|quantization)_)?config\.json
    | (pre|image_|video_pre|audio_)?processor_config\.json
    | (tokenizer|vocab|tekken|added_tokens|special_tokens_map|chat_template|params|dtypes)\.json
    | (modules|sentence_bert_config|config_sentence_transformers)\.json
    | (vocab|merges|SYSTEM_PROMPT)\.txt | tokenizer\.model(\.v\d+)? | [\w.-]+\.(model|tiktoken)
    | ({TEMPLATE_FOLDER}/)?[^/]+\.jinja2?
    | recipe\.yaml | quant_log\.csv
    | (modeling|configuration|tokenization|\w*processing)_\w+\.py | \w+_parser\w*\.py
    | (?i:(licen[cs]e|notice|copying|(usage|use)_policy)([-_]\w+)*(\.(?!bak$|part$|tmp$|orig$)[a-z]+)?)
    | (?i:(bias|explainability|privacy|safety)\.md)
    """,
    re.VERBOSE,
)
_SHOWN_BY_A_CARD = (".md", ".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf")
# A class in an auto_map, as "module.Class"; and a neighbour in Python, as `from .module` or `from . import module`.
_MODULE_IN_JSON = re.compile(r'"(\w+)\.\w+"')
_MODULE_IN_PYTHON = re.compile(r"^\s*(?:from\s+\.\s+import\s+|from\s+\.?|import\s+\.?)(\w+)", re.MULTILINE)


def _text(source: Source, file: str) -> str:
    return source.read(file, 0, min(source.sizes[file], limits.JSON_BYTES)).decode(errors="replace")


def _stays_with_a_model(link: Path, root: Path, homes: set[Path]) -> bool:
    """Whether a link may be followed. `homes` are the folders in which the weights lie."""
    first = link.parent / link.readlink()
    last = link.resolve()
    if last.is_relative_to(root):  # A known name must not bring a private file along.
        is_annexed = last.is_relative_to(root / ".git" / "annex")
        return is_annexed or last.name == link.name or bool(_KNOWN.fullmatch(last.name))
    folder = first.parent.resolve()
    is_hub_blob = folder.name == "blobs" and folder.parent.name.startswith("models--")  # It may be a link in turn.
    is_borrowed = first.name == link.name and any((folder / name).is_file() for name in (CONFIG, "tokenizer.json"))
    return is_hub_blob or is_borrowed or last.parent in homes


def _leading_outside(folder: Folder) -> set[str]:
    """List the files that are, or lie in, a link that leads away from the model."""
    weights = {file for file in folder.sizes if file == CONFIG or file.endswith(".safetensors")}
    homes = {folder.path(file).resolve().parent for file in weights}
    root = folder.root.resolve()

    def leads_outside(path: Path) -> bool:
        links = [link for link in (path, path.parent) if link != folder.root and link.is_symlink()]
        return not all(_stays_with_a_model(link, root, homes) for link in links)

    outside = {file for file in folder.sizes.keys() - weights if leads_outside(folder.path(file))}
    return {file for file in outside if not (folder.follows_links and is_read_by_engines(file))}


def is_read_by_engines(file: str) -> bool:
    """Whether a side file of this name bears on what is served, as the licence and the model card do not."""
    return bool(_KNOWN.fullmatch(file)) and file.endswith((".json", ".jinja", ".model", ".tiktoken", "merges.txt"))


def _imported_code(source: Source, known: set[str], present: set[str]) -> set[str]:
    """Return the Python files that the configs name, and those that they import in turn."""
    unclaimed = {file for file in present - known if file.endswith(".py")}
    unread = [file for file in known if file.endswith(("config.json", ".py"))]
    found: set[str] = set()
    while unread and unclaimed - found:
        file = unread.pop()
        pattern = _MODULE_IN_PYTHON if file.endswith(".py") else _MODULE_IN_JSON
        named = {f"{module}.py" for module in pattern.findall(_text(source, file))} & unclaimed - found
        found |= named
        unread += named
    return found


def model_files(source: Source) -> set[str]:
    """Return the weights, configs, tokenizer, custom code, licence and model card, with the pages that it shows."""
    present = set(source.sizes) - (_leading_outside(source) if isinstance(source, Folder) else set())
    known = set(filter(_KNOWN.fullmatch, present))
    pages = {file for file in present - known if file.lower().endswith(_SHOWN_BY_A_CARD)}
    card = _text(source, MODEL_CARD) if pages and MODEL_CARD in known else ""
    return known | {page for page in pages if page in card} | _imported_code(source, known, present)
