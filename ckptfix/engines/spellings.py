"""Cut an engine's command line into flags, by the list of spellings that its own parser gave."""

import re
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from ckptfix.engines.flags import OFF, ON, EngineFlag
from ckptfix.storage.documents import Document

_FLAG = re.compile(r"--?[A-Za-z]")


class FlagSpelling(NamedTuple):
    """One way to write a flag."""

    name: str
    """The one that ckptfix knows it by."""
    takes: str = "many"
    """`nothing`, `one`, `at most one` or `many`."""
    is_off: bool = False
    choices: tuple[str, ...] = ()


class Spellings:
    """Every spelling that one release of an engine takes."""

    def __init__(self, flags: Iterable[Document], preferred: Container[str]) -> None:
        self.known: dict[str, FlagSpelling] = {}
        for flag in flags:
            names, off = flag["names"], flag.get("off", ())
            name = min(names, key=lambda name: (name not in preferred, name in off, not name.startswith("--")))
            choices = tuple(flag.get("choices", ()))
            self.known |= {spelled: FlagSpelling(name, flag["takes"], spelled in off, choices) for spelled in names}

    def of(self, spelled: str) -> FlagSpelling:
        """Underscores stand for hyphens, and a flag may be cut short where no other starts alike."""
        name = spelled.replace("_", "-")
        if name in self.known:
            return self.known[name]
        completions = {spelling for known, spelling in self.known.items() if known.startswith(name)}
        return completions.pop() if len(completions) == 1 and name.startswith("--") else FlagSpelling(name)

    def _next_flag(self, word: str, following: Sequence[str]) -> EngineFlag:
        """`following` is what stands before the next flag. A dotted flag keeps its key in its name."""
        spelled, equals, attached = word.partition("=")
        outer, dot, key = spelled.partition(".")
        if outer not in self.known and (short := self.known.get(word[:2])):  # As in -qfp8.
            return EngineFlag(short.name, word[2:], (word,))
        spelling = self.of(outer)
        if spelling.takes == "nothing":
            return EngineFlag(spelling.name, OFF if spelling.is_off else ON, (word,))
        values = () if equals else following[: 1 if dot or spelling.takes != "many" else None]
        return EngineFlag(spelling.name + dot + key, attached if equals else next(iter(values), None), (word, *values))

    def cut(self, words: Sequence[str]) -> tuple[list[EngineFlag], list[str]]:
        """Return the flags, and the words that belong to none."""
        starts = [place for place, word in enumerate(words) if _FLAG.match(word)]
        flags = []
        loose = list(words[: starts[0]] if starts else words)
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            flags.append(self._next_flag(words[start], words[start + 1 : end]))
            loose += words[start + len(flags[-1].words) : end]
        return flags, loose
