"""`ckptfix.convert`: write a checkpoint that serves correctly on a deployment."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment, resolve_deployment
from ckptfix.findings import EnvironmentFailure, Refusal, finding, fold, usage_error
from ckptfix.operations import execution
from ckptfix.operations.destination import Job, check_separate, earlier_conversion, portable_name, stale, why_stale
from ckptfix.operations.options import as_list, check_min_cosine, gate_up_option, parse_ignore, parse_size
from ckptfix.operations.planning import ConversionPlan, plan_conversion
from ckptfix.operations.record import manifest_of, recorded_report
from ckptfix.remedies import Invocation, flags_of
from ckptfix.reports import ConvertReport, OutputFile, worst_fidelity
from ckptfix.reports.comparison import summarize
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.locating import locate
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import PathLike, Source
from ckptfix.storage.staging import Staging, locked_staging, sweep
from ckptfix.targets import TARGETS
from ckptfix.targets.options import Options
from ckptfix.transforms.misreadings import Misreading
from ckptfix.workers import Team

_SHARD_SIZE = "5GB"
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

    def plan(self, context: Context) -> ConversionPlan:
        source, reference = self.source, self.reference
        if not self.blank.dry_run:
            source, reference = source.download(), reference and reference.download()
        return plan_conversion(source, reference, self.options, self.deployment, context)

    def job(self) -> Job:
        return Job.of(self.source, self.reference, self.options, self.deployment)


def _planned_report(request: _ConvertRequest, plan: ConversionPlan) -> ConvertReport:
    conversion = plan.candidate.conversion
    not_checked = []
    if not conversion.model.has_data:
        not_checked.append("scales and values: only headers were read")
    not_checked += plan.candidate.verdict.not_checked
    flags = plan.serve_flags
    return replace(
        request.blank,
        ok=True,
        findings=fold(plan.findings),
        not_checked=tuple(not_checked),
        deployment=conversion.deployment,
        target=conversion.target,
        fidelity=conversion.fidelity,
        changed=plan.changed,
        serve=[] if flags is None else conversion.engine.serve_command(request.blank.destination, flags),
        steps=tuple(conversion.steps),
        files=tuple(OutputFile(file.name, file.size) for file in plan.files),
        output_bytes=sum(file.size for file in plan.files),
    )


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


def _current_report(request: _ConvertRequest, manifest: Manifest) -> ConvertReport:
    return recorded_report(request.blank, manifest, request.destination)


def _write(
    request: _ConvertRequest, job: Job, plan: ConversionPlan, staging: Staging, old: Manifest | None, context: Context
) -> ConvertReport:
    team = context.team
    files = execution.write_files(plan.files, staging, job.identity, context)
    try:
        measured = execution.check_written(staging.files, plan, context)
        if team.lead(request.job) != job:
            raise EnvironmentFailure(finding("source-changed", request.source.name))
    except (Refusal, EnvironmentFailure) as error:
        if team.rank == 0 and (isinstance(error, Refusal) or error.findings[0].code == "source-changed"):
            staging.clear()  # These files are no use to a rerun.
        raise
    report = _with_measurements(_planned_report(request, plan), measured)

    def commit() -> None:
        manifest = PlannedFile.of(MANIFEST, manifest_of(job, plan, report, files).encode())
        staging.write(job.identity, manifest, team, lambda count: None)
        staging.commit([*old.files, MANIFEST] if old else [])

    team.lead(commit)
    return report


def _current_manifest(destination: Path, job: Job, context: Context) -> Manifest | None:
    """Look at DST without the lock. Anything amiss may be another replica's commit, and is judged under the lock."""
    with suppress(Refusal, OSError):
        manifest = earlier_conversion(destination)
        if manifest and job.is_recorded_in(manifest) and not why_stale(destination, manifest, job, context):
            sweep(destination)
            return manifest
    return None


def _convert(request: _ConvertRequest, context: Context) -> ConvertReport:
    team, destination = context.team, request.destination
    job = team.lead(request.job)
    alone = Context(Team(team.workers), context.progress)
    if manifest := team.lead(lambda: _current_manifest(destination, job, alone)):
        return _current_report(request, manifest)
    with ExitStack() as held:
        waiting = f"Waiting for another ckptfix that is writing {destination}."
        staging = team.lead(
            lambda: held.enter_context(locked_staging(destination, lambda: context.progress.note(waiting)))
        )
        old = team.lead(lambda: earlier_conversion(destination))
        reason = team.lead(partial(why_stale, destination, old, job, alone)) if old else None
        if old and not reason and job.is_recorded_in(old):
            return _current_report(request, old)
        if reason and not request.force:
            raise stale(destination, reason)
        plan = request.plan(context)
        if old and not reason and execution.would_write(plan.files, old, context):
            return _current_report(request, old)
        if old and not request.force:
            if old.source == job.source:
                raise stale(destination, "another revision of ckptfix's recipe")
            raise stale(destination, "another source, or one that has since changed")
        return _write(request, job, plan, staging, old, context)


