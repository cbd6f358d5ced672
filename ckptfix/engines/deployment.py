"""Where a checkpoint will be served: the engine, the GPUs, the parallel sizes and the engine's own flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from packaging.version import VERSION_PATTERN, Version

from ckptfix.engines import flags
from ckptfix.engines.evidence import VERSIONS
from ckptfix.engines.flags import EngineFlag
from ckptfix.engines.gpus import AMD, GIB, MIB, UNKNOWN, Card

ENGINE_TITLES = {"vllm": "vLLM", "sglang": "SGLang"}
"""By the setting that holds each one's release. Where several are installed, the first is taken."""
DEFAULT_ENGINE = next(iter(ENGINE_TITLES))
NEWEST_VERSIONS = {name: versions[-1] for name, versions in VERSIONS.items()}
NIGHTLY = "nightly"
DETECTABLE = (*ENGINE_TITLES, "gpu")
ENGINE_SETTINGS = ("tp", "dp", "ep", "moe_backend")
"""The settings that the engine has flags of its own for."""
_FIRST_SM_TO_QUANTIZE_INPUTS = {"fp8": 89, "nvfp4": 100}
_SPELLINGS_OF_NONE = {**dict.fromkeys(ENGINE_TITLES, "none"), "moe_backend": "auto"}


