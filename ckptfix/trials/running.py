"""Start engines on a cut, side by side, and work out our own answers while they start.

That takes torch, which is imported only once the first engine is busy with its own imports.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from ckptfix.context import Context, Team
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment, Workaround
from ckptfix.engines.gpus import GIB, MIB
from ckptfix.formats.schemes import ceil_div
from ckptfix.forward import choose_device
from ckptfix.reports.trial import TrialModule
from ckptfix.trials.cut import Cut
from ckptfix.trials.installation import Installation
from ckptfix.trials.lengths import Lengths, lengths_for
from ckptfix.trials.process import SCRIPTS, ChildEngine
from ckptfix.trials.recording import Recording

if TYPE_CHECKING:
    from ckptfix.trials.examiner import Examiner

_POLL_SECONDS = 0.1
# What an engine holds of the GPU besides its weights, and the share of the GPU that a search may fill.
_ENGINE_BYTES, _GPU_SHARE = 3 * GIB, 0.6


@dataclass(frozen=True)
class Attempt:
    """One start of the engine, judged."""

    changes: Mapping[str, str]
    """The flags that were set, beside the user's."""
    recording: Recording
    modules: list[TrialModule]
    not_compared: list[str]

    @property
    def wrong(self) -> list[TrialModule]:
        return [module for module in self.modules if not module.ok]

    @property
    def seconds(self) -> float | None:
        return sum(module.seconds or 0 for module in self.modules) or None


def _judged(examiner: "Examiner", changes: Mapping[str, str], recording: Recording) -> Attempt:
    if recording.failure:
        return Attempt(changes, recording, [], [])
    verdicts = examiner.examine(recording, diagnoses=not changes)
    recording.modules.clear()
    return Attempt(changes, recording, *verdicts)


@dataclass(frozen=True)
class Trial:
    """One cut on one deployment."""

    cut: Cut
    deployment: Deployment
    """Its flags are all that the engine is given."""
    installation: Installation
    folder: Path
    timeout: float
    context: Context

    @cached_property
    def lengths(self) -> Lengths:
        given = self.deployment.engine_flags
        asked = flags.count(given, "--max-model-len") or flags.count(given, "--context-length")
        return lengths_for(self.cut.model.architecture, asked if asked and asked > 0 else None)

    @property
    def script(self) -> Path:
        return SCRIPTS / f"run_{self.deployment.engine}.py"

    @cached_property
    def examiner(self) -> "Examiner":
        """With its answers worked out, on half of the cores: torch's threads stall if they must share one."""
        choose_device("cpu")
        from ckptfix.forward.runner import computing
        from ckptfix.trials.examiner import Examiner
        from ckptfix.trials.inputs import make_inputs

        team = self.context.team
        with computing(Team(ceil_div(team.workers, 2))):
            inputs = make_inputs(self.cut, self.lengths, team)
            inputs.save(self.folder / "inputs.safetensors")
            return Examiner.with_answers(self.cut, inputs, self.deployment, team)

    def job(self, deployment: Deployment) -> dict[str, Any]:
        """Return what the child's script reads."""
        model = self.cut.model
        hidden = model.matrices[model.architecture.embedding].shape[1]
        return {
            "model": str(self.cut.folder.root),
            "inputs": str(self.folder / "inputs.safetensors"),
            "flags": [word for flag in deployment.engine_flags for word in flag.words],
            "context": self.lengths.context,
            "cache_bytes": 256 * MIB + 8 * hidden * self.cut.layers * self.lengths.context,
            "has_latent_attention": bool(model.config.get("kv_lora_rank")),
        }

    def _at_once(self) -> int:
        needed = 1.5 * self.cut.stored_bytes / self.deployment.tp + _ENGINE_BYTES
        by_memory = int(_GPU_SHARE * (self.deployment.card.memory or 0) / needed)
        return max(1, min(by_memory, self.context.team.workers // (self.deployment.gpus + 1)))

    def _start(self, changes: Mapping[str, str]) -> ChildEngine:
        job = self.job(Workaround(changes).applied_to(self.deployment))
        folder = Path(mkdtemp(prefix="engine-", dir=self.folder))
        return ChildEngine(self.installation.python, self.script, job, self.deployment.engine_env, folder, self.timeout)

    def attempts(self, candidates: Sequence[Mapping[str, str]]) -> Iterator[Attempt]:
        """Start the engine with each of these changes to its flags, and yield each as it ends."""
        waiting = list(candidates)
        running: dict[ChildEngine, Mapping[str, str]] = {}
        with ExitStack() as stack:
            while waiting or running:
                while waiting and len(running) < self._at_once():
                    child = self._start(waiting[0])
                    stack.callback(child.stop)
                    running[child] = waiting.pop(0)
                examiner = self.examiner
                for child in [child for child in running if child.has_ended()]:
                    yield _judged(examiner, running.pop(child), child.recording())
                time.sleep(_POLL_SECONDS)
