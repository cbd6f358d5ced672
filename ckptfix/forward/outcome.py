"""What a forward pass found, and the pass of a checkpoint that has no reference."""

from dataclasses import dataclass, field

import torch

from ckptfix.context import Progress
from ckptfix.findings import Finding, finding
from ckptfix.forward.arithmetic import Kernels, Range, Variant
from ckptfix.forward.perplexity import Losses
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner
from ckptfix.models.model import Model
from ckptfix.reports.behaviour import LayerBehaviour, LogitAgreement, ModuleError
from ckptfix.workers import Team

BATCH_TOKENS = 4096
"""Each batch decodes every weight again. With this many tokens, that is a small part of the time."""


@dataclass(frozen=True)
class Setting:
    """Where and how a pass runs."""

    device: str
    team: Team
    progress: Progress
    kernels: Kernels | None = None
    """None leaves the activations and the KV cache in float32."""


@dataclass
class Outcome:
    """What one forward pass measured and found."""

    losses: Losses
    reference_losses: Losses | None = None
    layers: list[LayerBehaviour] = field(default_factory=list)
    ranking: list[ModuleError] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    first_wrong: str | None = None
    logits: LogitAgreement | None = None
    ranges: list[Range] = field(default_factory=list)

    def fail(self, code: str, name: str, detail: str) -> None:
        """A wrong setting shows in every layer, so only the first makes a finding."""
        if self.first_wrong is None or code == "forward-not-finite":
            self.findings.append(finding(code, name, detail))
        self.first_wrong = self.first_wrong or name


class NotFinite(Exception):
    """NaN or infinity, which ends the pass."""

    def __init__(self, name: str, side: str) -> None:
        super().__init__(f"{side} forward pass first gives NaN or infinity in {name}.")
        self.name = name


def require_finite(name: str, values: torch.Tensor, side: str = "The") -> torch.Tensor:
    """Return the values, or raise NotFinite."""
    if not torch.stack(values.aminmax()).isfinite().all():  # Both are NaN if any value is.
        raise NotFinite(name, side)
    return values


def _run_batch(runner: Runner, losses: Losses, progress: Progress) -> None:
    hidden = runner.embed()
    for index, sublayer in enumerate(runner.sublayers):
        hidden = require_finite(sublayer.name, hidden + runner.update(index, hidden).values)
        progress.advance(runner.stored_bytes(index))
    for logits in runner.logits(hidden):
        losses.add(require_finite("lm_head", logits[0]))


def run_alone(
    model: Model,
    prompts: Prompts,
    setting: Setting,
    activity: str = "Running the forward pass",
    measures_ranges: bool = True,
) -> Outcome:
    """Run a model with no reference, for NaN, the perplexity, and the ranges of its inputs, keys and values."""
    variants = [Variant(kernels=setting.kernels)]
    runner = Runner(model, prompts, setting.device, setting.team, variants, measures_ranges=measures_ranges)
    outcome, batches = Outcome(Losses(prompts)), list(prompts.batches(BATCH_TOKENS))
    setting.progress.start(activity, runner.total_bytes() * len(batches))
    try:
        for batch in batches:
            runner.prompts = batch
            _run_batch(runner, outcome.losses, setting.progress)
        outcome.ranges = runner.ranges()
    except NotFinite as error:
        outcome.fail("forward-not-finite", error.name, str(error))
    return outcome
