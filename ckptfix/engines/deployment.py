"""Where a checkpoint will be served, and how that is worked out when the user does not say."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any

from ckptfix.findings import UsageError, usage_error
from ckptfix.remedies import Flags, flags_of

NEWEST_VLLM = "0.35.0"
GPUS = {
    80: ("a100", "a800", "a30"),
    86: ("a10", "a10g", "a40", "a6000", "rtx3090"),
    89: ("l4", "l40", "l40s", "rtx4090", "ada"),
    90: ("h100", "h200", "h800", "h20", "gh200", "hopper"),
    100: ("b100", "b200", "gb200", "blackwell"),
    103: ("b300", "gb300"),
    120: ("rtx5090", "rtx5080", "rtxpro6000"),
    121: ("gb10", "dgxspark"),
}
_FIRST_SM_TO_QUANTIZE_INPUTS = {"fp8": 89, "nvfp4": 100}
_VERSION = re.compile(r"v?(\d{1,3})\.(\d{1,3})(\.\d{1,4})?[\w.+-]{0,60}", re.ASCII)
_SPELLINGS_OF_NONE = {"vllm": "none", "moe_backend": "auto"}
_TRUTHS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Deployment:
    """The engine, GPU and parallel sizes that a checkpoint is judged for."""

    vllm: str | None = NEWEST_VLLM
    """None judges the files alone."""
    gpu: str = "sm90"
    tp: int = 1
    dp: int = 1
    ep: bool = False
    moe_backend: str | None = None
    no_plugin: bool = False
    origins: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each setting: `flag`, `environment`, `recorded`, `detected` or `assumed`."""

    @property
    def release(self) -> tuple[int, int]:
        """vLLM's major and minor version; the newest known one where there is no engine."""
        major, minor = re.findall(r"\d+", self.vllm or NEWEST_VLLM)[:2]
        return int(major), int(minor)

    @property
    def sm(self) -> int:
        return int(self.gpu[2:])

    @property
    def input_formats(self) -> tuple[str, ...]:
        """The formats to which this GPU's kernels can round activations."""
        return tuple(name for name, sm in _FIRST_SM_TO_QUANTIZE_INPUTS.items() if self.sm >= sm)

    @property
    def has_engine(self) -> bool:
        return self.vllm is not None

    @property
    def engine_was_given(self) -> bool:
        return self.was_given("vllm")

    @property
    def gpus(self) -> int:
        return self.tp * self.dp

    @property
    def expert_ranks(self) -> int:
        """How many ranks share each expert's intermediate axis."""
        return 1 if self.ep else self.gpus

    def settings(self) -> dict[str, Any]:
        """Return each setting by its keyword, as the manifest stores them."""
        return {name: getattr(self, name) for name in _PARSERS}

    def without_engine(self) -> "Deployment":
        """Return this deployment with the files alone to be judged."""
        return replace(self, vllm=None)

    def guessed(self) -> list[str]:
        """Name the settings that another machine may detect, and that were only assumed here."""
        return [name for name in _DETECTORS if self.origins[name] == "assumed"]

    def describe_settings(self) -> dict[str, str]:
        """Put each setting that matters in words, by its keyword."""
        words = {"vllm": f"vLLM {self.vllm}", "gpu": self.gpu, "tp": f"TP {self.tp}"}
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
        return self.origins.get(name) in ("flag", "environment")

    def flags(self) -> Flags:
        """Return the flags with which another ckptfix command has the same deployment."""
        chosen = {}
        for name, value in self.settings().items():
            is_default = name not in _DETECTORS and value == getattr(Deployment, name)
            if self.was_given(name) or (self.origins.get(name) == "recorded" and not is_default):
                chosen[name] = _SPELLINGS_OF_NONE.get(name) if value is None else value
        return flags_of(**chosen)


def _vllm(value: Any) -> str | None:
    text = str(value).strip().lower()
    if text == "none":
        return None
    if match := _VERSION.fullmatch(text):
        return text.removeprefix("v") if match[3] else f"{match[1]}.{match[2]}.0"
    raise ValueError("a release such as 0.34.0, or none")


def _gpu(value: Any) -> str:
    name = re.sub(r"[\s_.-]|nvidia", "", str(value).lower())
    capability = re.fullmatch(r"(?:sm)?(\d{2,3})[af]?", name, re.ASCII)
    sm = int(capability[1]) if capability else next((sm for sm, names in GPUS.items() if name in names), None)
    if sm is None:
        raise ValueError("a GPU such as a100, l40s, h100 or b200, or a capability such as sm90")
    return f"sm{sm}"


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
        raise ValueError("the name of one of vLLM's MoE backends, such as marlin")
    return None if name in ("auto", "none") else name


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "vllm": _vllm,
    "gpu": _gpu,
    "tp": _count,
    "dp": _count,
    "ep": _truth,
    "moe_backend": _backend,
    "no_plugin": _truth,
}


def _installed_vllm() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def _present_gpu() -> str | None:
    if (program := shutil.which("nvidia-smi")) is None:
        return None
    try:
        query = [program, "--query-gpu=compute_cap", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=10, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


_DETECTORS = {"vllm": _installed_vllm, "gpu": _present_gpu}


def _resolve(name: str, flags: Mapping[str, Any], recorded: Mapping[str, Any]) -> tuple[Any, str]:
    variable, option, parse = f"CKPTFIX_{name.upper()}", f"--{name.replace('_', '-')}", _PARSERS[name]
    for label, value, origin in (
        (option, flags.get(name), "flag"),
        (variable, os.environ.get(variable), "environment"),
    ):
        if value is not None and value != "":
            try:
                return parse(value), origin
            except ValueError as error:
                raise _bad_value(label, value, error) from None
    try:
        if name in recorded:
            return parse(recorded[name]), "recorded"
        if name in _DETECTORS and (found := _DETECTORS[name]()):
            return parse(found), "detected"
    except ValueError:
        pass
    return getattr(Deployment, name), "assumed"


def _bad_value(label: str, value: Any, error: ValueError) -> UsageError:
    return usage_error(label, f"{label} is {str(value)[:60]!r}; it must be {error}.")


def resolve_deployment(flags: Mapping[str, Any], recorded: Mapping[str, Any] | None = None) -> Deployment:
    """Take each setting from its flag, its variable, the manifest, this machine, or else the default."""
    resolved = {name: _resolve(name, flags, recorded or {}) for name in _PARSERS}
    origins = {name: origin for name, (_, origin) in resolved.items()}
    return Deployment(**{name: value for name, (value, _) in resolved.items()}, origins=origins)
