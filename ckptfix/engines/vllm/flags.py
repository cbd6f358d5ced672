"""The flags of `vllm serve`: read in any spelling that it takes, looked up, and corrected."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ckptfix.engines.deployment import EngineFlag
from ckptfix.findings import usage_error

EngineFlags = tuple[EngineFlag, ...]

SETTING_FLAGS = {
    "tp": "--tensor-parallel-size",
    "dp": "--data-parallel-size",
    "ep": "--enable-expert-parallel",
    "moe_backend": "--moe-backend",
}
"""The flag for each of the deployment's own settings."""
NOT_JUDGED = (
    *("--hf-overrides", "--hf-config-path", "--quantization-config", "--speculative-config", "--enable-lora"),
    *("--enable-eplb", "--decode-context-parallel-size", "--prefill-context-parallel-size", "--model-impl"),
)
"""These change what is loaded, or how, in ways that no rule covers."""
_COUNTS = (
    *("--pipeline-parallel-size", "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens"),
    *("--kv-cache-memory-bytes", "--max-logprobs", "--port"),
)
_FRACTIONS = ("--gpu-memory-utilization", "--cpu-offload-gb")
_SWITCHES = (
    *("--enable-expert-parallel", "--enforce-eager", "--trust-remote-code", "--skip-tokenizer-init", "--headless"),
    *("--enable-prefix-caching", "--enable-mamba-cache-stochastic-rounding", "--enable-auto-tool-choice"),
    *("--enable-lora", "--enable-eplb", "--enable-extensible-kv-cache"),
)
_TEXTS = (
    *("--dtype", "--kv-cache-dtype", "--quantization", "--mamba-ssm-cache-dtype", "--linear-backend"),
    *("--attention-backend", "--all2all-backend", "--kernel-config", "--attention-config", "--config", "--model"),
    *("--revision", "--tokenizer", "--chat-template", "--served-model-name", "--reasoning-parser"),
    *("--tool-call-parser", "--host", "--uds", "--ssl-certfile", "--api-key"),
)
_KNOWN = {*SETTING_FLAGS.values(), *NOT_JUDGED, *_COUNTS, *_FRACTIONS, *_SWITCHES, *_TEXTS}
_KNOWN |= {f"--no-{name[2:]}" for name in _SWITCHES}
_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-q": "--quantization",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
}
_NESTED = {
    ("--kernel-config", "moe_backend"): "--moe-backend",
    ("--kernel-config", "linear_backend"): "--linear-backend",
    ("--attention-config", "backend"): "--attention-backend",
}
_UNSET = {"--quantization": "None", "--all2all-backend": "allgather_reducescatter"}
"""What overrules a flag's value in a config file, where that is not `auto`."""
_FLAG = re.compile(r"--?[A-Za-z]")
_COUNT = re.compile(r"(\d{1,15}(?:\.\d+)?)([kmgtKMGT]?)", re.ASCII)


def _long_name(spelled: str) -> str:
    """vLLM takes underscores for hyphens, and any start of a flag that no other has."""
    name = _SHORT.get(spelled, spelled.replace("_", "-"))
    completions = [known for known in _KNOWN if known.startswith(name)]
    return completions[0] if len(completions) == 1 and name.startswith("--") else name


def _flag(words: Sequence[str]) -> EngineFlag:
    spelled, equals, attached = words[0].partition("=")
    outer, _, key = spelled.partition(".")
    name = _long_name(outer)
    if name.startswith("--no-") and f"--{name[5:]}" in _SWITCHES:
        return EngineFlag(f"--{name[5:]}", "false", tuple(words))
    if name in _SWITCHES:
        return EngineFlag(name, "true", tuple(words))
    value = attached if equals else next(iter(words[1:]), None)
    return EngineFlag(_NESTED.get((name, key), name), value, tuple(words))


def _grouped(words: Sequence[str]) -> Iterator[list[str]]:
    """Yield each flag with its values. Of a whole command line, the program and the model are left out."""
    starts = [place for place, word in enumerate(words) if _FLAG.match(word)]
    leading = words[: starts[0]] if starts else words
    is_whole_line = len(leading) in (2, 3) and (Path(leading[0]).name, leading[1]) == ("vllm", "serve")
    if leading and not is_whole_line:
        detail = f"{leading[0][:60]!r} is one argument too many."
        raise usage_error("ENGINE FLAGS", detail, "Put vLLM's flags after --, as in: -- --max-model-len 8192")
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        yield list(words[start:end])