@dataclass(frozen=True)
class Deployment:
    """The engine, GPU and parallel sizes that a checkpoint is judged for."""

    vllm: str | None = NEWEST_VERSIONS["vllm"]
    """Its release. At most one engine has one; with none, the files alone are judged."""
    gpu: str = "sm90"
    """That of the first GPU."""
    tp: int = 1
    dp: int = 1
    ep: bool = False
    moe_backend: str | None = None
    no_plugin: bool = False
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each setting: `flag`, `engine flags`, `environment`, `recorded`, `detected`, `assumed` or `chosen`."""
    cards: tuple[Card, ...] = ()
    """Each kind of GPU that must serve it, where any was named or detected."""
    gpu_memory: int | None = None
    """In bytes, where it is not the size that the GPUs' names imply."""
    sglang: str | None = None
    engine_flags: tuple[EngineFlag, ...] = field(default=(), repr=False, metadata={"json": False})
    """The user's own, with any corrections. They may hold a secret, and no manifest stores them."""
    engine_env: Mapping[str, str] = field(default_factory=dict, hash=False, metadata={"json": False})
    """The engine's variables that bear on the verdict."""

    @property
    def engine(self) -> str | None:
        """The engine's name, as its option spells it."""
        return engine_named_in(vars(self))

    @property
    def engine_title(self) -> str:
        return ENGINE_TITLES.get(self.engine or "", "the engine")

    @property
    def engine_version(self) -> str | None:
        return getattr(self, self.engine) if self.engine else None

    @property
    def is_unnumbered_build(self) -> bool:
        """Whether the version says nothing of its age. A build from source with no tags is 0.1.devN or 0.0.0.devN."""
        return (self.engine_version or "").startswith((NIGHTLY, "0.1.dev", "0.0.0"))

    @cached_property
    def version(self) -> tuple[int, int, int]:
        """The engine's; the newest known one where there is no telling, and the first engine's where there is none."""
        text = self.engine_version
        if text is None or self.is_unnumbered_build:
            text = NEWEST_VERSIONS[self.engine or DEFAULT_ENGINE]
        version = parse_version(text)
        return version.major, version.minor, version.micro

    @property
    def release(self) -> int:
        """The version as the rules number it: 0.34 is 34, and 1.0 is 100."""
        return _release(*self.version[:2])

    @property
    def exchanges_tokens(self) -> bool:
        """DP with EP sends tokens between ranks, for which vLLM has other kernels and buffers."""
        return self.ep and self.dp > 1

    @property
    def card(self) -> Card:
        return self.cards[0] if self.cards else Card(self.gpu, self.gpu)

    @property
    def has_capability(self) -> bool:
        """Whether the GPU is NVIDIA's, and its compute capability is known."""
        return self.gpu not in (AMD, UNKNOWN)

    @property
    def sm(self) -> int:
        return int((self.gpu if self.has_capability else Deployment.gpu)[2:])

    @property
    def input_formats(self) -> tuple[str, ...]:
        """The formats to which this GPU's kernels can round activations."""
        return tuple(name for name, sm in _FIRST_SM_TO_QUANTIZE_INPUTS.items() if self.sm >= sm)

    @property
    def has_engine(self) -> bool:
        return self.engine is not None

    @property
    def engine_was_given(self) -> bool:
        return any(map(self.was_given, ENGINE_TITLES))

    @property
    def has_users_command(self) -> bool:
        """Whether the user gave the engine's flags, so that theirs is the command to judge."""
        return self.origins.get("engine_flags") == "flag"

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    @property
    def expert_ranks(self) -> int:
        """How many ranks share each expert's intermediate axis, in an engine that spreads it over all the GPUs."""
        return 1 if self.ep else self.gpus

    def on_each_gpu(self) -> list["Deployment"]:
        """Split a fleet into one deployment for each kind of GPU."""
        return [replace(self, gpu=card.gpu, cards=(card,)) for card in self.cards] or [self]

    def settings(self) -> dict[str, Any]:
        """Return each setting by its keyword, as the manifest stores them."""
        names = (*DETECTABLE, *ENGINE_SETTINGS, "no_plugin", "gpu_memory")
        return {**{name: getattr(self, name) for name in names}, "cards": self._card_names()}

    def _card_names(self) -> str:
        return ",".join(card.name for card in self.cards) or self.gpu

    def without_engine(self) -> "Deployment":
        """Return this deployment with the files alone to be judged."""
        return self.on_engine(None)

    def on_engine(self, name: str | None, version: str | None = None) -> "Deployment":
        """Return this deployment on one release of an engine, by default its newest."""
        versions: dict[str, Any] = dict.fromkeys(ENGINE_TITLES)
        if name:
            versions[name] = version or NEWEST_VERSIONS[name]
        return replace(self, **versions)

    def without_engine_flags(self) -> "Deployment":
        """Return this deployment as ckptfix's own options would give it, with nothing private to the user."""
        return replace(self, engine_flags=(), engine_env={}, origins={**self.origins, "engine_flags": "assumed"})

    def with_origin(self, name: str, origin: str) -> "Deployment":
        """Return this deployment with one setting said to come from elsewhere."""
        return replace(self, origins={**self.origins, name: origin})

    def guessed(self) -> list[str]:
        """Name the settings that another machine may detect, and that were only assumed here."""
        return [name for name in DETECTABLE if self.origins.get(name) == "assumed"]

    def describe_settings(self) -> dict[str, str]:
        """Put each setting that matters in words, by its keyword."""
        cards = (card.name if card.gpu in (card.name, UNKNOWN) else f"{card.name} [{card.gpu}]" for card in self.cards)
        words = {self.engine: f"{self.engine_title} {self.engine_version}"} if self.engine else {}
        words |= {"gpu": ", ".join(cards) or self.gpu, "tp": f"TP {self.tp}"}
        if self.dp > 1:
            words["dp"] = f"DP {self.dp}"
        if self.ep:
            words["ep"] = "EP"
        if self.moe_backend:
            words["moe_backend"] = f"--moe-backend {self.moe_backend}"
        if self.no_plugin:
            words["no_plugin"] = "no plugin"
        return words

    def was_given(self, name: str) -> bool:
        """Whether the user chose this setting for this run."""
        return self.origins.get(name) in ("flag", "engine flags", "environment")

    def given_options(self) -> dict[str, Any]:
        """Return the options with which another ckptfix command has the same deployment, less the engine's flags."""
        values = self.settings()
        values["gpu"] = values.pop("cards")
        if self.gpu_memory:
            values["gpu_memory"] = _spelled_memory(self.gpu_memory)
        given = {}
        for name, value in values.items():
            origin = self.origins.get(name)
            is_default = name not in DETECTABLE and value == getattr(Deployment, name)
            # The user's command may have named the engine, and only its flags are repeated.
            is_implied = name == self.engine and name != DEFAULT_ENGINE and self.has_users_command
            if origin in ("flag", "environment") or (origin == "recorded" and not is_default) or is_implied:
                given[name] = value or _SPELLINGS_OF_NONE.get(name)
        return given


