"""What a correct server answers, how far another answer is from that, and the file that holds it."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ckptfix.findings import UsageError, usage_error

TOP = 20
"""As many log-probabilities for a position as vLLM gives by default."""
Top = dict[int, float]
"""The log-probabilities of the likeliest tokens at one position, by token id."""
FORMAT = "ckptfix-probe"
VERSION = 1
ARITHMETICS = ("bf16", "fp8", "fp4")
_MOST_BYTES = 1 << 26
_DIGITS = 4


def likeliest(top: Top) -> int:
    """Return the token with the highest log-probability."""
    return max(top, key=top.__getitem__)


def distance(first: Top, second: Top) -> float:
    """Return the root mean square difference in nats, over the tokens that either lists.

    A token that one side leaves out is no likelier there than the last that it lists, and is taken to be as near to
    the other side's figure as that allows. So a swap at the end of the lists costs nothing.
    """
    misses = [first[token] - second[token] for token in first.keys() & second.keys()]
    for listed, other in ((first, second), (second, first)):
        floor = min(other.values())
        misses += [max(value - floor, 0.0) for token, value in listed.items() if token not in other]
    return math.sqrt(math.fsum(miss * miss for miss in misses) / len(misses))


def distances(first: Sequence[Top], second: Sequence[Top]) -> list[float]:
    """Return the distance at each position."""
    return [distance(ours, theirs) for ours, theirs in zip(first, second, strict=True)]


def quantile(values: Sequence[float], share: float) -> float:
    """Return the value below which this share of the values lie."""
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


@dataclass(frozen=True)
class CheckpointTraits:
    """What the probe knows of a served checkpoint. The file of expected values stores these fields."""

    family: str
    dialect: str
    expert_format: str
    hidden_size: int
    fp8_inputs: bool
    fp4_linears: bool
    """Whether anything but the routed experts may have its inputs rounded to FP4."""
    fp8_cache: bool
    worst_input_scale: str
    """The name of an input scale that clips its inputs, or empty."""


@dataclass(frozen=True)
class LongPrompt:
    """A prompt of thousands of tokens. A server is asked only what follows some of its beginnings."""

    ids: list[int]
    lengths: list[list[int]]
    """Those of the beginnings, in groups that are each judged as one, the shortest first."""
    predictions: list[Top]
    noise: dict[str, list[float]]


@dataclass(frozen=True)
class Expected:
    """What a correct server answers to the probe's prompts, and how far rounding may move that."""

    checkpoint: str
    traits: CheckpointTraits
    prompts: list[list[int]]
    predictions: list[Top]
    """After each token of each prompt but its last, in float32."""
    noise: dict[str, list[float]]
    """By arithmetic, how far imitating its roundings moved each prediction. `fp4` is absent where no kernel has it."""
    without_expert_biases: list[Top]
    """The predictions of a kernel that leaves the biases out. Empty where the experts have none."""
    long_prompt: LongPrompt | None = None


def _rows(predictions: list[Top]) -> list[list[list[float]]]:
    return [[list(top), [round(value, _DIGITS) for value in top.values()]] for top in predictions]


def _rounded(noise: dict[str, list[float]]) -> dict[str, list[float]]:
    return {name: [round(value, _DIGITS) for value in values] for name, values in noise.items()}


def is_replaceable(path: Path) -> bool:
    """Whether the file is empty or holds expected values, so that a mistyped --save cannot overwrite config.json."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        start = stream.read(64)
    return not start or FORMAT.encode() in start


def write_expected(expected: Expected, path: Path) -> None:
    """Write the file whole or not at all, since a readiness check may be reading it."""
    document = {
        "format": FORMAT,
        "version": VERSION,
        "checkpoint": expected.checkpoint,
        "traits": asdict(expected.traits),
        "prompts": expected.prompts,
        "noise": _rounded(expected.noise),
        "predictions": _rows(expected.predictions),
        "without_expert_biases": _rows(expected.without_expert_biases),
    }
    if long := expected.long_prompt:
        document["long_prompt"] = asdict(long) | {"predictions": _rows(long.predictions), "noise": _rounded(long.noise)}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(document, separators=(",", ":"), allow_nan=False) + "\n")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _listed(values: Any, *kinds: type) -> list[Any]:
    if not (isinstance(values, list) and all(type(value) in kinds for value in values)):
        raise TypeError("a list holds something else than it should")
    if float in kinds and not all(math.isfinite(value) and abs(value) < 1e30 for value in values):
        raise ValueError("a number is not finite")
    return values


def _predictions(rows: Any) -> list[Top]:
    pairs = _listed(rows, list)
    tops = [dict(zip(_listed(ids, int), _listed(values, float, int), strict=True)) for ids, values in pairs]
    if not all(1 <= len(top) <= TOP for top in tops):
        raise ValueError(f"a prediction does not list 1 to {TOP} tokens")
    return tops


def _long_prompt(entry: Any, arithmetics: Sequence[str]) -> LongPrompt:
    long = LongPrompt(
        _listed(entry["ids"], int),
        [_listed(group, int) for group in _listed(entry["lengths"], list)],
        _predictions(entry["predictions"]),
        {name: _listed(entry["noise"][name], float, int) for name in arithmetics},
    )
    lengths = [length for group in long.lengths for length in group]
    are_within = all(long.lengths) and all(0 < length <= len(long.ids) for length in lengths)
    if not are_within or {len(long.predictions), *map(len, long.noise.values())} != {len(lengths)}:
        raise ValueError("its long prompt does not have one entry for each length")
    return long


def _parsed(document: dict[str, Any]) -> Expected:
    traits = {item.name: document["traits"][item.name] for item in fields(CheckpointTraits)}
    if not all(type(traits[item.name]) is item.type for item in fields(CheckpointTraits)):
        raise TypeError("a trait has the wrong type")
    names = ARITHMETICS if "fp4" in document["noise"] else ARITHMETICS[:2]
    expected = Expected(
        str(document["checkpoint"]),
        CheckpointTraits(**traits),
        [_listed(prompt, int) for prompt in _listed(document["prompts"], list)],
        _predictions(document["predictions"]),
        {name: _listed(document["noise"][name], float, int) for name in names},
        _predictions(document["without_expert_biases"]),
        _long_prompt(document["long_prompt"], names) if "long_prompt" in document else None,
    )
    lengths = {len(expected.predictions), *map(len, expected.noise.values())}
    lengths.add(len(expected.without_expert_biases or expected.predictions))
    counts = [len(prompt) - 1 for prompt in expected.prompts]
    if min(counts, default=0) < 1 or lengths != {sum(counts)}:
        raise ValueError("its lists do not have one entry for each position")
    return expected


def _unusable(path: Path, reason: str) -> UsageError:
    return usage_error("--expected", f"{path} {reason}.", "Write it with: ckptfix probe CKPT --save FILE")


def read_expected(path: Path) -> Expected:
    """Read a file that `write_expected` wrote, or refuse it."""
    if path.is_dir() or not path.exists():
        raise _unusable(path, "is not a file")
    with path.open("rb") as stream:
        data = stream.read(_MOST_BYTES)
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise _unusable(path, "is not a whole file of expected values")
    if document.get("version") != VERSION:
        raise _unusable(path, f"has version {str(document.get('version'))[:20]}, and this ckptfix reads {VERSION}")
    try:
        return _parsed(document)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise _unusable(path, f"is damaged ({type(error).__name__}: {str(error)[:100]})") from error