def _dry_run(request: _ConvertRequest, context: Context) -> ConvertReport:
    old, alone = earlier_conversion(request.destination), Context(Team(context.team.workers), context.progress)
    report = _planned_report(request, request.plan(context))
    if old and not request.force and (reason := why_stale(request.destination, old, request.job(), alone)):
        foreseen = (replace(item, severity="warning") for item in stale(request.destination, reason).findings)
        report = replace(report, findings=fold([*report.findings, *foreseen]))
    if report.fidelity == "lossy" or request.reference is not None:
        report = replace(report, not_checked=(*report.not_checked, _NOT_IN_A_DRY_RUN))
    return report


def _invocation(request: _ConvertRequest, report: ConvertReport) -> Invocation:
    options, reference = request.options, request.reference.name if request.reference else None
    return Invocation(
        source=report.source,
        destination=report.destination,
        is_written=report.ok and not report.dry_run,
        reference=reference,
        shared_flags={**request.deployment.flags(), **flags_of(source_gate_up=options.source_gate_up)},
        convert_flags=flags_of(
            to=None if options.to == "auto" else options.to,
            gate_up=options.gate_up,
            pad_hidden=options.pad_hidden,
            pad_intermediate=options.pad_intermediate,
            weight_only=options.weight_only,
            reference=reference,
            allow_lossy=options.allow_lossy,
            undo=options.undo,
            min_cosine=options.min_cosine,
            ignore=options.ignore,
            max_shard_size=None if options.max_shard_size == parse_size(_SHARD_SIZE) else options.max_shard_size,
            force=request.force,
        ),
    )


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
    max_shard_size: str | int = _SHARD_SIZE,
    workers: int | None = None,
    dry_run: bool = False,
    force: bool = False,
) -> ConvertReport:
    """Convert the checkpoint `src` into the folder `dst`, with the options of `ckptfix convert`.

    A refused conversion is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    if to not in ("auto", *TARGETS):
        raise usage_error("--to", f"--to is {str(to)[:40]!r}; it must be one of auto, {', '.join(TARGETS)}.")
    flags = {"vllm": vllm, "gpu": gpu, "tp": tp, "dp": dp, "ep": ep, "moe_backend": moe_backend, "no_plugin": no_plugin}
    deployment = resolve_deployment(flags)
    check_min_cosine(min_cosine, reference is not None)
    options = Options(
        to=to,
        gate_up=gate_up_option(gate_up, "--gate-up"),
        source_gate_up=gate_up_option(source_gate_up, "--source-gate-up"),
        pad_hidden=pad_hidden,
        pad_intermediate=pad_intermediate,
        weight_only=bool(weight_only),
        allow_lossy=bool(allow_lossy),
        max_shard_size=parse_size(max_shard_size),
        reference=None,
        undo=[str(Misreading.parse(text)) for text in as_list(undo)] or None,
        min_cosine=min_cosine,
        ignore=parse_ignore(ignore) or None,
    )
    with working(dst, workers) as context:
        shown = os.path.expanduser(dst)  # noqa: PTH111 - Path.expanduser raises on an unknown user.
        destination = Path(os.path.realpath(shown))
        if not shown or (destination.exists() and not destination.is_dir()):
            raise usage_error(shown, "DST is not a folder.", "Name a new or empty folder.")
        source, other = locate(src, "SRC"), None if reference is None else locate(reference, "REF")
        check_separate(destination, source, "SRC")
        if other:
            check_separate(destination, other, "REF")
        blank = ConvertReport(
            ok=False,
            source=source.name,
            destination=shown,
            deployment=deployment,
            dry_run=dry_run,
            source_bytes=sum(source.sizes.values()),
        )
        options = replace(options, reference=portable_name(other) if other else None)
        request = _ConvertRequest(
            source=source,
            reference=other,
            destination=destination,
            options=options,
            deployment=deployment,
            force=force,
            blank=blank,
        )
        try:
            report = _dry_run(request, context) if dry_run else _convert(request, context)
            report = report.ignoring(options.ignore or ())
        except Refusal as refusal:
            report = replace(blank, findings=refusal.findings)
        return report.for_invocation(_invocation(request, report))
