"""Run a checkpoint beside its reference, and find the first part whose error quantization does not explain.

Each part of the checkpoint runs on the reference's hidden states, which shows the error that it adds, and on its own,
which gives the logits. Quantization noise would hide a small fault of settings or padding. So where those differ, a
control runs too: the checkpoint's own weights, unpadded, under the reference's settings. Against it there is no noise.
"""

import math
from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple

import torch

from ckptfix.findings import finding
from ckptfix.formats.schemes import NOISE
from ckptfix.forward import Setting
from ckptfix.forward.arithmetic import EXACT, Variant
from ckptfix.forward.outcome import (
    BATCH_TOKENS,
    Losses,
    NotFinite,
    Outcome,
    TokenFigures,
    divergences,
    require_finite,
    standard_error,
)
from ckptfix.forward.prompts import Prompts
from ckptfix.forward.runner import LayerPart, Runner
from ckptfix.models.model import Matrix, Model
from ckptfix.reports.behaviour import LayerBehaviour, LogitAgreement
from ckptfix.transforms.padding import restored
from ckptfix.validators.reference import compare as compare_weights


class _Allowance(NamedTuple):
    """How much error a kind of part may add. docs/limits.md has the measurements."""

    magnification: float
    """Of the noise that its formats allow its weights."""
    most: float
    """An output of zero has an error of 1, and an unrelated one of 1.4."""
    negligible: float
    """What it adds is judged against no less than this share of the hidden state: some parts add next to nothing."""


# A sharp softmax magnifies the error of its weights, most where a head attends to nothing and adds little.
_ATTENTION = _Allowance(2.0, 0.7, 0.2)
_OTHER_PARTS = _Allowance(1.3, 0.5, 0.02)
_LEAST_LIMIT = 0.02
# That of no output at all. Around outliers, sound int4 has cost one part half of its output.
_LIMIT_FOR_SOUND_WEIGHTS = 1.0
_SETTINGS_LIMIT = 0.002
_ROUTING_LIMIT = 0.75
_SETTINGS_ROUTING_LIMIT = 0.98
_DRIFT_COSINE = 0.8
_TINY = 1e-30
# What a part adds is the difference of two hidden states, which float32 resolves well down to this share of them.
_FLOAT32_RESOLVES = 1e-3
_HEAD = "lm_head"
_REFERENCE = "The reference's"

# The checkpoint's two copies of the tokens.
_OWN = 0
"""On its own hidden states, with the deployment's roundings."""
_WEIGHTS_ONLY = 1
"""On the reference's hidden states, with none."""


def _widened(values: torch.Tensor, width: int) -> torch.Tensor:
    return values if width == values.shape[-1] else torch.nn.functional.pad(values, (0, width - values.shape[-1]))


def _lengths(values: torch.Tensor) -> torch.Tensor:
    lengths: torch.Tensor = torch.linalg.vector_norm(values, dim=-1)
    return lengths


def _errors(ours: torch.Tensor, theirs: torch.Tensor, floor: torch.Tensor | float = 0.0) -> torch.Tensor:
    """For each token. Whatever a padded model leaves in its padding counts as error."""
    return _lengths(ours - _widened(theirs, ours.shape[-1])) / _lengths(theirs).clamp_min(floor + _TINY)


def _shared_experts(ours: LayerPart, theirs: LayerPart) -> torch.Tensor | None:
    """For each token, the share of the experts that both choose."""
    if ours.routing is None or theirs.routing is None:
        return None
    both = (ours.routing[-1][:, :, None] == theirs.routing[-1][:, None, :]).sum((1, 2))
    return both / max(ours.routing.shape[-1], theirs.routing.shape[-1])


def _allowance(kind: str) -> _Allowance:
    return _ATTENTION if kind == "attention" else _OTHER_PARTS


def _noise_limit(kind: str, *sides: dict[str, Matrix]) -> float:
    variance = 0.0
    for side in sides:
        by_role: dict[str, float] = {}
        for name, matrix in side.items():
            role = name.rpartition(".")[2]
            own = sum(NOISE[step] ** 2 for step in matrix.history)
            by_role[role] = max(by_role.get(role, 0.0), own)
        variance += sum(by_role.values())
    return min(max(_allowance(kind).magnification * math.sqrt(variance), _LEAST_LIMIT), _allowance(kind).most)


