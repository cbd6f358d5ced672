"""Work the deployment out from options, the engine's flags, variables, a manifest and this machine."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

from packaging.version import InvalidVersion

from ckptfix.engines.deployment import (
    DEFAULT_ENGINE,
    ENGINE_SETTINGS,
    ENGINE_TITLES,
    NEWEST_VERSIONS,
    NIGHTLY,
    Deployment,
    engine_named_in,
    parse_version,
    spell_release,
)
from ckptfix.engines.gpus import GIB, Card, card_named, present_cards
from ckptfix.engines.installed import AskParser
from ckptfix.engines.registry import ENGINES, engine_for
from ckptfix.findings import usage_error
from ckptfix.units import parse_bytes

_PLAIN_TEXT = re.compile(r"[\w.+-]{1,70}", re.ASCII)
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_LARGEST_BARE_GB = 1024


def _version(value: Any) -> str | None:
    text = str(value).strip().lower()
    if text == "none":
        return None
    if text in (NIGHTLY, "main"):
        return NIGHTLY
    with suppress(InvalidVersion):
        version = parse_version(text)
        if len(version.release) > 1 and _PLAIN_TEXT.fullmatch(text):
            is_whole = len(version.release) > 2 or version.is_devrelease
            return text.removeprefix("v") if is_whole else f"{version.base_version}.0"
    raise ValueError("a release such as 0.34.0 or 1.0.1, nightly, or none")


def _cards(value: Any, any_name: bool) -> tuple[Card, ...]:
    names = value if isinstance(value, list | tuple) else str(value).split(",")
    cards = [card for name in names if (card := card_named(str(name), any_name))]
    if not cards or len(cards) < len(names):
        raise ValueError(
            "GPUs such as a100-40gb, l40s, h100 or b200. For another, give its capability and its size, as in "
            "--gpu sm89 --gpu-memory 20GB"
        )
    return tuple(dict.fromkeys(cards))


def _memory(value: Any) -> int | None:
    """A GPU that is sold as 80GB has 80 GiB, so every unit is binary here."""
    if value is None:
        return None
    if not (size := parse_bytes(value, is_binary=True)):
        raise ValueError("a size such as 80GB or 81559MiB")
    return size * GIB if size <= _LARGEST_BARE_GB and str(value).strip().isdigit() else size


def _count(value: Any) -> int:
    if not re.fullmatch(r"\d{1,4}", str(value).strip(), re.ASCII) or not 1 <= int(value) <= 1024:
        raise ValueError("a whole number from 1 to 1024")
    return int(value)


def _truth(value: Any) -> bool:
    if (text := str(value).strip().lower()) not in _TRUTHS:
        raise ValueError("1 or 0")
    return _TRUTHS[text]


def _backend(value: Any) -> str | None:
    name = str(value).strip().lower().replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,40}", name):
        raise ValueError("the name of one of the engine's MoE backends, such as marlin")
    return None if name in ("auto", "none") else name


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "tp": _count,
    "dp": _count,
    "ep": _truth,
    "moe_backend": _backend,
    "no_plugin": _truth,
    "gpu_memory": _memory,
}


def installed_version(engine: str) -> str | None:
    """Return the version of this engine beside ckptfix, if it is there."""
    try:
        return _version(metadata.version(engine))
    except (metadata.PackageNotFoundError, ValueError):
        return None


def present_card(count: int = 1) -> Card | None:
    """Return the smallest of this machine's first GPUs, since each rank holds as much as the others."""
    return min(present_cards()[:count], key=lambda card: card.memory or 0, default=None)


class _Settings:
    """The settings found so far, each with its origin."""

    def __init__(self, options: Mapping[str, Any], engine_settings: Mapping[str, tuple[str, Any]]) -> None:
        self.options, self.engine_settings = options, engine_settings
        self.values: dict[str, Any] = {}
        self.origins: dict[str, str] = {}

    def take(self, name: str, value: Any, origin: str) -> None:
        """Note a setting, unless it is known from a source that ranks higher."""
        if name not in self.values:
            self.values[name], self.origins[name] = value, origin

    def take_given(self, name: str, parse: Callable[[Any], Any]) -> None:
        option = f"--{name.replace('_', '-')}"
        variable = f"CKPTFIX_{name.upper()}"
        engine_flag, engine_value = self.engine_settings.get(name, ("", None))
        for label, text, origin in (
            (engine_flag, engine_value, "engine flags"),
            (option, self.options.get(name), "flag"),
            (variable, os.environ.get(variable), "environment"),
        ):
            if text is None or text == "" or (origin == "environment" and name in self.values):
                continue
            try:
                value = parse(text)
            except ValueError as error:
                raise usage_error(label, f"{label} is {str(text)[:60]!r}; it must be {error}.") from None
            if self.values.get(name, value) != value:
                raise usage_error(option, f"{option} and the engine's {engine_flag} disagree.", "Leave one out.")
            self.take(name, value, origin)

    def take_recorded(self, name: str, parse: Callable[[Any], Any], recorded: Mapping[str, Any]) -> None:
        try:
            self.take(name, parse(recorded[name]), "recorded")
        except (KeyError, ValueError):
            return


