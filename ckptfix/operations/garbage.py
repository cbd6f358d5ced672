"""Judge a model by its perplexity, and find the misreading that restores one that writes garbage.

A high perplexity proves little, since a sound model has one on text unlike its own. So the verdict rests on the
built-in texts, and on what holds for any model: no misreading makes a sound one better. docs/limits.md has the figures.
"""

from dataclasses import dataclass, replace

from ckptfix.findings import Finding, finding
from ckptfix.forward.outcome import Outcome, Setting, run_alone
from ckptfix.forward.perplexity import Losses
from ckptfix.forward.prompts import Prompts
from ckptfix.mappers.reading import Reading
from ckptfix.operations.remedies import Rereading, rereadings

# Below this, no misreading could make a model several times better.
SUSPICIOUS_PERPLEXITY = 30.0
# Guessing gives a perplexity of the vocabulary's size. These are powers of that size, for the best predicted text.
HIGH_POWER, GARBAGE_POWER = 0.5, 0.65
LEAST_RESTORATION = 3.0
MOST_OVER_REFERENCE, NOTABLY_OVER_REFERENCE = 3.0, 1.5
_TRIAL_TOKENS = 512
_MISREADINGS = {
    "gate-up-swapped": "gate and up are exchanged",
    "gate-up-misordered": "gate and up are read in another order",
    "nibbles-swapped": "the nibbles of each byte are swapped",
    "matrix-transposed": "its square matrices are transposed",
}


@dataclass(frozen=True)
class Judge:
    reading: Reading
    built_in: Prompts
    """Seeded ids where the checkpoint has no usable tokenizer."""
    setting: Setting

    @property
    def _vocabulary(self) -> int:
        return self.reading.model.architecture.number("vocab_size")

    def _on_trial_text(self, losses: Losses) -> Losses:
        """The losses on the built-in texts; with no tokenizer, on the first of the user's tokens."""
        prompts = self.built_in if self.built_in.is_text else next(losses.prompts.batches(_TRIAL_TOKENS))
        if prompts.ids == losses.prompts.ids:
            return losses
        return run_alone(self.reading.model, prompts, self.setting, "Running the trial text").losses

    def _best_rereading(self, prompts: Prompts, good_enough: float) -> tuple[float, Rereading] | None:
        """The lowest perplexity that a misreading gives. Input and KV scales are left out, as they fit one reading."""
        trials, weights_only = [], replace(self.setting, kernels=None)
        for rereading in rereadings(self.reading):
            losses = run_alone(rereading.model, prompts, weights_only, f"Trying {' '.join(rereading.options)}").losses
            if (perplexity := losses.perplexity()) is not None:
                trials.append((perplexity, rereading))
                if perplexity < good_enough:
                    break
        return min(trials, key=lambda trial: trial[0], default=None)

    def _misreading(self, losses: Losses, perplexity: float) -> Finding | None:
        best = self._best_rereading(losses.prompts, min(SUSPICIOUS_PERPLEXITY, perplexity / LEAST_RESTORATION))
        if best is None or best[0] > min(perplexity / LEAST_RESTORATION, self._vocabulary**GARBAGE_POWER):
            return None
        restored, rereading = best
        detail = f"The perplexity is {perplexity:.3g}, and {restored:.3g} once {_MISREADINGS[rereading.code]}."
        return finding(rereading.code, rereading.options[1], detail, fix=rereading.fix)

    def alone(self, losses: Losses) -> list[Finding]:
        """For a checkpoint with no reference."""
        if (losses.perplexity() or 0) <= SUSPICIOUS_PERPLEXITY:
            return []
        losses = self._on_trial_text(losses)
        if (perplexity := losses.perplexity() or 0) <= SUSPICIOUS_PERPLEXITY:
            return []
        if cause := self._misreading(losses, perplexity):
            return [cause]
        lowest, vocabulary = losses.lowest_perplexity(), self._vocabulary
        detail = (
            f"The perplexity is {lowest:.3g} on the {losses.prompts.origin} text that the model predicts best, where "
            f"guessing gives {vocabulary:,}. No known misreading restores it."
        )
        # The user's token ids may be no text at all, so they condemn nothing.
        if lowest > vocabulary**GARBAGE_POWER and self.built_in.is_text:
            return [finding("forward-garbage", "lm_head", detail)]
        return [finding("perplexity-high", "lm_head", detail)] if lowest > vocabulary**HIGH_POWER else []


def against_reference(outcome: Outcome) -> list[Finding]:
    """A model that is no worse than its reference does not fail, whatever its perplexity."""
    ours, theirs = outcome.losses.perplexity(), outcome.reference_losses and outcome.reference_losses.perplexity()
    if not (ours and theirs) or ours <= NOTABLY_OVER_REFERENCE * theirs:
        return []
    detail = f"The perplexity is {ours:.3g}, and the reference's is {theirs:.3g}."
    if ours > MOST_OVER_REFERENCE * theirs:
        fix = "See the other findings for the cause; if there are none, quantize again with a milder recipe."
        return [finding("forward-garbage", "lm_head", detail, fix=fix)]
    return [finding("forward-drifts", "lm_head", detail)]
