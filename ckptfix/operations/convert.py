"""`ckptfix.convert`: write a checkpoint that serves correctly on a deployment."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import resolve_deployment
from ckptfix.findings import EnvironmentFailure, Refusal, errors, finding, fold, usage_error
from ckptfix.operations import execution
from ckptfix.operations.destination import (
    Job,
    check_separate,
    earlier_conversion,
    edited_card,
    first_difference,
    stale,
    why_stale,
)
from ckptfix.operations.launching import with_launches
from ckptfix.operations.loading import load, with_weights
from ckptfix.operations.options import as_words, check_min_cosine, conversion_options, invocation_of
from ckptfix.operations.planning import ConversionPlan, plan_conversion
from ckptfix.operations.record import converted_for, manifest_of, recorded_report
from ckptfix.reports import ConvertReport, OutputFile, worst_fidelity
from ckptfix.reports.comparison import summarize
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.locating import locate, refuse_url
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import Folder, PathLike, Place, Source, portable_name
from ckptfix.storage.staging import Staging, locked_staging, sweep
from ckptfix.targets.options import Options
from ckptfix.workers import Team

_NOT_IN_A_DRY_RUN = "the error that lossy steps add, and the comparison with a reference: nothing was written"


@dataclass(frozen=True, kw_only=True)
class _ConvertRequest:
    source: Source
    reference: Source | None
    destination: Path
    options: Options
    deployment: Deployment
    force: bool
    blank: ConvertReport
    """A report with only the request filled in."""

    def plan(self, old: Manifest | None, context: Context) -> ConversionPlan:
        source, reference = self.source, self.reference
        if not self.blank.dry_run:
            source, reference = source.download(), reference and reference.download()
        card = edited_card(self.destination, old)
        return plan_conversion(source, reference, self.options, self.deployment, context, card)

    def job(self) -> Job:
        return Job.of(self.source, self.reference, self.options, self.deployment)

    def as_stored(self, old: Manifest) -> "_ConvertRequest":
        """Whether DST's files are links or copies has no bearing on whether it is current."""
        return replace(self, options=replace(self.options, link=old.options.get("link") or None))


def _planned_report(request: _ConvertRequest, plan: ConversionPlan) -> ConvertReport:
    conversion = plan.candidate.conversion
    return replace(
        request.blank,
        ok=True,
        findings=fold(plan.findings),
        not_checked=() if conversion.model.has_data else ("scales and values: only headers were read",),
        target=conversion.target,
        fidelity=conversion.fidelity,
        changed=plan.changed,
        steps=tuple(conversion.steps),
        files=tuple(OutputFile(file.name, file.size) for file in plan.files),
        output_bytes=sum(file.size for file in plan.files),
    )


def _with_engine(report: ConvertReport, fleet: Fleet) -> ConvertReport:
    """Add the engine's part, which depends on the user's flags and so is never stored."""
    report = replace(
        report,
        findings=fold([*report.findings, *fleet.verdict.findings]),
        not_checked=(*report.not_checked, *fleet.verdict.not_checked),
    )
    return with_launches(report, fleet, Place(report.destination))


def _with_measurements(report: ConvertReport, measured: execution.Measurements) -> ConvertReport:
    """A requantization that changed no value, as of weights that were MXFP4 once, was exact after all."""
    added_error, compared = measured.added_error, measured.against_reference
    steps = tuple(
        replace(s, fidelity="exact") if s.name == "requantize" and added_error == 0 else s for s in report.steps
    )
    return replace(
        report,
        findings=fold([*report.findings, *compared.findings]),
        not_checked=(*report.not_checked, *compared.not_checked),
        steps=steps,
        fidelity=worst_fidelity(steps),
        added_error=added_error,
        comparison=summarize(compared.differences),
    )


def _with_links(report: ConvertReport, plan: ConversionPlan, folder: Path) -> ConvertReport:
    wanted = {file.name: file for file in plan.files if file.original}
    copied = [name for name, file in wanted.items() if file.original and not file.original.samefile(folder / name)]
    return replace(
        report,
        findings=fold([*report.findings, *([finding("files-copied", copied)] if copied else [])]),
        linked_bytes=sum(file.size for name, file in wanted.items() if name not in copied),
    )