def parse_version(text: str) -> Version:
    """Read an engine's version, less what an image's tag adds, as in 0.34.0-cu129. Raises ValueError."""
    start = re.match(VERSION_PATTERN, text, re.VERBOSE | re.ASCII)
    return Version(start[0] if start else text)


def _release(major: int, minor: int) -> int:
    return 100 * major + min(minor, 99)


def known_releases(engine: str) -> tuple[int, ...]:
    """Return the releases that the table of evidence has, the oldest first."""
    return tuple(_release(*Version(version).release[:2]) for version in VERSIONS[engine])


def spell_release(release: int) -> str:
    """Undo `Deployment.release`."""
    return f"{release // 100}.{release % 100}"


def engine_named_in(settings: Mapping[str, Any]) -> str | None:
    """Return the name of the engine that has a release among these settings."""
    return next((name for name in ENGINE_TITLES if settings.get(name) is not None), None)


def _spelled_memory(size: int) -> str:
    if size % MIB:
        return str(size)
    return f"{size // MIB}MiB" if size % GIB else f"{size // GIB}GB"


@dataclass(frozen=True)
class Workaround:
    """Flags and variables to set. A flag whose value is None is taken out."""

    flags: Mapping[str, str | None] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """For a flag that is taken out: the value that overrules it in a config file, where that is not `auto`."""
    backend_flag: str | None = None
    """The one of its flags that names the experts' kernel."""

    def __or__(self, later: "Workaround") -> "Workaround":
        return Workaround(
            flags={**self.flags, **later.flags},
            env={**self.env, **later.env},
            defaults={**self.defaults, **later.defaults},
            backend_flag=later.backend_flag or self.backend_flag,
        )

    def applied_to(self, deployment: Deployment) -> Deployment:
        """Return the deployment with this change made."""
        changed = deployment.engine_flags
        for name, value in self.flags.items():
            changed = flags.with_value(changed, name, value, self.defaults.get(name, "auto"))
        if self.backend_flag:
            deployment = replace(deployment, moe_backend=self.flags[self.backend_flag])
            deployment = deployment.with_origin("moe_backend", "chosen")
        return replace(deployment, engine_flags=changed, engine_env={**deployment.engine_env, **self.env})

    def overrules_the_user(self, deployment: Deployment) -> bool:
        """Whether it changes a flag that the deployment already has."""
        return any(flags.has(deployment.engine_flags, name) for name in self.flags)

    def describe(self) -> str:
        """Say how to serve, as in `with --dtype bfloat16 and without --quantization`."""
        added = [
            name if value == flags.ON else f"{name} {value}" for name, value in self.flags.items() if value is not None
        ]
        added += [f"{name}={value}" for name, value in self.env.items()]
        dropped = [name for name, value in self.flags.items() if value is None]
        parts = (f"{word} {' '.join(items)}" for word, items in (("with", added), ("without", dropped)) if items)
        return " and ".join(parts)


def setting(name: str, value: object) -> Workaround:
    """Return the workaround that sets one flag."""
    return Workaround({name: str(value)})


def dropping(name: str, default: str = "auto") -> Workaround:
    """Return the workaround that takes one flag out."""
    return Workaround({name: None}, defaults={name: default})


def choosing_backend(name: str, backend: str | None) -> Workaround:
    """Return the workaround that names the experts' kernel with this flag, or leaves it to the engine."""
    return Workaround({name: backend}, backend_flag=name)
