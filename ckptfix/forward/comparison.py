"""Run a checkpoint beside its reference, and find the first part whose error quantization does not explain.

Each part of the checkpoint runs on the reference's hidden states, which shows the error that it adds, and on its own,
which gives the logits. Quantization noise would hide a small fault of settings or padding. So where those differ, a
control runs too: the checkpoint's own weights, unpadded, under the reference's settings. Against it there is no noise.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch

from ckptfix.findings import Finding, finding
from ckptfix.formats.schemes import NOISE
from ckptfix.forward.arithmetic import EXACT, Range
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import Runner, Update
from ckptfix.models.matrix import Matrix
from ckptfix.models.model import Model
from ckptfix.progress import Progress
from ckptfix.reports.behaviour import LayerBehaviour, LogitAgreement
from ckptfix.transforms.restore import restored
from ckptfix.workers import Team

# Sharp attention and squared activations magnify the error of their weights, in trained models most.
_MAGNIFICATION = 3.0
# An output of zero has an error of 1, and an unrelated one of 1.4.
_LIMITS = (0.02, 0.8)
# What a part adds is judged against no less than this share of the hidden state: some add next to nothing.
_NEGLIGIBLE = 0.02
_SETTINGS_LIMIT = 0.002
_ROUTING_LIMIT = 0.75
_SETTINGS_ROUTING_LIMIT = 0.98
_DRIFT_COSINE = 0.8
_TINY = 1e-30


@dataclass
class Outcome:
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

    def is_finite(self, name: str, values: torch.Tensor, side: str = "The") -> bool:
        if not (finite := bool(values.isfinite().all())):
            self.fail("forward-not-finite", name, f"{side} forward pass first gives NaN or infinity in {name}.")
        return finite


def _widened(values: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(values, (0, width - values.shape[-1]))


def _lengths(values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.vector_norm(values, dim=-1)


def _errors(ours: torch.Tensor, theirs: torch.Tensor, floor: torch.Tensor | float = 0.0) -> torch.Tensor:
    """For each token. Whatever a padded model leaves in its padding counts as error."""
    return _lengths(ours - _widened(theirs, ours.shape[-1])) / _lengths(theirs).clamp_min(floor + _TINY)


def _shared_experts(ours: Update, theirs: Update) -> torch.Tensor | None:
    """For each token, the share of the experts that both choose."""
    if ours.routing is None or theirs.routing is None:
        return None
    both = (ours.routing[-1][:, :, None] == theirs.routing[-1][:, None, :]).sum((1, 2))
    return both / max(ours.routing.shape[-1], theirs.routing.shape[-1])


def _noise_limit(*sides: Iterable[tuple[str, Matrix]]) -> float:
    variance = 0.0
    for side in sides:
        by_role: dict[str, float] = {}
        for name, matrix in side:
            role, own = name.rpartition(".")[2], sum(NOISE[step] ** 2 for step in (matrix.format.name, *matrix.lineage))
            by_role[role] = max(by_role.get(role, 0.0), own)
        variance += sum(by_role.values())
    return min(max(_MAGNIFICATION * math.sqrt(variance), _LIMITS[0]), _LIMITS[1])


def _settings_error(ours: Update, control: Update) -> float:
    """Over all tokens, since a clamp may touch few; but less the odd one whose routing was a near tie."""
    errors, shared = _errors(ours.values[-1], control.values[-1]), _shared_experts(ours, control)
    if shared is not None and shared.mean() >= _SETTINGS_ROUTING_LIMIT and (shared == 1).any():
        errors = errors[shared == 1]
    return float(errors.square().mean().sqrt())


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(-1, keepdim=True)


class _Comparison:
    def __init__(self, model: Model, reference: Model, prompts: Prompts, device: str, team: Team) -> None:
        behaviour, original = model.architecture.family.behaviour, restored(model)
        settings = behaviour(reference.config)
        self.ours = Runner(model, prompts, device, team, (EXACT, EXACT), measures_ranges=True)
        self.theirs = Runner(reference, prompts, device, team)
        is_plain = original is model and behaviour(model.config) == settings
        self.control = None if is_plain else Runner(original, prompts, device, team, settings=settings)
        self.outcome = Outcome()

    def _record(self, layer: LayerBehaviour, settings_limit: float) -> None:
        faults = []
        if layer.settings_error is not None and layer.settings_error > settings_limit:
            faults.append(
                f"its output is off by {layer.settings_error:.1%} from that of its own weights, unpadded and under "
                "the reference's settings"
            )
        if layer.added_error > layer.limit:
            faults.append(f"it adds an error of {layer.added_error:.0%}, and its formats explain {layer.limit:.0%}")
        if layer.routing_agreement is not None and layer.routing_agreement < _ROUTING_LIMIT:
            faults.append(f"it chooses only {layer.routing_agreement:.0%} of the reference's experts")
        if faults:
            detail = f"The first part to go wrong is {layer.name}: {'; '.join(faults)}."
            self.outcome.fail("forward-diverges", layer.name, detail)
        self.outcome.layers.append(replace(layer, ok=not faults))

    def _inputs(self, own: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
        return torch.cat([own, _widened(theirs, self.ours.width)])

    def _step(self, index: int, own: torch.Tensor, given: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        part = self.ours.parts[index]
        ours, theirs = self.ours.update(index, self._inputs(own, given)), self.theirs.update(index, given)
        is_finite = self.outcome.is_finite
        if not (is_finite(part.name, theirs.values, "The reference's") and is_finite(part.name, ours.values)):
            return None
        added = _errors(ours.values[1], theirs.values[0], _NEGLIGIBLE * _lengths(given[0]))
        shared, own, after = _shared_experts(ours, theirs), own + ours.values[:1], given + theirs.values
        layer = LayerBehaviour(
            part.name,
            part.kind,
            added_error=float(added.median()),
            limit=_noise_limit(self.ours.matrices(index).items(), self.theirs.matrices(index).items()),
            settings_error=_settings_error(ours, self.control.update(index, given)) if self.control else None,
            routing_agreement=None if shared is None else float(shared.mean()),
            drift=float(_errors(own[0], after[0]).median()),
            ok=True,
        )
        # Padding the hidden size lowers the epsilon, which Mamba's own norm shares. That is counted as rounding.
        slack = math.sqrt(self.ours.width / self.theirs.width) - 1 if part.kind == "mamba" else 0.0
        self._record(layer, _SETTINGS_LIMIT + slack)
        return own, after

    def _head(self, own: torch.Tensor, given: torch.Tensor) -> None:
        blocks = []
        for block in self.ours.token_blocks():
            ours, theirs = self.ours.logits(self._inputs(own, given)[:, block]), self.theirs.logits(given[:, block])[0]
            is_finite = self.outcome.is_finite
            if not (is_finite("lm_head", theirs, "The reference's") and is_finite("lm_head", ours)):
                return
            settled = ours[1] if self.control is None else self.control.logits(given[:, block])[0]
            wanted, centred = theirs.log_softmax(-1), _centred(theirs)
            figures = (
                _errors(_centred(ours[1]), centred),
                _errors(_centred(ours[0]), centred),
                _errors(ours[1], settled),
                (wanted.exp() * (wanted - ours[0].log_softmax(-1))).sum(-1),
                torch.cosine_similarity(_centred(ours[0]), centred, dim=-1).clamp(-1, 1),
                (ours[0].argmax(-1) == theirs.argmax(-1)).float(),
            )
            blocks.append(torch.stack(figures))
        added, drift, settings, kl, cosine, same = torch.cat(blocks, 1)
        # Centring takes away what all logits share, but none of their noise.
        limit = max(_noise_limit([("lm_head", self.ours.head)], [("lm_head", self.theirs.head)]), 0.05)
        settings_error = float(settings.square().mean().sqrt()) if self.control else None
        figures_of_head = (float(added.median()), limit, settings_error, None, float(drift.median()))
        self._record(LayerBehaviour("lm_head", "head", *figures_of_head, ok=True), _SETTINGS_LIMIT)
        logits = LogitAgreement(max(float(kl.mean()), 0.0), float(cosine.median()), float(same.mean()))
        self.outcome.logits = logits
        if logits.cosine < _DRIFT_COSINE and self.outcome.first_wrong is None:
            detail = f"No layer is wrong by itself, but the logits' cosine to the reference's is {logits.cosine:.2f}."
            self.outcome.findings.append(finding("forward-drifts", "lm_head", detail))

    def run(self, progress: Progress) -> None:
        sizes = [
            self.ours.stored_bytes(index) + self.theirs.stored_bytes(index) for index in range(len(self.ours.parts))
        ]
        progress.start("Running the forward pass", sum(sizes))
        own, given, name = self.ours.embed()[:1], self.theirs.embed(), self.ours.layers.embedding
        if not (self.outcome.is_finite(name, given, "The reference's") and self.outcome.is_finite(name, own)):
            return
        # No later part would show it, as each is given the reference's states.
        if (error := float(_errors(own[0], given[0]).median())) > _LIMITS[0]:
            self.outcome.fail("forward-diverges", name, f"The first part to go wrong is {name}, by {error:.0%}.")
        for index, size in enumerate(sizes):
            if (states := self._step(index, own, given)) is None:
                return
            own, given = states
            progress.advance(size)
        self._head(own, given)


def compare(model: Model, reference: Model, prompts: Prompts, device: str, team: Team, progress: Progress) -> Outcome:
    """`model` is as stored, and `reference` restored. They must be one architecture."""
    comparison = _Comparison(model, reference, prompts, device, team)
    comparison.run(progress)
    comparison.outcome.ranges = list((comparison.ours.arithmetic.ranges or {}).values())
    return comparison.outcome


def run_alone(model: Model, prompts: Prompts, device: str, team: Team, progress: Progress) -> Outcome:
    """With no reference, what can be seen is NaN and the ranges of the inputs."""
    runner, outcome = Runner(model, prompts, device, team, measures_ranges=True), Outcome()
    progress.start("Running the forward pass", sum(map(runner.stored_bytes, range(len(runner.parts)))))
    hidden = runner.embed()
    for index, part in enumerate(runner.parts):
        hidden = hidden + runner.update(index, hidden).values
        if not outcome.is_finite(part.name, hidden):
            return outcome
        progress.advance(runner.stored_bytes(index))
    if all(outcome.is_finite("lm_head", runner.logits(hidden[:, block])) for block in runner.token_blocks()):
        outcome.ranges = list((runner.arithmetic.ranges or {}).values())
    return outcome
