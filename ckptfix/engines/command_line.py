"""An engine's command line: read the user's flags in any spelling that it takes, and say what they ask for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment, choosing_backend, setting
from ckptfix.engines.flags import OFF, ON, EngineFlag, EngineFlags
from ckptfix.findings import usage_error
from ckptfix.secrecy import shown_command, shown_word

_CONFIG = "--config"
_FLAG = re.compile(r"--?[A-Za-z]")
_NUMBER = re.compile(r"\d{1,9}(\.\d{0,30})?|\.\d{1,30}", re.ASCII)
_COUNT = re.compile(r"(-1|\d{1,15}(?:\.\d+)?)([A-Za-z]*)", re.ASCII)
_NO_ARGUMENT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
_PYTHON = re.compile(r"python[\d.]*")
_PLAIN_LOAD_FORMATS = (None, "hf", "safetensors", "dummy")


def as_count(text: str, multipliers: Mapping[str, int]) -> int | None:
    """Read a whole number that may end in one of these suffixes."""
    if not (match := _COUNT.fullmatch(text)) or (match[2] and match[2] not in multipliers):
        return None
    return int(float(match[1]) * multipliers.get(match[2], 1))


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return _as_text(value[0]) if value else ""
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _settings_in_file(path: str) -> dict[Any, str]:
    import yaml  # It is slow to import, and seldom needed.

    try:
        document = yaml.safe_load(Path(path).read_bytes())
        if isinstance(document, dict):
            return {key: _as_text(value) for key, value in document.items()}
    except (OSError, yaml.YAMLError, ValueError, TypeError, RecursionError) as error:  # 2024-13-45 is read as a date.
        detail = f"The engine's --config cannot be read: {getattr(error, 'strerror', None) or 'it is not YAML'}."
        fix = "Name the file as it is on this machine, and quote any value that looks like a date."
        raise usage_error(path, detail, fix) from None
    raise usage_error(path, "The engine's --config does not map flags to their values.", "Correct the file.")


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    """The flags of one engine that bear on the verdict. Any other is passed on unread."""

    programs: tuple[tuple[str, ...], ...]
    """The ways in which its command line starts, the usual one first."""
    model_flag: str
    setting_flags: Mapping[str, str]
    """The flag for each of the deployment's own settings."""
    not_judged: tuple[str, ...]
    """These change what is loaded, or how, in ways that no rule covers."""
    counts: tuple[str, ...]
    read_count: Callable[[str], int | None]
    numbers: tuple[str, ...]
    shares: tuple[str, ...]
    """Numbers above 0, and at most 1."""
    switches: tuple[str, ...]
    texts: tuple[str, ...]
    aliases: Mapping[str, str]
    nested: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The flags that can also be given as a key of another, which takes JSON."""
    misspellings: Mapping[str, str] = field(default_factory=dict)
    """Names that the engine refuses, each with the flag that was meant."""
    kernel_flags: tuple[str, ...]
    """The flags that name other kernels, of which only the known faults are judged."""
    tokenizer_flag: str
    overrides_flag: str
    """The flag that changes settings of config.json."""
    tool_switches: tuple[str, ...] = ()
    """What a tool parser needs beside it."""
    key_variable: str = ""
    """The variable from which it takes its API key."""
    default_port: int
    unprobed_flags: tuple[str, ...]
    """With any of these, the server does not answer plain HTTP on its port."""

    @cached_property
    def spellings(self) -> dict[str, str]:
        """Each name and alias, with the name that it stands for."""
        names = (self.model_flag, _CONFIG, *self.setting_flags.values(), *self.not_judged, *self.counts)
        names += (*self.numbers, *self.shares, *self.switches, *self.texts)
        names += tuple(f"--no-{name[2:]}" for name in self.switches)
        return {name: name for name in names} | dict(self.aliases)

    def long_name(self, spelled: str) -> str:
        """Underscores stand for hyphens, and a flag may be cut short where no other starts alike."""
        name = spelled.replace("_", "-")
        completions = {known for spelling, known in self.spellings.items() if spelling.startswith(name)}
        is_short_for_one = len(completions) == 1 and name.startswith("--")
        return self.spellings.get(name) or (completions.pop() if is_short_for_one else name)

    def _flag(self, words: Sequence[str]) -> EngineFlag:
        spelled, equals, attached = words[0].partition("=")
        outer, _, key = spelled.partition(".")
        name = self.long_name(outer)
        if name.startswith("--no-") and f"--{name[5:]}" in self.switches:
            return EngineFlag(f"--{name[5:]}", OFF, tuple(words))
        if name in self.switches:
            return EngineFlag(name, ON, tuple(words))
        value = attached if equals else next(iter(words[1:]), None)
        return EngineFlag(self.nested.get((name, key), name), value, tuple(words))

    def program_in(self, words: Sequence[str]) -> tuple[str, ...]:
        """Return the start of the engine's own command line, if that is how the words start."""
        first = Path(words[0]).name if words else ""
        start = ("python" if _PYTHON.fullmatch(first) else first, *words[1:])
        return next((program for program in self.programs if start[: len(program)] == program), ())

    def _grouped(self, words: Sequence[str]) -> Iterator[Sequence[str]]:
        """Yield each flag with its values. Of a whole command line, the program is left out."""
        program = self.program_in(words)
        words = words[len(program) :]
        starts = [place for place, word in enumerate(words) if _FLAG.match(word)]
        leading = words[: starts[0]] if starts else words
        if extra := leading[1:] if program else leading:
            detail = f"{shown_word(extra[0])[:60]!r} is one argument too many."
            fix = "A reference goes after --reference, and the engine's flags after --, as in: -- --port 8000"
            raise usage_error("ENGINE FLAGS", detail, fix)
        if leading:
            yield (self.model_flag, *leading)
        for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
            yield words[start:end]

    def _in_file(self, flag: EngineFlag) -> Iterator[EngineFlag]:
        if flag.name == _CONFIG and flag.value:
            for key, text in _settings_in_file(flag.value).items():
                yield EngineFlag(self.long_name(f"--{key}"), text, ())

    def _in_json(self, flag: EngineFlag) -> Iterator[EngineFlag]:
        keys = {key: name for (outer, key), name in self.nested.items() if outer == flag.name}
        if not keys or not (flag.value or "").lstrip().startswith("{"):
            return
        try:
            document = json.loads(flag.value or "")
        except (ValueError, RecursionError):
            raise usage_error(flag.name, f"The engine's {flag.name} is not JSON.") from None
        yield from (EngineFlag(name, str(document[key]), ()) for key, name in keys.items() if key in document)

    def _checked(self, flag: EngineFlag) -> EngineFlag:
        """Return the flag with a count spelled out in digits."""
        name = flag.name
        text = (flag.value or "").strip()
        if meant := self.misspellings.get(name):
            raise usage_error(name, f"The engine has no {name}.", f"Write {meant}, or put {name} before --.")
        if _NO_ARGUMENT.search(text):
            raise usage_error(name, f"The engine's {name} holds a character that no command line can.")
        count = self.read_count(text) if name in self.counts else None
        is_bad_number = name in (*self.numbers, *self.shares) and not _NUMBER.fullmatch(text)
        if is_bad_number or (name in self.counts and count is None):
            raise usage_error(name, f"The engine's {name} is {shown_word(text)[:40]!r}; it must be a number.")
        if name == "--port" and count not in range(1 << 16):
            raise usage_error(name, f"The engine's --port is {count}; it must be from 0 to 65535.")
        if name in self.shares and not 0 < float(text) <= 1:
            raise usage_error(name, f"The engine's {name} is {text}; it must be a share, such as 0.9.")
        if flag.value is None and name in (_CONFIG, *self.texts, *self.setting_flags.values()):
            raise usage_error(name, f"The engine's {name} needs a value.")
        return flag if count is None else flag._replace(value=str(count))

    def read(self, words: Sequence[str]) -> EngineFlags:
        """Read the user's flags, or their whole command line. Raises UsageError.

        Of two for one setting the later holds, so those from a config file come first. The model is kept
        with no words, as each command that ckptfix makes names its own.
        """
        typed = [self._flag(group) for group in self._grouped(words)]
        typed = [flag._replace(words=()) if flag.name == self.model_flag else flag for flag in typed]
        filed = [inner for flag in typed for inner in self._in_file(flag)]
        nested = [inner for flag in (*filed, *typed) for inner in self._in_json(flag)]
        return tuple(map(self._checked, (*nested, *filed, *typed)))

    def settings_in(self, given: EngineFlags) -> dict[str, tuple[str, Any]]:
        """For each of the deployment's settings that the engine has a flag for: its name, and its value or None."""
        settings: dict[str, tuple[str, Any]] = {
            key: (name, flags.value_of(given, name)) for key, name in self.setting_flags.items()
        }
        name, value = settings["ep"]
        if name in self.counts and value is not None:
            settings["ep"] = (name, int(value) > 1)
        return settings

    def by_option(self, given: EngineFlags) -> dict[str, list[str]]:
        """Return the flags less their secrets, each under the option of ckptfix that would take its place."""
        options = {name: key for key, name in self.setting_flags.items()}
        grouped: dict[str, list[str]] = {}
        for flag in given:
            grouped.setdefault(options.get(flag.name, flag.name), []).extend(shown_command(flag.words))
        return grouped

    def named_models(self, given: EngineFlags) -> list[str]:
        """Return the models that the flags name, or their config file."""
        return [flag.value for flag in given if flag.name == self.model_flag and flag.value]

    def brings_tokenizer(self, given: EngineFlags) -> bool:
        """Whether the flags let the engine do without the checkpoint's tokenizer."""
        return flags.has(given, self.tokenizer_flag) or flags.has(given, "--skip-tokenizer-init")

    def overrides_rope(self, given: EngineFlags) -> bool:
        """A longer context is the one common reason to override the config, and moves every number a little."""
        overrides = [flag for flag in given if flag.name == self.overrides_flag]
        return any("rope_" in str(word) for flag in overrides for word in (*flag.words, flag.value))

    def describe_unjudged(self, given: EngineFlags) -> Iterator[str]:
        """Say which of the flags the verdict does not cover."""
        unjudged = [name for name in self.not_judged if flags.has(given, name)]
        if flags.choice(given, "--load-format") not in _PLAIN_LOAD_FORMATS:
            unjudged.append("--load-format")
        if unjudged:
            yield f"what these flags change, in the numbers or in memory: {', '.join(unjudged)}"
        if kernels := [name for name in self.kernel_flags if flags.choice(given, name)]:
            yield f"whether the GPU runs the kernels that these name, beyond their known faults: {', '.join(kernels)}"

    def without_backend(self, deployment: Deployment) -> Deployment:
        """Return the deployment with the experts' kernel left to the engine."""
        return choosing_backend(self.setting_flags["moe_backend"], None).applied_to(deployment)

    def with_tp(self, deployment: Deployment, tp: int) -> Deployment:
        """Return the deployment at another TP degree, in its flags too."""
        return setting(self.setting_flags["tp"], tp).applied_to(replace(deployment, tp=tp))