def _write(
    request: _ConvertRequest, job: Job, plan: ConversionPlan, staging: Staging, old: Manifest | None, context: Context
) -> ConvertReport:
    team, identity = context.team, job.identity(plan.files)
    files = execution.write_files(plan.files, staging, identity, context)
    try:
        measured = execution.check_written(staging.files, plan, context)
        if team.lead(request.job) != job:
            raise EnvironmentFailure(finding("source-changed", request.source.name))
    except (Refusal, EnvironmentFailure) as error:
        if team.rank == 0 and (isinstance(error, Refusal) or error.findings[0].code == "source-changed"):
            staging.clear()  # These files are no use to a rerun.
        raise
    report = _with_measurements(_planned_report(request, plan), measured)

    def commit() -> ConvertReport:
        manifest = PlannedFile.of(MANIFEST, manifest_of(job, plan, report, files).encode())
        staging.write(identity, manifest, team, lambda count: None)
        staging.commit([*old.files, MANIFEST] if old else [])
        return _with_links(report, plan, request.destination)

    return _with_engine(team.lead(commit), plan.candidate.fleet)


def _if_it_serves(request: _ConvertRequest, old: Manifest) -> ConvertReport | None:
    """Report DST as current, unless the engine's flags or this ckptfix's rules find an error in it."""
    deployment, ignored = request.deployment, request.options.ignore or ()
    if converted_for(old).get("vllm", "") is None:
        deployment = deployment.without_engine()
    fleet = Fleet.judge(load(Folder(request.destination), headers_only=True).model, deployment, ignored).corrected()
    if any(not item.named_in(ignored) for item in errors(fleet.verdict.findings)):
        return None
    return _with_engine(recorded_report(request.blank, old, request.destination), fleet)


def _why_other_bytes(job: Job, plan: ConversionPlan, old: Manifest, context: Context) -> str | None:
    """Compare DST with the plan for this job. Another source, or another recipe, costs a read of the source."""
    if job.is_recorded_in(old):
        is_same = execution.takes_same_steps(plan, old)
    else:
        is_same = execution.would_write(plan.files, old, context)
    if is_same:
        return None
    if old.source != job.source:
        return "another source, or one that has since changed"
    known = {name: value for name, value in job.deployment.items() if name in old.deployment}
    if difference := first_difference(old.deployment, known):
        return difference
    return "other flags for the engine" if job.is_recorded_in(old) else "another revision of ckptfix's recipe"


@dataclass(frozen=True)
class _Examined:
    """An earlier conversion: its report if it is current, or else why it is not."""

    manifest: Manifest
    current: ConvertReport | None = None
    reason: str = ""
    plan: ConversionPlan | None = None
    """Where it took one to tell."""


def _examine(request: _ConvertRequest, old: Manifest, context: Context) -> _Examined:
    team, request = context.team, request.as_stored(old)
    job, alone = team.lead(request.job), Context(Team(team.workers), context.progress)
    if reason := team.lead(partial(why_stale, request.destination, old, job, alone)):
        return _Examined(old, reason=reason)
    is_same_job = job.is_recorded_in(old) and not first_difference(old.deployment, job.deployment)
    try:
        if is_same_job and (report := team.lead(partial(_if_it_serves, request, old))):
            return _Examined(old, report)
    except Refusal as refusal:
        return _Examined(old, reason=f"files that cannot be read ({refusal.findings[0].code})")
    plan = request.plan(old, context)
    if reason := _why_other_bytes(job, plan, old, context):
        return _Examined(old, reason=reason, plan=plan)
    report = replace(recorded_report(request.blank, old, request.destination), findings=fold(plan.findings))
    return _Examined(old, _with_engine(report, plan.candidate.fleet))


def _without_lock(request: _ConvertRequest, context: Context) -> _Examined | None:
    """Anything amiss may be another replica's commit, and is judged again under the lock."""
    with suppress(Refusal, OSError):
        old = context.team.lead(partial(earlier_conversion, request.destination))
        return _examine(request, old, context) if old else None
    return None


def _convert(request: _ConvertRequest, context: Context) -> ConvertReport:
    team, destination = context.team, request.destination
    job, examined = team.lead(request.job), _without_lock(request, context)
    if examined and examined.current:
        team.lead(partial(sweep, destination))
        return examined.current
    with ExitStack() as held:
        waiting = f"Waiting for another ckptfix that is writing {destination}."
        staging = team.lead(
            lambda: held.enter_context(locked_staging(destination, lambda: context.progress.note(waiting)))
        )
        if (old := team.lead(partial(earlier_conversion, destination))) is None:
            return _write(request, job, request.plan(None, context), staging, None, context)
        if not (examined and examined.plan and examined.manifest == old):
            examined = _examine(request, old, context)
        if examined.current:
            return examined.current
        if not request.force:
            raise stale(destination, examined.reason)
        is_planned = request.as_stored(old).options == request.options
        plan = examined.plan if examined.plan and is_planned else request.plan(old, context)
        return _write(request, job, plan, staging, old, context)


