"""The findings of a trial."""

from collections.abc import Iterator

from ckptfix.findings import Finding, finding
from ckptfix.remedies import Remedy, by_verifying
from ckptfix.reports.trial import TrialModule, describe_error
from ckptfix.trials.comparison import UNLABELLED
from ckptfix.trials.diagnosis import SCALES_RUIN_IT, SHORT_WINDOW
from ckptfix.trials.running import Attempt

_KINDS = {"moe": "The experts' module", "mlp": "The MLP", "mamba": "The Mamba module", "head": "The head"}
_FAILURES = {
    "unusable": ("trial-incomplete", "The trial could not import the engine"),
    "refused": ("engine-refused", "The engine would not start"),
    "crashed": ("engine-crashed", "The engine failed on a request"),
    "hung": ("engine-hung", "The engine was stopped"),
}
_EXPERTS_NAMED = 12


def blames_checkpoint(module: TrialModule) -> bool:
    """Whether any kernel would be as wrong."""
    return (module.diagnosis or "").startswith(SCALES_RUIN_IT)


def is_worth_a_search(attempt: Attempt) -> bool:
    """Whether another backend might be right. None mends a scale, a full GPU or a broken installation."""
    if failure := attempt.recording.failure:
        return failure.outcome != "unusable" and not any(
            text in failure.message for text in ("of memory", "ree memory")
        )
    return bool(attempt.wrong) and not any(map(blames_checkpoint, attempt.wrong))


def _wrong_module(module: TrialModule, alike: list[str], fix: Remedy | str | None) -> Finding:
    kernel = f" ({module.kernel})" if module.kernel else ""
    size = "is wrong" if module.error >= 1000 else f"is off by {describe_error(module.error)}"
    detail = (
        f"{_KINDS.get(module.kind, 'Attention')}{kernel} {size} for {module.tokens}; {module.arithmetic} "
        f"arithmetic explains an error of {describe_error(module.limit)}. {module.diagnosis or ''}"
    )
    if blames_checkpoint(module):
        fix = by_verifying("For the scales at fault, and their fix, run:")
    return finding("kernel-wrong", alike, detail.strip(), fix=fix, evidence="measured")


def findings_of(attempt: Attempt, fix: Remedy | str | None) -> Iterator[Finding]:
    """`fix` is what a search has found for the faults, if there was one."""
    if failure := attempt.recording.failure:
        code, words = _FAILURES[failure.outcome]
        if not is_worth_a_search(attempt):
            fix = "Read the engine's log, which is named above."
        yield finding(code, str(attempt.recording.log), f"{words}: {failure.message.rstrip('.')}.", fix=fix)
        return
    for kind in dict.fromkeys(module.kind for module in attempt.wrong):
        wrong = [module for module in attempt.wrong if module.kind == kind]
        yield _wrong_module(wrong[0], [module.name for module in wrong], fix)
    if noisy := [module.name for module in attempt.modules if module.ok and module.arithmetic == UNLABELLED]:
        yield finding("kernel-rounds-inputs", noisy, evidence="measured")
    if short := [module.name for module in attempt.modules if module.diagnosis == SHORT_WINDOW]:
        yield finding("window-one-short", short, SHORT_WINDOW, evidence="measured")
    if attempt.not_compared:
        is_only_the_head = attempt.modules and all(name.endswith("lm_head") for name in attempt.not_compared)
        yield finding("trial-incomplete", attempt.not_compared, severity="warning" if is_only_the_head else None)


def unreached_experts(attempt: Attempt) -> Iterator[str]:
    """Name the experts that no token could be steered to."""
    for module in attempt.modules:
        if experts := module.unreached_experts:
            more = f" and {len(experts) - _EXPERTS_NAMED} more" if len(experts) > _EXPERTS_NAMED else ""
            numbers = ", ".join(map(str, experts[:_EXPERTS_NAMED]))
            yield f"experts {numbers}{more} of {module.name}: no token reached them"
