"""The files of an output: its shards, the side files that it takes along, and its model card."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import replace

from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Refusal
from ckptfix.models.architecture import Family
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.operations.launching import check_served_tokenizer
from ckptfix.remedies import shell_line
from ckptfix.reports import Step
from ckptfix.reports.words import printable
from ckptfix.storage.checkpoint import (
    CONFIG,
    GENERATION_CONFIG,
    INDEX,
    MANIFEST,
    MODEL_CARD,
    ORDER_FILE,
    QUANTIZATION_FILES,
)
from ckptfix.storage.documents import Document
from ckptfix.storage.model_files import model_files
from ckptfix.storage.plan import PlannedFile, plan_checkpoint, plan_copy, require_readable, unchanged_shards
from ckptfix.storage.sources import TEMPLATE_FOLDER, Folder, Place, Source, portable_name
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.conversion import Conversion
from ckptfix.validators import side_files
from ckptfix.validators.hashes import holds_weights

_REWRITTEN = (CONFIG, INDEX, MANIFEST, MODEL_CARD, ORDER_FILE, *QUANTIZATION_FILES)

_START, _END = b"<!-- ckptfix: this section is written anew by each conversion -->", b"<!-- end of ckptfix -->"
_SECTION = re.compile(re.escape(_START) + rb".*?" + re.escape(_END) + rb"(?:\r?\n){0,2}", re.DOTALL)
_FRONT_MATTER = re.compile(rb"\s*---[ \t]*\r?\n(?:.*?\n)??---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_FIDELITIES = {
    "exact": "Every weight has the value that it had there.",
    "rounding": "The weights differ from that checkpoint's only by rounding.",
    "lossy": "The conversion was lossy: some weights or scales differ from that checkpoint's.",
}


def _generation_config(
    conversion: Conversion, documents: dict[str, Document], reference: Source | None
) -> Document | None:
    """The file with its missing stop tokens added, or None where it can be copied."""
    # A source with no such file gets the reference's whole.
    donor = reference if GENERATION_CONFIG in documents else None
    if not (missing := side_files.missing_stop_tokens(documents, conversion.family, donor)):
        return None
    if donor and any(side_files.check_stop_tokens_against(documents, conversion.family, donor)):
        conversion.steps.append(Step("stop-token-missing", "Took stop tokens from the reference"))
    return {**documents.get(GENERATION_CONFIG, {}), "eos_token_id": [*side_files.stop_tokens(documents), *missing]}


def _folder_above(family: Family, source: Source) -> Source | None:
    """A model in its makers' own layout is a subfolder of the published one, which has the tokenizer."""
    if family.native and isinstance(source, Folder) and source.root.absolute().name == family.native.folder:
        return Folder(source.root.absolute().parent)
    return None


def _copyable_files(source: Source, own: set[str]) -> dict[str, Source]:
    return {file: owner for file, owner in side_files.usable_files(source).items() if file in own}


def _gather_side_files(
    conversion: Conversion, source: Source, own: set[str], reference: Source | None
) -> dict[str, Source]:
    """Return each file to copy, with the checkpoint that has it. Raises Refusal if the tokenizer is faulty."""
    config = conversion.source.checkpoint.config
    files = {
        file: owner
        for file, owner in _copyable_files(source, own).items()
        if file not in _REWRITTEN and not file.endswith((".safetensors", ".safetensors.index.json"))
    }
    code = side_files.code_files(config)
    lacks_code = any(file not in files for file in code)

    def is_wanted(file: str) -> bool:
        if file in (*side_files.TOKENIZER_FILES, *code, GENERATION_CONFIG) or file.startswith(f"{TEMPLATE_FOLDER}/"):
            return True
        return lacks_code and file.endswith(".py")  # Custom code may import its neighbours.

    if donor := reference or _folder_above(conversion.family, source):
        taken = [file for file in _copyable_files(donor, model_files(donor)) if file not in files and is_wanted(file)]
        if taken:
            origin = "reference" if reference else "folder above"
            conversion.steps.append(Step("side-files", f"Took {', '.join(taken)} from the {origin}"))
        files |= dict.fromkeys(taken, donor)

    owner = next((files[name] for name in side_files.TOKENIZER_FILES if name in files), source)
    faults = check_served_tokenizer(conversion.source, owner, conversion.deployment, quick=False)
    if conversion.blocking(faults):
        raise Refusal(*faults)
    conversion.notes += faults
    conversion.notes += side_files.check_side_files(config, files, source, reference)
    return files


