"""An engine's command line once it has been read: look a flag up, or change it."""

from collections.abc import Iterable
from typing import NamedTuple


class EngineFlag(NamedTuple):
    """One flag of the engine's command line."""

    name: str
    """In its long form, however it was spelled."""
    value: str | None
    words: tuple[str, ...]
    """As typed. Empty for a setting that lies within another flag's value or file."""


EngineFlags = tuple[EngineFlag, ...]
ON, OFF = "true", "false"
"""The values of a flag that takes none."""


def has(flags: EngineFlags, name: str) -> bool:
    """Whether the flag is there, and not switched off."""
    found = [flag.value for flag in flags if flag.name == name]
    return bool(found) and found[-1] != OFF


def value_of(flags: EngineFlags, name: str) -> str | None:
    """Return the flag's value as given."""
    return next((flag.value for flag in reversed(flags) if flag.name == name), None)


def choice(flags: EngineFlags, name: str) -> str | None:
    """Return the flag's value in lower case, or None where it is left to the engine."""
    text = (value_of(flags, name) or "auto").strip().lower()
    return None if text in ("auto", "none") else text[:60]


def count(flags: EngineFlags, name: str) -> int | None:
    """Return the value of a flag that takes a whole number."""
    text = value_of(flags, name)
    return None if text is None else int(text)


def fraction(flags: EngineFlags, name: str) -> float | None:
    """Return the value of a flag that takes any number."""
    text = value_of(flags, name)
    return None if text is None else float(text)


def with_value(flags: EngineFlags, name: str, value: str | None, default: str = "auto") -> EngineFlags:
    """Return the flags with this one set, where it stood or else last.

    None takes it out. One that lies in a config file cannot be taken out, and is overruled with its `default`.
    """
    if value is None and any(flag.name == name and not flag.words for flag in flags):
        value = default
    words = (name,) if value == ON else (name, str(value))
    new = () if value is None else (EngineFlag(name, value, words),)
    typed = [place for place, flag in enumerate(flags) if flag.name == name and flag.words]
    cut = typed[0] if typed else len(flags)
    return (*flags[:cut], *new, *(flag for flag in flags[cut:] if flag.name != name))


def words_of(flags: Iterable[EngineFlag]) -> list[str]:
    """Return the flags as they are typed."""
    return [word for flag in flags for word in flag.words]