def _foreseen_staleness(request: _ConvertRequest, plan: ConversionPlan, old: Manifest, context: Context) -> str | None:
    job = request.as_stored(old).job()
    if reason := why_stale(request.destination, old, job, Context(Team(context.team.workers), context.progress)):
        return reason
    is_comparable = job.is_recorded_in(old) and job.options == request.job().options
    return _why_other_bytes(job, plan, old, context) if is_comparable else None


def _dry_run(request: _ConvertRequest, context: Context) -> ConvertReport:
    old = earlier_conversion(request.destination)
    plan = request.plan(old, context)
    report = _with_engine(_planned_report(request, plan), plan.candidate.fleet)
    if old and not request.force and (reason := _foreseen_staleness(request, plan, old, context)):
        foreseen = (replace(item, severity="warning") for item in stale(request.destination, reason).findings)
        report = replace(report, findings=fold([*report.findings, *foreseen]))
    if report.fidelity == "lossy" or plan.reference is not None:
        report = replace(report, not_checked=(*report.not_checked, _NOT_IN_A_DRY_RUN))
    return report


def run_conversion(
    source: Source,
    reference: Source | None,
    dst: PathLike,
    options: Options,
    deployment: Deployment,
    context: Context,
    *,
    force: bool,
    dry_run: bool,
) -> ConvertReport:
    """Convert, or find DST current. The report's remedies have no paths in them yet."""
    shown = os.path.expanduser(dst)  # noqa: PTH111 - Path.expanduser raises on an unknown user.
    destination = Path(os.path.realpath(shown))
    if not shown or (destination.exists() and not destination.is_dir()):
        raise usage_error(shown, "DST is not a folder.", "Name a new or empty folder.")
    check_separate(destination, source, "SRC")
    if reference:
        check_separate(destination, reference, "REF")
    blank = ConvertReport(
        ok=False,
        source=source.name,
        destination=shown,
        deployment=deployment,
        dry_run=dry_run,
        source_bytes=sum(source.sizes.values()),
    )
    request = _ConvertRequest(
        source=source,
        reference=reference,
        destination=destination,
        options=replace(options, reference=portable_name(reference) if reference else None),
        deployment=deployment,
        force=force,
        blank=blank,
    )
    try:
        report = _dry_run(request, context) if dry_run else _convert(request, context)
    except Refusal as refusal:
        return replace(blank, findings=refusal.findings)
    return report.ignoring(options.ignore or ())


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str = "auto",
    vllm: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    dp: int | None = None,
    ep: bool | None = None,
    moe_backend: str | None = None,
    no_plugin: bool | None = None,
    gate_up: str | None = None,
    source_gate_up: str | None = None,
    pad_hidden: int | None = None,
    pad_intermediate: int | None = None,
    weight_only: bool = False,
    reference: PathLike | None = None,
    allow_lossy: bool = False,
    undo: Iterable[str] = (),
    min_cosine: float | None = None,
    ignore: Iterable[str] = (),
    max_shard_size: str | int = "5GB",
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
    link: bool = False,
    gpu_memory: str | int | None = None,
    engine_flags: str | Iterable[str] = (),
) -> ConvertReport:
    """Convert the checkpoint `src` into the folder `dst`, with the options of `ckptfix convert`.

    A refused conversion is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    settings = {"vllm": vllm, "gpu": gpu, "gpu_memory": gpu_memory, "tp": tp, "dp": dp, "ep": ep}
    settings |= {"moe_backend": moe_backend, "no_plugin": no_plugin}
    deployment = resolve_deployment(settings, as_words(engine_flags))
    options = conversion_options(
        to=to,
        gate_up=gate_up,
        source_gate_up=source_gate_up,
        pad_hidden=pad_hidden,
        pad_intermediate=pad_intermediate,
        weight_only=weight_only,
        allow_lossy=allow_lossy,
        undo=undo,
        min_cosine=min_cosine,
        ignore=ignore,
        max_shard_size=max_shard_size,
        link=link,
    )
    refuse_url(dst, "DST")
    with working(dst, workers) as context:
        source = locate(src, "SRC", engine_for(deployment).revision(deployment.engine_flags))
        other = None if reference is None else locate(reference, "REF")
        check_min_cosine(min_cosine, with_weights(other) is not None)
        report = run_conversion(source, other, dst, options, deployment, context, force=force, dry_run=dry_run)
        invocation = replace(
            invocation_of(source, other, options, deployment),
            destination=report.destination,
            is_written=report.ok and not dry_run,
            is_occupied=Path(report.destination, MANIFEST).exists(),
        )
        return report.for_invocation(invocation)
