"""The token ids that a forward pass or a probe runs on. A tokenizer's own Python is never run."""

import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from pathlib import Path
from typing import Any

from ckptfix.findings import Refusal, UsageError, usage_error
from ckptfix.forward.texts import EXCHANGES, Exchange
from ckptfix.models.architecture import Architecture
from ckptfix.storage.checkpoint import read_document
from ckptfix.storage.documents import Document, section, whole_number
from ckptfix.storage.sources import PathLike, Source
from ckptfix.validators.side_files import TOKENIZER_CONFIG
from ckptfix.validators.tokenizer import TOKENIZER, read_tokenizer, text_of

_TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
# Some templates write today's date, which would change every figure from one day to the next.
_FIXED_DATE = "{% macro strftime_now(format) %}2025-08-05{% endmacro %}"
MOST_IN_A_PROMPT = 2048
MOST_TOKENS = 1_000_000
_LOWEST_ORDINARY_TOKEN = 3
# transformers may hold chunk x heads x state floats for each token of a Mamba layer, and a sparse attention's indexer
# scores every pair of tokens for each head at once.
_COSTLY = re.compile(r"A_log$|\.indexer\.")
_LONGEST_IF_COSTLY = 512
_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_DEPTHS, _KEY = (375, 750, 1500, 3000), 16

_Prompt = tuple[tuple[int, ...], int]
"""Token ids, and the first of them that is scored."""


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
        start = rendered.rfind(answer)
        if not answer or start < 0:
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
        defaults = (entry for entry in map(section, template) if entry.get("name") == "default")
        template = next(defaults, {}).get("template")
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


@dataclass(frozen=True)
class Prompts:
    """The token ids of some prompts, and which of their predictions are scored."""

    ids: tuple[tuple[int, ...], ...]
    origin: str
    """`built-in`, `seeded` or `file`."""
    starts: tuple[int, ...] = ()
    """For each prompt, the first token whose prediction is scored: in a chat, that of the answer. By default, 1."""
    is_chat: bool = False
    why_not_chat: str | None = None
    """Where the checkpoint has a chat template that could not be used."""

    @property
    def lengths(self) -> list[int]:
        return [len(prompt) for prompt in self.ids]

    @property
    def flat(self) -> list[int]:
        return [token for prompt in self.ids for token in prompt]

    @property
    def is_text(self) -> bool:
        return self.origin != "seeded"

    def _with_starts(self) -> Iterator[_Prompt]:
        return zip(self.ids, self.starts or [1] * len(self.ids), strict=True)

    def counted(self) -> list[bool]:
        """For each position, whether its prediction counts: not within a chat's question and system message."""
        return [place + 1 >= start for prompt, start in self._with_starts() for place in range(len(prompt))]

    def targets(self) -> list[int]:
        """For each position, the token that it should predict, or -1 where none is scored."""
        following = [token for prompt in self.ids for token in (*prompt[1:], -1)]
        return [token if counts else -1 for token, counts in zip(following, self.counted(), strict=True)]

    def batches(self, most_tokens: int) -> Iterator["Prompts"]:
        """Whole prompts in their order, so many at a time that memory stays bounded."""
        batch: list[_Prompt] = []
        size = 0
        for prompt, start in self._with_starts():
            if batch and size + len(prompt) > most_tokens:
                yield self.holding(batch)
                batch = []
                size = 0
            batch.append((prompt, start))
            size += len(prompt)
        yield self.holding(batch)

    def within(self, context: int | None) -> "Prompts":
        """The prompts, cut into pieces where they are longer than a model's context."""
        if context is None or context < 2:
            return self
        pieces = (
            (prompt[first : first + context], max(start - first, 1))
            for prompt, start in self._with_starts()
            for first in range(0, len(prompt) - 1, context)
        )
        return self.holding([(ids, start) for ids, start in pieces if start < len(ids)])

    def holding_out(self, one_in: int) -> tuple["Prompts", "Prompts"]:
        """Return most of the prompts, and apart from them every so many."""
        prompts = list(self._with_starts())
        held = prompts[::one_in]
        del prompts[::one_in]
        return self.holding(prompts), self.holding(held)

    def holding(self, prompts: list[_Prompt]) -> "Prompts":
        """Other prompts of the same kind."""
        return replace(self, ids=tuple(ids for ids, _ in prompts), starts=tuple(start for _, start in prompts))