def _in_file(path: str) -> Iterator[EngineFlag]:
    import yaml  # It is slow to import, and seldom needed.

    try:
        document = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        detail = f"The engine's --config cannot be read: {getattr(error, 'strerror', None) or 'it is not YAML'}."
        raise usage_error(path, detail, "Name the file as it is on this machine, or give its flags.") from None
    if not isinstance(document, dict):
        raise usage_error(path, "The engine's --config does not map flags to their values.", "Correct the file.")
    for key, value in document.items():
        yield EngineFlag(_long_name(f"--{key}"), _as_text(value), ())


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return _as_text(value[0]) if value else ""
    return json.dumps(value, default=str) if isinstance(value, dict | bool) else str(value)


def _in_json(flag: EngineFlag) -> Iterator[EngineFlag]:
    keys = {key: name for (outer, key), name in _NESTED.items() if outer == flag.name}
    if not keys or not (flag.value or "").lstrip().startswith("{"):
        return
    try:
        document = json.loads(flag.value or "")
    except ValueError:
        raise usage_error(flag.name, f"The engine's {flag.name} is not JSON.") from None
    yield from (EngineFlag(name, str(document[key]), ()) for key, name in keys.items() if key in document)


def _as_count(text: str) -> int | None:
    """As vLLM reads it: 8k is 8,000, 8K is 8,192, and `auto` is -1."""
    if text.lower() in ("auto", "-1"):
        return -1
    if not (match := _COUNT.fullmatch(text)):
        return None
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** "_kmgt".index(match[2].lower() or "_"))


def _check(flag: EngineFlag) -> None:
    text = (flag.value or "").strip()
    is_bad_count = flag.name in _COUNTS and _as_count(text) is None
    is_bad_fraction = flag.name in _FRACTIONS and not re.fullmatch(r"\d{0,6}\.?\d+|\d+\.", text, re.ASCII)
    if is_bad_count or is_bad_fraction:
        raise usage_error(flag.name, f"The engine's {flag.name} is {text[:40]!r}; it must be a number.")
    if flag.name == "--gpu-memory-utilization" and not 0 < float(text) <= 1:
        raise usage_error(flag.name, f"The engine's {flag.name} is {text}; it must be a share, such as 0.9.")
    if flag.value is None and flag.name in (*_TEXTS, *SETTING_FLAGS.values()):
        raise usage_error(flag.name, f"The engine's {flag.name} needs a value.")


def read_flags(words: Sequence[str]) -> EngineFlags:
    """Read the user's flags. Of two for one setting the later holds, so those from a config file come first."""
    typed = [flag for group in _grouped(words) if (flag := _flag(group)).name != "--model"]
    filed = [inner for flag in typed if flag.name == "--config" and flag.value for inner in _in_file(flag.value)]
    flags = (*(inner for flag in (*filed, *typed) for inner in _in_json(flag)), *filed, *typed)
    for flag in flags:
        _check(flag)
    return flags


def has(flags: EngineFlags, name: str) -> bool:
    """Whether the flag is there, and not switched off."""
    found = [flag.value for flag in flags if flag.name == name]
    return bool(found) and found[-1] != "false"


def value_of(flags: EngineFlags, name: str) -> str | None:
    """Return the flag's value as given."""
    return next((flag.value for flag in reversed(flags) if flag.name == name), None)


def choice(flags: EngineFlags, name: str) -> str | None:
    """Return the flag's value in lower case, or None where it is left to vLLM."""
    text = (value_of(flags, name) or "auto").strip().lower()
    return None if text in ("auto", "none") else text[:60]


def count(flags: EngineFlags, name: str) -> int | None:
    """Return the value of a flag that takes a whole number."""
    return _as_count((value_of(flags, name) or "").strip())


def fraction(flags: EngineFlags, name: str) -> float | None:
    """Return the value of a flag that takes any number."""
    text = value_of(flags, name)
    return None if text is None else float(text)


def with_value(flags: EngineFlags, name: str, value: str | None) -> EngineFlags:
    """Return the flags with this one set, where it stood or else last. None takes it out."""
    if value is None and any(flag.name == name and not flag.words for flag in flags):
        value = _UNSET.get(name, "auto")
    words = (name,) if name in _SWITCHES else (name, str(value))
    new = () if value is None else (EngineFlag(name, value, words),)
    typed = [place for place, flag in enumerate(flags) if flag.name == name and flag.words]
    cut = typed[0] if typed else len(flags)
    return (*flags[:cut], *new, *(flag for flag in flags[cut:] if flag.name != name))
