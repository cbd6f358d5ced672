"""An engine's command line: read the user's flags, with its own parser where it is here, and say what they ask for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptfix.engines import evidence, flags, installed
from ckptfix.engines.deployment import Deployment, choosing_backend, setting
from ckptfix.engines.flags import OFF, ON, EngineFlag, EngineFlags
from ckptfix.engines.installed import AskParser
from ckptfix.engines.spellings import Spellings
from ckptfix.findings import usage_error
from ckptfix.secrecy import HIDDEN, shown_command, shown_word
from ckptfix.storage.documents import Document, section

_CONFIG = "--config"
_COUNT = re.compile(r"(-1|\d{1,15}(?:\.\d+)?)([A-Za-z]*)", re.ASCII)
_LARGEST = 10**18
_NO_ARGUMENT = re.compile(r"[\0\ud800-\udc7f\udd00-\udfff]")
_PYTHON = re.compile(r"python[\d.]*")
_PLAIN_LOAD_FORMATS = (None, "hf", "safetensors", "dummy")


def as_count(text: str, multipliers: Mapping[str, int]) -> int | None:
    """Read a whole number that may end in one of these suffixes."""
    with suppress(ValueError):
        return count if -1 <= (count := int(text)) < _LARGEST else None
    if not (match := _COUNT.fullmatch(text)) or (match[2] and match[2] not in multipliers):
        return None
    return int(float(match[1]) * multipliers.get(match[2], 1))


def _as_number(text: str) -> float | None:
    with suppress(ValueError):
        return number if 0 <= (number := float(text)) < _LARGEST else None
    return None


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


def _filed_settings(typed: list[EngineFlag]) -> list[tuple[Any, str]]:
    """The engines look for this very word, and pass over --config=FILE."""
    files = [flag.value for flag in typed if flag.words[0] == _CONFIG and flag.value]
    return [item for file in files for item in _settings_in_file(file).items()]


def _flag_in_file(spellings: Spellings, key: Any, text: str) -> tuple[str, str]:
    spelling = spellings.of(f"--{key}")
    return spelling.name, {ON: OFF, OFF: ON}.get(text, text) if spelling.is_off else text


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    """The flags of one engine that bear on the verdict. Any other is passed on unread."""

    engine: str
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
    nested: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The flags that can also be given as a key of another, which takes JSON."""
    misspellings: Mapping[str, str] = field(default_factory=dict)
    """Names that the engine refuses, each with the flag that was meant."""
    explained: tuple[str, ...] = ()
    """Where the engine's parser refuses one of these flags, a rule says more than the parser does."""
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

    def _spellings(self, described: list[Document]) -> Spellings:
        read = (self.model_flag, *self.setting_flags.values(), *self.not_judged, *self.counts, *self.shares)
        return Spellings(described, read)

    @cached_property
    def spellings(self) -> Spellings:
        """Those of the newest release that the table of evidence has."""
        return self._spellings(evidence.read(f"{self.engine}-flags"))

    def program_in(self, words: Sequence[str]) -> tuple[str, ...]:
        """Return the start of the engine's own command line, if that is how the words start."""
        first = Path(words[0]).name if words else ""
        start = ("python" if _PYTHON.fullmatch(first) else first, *words[1:])
        return next((program for program in self.programs if start[: len(program)] == program), ())

    def _own_values(self, typed: list[EngineFlag], filed: dict[str, str]) -> dict[str, str | None]:
        """Of two for one setting the later holds. Dotted keys are gathered, and replace their flag's JSON."""
        values: dict[str, str | None] = dict(filed)
        dotted: dict[str, Document] = {}
        for flag in typed:
            outer, dot, key = flag.name.partition(".")
            if dot:
                dotted.setdefault(outer, {})[key] = flag.value
            else:
                values[outer] = flag.value
        values |= {name: json.dumps(keys) for name, keys in dotted.items()}
        return {name: self._checked(name, value) for name, value in values.items()}

    def _checked(self, name: str, value: str | None) -> str | None:
        """Return the value, with a number spelled plainly."""
        text = (value or "").strip()
        if meant := self.misspellings.get(name):
            raise usage_error(name, f"The engine has no {name}.", f"Write {meant}, or put {name} before --.")
        if _NO_ARGUMENT.search(text):
            raise usage_error(name, f"The engine's {name} holds a character that no command line can.")
        if name in (*self.counts, *self.numbers, *self.shares):
            if (number := self.read_count(text) if name in self.counts else _as_number(text)) is None:
                raise usage_error(name, f"The engine's {name} is {shown_word(text)[:40]!r}; it must be a number.")
            if name == "--port" and number not in range(1 << 16):
                raise usage_error(name, f"The engine's --port is {number}; it must be from 0 to 65535.")
            if name in self.shares and not 0 < number <= 1:
                raise usage_error(name, f"The engine's {name} is {text}; it must be a share, such as 0.9.")
            return str(number)
        spelling = self.spellings.of(name)
        if value is None and spelling.takes == "one":
            raise usage_error(name, f"The engine's {name} needs a value.")
        if spelling.choices and value not in spelling.choices and name not in self.explained:
            detail = f"The engine's {name} is {shown_word(text)[:40]!r}; it must be {', '.join(spelling.choices)}."
            raise usage_error(name, detail)
        return value

    def _nested_values(self, values: Mapping[str, str | None]) -> Iterator[tuple[str, str]]:
        for (outer, key), name in self.nested.items():
            if (text := values.get(outer)) and values.get(name) in (None, "auto"):
                try:
                    document = section(json.loads(text))
                except (ValueError, RecursionError):
                    raise usage_error(outer, f"The engine's {outer} is not JSON.") from None
                if key in document:
                    yield name, str(document[key])

    def _ask_engine(self, words: Sequence[str], release: str | None, ask: AskParser) -> Document | None:
        typed, _ = self.spellings.cut(words)
        if release is None or not typed:
            return None
        filed = (word for key, text in _filed_settings(typed) for word in (f"--{key}", text))
        answer = ask(self.engine, release, tuple(flags.words_of(typed)), tuple(filed))
        if not (answer and "error" in answer):
            return answer
        said = " ".join(map(shown_word, answer["error"].split()))
        if any(name in said.replace(":", " ").split() for name in self.explained):
            return None
        fix = "Correct the flags after --. The engine's --help lists them."
        raise usage_error("ENGINE FLAGS", f"The engine refuses its flags: {said[:400]}", fix)

    def read(self, words: Sequence[str], release: str | None = None, ask: AskParser | None = None) -> EngineFlags:
        """Read the user's flags, or their whole command line. Raises UsageError.

        If an installed engine's version starts with `release`, its parser reads them. Settings from a config file or
        from within another flag come first. They have no words, nor has the model: each command names its own.
        """
        program = self.program_in(words)
        words = words[len(program) :]
        answer = self._ask_engine(words, release, ask or installed.ask_parser)
        spellings = self._spellings(answer["flags"]) if answer else self.spellings
        typed, loose = spellings.cut(words)
        if extra := loose[1:] if program else loose:
            detail = f"{shown_word(extra[0])[:60]!r} is one argument too many."
            fix = "A reference goes after --reference, and the engine's flags after --, as in: -- --port 8000"
            raise usage_error("ENGINE FLAGS", detail, fix)

        filed = dict(_flag_in_file(spellings, *item) for item in _filed_settings(typed))
        if answer:
            values = {spellings.of(name).name: value for name, value in answer["values"].items()}
            given = filed | {flag.name: flag.value for flag in typed}
            values |= {name: given.get(name) for name in values if values[name] == HIDDEN}  # The answer was stored.
            values |= {name: self._checked(name, values[name]) for name in (*self.shares, "--port") if values.get(name)}
        else:
            values = self._own_values(typed, filed)
        nested = dict(self._nested_values(values))
        values |= nested

        models = [*loose, *(flag.value for flag in typed if flag.name == self.model_flag), filed.get(self.model_flag)]
        unspelled = [EngineFlag(self.model_flag, model, ()) for model in models if model]
        spelled = []
        for flag in typed:
            outer, _, key = flag.name.partition(".")
            name = self.nested.get((outer, key), outer)
            spelled.append(EngineFlag(name, values.get(name, flag.value), flag.words))
        named = {flag.name for flag in spelled}
        unspelled += [
            EngineFlag(name, value, ()) for name, value in values.items() if name in filed or name not in named
        ]
        return (*dict.fromkeys(unspelled), *(flag for flag in spelled if flag.name != self.model_flag))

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
