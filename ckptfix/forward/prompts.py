"""The token ids that a forward pass or a probe runs on."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptfix.findings import UsageError, usage_error
from ckptfix.storage.sources import PathLike, Source

MOST_IN_A_PROMPT = 2048
MOST_TOKENS = 8192
# The first reaches past gpt-oss's sliding window and Nemotron's Mamba chunk, both 128.
_LENGTHS = (160, 64, 32)
_LOWEST_ORDINARY_TOKEN = 3
_TOKENIZER = "tokenizer.json"
_TEXTS = (
    "The ferry left the harbour at six, before the fog had lifted. Marta stood at the rail and counted the buoys, as "
    "her father had taught her: red to the left on the way out, green to the right. There were eleven of them between "
    "the breakwater and the open sea. She had made the crossing every week for nine years, carrying letters, medicine "
    "and spare parts to the island, where two hundred people lived on fishing and summer visitors. The tides there are "
    "among the highest in the country. They are caused mainly by the gravity of the Moon, which pulls the ocean into "
    "two bulges on opposite sides of the Earth, so that most coasts see high water twice a day. When the Sun and the "
    "Moon line up, the range is at its greatest, and the ferry can reach the pier for only three hours. Today she "
    "would have to unload quickly, or else wait on board until the evening, with nothing to read but the timetable.",
    'def median(values):\n    """Return the middle value of a list of numbers."""\n    ordered = sorted(values)\n'
    "    middle = len(ordered) // 2\n    if len(ordered) % 2 == 1:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n\n\nprint(median([3, 1, 4, 1, 5]))\n",
    "Question : un train parcourt 240 km en 3 heures. Quelle est sa vitesse ? Réponse : 240 / 3 = 80, soit 80 km/h.",
)


@dataclass(frozen=True)
class Prompts:
    ids: tuple[tuple[int, ...], ...]
    origin: str
    """`built-in`, `seeded` or `file`."""

    @property
    def lengths(self) -> list[int]:
        return [len(prompt) for prompt in self.ids]

    @property
    def flat(self) -> list[int]:
        return [token for prompt in self.ids for token in prompt]


def _wrong_file(detail: str) -> UsageError:
    return usage_error("--prompts", detail, "Give one prompt a line, or a JSON list of texts or of lists of token ids.")


def read_prompts(path: PathLike | None) -> list[Any] | None:
    """Texts and lists of ids. Read apart from `choose_prompts`, so that a wrong file fails before the long work."""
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


def _encoder(sources: list[Source]) -> Callable[[str], list[int]] | None:
    """From tokenizer.json alone, which is data: a tokenizer's own Python is never run."""
    from tokenizers import Tokenizer

    for source in sources:
        if _TOKENIZER in source.sizes:
            data = source.read(_TOKENIZER, 0, source.sizes[_TOKENIZER])
            try:
                tokenizer = Tokenizer.from_str(data.decode("utf-8-sig"))
                tokenizer.no_padding()
                tokenizer.no_truncation()
                tokenizer.encode(_TEXTS[0])
            except Exception:  # The library raises nothing narrower.
                continue
            return lambda text: tokenizer.encode(text.encode(errors="replace").decode()).ids
    return None


def _from_file(entries: list[Any], encode: Callable[[str], list[int]] | None, vocabulary: int) -> Prompts:
    prompts = []
    for number, entry in enumerate(entries, 1):
        if isinstance(entry, str):
            if encode is None:
                raise _wrong_file(f"Prompt {number} is text, and the checkpoint has no usable {_TOKENIZER}.")
            entry = encode(entry)
        if not all(type(token) is int and 0 <= token < vocabulary for token in entry):
            raise _wrong_file(f"Prompt {number} must be token ids from 0 to {vocabulary - 1}.")
        if not 2 <= len(entry) <= MOST_IN_A_PROMPT:
            raise _wrong_file(f"Prompt {number} has {len(entry)} tokens; it must have 2 to {MOST_IN_A_PROMPT}.")
        prompts.append(tuple(entry))
    if (total := sum(map(len, prompts))) > MOST_TOKENS:
        raise _wrong_file(f"The prompts have {total} tokens; at most {MOST_TOKENS} are taken.")
    return Prompts(tuple(prompts), "file")


def choose_prompts(entries: list[Any] | None, sources: list[Source], vocabulary: int) -> Prompts:
    """The user's; else the built-in texts, if one of `sources` has a tokenizer that suits them; else seeded ids."""
    encode = _encoder(sources)
    if entries is not None:
        return _from_file(entries, encode, vocabulary)
    if encode is not None:
        ids = tuple(tuple(encode(text)[:length]) for text, length in zip(_TEXTS, _LENGTHS, strict=True))
        # A toy tokenizer turns most words into one unknown token, which would reach few experts.
        if all(len(set(prompt)) > max(1, len(prompt) // 8) and max(prompt) < vocabulary for prompt in ids):
            return Prompts(ids, "built-in")
    # Of Python's generators, only `random` is promised to give the same numbers in every release.
    draw, lowest = random.Random(0).random, min(_LOWEST_ORDINARY_TOKEN, vocabulary - 1)
    ids = tuple(tuple(lowest + int(draw() * (vocabulary - lowest)) for _ in range(length)) for length in _LENGTHS)
    return Prompts(ids, "seeded")
