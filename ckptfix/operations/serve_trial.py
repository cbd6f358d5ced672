"""The trial that `serve` runs before the long load. What it measures outranks what any rule predicts."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix import __version__
from ckptfix.context import Context
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Launch
from ckptfix.engines.registry import ENGINES, engine_for
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, errors, finding
from ckptfix.operations.cache import digest
from ckptfix.operations.forward import COULD_NOT_RUN
from ckptfix.operations.loading import load
from ckptfix.operations.serve_source import (
    ServeRequest,
    choose_checkpoint,
    flags_of_any_replica,
    served_folder,
    served_stamp,
)
from ckptfix.operations.trial import with_backends
from ckptfix.operations.trial_request import TrialRequest, cannot_run, in_trial_folder, require_no_obstacle
from ckptfix.operations.trial_steps import try_engine
from ckptfix.reports import ServeReport, TrialReport
from ckptfix.serving.child import call_in_child
from ckptfix.trials.installation import Installation, find_installation

_NO_TRIAL = "whether the engine's kernels are right on this GPU"
# The predictions that a run of the first layers puts to the test.
_MEASURABLE = ("kernel-drops-bias", "kernel-size", "engine-cannot-load", "engine-fault")
_NO_RULES = ("engine-not-judged", "backend-unknown", "gpu-unknown", *(f"{name}-unknown" for name in ENGINES))
_NOT_RUN = ("trial-incomplete", *COULD_NOT_RUN)


@dataclass(frozen=True)
class Choice:
    """What the engine will load, if the trial bears it out."""

    report: ServeReport
    installation: Installation | None = None
    """The engine to try it on, if there is to be a trial."""
    disputed: tuple[Finding, ...] = ()
    """The rules' errors. They stand unless the trial passes."""


def _named_backends(deployment: Deployment) -> frozenset[str]:
    """Return the flags with which the user has chosen a kernel."""
    given = deployment.engine_flags
    named = {flag.name for flag in given if flag.name.endswith("-backend") and flags.choice(given, flag.name)}
    if deployment.moe_backend and deployment.was_given("moe_backend"):
        named.add(engine_for(deployment).command_line.setting_flags["moe_backend"])
    return frozenset(named)


def _overriding_the_user(report: ServeReport, deployment: Deployment) -> Iterator[Finding]:
    """A rule's workaround may not change a backend that the user has named."""
    for item in report.findings:
        named = [flag for flag in sorted(_named_backends(deployment)) if flag in item.fix]
        if item.code == "flag-corrected" and named:
            yield replace(item, code="engine-fault", severity="error").with_remedy(f"Leave out {' and '.join(named)}.")


def choose_for_trial(request: ServeRequest, held: ExitStack, context: Context) -> Choice:
    """Choose the checkpoint by the rules. Where only their predictions stand in the way, choose it without those."""
    options = request.options
    has_trial = options.trial is not False and not options.dry_run
    with ThreadPoolExecutor(1) as beside:
        finding_engine = beside.submit(find_installation, str(request.deployment.engine)) if has_trial else None
        report = choose_checkpoint(request, held, context)
    installation = finding_engine.result() if finding_engine else None
    overriding = list(_overriding_the_user(report, request.deployment))
    disputed = [*errors(report.findings), *overriding]
    if overriding:
        others = [item for item in report.findings if item.rule not in {own.rule for own in overriding}]
        report = replace(report, ok=False, findings=()).extended([*overriding, *others])
    can_be_measured = all(item.rule and item.code in _MEASURABLE for item in disputed)
    if not (has_trial and disputed and can_be_measured):
        return Choice(report, installation)
    rules = [item.rule for item in disputed if item.rule]
    again = choose_checkpoint(
        replace(request, options=replace(options, ignore=(*options.ignore, *rules))), held, context
    )
    if not again.ok or any(_overriding_the_user(again, request.deployment)):
        return Choice(report, installation)
    not_checked = tuple(text for text in again.not_checked if text.partition(":")[0] not in rules)
    return Choice(replace(again, not_checked=not_checked), installation, tuple(disputed))


def _name(choice: Choice, request: ServeRequest, started: Deployment, installation: Installation) -> str:
    """Name the result by all that decides it."""
    name = digest(
        served=served_stamp(choice.report, request),
        flags=flags_of_any_replica(started),
        named=sorted(_named_backends(request.deployment)),
        variables=installation.variables | dict(started.engine_env),
        gpus=installation.gpus,
        packages=installation.packages,
        ckptfix=__version__,
    )
    return f"{name}.trial"


