"""Try each backend that the engine offers for a wrong module."""

from collections.abc import Container, Iterator

from ckptfix.engines import flags
from ckptfix.reports.trial import TrialKernel
from ckptfix.secrecy import without_secrets
from ckptfix.trials.running import Attempt, Trial


def is_right(attempt: Attempt, first: Attempt | None = None) -> bool:
    """Whether every module passed. A kernel that cannot be compared is no remedy for one that could."""
    excused = first.not_compared if first else ()
    unexcused = [name for name in attempt.not_compared if name not in excused and not name.endswith("lm_head")]
    return bool(attempt.modules) and not attempt.wrong and not unexcused


def summary_of(attempt: Attempt, first: Attempt, target: str | None = None) -> TrialKernel:
    """Describe one start of a search that began with the `first`."""
    words = [word for pair in attempt.changes.items() for word in pair]
    if failure := attempt.recording.failure:
        outcome = "crashed" if failure.outcome in ("crashed", "hung") else "refused"
        log = str(attempt.recording.log)
        return TrialKernel(
            flags=words, outcome=outcome, target=target, message=without_secrets(failure.message), log=log
        )
    kinds = {module.kind for module in first.wrong} or {"moe"}
    sought = [module for module in attempt.modules if module.kind in kinds] or attempt.modules
    is_undecided = not attempt.wrong and not is_right(attempt, first if target is None else None)
    return TrialKernel(
        flags=words,
        outcome="refused" if is_undecided else "wrong" if attempt.wrong else "right",
        error=max((module.error for module in attempt.wrong or sought), default=None),
        seconds=attempt.seconds,
        kernel="; ".join(dict.fromkeys(module.kernel for module in sought if module.kernel)) or None,
        target=target,
        message=f"{attempt.not_compared[0]} could not be compared" if is_undecided else None,
    )


def preference(kernel: TrialKernel) -> tuple[bool, float]:
    """The fastest first. But emulation may keep the weights in bf16, which suits a few layers and not the model."""
    return "emulation" in kernel.flags, kernel.seconds or 0


def _kinds_to_try(trial: Trial, attempt: Attempt) -> list[str]:
    """Of the kernels that may be to blame, those that these modules have. Dense linear layers have no choice."""
    model = trial.cut.model
    modules = list(trial.examiner.inputs.rows)
    if attempt.recording.failure:
        suspects = attempt.recording.failure.kinds
    else:
        modules = [module for module in modules if attempt.wrong and module.kind == attempt.wrong[0].kind]
        suspects = (*(module.kind for module in modules[:1]), "linear")
    present = {module.kind for module in modules}
    for name in (name for module in modules for name in module.matrices):
        if model.architecture.matrices[name].expert is None and not model.matrices[name].is_dense:
            present.add("linear")
    return [kind for kind in suspects if kind in present]


def flags_to_try(trial: Trial, attempt: Attempt) -> dict[str, list[str]]:
    """Return the flags that choose kernels for the first wrong module, with their values."""
    backends = attempt.recording.backends
    return {flag: values for kind in _kinds_to_try(trial, attempt) for flag, values in backends.get(kind, {}).items()}


def _is_better(attempt: Attempt, than: Attempt) -> bool:
    """Whether it has mended the first wrong kind of module, and spoiled no other."""
    kinds = {module.kind for module in attempt.wrong}
    return bool(kinds and than.wrong) and kinds <= {module.kind for module in than.wrong} - {than.wrong[0].kind}


def search_backends(trial: Trial, first: Attempt, fixed: Container[str]) -> Iterator[Attempt]:
    """Yield each attempt, until a flag has values that are right. The `fixed` flags stay as they are."""
    best = first
    tried: set[str] = set()
    while left := [flag for flag in flags_to_try(trial, best) if flag not in tried and flag not in fixed]:
        flag = left[0]
        tried.add(flag)
        given = flags.choice(trial.deployment.engine_flags, flag)
        values = [value for value in flags_to_try(trial, best)[flag] if value.lower() != given]
        trial.context.progress.note(f"Trying {len(values)} values of {flag}.")
        attempts = []
        for attempt in trial.attempts([{**best.changes, flag: value} for value in values]):
            trial.context.progress.note(f"{flag} {attempt.changes[flag]}: {summary_of(attempt, first).outcome}")
            attempts.append(attempt)
        yield from sorted(attempts, key=lambda attempt: values.index(attempt.changes[flag]))
        if any(is_right(attempt, first) for attempt in attempts):
            return
        if better := [attempt for attempt in attempts if _is_better(attempt, best)]:
            best = min(better, key=lambda attempt: preference(summary_of(attempt, first)))
