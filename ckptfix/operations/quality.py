"""Run tokens for `convert --recalibrate` and `--restore`: to find the scales, and to say what each has gained."""

from dataclasses import dataclass
from typing import Any

from ckptfix.context import Context
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.forward import Kernels, Setting, choose_device
from ckptfix.forward.prompts import Prompts, prompts_for
from ckptfix.forward.texts import for_calibration, for_evaluation
from ckptfix.models.model import Model
from ckptfix.operations.forward import Served
from ckptfix.reports.behaviour import Recalibration, Restoration
from ckptfix.storage.sources import Source
from ckptfix.targets.candidate import Candidate
from ckptfix.targets.recalibration import with_old_scales, with_room_for

# FP8 and NVFP4's block scales have four decades of range, so room for unseen text costs next to nothing.
HEADROOM = 2.0
_HELD_OUT = 4
"""With no text to judge on, one piece in so many of the token ids is."""
_FEWEST_IDS = 64
# Two sound calibrations round differently, and so differ by chance. docs/limits.md has the measurements.
_WORSE_BY, _STANDARD_ERRORS = 0.1, 3

Ranges = dict[tuple[str, str, bool], float]
"""The value that each scale must leave room for, by its module, its role, and whether it is the cache's."""


@dataclass(frozen=True)
class Tokens:
    """Where a conversion's tokens come from, and where they run."""

    entries: list[Any] | None
    """Those of --prompts."""
    sources: list[Source]
    """The places that may have a tokenizer."""
    device: str
    context: Context

    def setting(self) -> Setting:
        return Setting(choose_device(self.device), self.context.team.alone(), self.context.progress)


def _calibration_and_test(model: Model, tokens: Tokens) -> tuple[Prompts, Prompts]:
    calibration = prompts_for(model.architecture, tokens.entries, tokens.sources, texts=for_calibration())
    test = prompts_for(model.architecture, None, tokens.sources, texts=for_evaluation())
    if test.is_text:
        return calibration, test
    if sum(calibration.lengths) < _FEWEST_IDS:
        detail = (
            f"With no tokenizer, --recalibrate needs at least {_FEWEST_IDS} token ids, as it judges on some of them."
        )
        raise usage_error("--prompts", detail, "Give more.")
    return calibration.within(sum(calibration.lengths) // _HELD_OUT).holding_out(_HELD_OUT)


def with_scales(model: Model, ranges: Ranges) -> Model:
    """All the experts of a layer get one scale, as kernels take the largest anyway. That covers the unreached ones."""
    return with_room_for(model, lambda slot, is_cache: ranges.get((slot.module, slot.role, is_cache)))


def calibrate(model: Model, tokens: Tokens) -> tuple[Ranges, Recalibration]:
    """Measure the ranges for a model's fresh scales, and judge those on other tokens. Raises Refusal if they fail."""
    setting = tokens.setting()
    from ckptfix.forward.divergence import kl_by_token
    from ckptfix.forward.outcome import run_alone, standard_error
    from ckptfix.forward.ranges import check_cache_ranges, check_input_ranges
    from ckptfix.forward.runner import computing

    calibration, test = _calibration_and_test(model, tokens)
    kernels = Kernels(lambda slot, scheme: True, fp8_cache=model.kv_cache == "fp8")
    with computing(setting.team):
        outcome = run_alone(model, calibration, setting, "Calibrating")
        if outcome.findings:
            raise Refusal(*outcome.findings)
        ranges = {(item.slot.module, item.slot.role, item.is_cache): HEADROOM * item.largest for item in outcome.ranges}
        new = with_scales(model, ranges)
        old = with_old_scales(new)
        kl, seen = kl_by_token(new, [(own, kernels) for own in (old, new) if own], test, setting)

    result = Recalibration(
        prompts=calibration.origin,
        tokens=sum(calibration.lengths),
        test_tokens=sum(test.lengths),
        kl_before=float(kl[0].mean()) if old else None,
        kl_after=float(kl[-1].mean()),
    )
    inputs = check_input_ranges((item for item in seen if not item.is_cache), lambda item: True, new)
    unfit = [*inputs, *check_cache_ranges(item for item in seen if item.is_cache)]
    if unfit:
        detail = f"The new scales do not fit text that they were not calibrated on. {unfit[0].message}"
        raise Refusal(finding("calibration-worse", "--recalibrate", detail))
    chance = _STANDARD_ERRORS * standard_error(kl[-1] - kl[0])
    if result.kl_before is not None and result.kl_after > result.kl_before + max(_WORSE_BY * result.kl_before, chance):
        detail = f"The new scales are worse than the old ones. {result.describe()}."
        raise Refusal(finding("calibration-worse", "--recalibrate", detail))
    return ranges, result


def measure_restoration(source: Model, candidate: Candidate, reference: Model, tokens: Tokens) -> Restoration:
    """Measure the KL from the reference before and after, with the roundings of the output's deployment."""
    setting = tokens.setting()
    from ckptfix.forward.divergence import kl_by_token
    from ckptfix.forward.runner import computing

    prompts = prompts_for(source.architecture, tokens.entries, tokens.sources, texts=for_evaluation())
    models = [(model, Served(model, candidate.verdict).kernels()) for model in (source, candidate.conversion.model)]
    with computing(setting.team):
        (before, after), _ = kl_by_token(reference, models, prompts, setting)
    return Restoration(
        prompts=prompts.origin,
        tokens=sum(prompts.lengths),
        kl_before=float(before.mean()),
        kl_after=float(after.mean()),
        bytes_before=sum(array.nbytes for array in candidate.conversion.source.checkpoint.tensors.values()),
        bytes_after=candidate.size,
    )