def _resolve_cards(settings: _Settings, recorded: Mapping[str, Any]) -> tuple[Card, ...]:
    settings.take_given("gpu", partial(_cards, any_name="gpu_memory" in settings.values))
    settings.take_recorded("gpu", partial(_cards, any_name=True), recorded)
    if "gpu" not in settings.values and (card := present_card(settings.values["tp"] * settings.values["dp"])):
        settings.take("gpu", (card,), "detected")
        settings.take("gpu_memory", card.memory, "detected")
    if settings.origins.get("gpu") == "recorded":
        settings.take_recorded("gpu_memory", _memory, recorded)
    settings.take("gpu", (), "assumed")
    settings.take("gpu_memory", None, "assumed")
    cards: tuple[Card, ...] = settings.values.pop("gpu")
    if size := settings.values["gpu_memory"]:
        return tuple(replace(card, memory=size) for card in cards or (Card(Deployment.gpu, Deployment.gpu),))
    return cards


def _was_converted_for(cards: tuple[Card, ...], recorded: Mapping[str, Any]) -> bool:
    named = (card_named(name, any_name=True) for name in str(recorded.get("gpu") or Deployment.gpu).split(","))
    return ({card.gpu for card in cards} or {Deployment.gpu}) <= {card.gpu for card in named if card}


def _given_engine(options: Mapping[str, Any]) -> tuple[str, str | None, str] | None:
    """An option for one engine outranks the variable of another."""
    settings = _Settings(options, {})
    has_option = any(options.get(name) not in (None, "") for name in ENGINES)
    for name in ENGINES:
        if not has_option or options.get(name) not in (None, ""):
            settings.take_given(name, _version)
    named = [name for name, version in settings.values.items() if version]
    if len(named) > 1:
        labels = [f"--{name}" if has_option else f"CKPTFIX_{name.upper()}" for name in named]
        raise usage_error(labels[-1], f"{' and '.join(labels)} name two engines.", "Leave one out.")
    return next(((name, settings.values[name], settings.origins[name]) for name in named or settings.values), None)


def _engine_here(names: Sequence[str], recorded: Mapping[str, Any]) -> tuple[str, str | None, str]:
    """Of these engines, take the one that the manifest records, or else one that is installed, or else the first."""
    for name in names:
        with suppress(ValueError):
            if recorded.get(name) is not None:
                return name, _version(recorded[name]), "recorded"
    if len(names) > 1 and names[0] in recorded and not engine_named_in(recorded):
        return names[0], None, "recorded"
    for name in names:
        if installed := installed_version(name):
            return name, installed, "detected"
    return names[0], NEWEST_VERSIONS[names[0]], "assumed"


def resolve_engine(
    options: Mapping[str, Any],
    words: Sequence[str] = (),
    recorded: Mapping[str, Any] | None = None,
    ask: AskParser | None = None,
) -> Deployment:
    """Return a deployment with only its engine, that engine's release and the user's flags settled."""
    started = [name for name, engine in ENGINES.items() if engine.command_line.program_in(words)]
    name, version, origin = _given_engine(options) or _engine_here(started or list(ENGINES), recorded or {})
    if started and version and name not in started:
        detail = f"The engine is {ENGINE_TITLES[name]}, and the command after -- starts {ENGINE_TITLES[started[0]]}."
        raise usage_error(f"--{name}", detail, f"Give --{started[0]} in its place.")
    deployment = Deployment(origins={name: origin}).on_engine(name if version else None, version)
    # The installed engine's parser has no say in a verdict for another release.
    release = "" if origin == "assumed" or deployment.is_unnumbered_build else f"{spell_release(deployment.release)}."
    command_line = ENGINES[started[0] if started else name].command_line
    return replace(deployment, engine_flags=command_line.read(words, release if version else None, ask))


def resolve_deployment(
    options: Mapping[str, Any],
    words: Sequence[str] = (),
    recorded: Mapping[str, Any] | None = None,
    ask: AskParser | None = None,
) -> Deployment:
    """Take each setting from the engine's `words` or its option, its variable, the manifest, or this machine."""
    chosen = resolve_engine(options, words, recorded, ask)
    recorded = recorded or {}
    engine = engine_for(chosen)
    if words:  # The user's command is whole, and what it leaves out has the engine's default.
        recorded = {name: value for name, value in recorded.items() if name not in ENGINE_SETTINGS}
    settings = _Settings(options, engine.command_line.settings_in(chosen.engine_flags))
    for name, parse in _PARSERS.items():
        settings.take_given(name, parse)
    for name in ("tp", "dp", "ep", "no_plugin"):
        settings.take_recorded(name, _PARSERS[name], recorded)
        settings.take(name, getattr(Deployment, name), "assumed")
    cards = _resolve_cards(settings, recorded)
    # A backend that suits one engine and GPU may not even run on another.
    if _was_converted_for(cards, recorded) and engine_named_in(recorded) in (None, engine.name):
        settings.take_recorded("moe_backend", _backend, recorded)
    settings.take("moe_backend", None, "assumed")
    return replace(
        chosen,
        **settings.values,
        gpu=cards[0].gpu if cards else Deployment.gpu,
        cards=cards,
        origins={**chosen.origins, **settings.origins, "engine_flags": "flag" if words else "assumed"},
        engine_env={name: os.environ[name] for name in engine.variables if name in os.environ},
    )


def options_for_server(engine: str | None, version: str | None) -> dict[str, str]:
    """Return the option with which a command is for a running server's engine, unless that is the usual one."""
    if engine is None or engine == DEFAULT_ENGINE:
        return {}
    with suppress(ValueError):
        return {engine: _version(version) or NEWEST_VERSIONS[engine]}
    return {engine: NEWEST_VERSIONS[engine]}