def _measure(choice: Choice, request: ServeRequest, started: Deployment, context: Context) -> TrialReport:
    """Return the trial's report, from the cache where it can. Raises Refusal where none can run."""
    if (installation := choice.installation) is None:
        raise cannot_run(f"no Python here has {started.engine_title}")
    name = _name(choice, request, started, installation)
    if (kept := request.cache.recall_result(name, TrialReport)) is not None:
        return replace(kept, cached=True, log=None)
    served = served_folder(choice.report, request)
    require_no_obstacle(load(served, headers_only=True).model, started)

    def run(folder: Path) -> TrialReport:
        job = TrialRequest(
            checkpoint=served,
            gate_up=None,
            deployment=started,
            installation=installation,
            folder=folder,
            timeout=request.options.trial_timeout,
            searches=True,
            fixed_flags=_named_backends(request.deployment),
        )
        return call_in_child(partial(try_engine, job), context)

    trial = in_trial_folder(run, context)
    if trial.modules or trial.chosen:  # A crash with no way round may be this moment's, as on a full GPU.
        request.cache.keep_result(name, trial)
    return trial


def _as_not_run(item: Finding, is_asked: bool) -> Finding:
    """Such a trial is no pass, and stops the start only if it was asked for."""
    if item.code not in _NOT_RUN or is_asked:
        return item
    fix = (
        "Check the server's answers, or let the probe do so. To do without the trial and this finding, pass --no-trial."
    )
    return replace(item, code="check-not-run", severity="warning").with_remedy(fix)


def _as_measured(item: Finding) -> Finding:
    """That no rule covers this engine, GPU or backend matters little once the trial has passed."""
    if item.code not in _NO_RULES:
        return item
    return replace(item, severity="info").with_remedy("Nothing to do: the trial has measured the kernels here.")


def check_kernels(
    choice: Choice, request: ServeRequest, started: Deployment, context: Context
) -> tuple[ServeReport, Deployment]:
    """Return the report with the trial in it, and the deployment with any backend that the search has found."""
    report, options = choice.report, request.options
    if options.trial is False or options.dry_run:
        why = "a dry run starts no engine" if options.dry_run else "--no-trial leaves that out"
        return report.extended(not_checked=[f"{_NO_TRIAL}: {why}"]), started
    try:
        trial = replace(_measure(choice, request, started, context), deployment=started)
    except (Refusal, EnvironmentFailure) as error:
        if isinstance(error, EnvironmentFailure) and error.findings[0].code not in (
            *_NOT_RUN,
            "disk-full",
            "io-failed",
        ):
            raise
        unrun = [
            item if item.code == "forward-not-finite" else replace(item, code="trial-incomplete")
            for item in error.findings
        ]
        trial = TrialReport(ok=False, checkpoint=report.checkpoint or "", deployment=started).extended(unrun)

    findings = [_as_not_run(item, bool(options.trial)) for item in trial.findings]
    if backend := trial.right_backend:
        started = with_backends(started, backend)
        faults = " ".join(item.message for item in errors(trial.findings))
        detail = f"The engine's own choice failed the trial, so it gets {' '.join(backend.flags)}. {faults}"
        findings = [finding("backend-changed", backend.flags[::2], detail, evidence="measured")]
    elif not trial.ok:
        findings += choice.disputed
    if trial.ok:
        rules = [item.rule or item.code for item in choice.disputed]
        findings += [finding("rule-overruled", rules, evidence="measured")] if rules else []
    if trial.ok or backend:
        report = replace(report, findings=tuple(map(_as_measured, report.findings)))
    not_checked = trial.not_checked if trial.modules or trial.chosen else [_NO_TRIAL]
    report = replace(report, trial=trial).extended(findings, not_checked).ignoring(options.ignore)
    return replace(report, ok=not errors(report.findings)), started


def as_tried(launch: Launch, trial: TrialReport | None) -> Launch:
    """Return this GPU's verdict as the trial gives it, unless that could not tell."""
    if trial is None or any(item.code in _NOT_RUN for item in trial.findings):
        return launch
    return replace(launch, ok=bool(trial.ok or trial.right_backend), basis="trial")
