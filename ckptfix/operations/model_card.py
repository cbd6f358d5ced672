"""The output's README.md: what it now is, what it came from and how to serve it, above the source's own text."""

import codecs
import re
from collections.abc import Iterator

from ckptfix.engines.fleet import Fleet
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.remedies import shell_line
from ckptfix.reports.words import printable
from ckptfix.storage.sources import Place
from ckptfix.targets.candidate import Candidate

_START, _END = b"<!-- ckptfix: this section is written anew by each conversion -->", b"<!-- end of ckptfix -->"
_SECTION = re.compile(re.escape(_START) + rb".*?" + re.escape(_END) + rb"(?:\r?\n){0,2}", re.DOTALL)
_FRONT_MATTER = re.compile(rb"\s*---[ \t]*\r?\n(?:.*?\n)??---[ \t]*(?:\r?\n|\Z)", re.DOTALL)
_FIDELITIES = {
    "exact": "Every weight has the value that it had there.",
    "rounding": "The weights differ from that checkpoint's only by rounding.",
    "lossy": "The conversion was lossy: some weights or scales differ from that checkpoint's.",
}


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


def model_card(candidate: Candidate, source_name: str, original: bytes) -> bytes:
    """Return the card. The Hub reads a card's metadata only at its very top, so that stays there."""
    original = _SECTION.sub(b"", original.removeprefix(codecs.BOM_UTF8))
    front_matter = _FRONT_MATTER.match(original)
    cut = front_matter.end() if front_matter else 0
    head, text = original[:cut].strip() + b"\n\n" if cut else b"", original[cut:].lstrip(b"\r\n")
    section = _section(candidate, source_name)
    if text:
        section += "\n\nThe text below is the source's, and describes the model before this conversion."
    return head + b"\n\n".join([_START, section.encode(), _END]) + (b"\n\n" + text if text else b"\n")