def _wrong_file(detail: str) -> UsageError:
    fix = "Give one prompt a line, or a JSON list of texts, of lists of messages, or of lists of token ids."
    return usage_error("--prompts", detail, fix)


def read_prompts(path: PathLike | None) -> list[Any] | None:
    """Read a file of texts, chats or lists of ids. It is read before any weight, so that a wrong one fails at once."""
    if path is None:
        return None
    file = Path(path)
    if file.is_dir() or not file.exists():
        raise _wrong_file(f"{file} is not a file.")
    try:
        text = file.read_text("utf-8-sig")
        is_json = file.suffix == ".json" or text.lstrip().startswith("[")
        entries = json.loads(text) if is_json else [line for line in text.splitlines() if line.strip()]
    except (ValueError, RecursionError) as error:
        raise _wrong_file(f"{file} cannot be read as prompts: {error}.") from error
    if not (isinstance(entries, list) and entries and all(isinstance(entry, str | list) for entry in entries)):
        raise _wrong_file(f"{file} holds no list of prompts.")
    return entries


def _is_chat(entry: Any) -> bool:
    return isinstance(entry, list) and bool(entry) and all(isinstance(message, dict) for message in entry)


def _encode_chat(number: int, messages: list[Any], encoder: Encoder) -> _Prompt:
    if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
        raise _wrong_file(f"Each message of prompt {number} must have a role and a content, both text.")
    try:
        ids, start, end = encoder.chat(messages)
    except TemplateError as error:
        raise _wrong_file(f"Prompt {number} is a chat, and {error}.") from error
    return tuple(ids[:end]), max(start, 1)


def _encode(number: int, entry: Any, encoder: Encoder | None) -> list[_Prompt]:
    """A long text is cut into prompts. A line of one token predicts nothing, and is left out."""
    if not (isinstance(entry, str) or _is_chat(entry)):
        return [(tuple(entry), 1)]
    if encoder is None:
        raise _wrong_file(f"Prompt {number} is text, and the checkpoint has no usable {TOKENIZER}.")
    if not isinstance(entry, str):
        return [_encode_chat(number, entry, encoder)]
    ids = encoder.text(entry)
    return [(tuple(ids[start : start + MOST_IN_A_PROMPT]), 1) for start in range(0, len(ids) - 1, MOST_IN_A_PROMPT)]


def _from_file(entries: list[Any], encoder: Encoder | None, vocabulary: int, most_tokens: int) -> Prompts:
    prompts = []
    for number, entry in enumerate(entries, 1):
        for ids, start in _encode(number, entry, encoder):
            if not all(type(token) is int and 0 <= token < vocabulary for token in ids):
                raise _wrong_file(f"Prompt {number} must be token ids from 0 to {vocabulary - 1}.")
            if not 2 <= len(ids) <= MOST_IN_A_PROMPT:
                raise _wrong_file(f"Prompt {number} has {len(ids)} tokens; it must have 2 to {MOST_IN_A_PROMPT}.")
            prompts.append((ids, start))
    total = sum(len(ids) for ids, _ in prompts)
    if not 0 < total <= most_tokens:
        raise _wrong_file(f"The prompts have {total:,} tokens to predict from; 2 to {most_tokens:,} are taken.")
    return Prompts((), "file", is_chat=any(map(_is_chat, entries))).holding(prompts)


def _as_chats(encoder: Encoder, texts: Sequence[Exchange]) -> list[_Prompt]:
    prompts = []
    for question, answer, length in texts:
        if question is None:
            prompts.append((tuple(encoder.text(answer)[:length]), 1))
            continue
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids, start, end = encoder.chat(messages)
        if start > MOST_IN_A_PROMPT - length:
            raise TemplateError(f"the chat template puts {start:,} tokens before the answer")
        prompts.append((tuple(ids[: min(end, start + length)]), max(start, 1)))
    return prompts