def _code(text: str) -> str:
    """Names come from checkpoints and paths, and must not become markup."""
    return "`" + re.sub(r"[`<>]", "_", printable(text)) + "`"


def _serving(candidate: Candidate) -> Iterator[str]:
    deployment = candidate.conversion.deployment
    if not (deployment.has_engine and candidate.verdict.is_supported):
        yield "ckptfix has not judged whether any engine serves it."
        return
    if candidate.stored.dialect in PLUGIN_DIALECTS:
        yield "vLLM loads it only through the ckptfix plugin, so install ckptfix beside vLLM.\n"
    yield f"To serve it with {deployment.engine_title} {deployment.engine_version}, run this in its folder:\n\n```sh"
    cards: dict[str, list[str]] = {}
    for launch in Fleet.judge(candidate.stored, deployment.without_engine_flags()).launches(Place(".")):
        cards.setdefault(shell_line(launch.serve, launch.serve_env), []).append(launch.gpu)
    yield from (f"{line}    # on {', '.join(names)}" for line, names in cards.items())
    yield "```\n\nFor another engine release or GPU, `ckptfix verify .` says whether it serves, and gives the command."


def _section(candidate: Candidate, source_name: str) -> str:
    conversion, stored = candidate.conversion, candidate.stored
    formats = dict.fromkeys(matrix.format.describe() for matrix in stored.matrices.values() if not matrix.is_dense)
    held = f"weights in {', '.join(map(_code, formats))}" if formats else "no quantized weights"
    lines = [
        "## About this conversion\n",
        f"This is {_code(source_name)}, converted by ckptfix from the `{conversion.source.model.dialect}` layout to "
        f"`{conversion.target}`. It has {held}. {_FIDELITIES[conversion.fidelity]}\n",
        *(f"- {re.sub(r'[`<>*[]', '_', printable(step.description))}" for step in conversion.steps),
        *([""] if conversion.steps else []),
        *_serving(candidate),
    ]
    return "\n".join(lines)


def _model_card(candidate: Candidate, source_name: str, original: bytes) -> bytes:
    """Return the card. The Hub reads a card's metadata only at its very top, so that stays there."""
    original = _SECTION.sub(b"", original.removeprefix(codecs.BOM_UTF8))
    front_matter = _FRONT_MATTER.match(original)
    cut = front_matter.end() if front_matter else 0
    head = original[:cut].strip() + b"\n\n" if cut else b""
    text = original[cut:].lstrip(b"\r\n")
    section = _section(candidate, source_name)
    if text:
        section += "\n\nThe text below is the source's, and describes the model before this conversion."
    return head + b"\n\n".join([_START, section.encode(), _END]) + (b"\n\n" + text if text else b"\n")


def _with_sources(file: PlannedFile, source: Source) -> PlannedFile:
    """Note what the file is made from, where it is no mere copy."""
    if file.sources:
        return file
    if holds_weights(file.name):
        names = list(filter(holds_weights, source.sizes))
    else:
        names = [file.name if file.name in source.sizes else CONFIG]
    return replace(file, sources=tuple(filter(None, map(source.path, names))))


def plan_files(
    candidate: Candidate, source: Source, own: set[str], reference: Source | None, edited_card: bytes | None
) -> list[PlannedFile]:
    """Plan every file but the manifest. `own` are the source's files that belong to the model. Raises Refusal."""
    conversion = candidate.conversion
    checkpoint = candidate.checkpoint
    copied = _gather_side_files(conversion, source, own, reference)
    originals = dict(conversion.source.checkpoint.documents)
    if GENERATION_CONFIG not in own:
        originals.pop(GENERATION_CONFIG, None)
    if generation := _generation_config(conversion, originals, reference):
        checkpoint.documents[GENERATION_CONFIG] = generation

    link = conversion.options.link
    linked = unchanged_shards(conversion.source.checkpoint, checkpoint) if link else None
    files = plan_checkpoint(checkpoint, conversion.options.shard_bytes, linked)
    files += [plan_copy(copied[file], file, link) for file in sorted(copied) if file not in checkpoint.documents]
    require_readable(files, len(checkpoint.tensors))

    card = edited_card
    if card is None and MODEL_CARD in _copyable_files(source, own):
        card = source.read(MODEL_CARD, 0, source.sizes[MODEL_CARD])
    files.append(PlannedFile.of(MODEL_CARD, _model_card(candidate, portable_name(source), card or b"")))
    return [_with_sources(file, source) for file in files]
