"""What an engine's child process left in its folder: each module's outputs, or why there are none."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import safe_open

if TYPE_CHECKING:
    import torch

LOG = "engine.log"
KERNEL_KINDS = ("moe", "linear", "attention", "mamba")
_ERROR = re.compile(r"^[\w.]*(Error|Exception|CannotServe)(: .*)?$|error: (argument|unrecognized).*")
# An engine's outer processes say only that an inner one failed.
_PASSED_ON = re.compile(
    r"Engine ?(core|Core|Dead)|WorkerProc initialization|EOFError|CancelledError|[Ss]cheduler (died|is dead)"
    r"|Connection(Reset|Refused)|BrokenPipe|Worker failed with error"
)
_PREFIX = re.compile(r"^(\S*\([^)]*pid=\d+\)\S* *)?(ERROR [\d: -]+\[[^]]*\] *)?")
_LOG_BYTES_READ = 1 << 22


class EngineFailure(NamedTuple):
    """Why a run gave no numbers."""

    outcome: str
    """`refused` at its start, `crashed` or `hung`; or `unusable`, where the engine could not even be imported."""
    message: str
    kinds: tuple[str, ...] = KERNEL_KINDS
    """The kinds of kernel that may be to blame."""


@dataclass
class Recorded:
    """One module of the engine."""

    outputs: dict[str, dict[int, "torch.Tensor"]] = field(default_factory=lambda: defaultdict(dict))
    """By request and rank."""
    kernels: dict[str, None] = field(default_factory=dict)
    seconds: float | None = None
    """The least that it took for the short prompt."""

    @property
    def kernel(self) -> str | None:
        """torch's own matrix product is named only where nothing else ran."""
        chosen = [name for name in self.kernels if name != "UnquantizedLinearMethod"]
        return ", ".join(chosen or self.kernels) or None


@dataclass(frozen=True)
class Recording:
    """One run of the engine."""

    modules: dict[str, Recorded]
    backends: dict[str, dict[str, list[str]]]
    """For each kind of module, the flags that choose its kernels, with the values that the engine offers."""
    start_seconds: float | None
    failure: EngineFailure | None
    log: Path


def stages_in(folder: Path) -> dict[str, dict[str, Any]]:
    """Return the last of each stage that the child has announced."""
    file = folder / "stages.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {stage["stage"]: stage for stage in map(json.loads, lines)}


def _last_lines(log: Path) -> list[str]:
    with log.open("rb") as stream:
        stream.seek(max(0, log.stat().st_size - _LOG_BYTES_READ))
        return [_PREFIX.sub("", line).strip() for line in stream.read().decode(errors="replace").splitlines()]


def _first_error(log: Path) -> tuple[str | None, list[str]]:
    """Return the first error that does not just pass another on, and the lines before it. Later ones are its wake."""
    lines = _last_lines(log)
    for place, line in enumerate(lines):
        is_wrapped = any("direct cause of the following" in later for later in lines[place + 1 : place + 3])
        if (error := _ERROR.search(line)) and not (_PASSED_ON.search(line) or is_wrapped):
            following = lines[place + 1 : place + 2] if "validation error" in line else []
            if line == "AssertionError":
                following = [f"at: {own}" for own in lines[max(place - 2, 0) : place] if own.startswith("assert")]
            return " ".join([error[0], *following])[:600], lines[:place]
    return None, lines


def engines_error(log: Path) -> str | None:
    """Return the error for which the engine ended, if its log has one."""
    return _first_error(log)[0]


def _failure(folder: Path, status: int | None, why_stopped: str | None) -> EngineFailure | None:
    stages = stages_in(folder)
    if "finished" in stages:
        return None
    if why_stopped:
        return EngineFailure("hung", why_stopped)
    outcome = "crashed" if "started" in stages else "refused" if "imported" in stages else "unusable"
    message, before = _first_error(folder / LOG)
    if message is None or "CUDA" in message:  # A GPU's errors surface later than their cause.
        return EngineFailure(outcome, message or f"It ended with status {status}")
    files = " ".join(line for line in before if line.startswith('File "'))
    return EngineFailure(outcome, message, tuple(kind for kind in KERNEL_KINDS if kind in files.lower()))


def read_recording(folder: Path, began: float, status: int | None, why_stopped: str | None) -> Recording:
    """Read the folder of a child that started at this time, and has ended or been stopped."""
    failure = _failure(folder, status, why_stopped)
    modules: dict[str, Recorded] = defaultdict(Recorded)
    for path in [] if failure else sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            saved = json.loads(file.metadata()["trial"])
            module = modules[saved["module"]]
            if saved["request"] == "kernels":
                module.kernels |= dict.fromkeys(saved["facts"])
            elif saved["facts"]:
                module.seconds = min(sum(saved["facts"]), module.seconds or float("inf"))
            elif file.keys():
                module.outputs[saved["request"]][saved["rank"]] = file.get_tensor("outputs").clone()
    stages = stages_in(folder)
    backends = stages.get("imported", {}).get("backends", {})
    start_seconds = stages["started"]["time"] - began if "started" in stages else None
    return Recording(dict(modules), backends, start_seconds, failure, folder / LOG)
