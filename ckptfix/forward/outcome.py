"""What a forward pass found, such as how well the model predicts the prompts, and the pass that has no reference."""

import math
from dataclasses import dataclass, field

import torch

from ckptfix.context import Progress
from ckptfix.findings import Finding, finding
from ckptfix.forward import Setting
from ckptfix.forward.arithmetic import Range, Variant
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner
from ckptfix.models.model import Model
from ckptfix.reports.behaviour import LayerBehaviour, LogitAgreement

_LARGEST_LOSS = 700.0
_RUN = 16
BATCH_TOKENS = 4096
"""Each batch decodes every weight again. With this many tokens, that is a small part of the time."""


def _exp_of_mean(losses: torch.Tensor) -> float:
    return math.exp(min(float(losses.double().nanmean()), _LARGEST_LOSS))


def divergences(wanted: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """Return KL(wanted, found) at each position, in nats, from logits."""
    expected = wanted.log_softmax(-1)
    return (expected.exp() * (expected - found.log_softmax(-1))).sum(-1)


def standard_error(values: torch.Tensor) -> float:
    """Return that of the mean over tokens. Neighbours err together, so it is taken from the means of runs."""
    means = torch.stack([run.mean() for run in values.tensor_split(max(2, len(values) // _RUN))])
    return float(means.std() / math.sqrt(len(means)))


class TokenFigures:
    """One number for each token, filled in a block at a time.

    The room is taken at once: small tensors kept from every batch would stop the heap from reusing the large ones.
    """

    def __init__(self, tokens: int) -> None:
        self._all = torch.empty(tokens)
        self.count = 0

    def add(self, values: torch.Tensor) -> None:
        """Store the next tokens' numbers."""
        self._all[self.count : self.count + len(values)] = values
        self.count += len(values)

    @property
    def values(self) -> torch.Tensor:
        return self._all[: self.count]


class Losses:
    """Collects each position's loss, in nats, from logits that arrive a block of positions at a time."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts
        self._targets = torch.tensor(prompts.targets())
        self._losses = TokenFigures(len(self._targets))

    def add(self, logits: torch.Tensor) -> None:
        """Score the next positions' logits, which are [positions, vocabulary]."""
        done = self._losses.count
        targets = self._targets[done : done + len(logits)].to(logits.device)
        losses = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
        self._losses.add(losses.masked_fill(targets < 0, math.nan))

    def perplexity(self) -> float | None:
        """Return the perplexity, or None on seeded token ids and where the pass stopped early."""
        is_known = self.prompts.is_text and self._losses.count == len(self._targets)
        return _exp_of_mean(self._losses.values) if is_known else None

    def of_first(self, prompts: Prompts) -> "Losses":
        """Return the losses of these prompts, with which ours begin."""
        first = Losses(prompts)
        first._losses.add(self._losses.values[: sum(prompts.lengths)])
        return first

    def lowest_perplexity(self) -> float:
        """Return the perplexity of the prompt that the model predicts best."""
        return min(map(_exp_of_mean, torch.split(self._losses.values, self.prompts.lengths)))


@dataclass
class Outcome:
    """What one forward pass measured and found."""

    losses: Losses
    reference_losses: Losses | None = None
    layers: list[LayerBehaviour] = field(default_factory=list)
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


def _run_batch(runner: Runner, batch: Prompts, losses: Losses, progress: Progress) -> None:
    with runner.running(batch) as hidden:
        for step in runner.steps(hidden, progress):
            require_finite(step.name, step.hidden)
        for logits in runner.logits():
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
    runner = Runner(model, setting.device, setting.team, variants, measures_ranges=measures_ranges)
    outcome = Outcome(Losses(prompts))
    batches = list(prompts.batches(BATCH_TOKENS))
    setting.progress.start(activity, runner.total_bytes() * len(batches))
    try:
        for batch in batches:
            _run_batch(runner, batch, outcome.losses, setting.progress)
        outcome.ranges = runner.ranges()
    except NotFinite as error:
        outcome.fail("forward-not-finite", error.name, str(error))
    return outcome
