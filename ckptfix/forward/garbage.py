"""Judge a model by its perplexity, and find the layout fault that restores one that writes garbage.

A high perplexity proves little, since a sound model has one on text unlike its own. So the verdict rests on the
built-in texts, and on what holds for any model: no layout fault makes a sound one better. See docs/limits.md.
"""

from dataclasses import dataclass, replace

from ckptfix.findings import Finding, finding
from ckptfix.forward import Setting
from ckptfix.forward.outcome import Losses, Outcome, run_alone
from ckptfix.forward.prompts import Prompts
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import Model
from ckptfix.remedies import as_flags
from ckptfix.validators.rereadings import rereadings

# A model that does better on the built-in texts is taken to be sound, and no layout fault is tried.
SUSPICIOUS_PERPLEXITY = 10.0
SOUND_PERPLEXITY = 30.0
# Guessing gives a perplexity of the vocabulary's size. These are powers of that size, for the best predicted text.
HIGH_POWER, GARBAGE_POWER = 0.4, 0.55
# A layout fault must lower the perplexity so many times: to that of a sound model, or else out of the range of garbage.
RESTORATION_TO_SOUND, RESTORATION = 1.25, 3.0
MOST_OVER_REFERENCE, NOTABLY_OVER_REFERENCE = 3.0, 2.0
_TRIAL_TOKENS = 512
_UNDONE = {
    "gate-up-swapped": "gate and up are exchanged",
    "gate-up-misordered": "gate and up are read in another order",
    "nibbles-swapped": "the nibbles of each byte are swapped",
    "matrix-transposed": "its square matrices are transposed",
}


@dataclass(frozen=True)
class Judge:
    """Decides whether a checkpoint with no reference writes garbage, and why."""

    reading: Reading
    built_in: Prompts
    """Seeded ids where the checkpoint has no usable tokenizer."""
    setting: Setting

    @property
    def _vocabulary(self) -> int:
        return self.reading.model.architecture.vocabulary

    def _on_trial_text(self, losses: Losses) -> Losses:
        """The weights' own losses on the built-in texts; with no tokenizer, on the first of the user's tokens."""
        prompts = self.built_in if self.built_in.is_text else next(losses.prompts.batches(_TRIAL_TOKENS))
        if prompts.ids == losses.prompts.ids[: len(prompts.ids)] and self.setting.kernels is None:
            return losses.of_first(prompts)
        return self._run(self.reading.model, prompts, "Running a short text")

    def _run(self, model: Model, prompts: Prompts, activity: str) -> Losses:
        """Input and KV scales are left out: they have their own checks, and fit only one reading."""
        return run_alone(model, prompts, replace(self.setting, kernels=None), activity, measures_ranges=False).losses

    def _restores(self, before: float, after: Losses) -> bool:
        if (perplexity := after.perplexity()) is None:
            return False
        if perplexity <= SOUND_PERPLEXITY:
            return perplexity * RESTORATION_TO_SOUND <= before
        return perplexity * RESTORATION <= before and after.lowest_perplexity() <= self._vocabulary**GARBAGE_POWER

    def _layout_fault(self, prompts: Prompts, perplexity: float) -> Finding | None:
        """The one that restores the model best."""
        best = None
        lowest = perplexity
        for rereading in rereadings(self.reading):
            losses = self._run(rereading.model, prompts, f"Trying {' '.join(as_flags(rereading.options))}")
            found = losses.perplexity() or lowest
            if found < lowest and self._restores(perplexity, losses):
                best, lowest = rereading, found
                if lowest <= min(SUSPICIOUS_PERPLEXITY, perplexity / RESTORATION):
                    break
        if best is None:
            return None
        detail = f"On a short text the perplexity is {perplexity:.3g}, and {lowest:.3g} once {_UNDONE[best.code]}."
        return finding(best.code, best.matrices, detail, fix=best.fix)

    def alone(self, losses: Losses) -> list[Finding]:
        """For a checkpoint with no reference."""
        if (losses.perplexity() or 0) <= SUSPICIOUS_PERPLEXITY:
            return []
        losses = self._on_trial_text(losses)
        if (perplexity := losses.perplexity() or 0) <= SUSPICIOUS_PERPLEXITY:
            return []
        if cause := self._layout_fault(losses.prompts, perplexity):
            return [cause]
        lowest = losses.lowest_perplexity()
        vocabulary = self._vocabulary
        detail = (
            f"The perplexity is {lowest:.3g} on the {losses.prompts.origin} text that the model predicts best, where "
            f"guessing gives {vocabulary:,}. No known layout fault restores it."
        )
        # The user's token ids may be no text at all, so they condemn nothing.
        if lowest > vocabulary**GARBAGE_POWER and self.built_in.is_text:
            return [finding("forward-garbage", "lm_head", detail)]
        return [finding("perplexity-high", "lm_head", detail)] if lowest > vocabulary**HIGH_POWER else []


def against_reference(outcome: Outcome) -> list[Finding]:
    """Judge the perplexity by the reference's. A model that is no worse does not fail, however high its own is."""
    ours = outcome.losses.perplexity()
    theirs = outcome.reference_losses.perplexity() if outcome.reference_losses else None
    if not (ours and theirs) or ours <= NOTABLY_OVER_REFERENCE * theirs:
        return []
    detail = f"The perplexity is {ours:.3g}, and the reference's is {theirs:.3g}."
    if ours > MOST_OVER_REFERENCE * theirs:
        fix = "See the other findings for the cause; if there are none, quantize again with a milder recipe."
        return [finding("forward-garbage", "lm_head", detail, fix=fix)]
    return [finding("forward-drifts", "lm_head", detail)]