def _settings_errors(ours: LayerPart, control: LayerPart, given: torch.Tensor) -> torch.Tensor:
    """Of all tokens, since a clamp may touch few; but less the odd one whose routing was a near tie."""
    added = ours.hidden[_WEIGHTS_ONLY] - _widened(given, ours.hidden.shape[-1])
    errors = _errors(added, control.hidden[0] - given, _FLOAT32_RESOLVES * _lengths(given))
    shared = _shared_experts(ours, control)
    if shared is not None and shared.mean() >= _SETTINGS_ROUTING_LIMIT and (shared == 1).any():
        return errors[shared == 1]
    return errors


def _centred(logits: torch.Tensor) -> torch.Tensor:
    return logits - logits.mean(-1, keepdim=True)


def _root_mean_square(values: torch.Tensor) -> float:
    return float(values.double().square().mean().sqrt())


class _SideBySide:
    def __init__(self, model: Model, reference: Model, prompts: Prompts, setting: Setting) -> None:
        device = setting.device
        team = self.team = setting.team
        original = restored(model)
        self.ours = Runner(model, device, team, (Variant(kernels=setting.kernels), EXACT), measures_ranges=True)
        self.theirs = Runner(reference, device, team)
        is_plain = original is model and model.architecture.settings == reference.architecture.settings
        self.control = None if is_plain else Runner(original, device, team, built_as=reference.architecture)
        self.prompts = prompts
        self.progress = setting.progress
        self.outcome = Outcome(Losses(prompts))
        self.reference_losses = self.outcome.reference_losses = Losses(prompts)
        self.embedding_name = f"{model.architecture.embedding}.weight"
        self.figures: dict[str, dict[str, TokenFigures]] = {}
        self.parts: dict[str, tuple[str, float]] = {}
        """The kind of each part that has run, and the error that it may add."""

    def _record(self, part: str, **figures: torch.Tensor | None) -> None:
        """Gather each figure of this part over the batches, one number for each token."""
        columns = self.figures.setdefault(part, defaultdict(lambda: TokenFigures(sum(self.prompts.lengths))))
        for name, values in figures.items():
            if values is not None:
                columns[name].add(values)

    def _widened(self, theirs: torch.Tensor) -> torch.Tensor:
        return _widened(theirs, theirs.shape[-1] + self.ours.width - self.theirs.width)

    def _step(self, own: torch.Tensor, given: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Run the next part on each side, and return both sides' hidden states after it."""
        ours = self.ours.step(torch.cat([own, self._widened(given)]))
        theirs = self.theirs.step(given)
        control = self.control.step(given) if self.control else None
        if ours is None or theirs is None:
            return None
        name = ours.name
        after = require_finite(name, theirs.hidden, _REFERENCE)[0]
        require_finite(name, ours.hidden)
        before = given[0]
        negligible = _allowance(ours.kind).negligible * _lengths(before)
        self.parts[name] = ours.kind, _noise_limit(ours.kind, ours.matrices, theirs.matrices)
        self._record(
            name,
            added=_errors(ours.hidden[_WEIGHTS_ONLY] - self._widened(before), after - before, negligible),
            settings=_settings_errors(ours, control, before) if control else None,
            routing=_shared_experts(ours, theirs),
            drift=_errors(ours.hidden[_OWN], after),
        )
        self.progress.advance(ours.stored_bytes + theirs.stored_bytes)
        return ours.hidden[:1], theirs.hidden

    def _head(self, theirs: torch.Tensor, ours: torch.Tensor, control: torch.Tensor | None = None) -> None:
        theirs = require_finite(_HEAD, theirs, _REFERENCE)[0]
        ours = require_finite(_HEAD, ours)
        centred = _centred(theirs)
        ours_centred = _centred(ours)
        self.outcome.losses.add(ours[_OWN])
        self.reference_losses.add(theirs)
        self._record(
            _HEAD,
            added=_errors(ours_centred[_WEIGHTS_ONLY], centred),
            settings=None if control is None else _errors(ours[_WEIGHTS_ONLY], control[0]),
            drift=_errors(ours_centred[_OWN], centred),
            kl=divergences(theirs, ours[_OWN]).clamp_min(0),
            cosine=torch.cosine_similarity(ours_centred[_OWN], centred, dim=-1).clamp(-1, 1),
            same=ours[_OWN].argmax(-1) == theirs.argmax(-1),
        )

    def _run_batch(self, batch: Prompts) -> None:
        runners = [runner for runner in (self.theirs, self.ours, self.control) if runner]
        with ExitStack() as running:
            given, own, *_ = [running.enter_context(runner.running(batch)) for runner in runners]
            name = self.embedding_name
            require_finite(name, given, _REFERENCE)
            own = require_finite(name, own[:1])
            self._record(name, drift=_errors(own[0], given[0]))
            while states := self._step(own, given):
                own, given = states
            for logits in zip(*(runner.logits() for runner in runners), strict=True):
                self._head(*logits)

    @cached_property
    def has_sound_weights(self) -> bool:
        """Whether every tensor is beyond doubt the reference's, rounded. The KL then judges what that costs."""
        result = compare_weights(restored(self.ours.model), self.theirs.model, self.team, self.progress)
        return all(item.severity == "info" for item in result.findings)

    def _judge_sublayer(self, name: str, kind: str, limit: float) -> None:
        figures = {figure: column.values for figure, column in self.figures[name].items()}
        added = float(figures["added"].median())
        settings = _root_mean_square(figures["settings"]) if "settings" in figures else None
        routing = float(figures["routing"].mean()) if "routing" in figures else None
        drift = float(figures["drift"].median())
        # Padding the hidden size lowers the epsilon, which Mamba's own norm shares. That is counted as rounding.
        slack = math.sqrt(self.ours.width / self.theirs.width) - 1 if kind == "mamba" else 0.0
        if added > limit and self.has_sound_weights:
            limit = _LIMIT_FOR_SOUND_WEIGHTS
        faults = []
        if settings is not None and settings > _SETTINGS_LIMIT + slack:
            faults.append(
                f"its output is off by {settings:.1%} from that of its own weights, unpadded and under "
                "the reference's settings"
            )
        if added > limit:
            faults.append(f"it adds an error of {added:.0%}, and its formats explain {limit:.0%}")
        if routing is not None and routing < _ROUTING_LIMIT:
            faults.append(f"it chooses only {routing:.0%} of the reference's experts")
        if faults:
            self.outcome.fail("forward-diverges", name, f"The first part to go wrong is {name}: {'; '.join(faults)}.")
        self.outcome.layers.append(LayerBehaviour(name, kind, added, limit, settings, routing, drift, ok=not faults))

    def _judge_sublayers(self) -> None:
        name = self.embedding_name
        # No later part would show it, as each is given the reference's states.
        limit = _noise_limit("embedding", {name: self.ours.embedding}, {name: self.theirs.embedding})
        error = float(self.figures[name]["drift"].values.median()) if name in self.figures else 0.0
        if error > limit:
            self.outcome.fail("forward-diverges", name, f"The first part to go wrong is {name}, by {error:.0%}.")
        for part, (kind, limit) in self.parts.items():
            self._judge_sublayer(part, kind, limit)
        if _HEAD in self.figures:
            # Centring takes away what all logits share, but none of their noise.
            limit = max(_noise_limit("head", {_HEAD: self.ours.head}, {_HEAD: self.theirs.head}), 0.05)
            self._judge_sublayer(_HEAD, "head", limit)

    def _logit_agreement(self) -> LogitAgreement:
        counted = torch.tensor(self.prompts.counted())
        kl, cosine, same = (self.figures[_HEAD][name].values[counted].double() for name in ("kl", "cosine", "same"))
        return LogitAgreement(
            kl=float(kl.mean()),
            cosine=float(cosine.median()),
            top1_agreement=float(same.mean()),
            kl_standard_error=standard_error(kl),
            kl_p99=float(kl.quantile(0.99)),
            kl_max=float(kl.max()),
        )

    def run(self) -> Outcome:
        outcome = self.outcome
        batches = list(self.prompts.batches(BATCH_TOKENS))
        total = (self.ours.total_bytes() + self.theirs.total_bytes()) * len(batches)
        self.progress.start("Running the forward pass", total)
        try:
            for batch in batches:
                self._run_batch(batch)
        except NotFinite as error:
            self._judge_sublayers()
            outcome.fail("forward-not-finite", error.name, str(error))
            return outcome
        self._judge_sublayers()
        outcome.ranges = self.ours.ranges()
        outcome.logits = self._logit_agreement()
        cosine = outcome.logits.cosine
        if cosine < _DRIFT_COSINE and outcome.first_wrong is None:
            detail = f"No layer is wrong by itself, but the logits' cosine to the reference's is {cosine:.2f}."
            outcome.findings.append(finding("forward-drifts", _HEAD, detail))
        return outcome


def compare(model: Model, reference: Model, prompts: Prompts, setting: Setting) -> Outcome:
    """Run both models side by side. `model` is as stored and `reference` restored, and they are one architecture."""
    return _SideBySide(model, reference, prompts, setting).run()
