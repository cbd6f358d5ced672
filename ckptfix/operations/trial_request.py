"""What `trial` and `serve` ask of a trial, and the folder in which it works."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Refusal, finding
from ckptfix.models.model import GateUp, Model
from ckptfix.reports import TrialReport
from ckptfix.storage.sources import Folder
from ckptfix.trials.installation import Installation

_OTHER_MACHINES = ("--headless", "--data-parallel-address", "--data-parallel-rank", "--dist-init-addr", "--use-ray")
_LEAST_CONTEXT = 48


@dataclass(frozen=True, kw_only=True)
class TrialRequest:
    """It holds nothing that cannot be sent to another process."""

    checkpoint: Folder
    gate_up: GateUp | None
    deployment: Deployment
    """Under the very command that would serve."""
    installation: Installation
    folder: Path
    timeout: float
    layers: int | None = None
    searches: bool = False
    fixed_flags: frozenset[str] = frozenset()
    """The backends that a search leaves as they are."""
    reproducer: Path | None = None


def cannot_run(reason: str) -> Refusal:
    """Build the error for a trial that cannot start."""
    return Refusal(finding("trial-incomplete", (), f"The trial cannot run: {reason}."))


def require_no_obstacle(model: Model, deployment: Deployment) -> None:
    """Raise Refusal where the model or the engine's flags rule a trial out."""
    given = deployment.engine_flags
    if reason := model.architecture.why_no_modules:
        raise cannot_run(f"ckptfix has no modules to compare the engine's with, as {reason}")
    executors = [flags.choice(given, name) for name in ("--distributed-executor-backend", "--data-parallel-backend")]
    has_other_machines = any(flags.has(given, name) for name in _OTHER_MACHINES) or "ray" in executors
    if has_other_machines or flags.value_of(given, "--nnodes") not in (None, "1"):
        raise cannot_run("it starts every rank itself, and the engine's flags have other machines or Ray do that")
    if flags.choice(given, "--load-format") == "dummy":
        raise cannot_run("--load-format dummy loads no weights")
    if any(0 < (flags.count(given, name) or 0) < _LEAST_CONTEXT for name in ("--max-model-len", "--context-length")):
        raise cannot_run(f"it needs a context of {_LEAST_CONTEXT} tokens")


def in_trial_folder(run: Callable[[Path], TrialReport], context: Context) -> TrialReport:
    """Give a trial a private folder. Only its logs are left, and those only where the report names one."""
    folder = Path(tempfile.mkdtemp(prefix="ckptfix-trial-"))
    report = None
    try:
        report = run(folder)
        return report
    finally:
        context.progress.finish()
        if report is None or report.log is None:
            shutil.rmtree(folder, ignore_errors=True)
        for path in sorted(folder.rglob("*"), reverse=True):
            if path.is_dir() and not path.is_symlink() and not any(path.iterdir()):
                path.rmdir()
            elif not path.is_dir() and path.suffix != ".log":
                path.unlink()