def _built_in(encoder: Encoder, vocabulary: int, texts: Sequence[Exchange]) -> Prompts | None:
    """In the chat format where there is one, since a model trained on chats may predict raw text badly."""
    raw = tuple(tuple(encoder.text(exchange.answer)[: exchange.length]) for exchange in texts)
    # A toy tokenizer turns most words into one unknown token, which would reach few experts.
    plain = [encoder.text(exchange.answer)[: exchange.length] for exchange in EXCHANGES]
    if not all(len(set(ids)) > max(1, len(ids) // 8) for ids in plain) or max(chain(*raw)) >= vocabulary:
        return None
    if encoder.template is None:
        return Prompts(raw, "built-in")
    try:
        chats = Prompts((), "built-in", is_chat=True).holding(_as_chats(encoder, texts))
        if max(chats.flat) >= vocabulary:
            raise TemplateError("the chat template uses tokens that the model does not have")
    except TemplateError as error:
        return Prompts(raw, "built-in", why_not_chat=str(error))
    return chats


def longest_prompt(architecture: Architecture) -> int:
    """Return the most tokens that a model takes, and that transformers runs through it in little memory."""
    config = architecture.blueprint.config if architecture.blueprint else architecture.config
    longest = min(whole_number(config.get(key)) or MOST_TOKENS for key in _CONTEXT_KEYS)
    is_costly = not architecture.family.modules and any(map(_COSTLY.search, architecture.all_slots))
    return min(longest, _LONGEST_IF_COSTLY) if is_costly else longest


def prompts_for(
    architecture: Architecture,
    entries: list[Any] | None,
    sources: list[Source],
    most_tokens: int = MOST_TOKENS,
    texts: Sequence[Exchange] = EXCHANGES,
) -> Prompts:
    """Choose the prompts for a model, within its vocabulary and its positions."""
    prompts = choose_prompts(entries, sources, architecture.vocabulary, most_tokens, texts)
    return prompts.within(architecture.learned_positions)


def choose_prompts(
    entries: list[Any] | None,
    sources: list[Source],
    vocabulary: int,
    most_tokens: int = MOST_TOKENS,
    texts: Sequence[Exchange] = EXCHANGES,
) -> Prompts:
    """Take the user's prompts; else the built-in texts, if a tokenizer in `sources` suits them; else seeded ids."""
    encoder = find_encoder(sources)
    if entries is not None:
        return _from_file(entries, encoder, vocabulary, most_tokens)
    if encoder and (prompts := _built_in(encoder, vocabulary, texts)):
        return prompts
    # Of Python's generators, only `random` is promised to give the same numbers in every release.
    draw = random.Random(0).random
    lowest = min(_LOWEST_ORDINARY_TOKEN, vocabulary - 1)
    lengths = [exchange.length for exchange in texts]
    ids = tuple(tuple(lowest + int(draw() * (vocabulary - lowest)) for _ in range(length)) for length in lengths)
    return Prompts(ids, "seeded")


def long_prompt(prompts: Prompts, longest: int) -> tuple[list[int], list[list[int]]]:
    """Return a prompt of these tokens that is hard to predict without its start, and the lengths that show that.

    It opens with a key of shuffled tokens for each depth, and repeats that key there. It is empty where no depth fits.
    """
    text = prompts.flat
    depths = [depth for depth in _DEPTHS if depth < longest]
    tokens = sorted(set(text))
    draw = random.Random(0).random
    keys = [[tokens[int(draw() * len(tokens))] for _ in range(_KEY)] for _ in depths]
    ids = [*text[:1], *chain(*keys)] if depths else []
    filler = cycle(text[1:])
    for depth, key in zip(depths, keys, strict=True):
        ids += [*islice(filler, depth - _KEY - len(ids)), *key]
    return ids, [list(range(depth - _KEY // 2, depth)) for depth in depths]
