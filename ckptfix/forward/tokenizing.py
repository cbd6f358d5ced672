"""Text and chats to token ids, from tokenizer.json and the chat template. A tokenizer's own Python is never run."""

from dataclasses import dataclass
from typing import Any

from ckptfix.findings import Refusal
from ckptfix.storage.checkpoint import read_document
from ckptfix.storage.documents import Document, section
from ckptfix.storage.sources import Source
from ckptfix.validators.side_files import TOKENIZER_CONFIG
from ckptfix.validators.tokenizer import read_tokenizer, text_of

_TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# Some templates write today's date, which would change every figure from one day to the next.
_FIXED_DATE = "{% macro strftime_now(format) %}2025-08-05{% endmacro %}"


class TemplateError(Exception):
    """The chat template cannot be applied. The message says why."""


@dataclass(frozen=True)
class Encoder:
    """Turns texts and chats into token ids."""

    tokenizer: Any
    template: str | None
    special_tokens: dict[str, str]

    def text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text.encode(errors="replace").decode()).ids)

    def chat(self, messages: list[Document]) -> tuple[list[int], int, int]:
        """The ids, and where the last message's own text starts and ends among them."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if self.template is None:
            raise TemplateError("the checkpoint has no chat template")
        try:  # transformers renders it in Jinja's sandbox, as the engine will.
            (rendered,), _ = render_jinja_template(
                [messages], chat_template=_FIXED_DATE + self.template, **self.special_tokens
            )
        except Exception as error:  # A template may raise anything.
            raise TemplateError(f"the chat template fails with {type(error).__name__}: {str(error)[:100]}") from error
        answer = messages[-1]["content"].strip()
        if not answer or (start := rendered.rfind(answer)) < 0:
            raise TemplateError("the chat template leaves out the last message")
        encoding = self.tokenizer.encode(rendered.encode(errors="replace").decode(), add_special_tokens=False)
        first = sum(end <= start for _, end in encoding.offsets)
        return list(encoding.ids), first, sum(begin < start + len(answer) for begin, _ in encoding.offsets)


def _settings(source: Source) -> Document:
    try:
        return read_document(source, TOKENIZER_CONFIG) if TOKENIZER_CONFIG in source.sizes else {}
    except Refusal:  # A chat format is then not known, and the texts go as they are.
        return {}


def _template(source: Source) -> str | None:
    if source.sizes.get(_TEMPLATE):
        return text_of(source, _TEMPLATE)
    template = _settings(source).get("chat_template")
    if isinstance(template, list):
        template = next(
            (entry.get("template") for entry in map(section, template) if entry.get("name") == "default"), None
        )
    return template if isinstance(template, str) else None


def _tokenizer(source: Source) -> Any:
    if (tokenizer := read_tokenizer(source)) is None:
        return None
    try:
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode("Is it usable?")
    except Exception:  # The library raises nothing narrower.
        return None
    return tokenizer


def find_encoder(sources: list[Source]) -> Encoder | None:
    """Build an encoder from the first usable tokenizer among `sources`, and the first chat template."""
    for source in sources:
        if tokenizer := _tokenizer(source):
            settings = _settings(source)
            tokens = {name: section(settings, name).get("content", settings.get(name)) for name in _SPECIAL_TOKENS}
            special = {name: token for name, token in tokens.items() if isinstance(token, str)}
            return Encoder(tokenizer, next(filter(None, map(_template, sources)), None), special)
    return None
