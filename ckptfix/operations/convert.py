"""`ckptfix.convert`: write a checkpoint that serves correctly on a deployment."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptfix import __version__
from ckptfix.engines.deployment import Deployment, resolve_deployment
from ckptfix.engines.verdict import serve_command
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, finding, fold, usage_error
from ckptfix.operations import execution
from ckptfix.operations.context import Context, working
from ckptfix.operations.destination import Job, check_separate, earlier_conversion, portable_name, stale, why_stale
from ckptfix.operations.loading import gate_up_option
from ckptfix.operations.options import Options, as_list, check_min_cosine, parse_ignore, parse_size
from ckptfix.operations.planning import Conversion, plan_conversion
from ckptfix.operations.targets import RECIPE_REVISION, TARGETS
from ckptfix.reports import ConvertReport, OutputFile, Step, plain, worst_fidelity
from ckptfix.reports.comparison import summarize
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.locating import locate
from ckptfix.storage.manifest import FileRecord, Manifest
from ckptfix.storage.plan import PlannedFile
from ckptfix.storage.sources import PathLike, Source
from ckptfix.storage.staging import Staging, locked_staging, sweep
from ckptfix.transforms.misreadings import Misreading
from ckptfix.validators.hashes import layout_of
from ckptfix.workers import Team

_NOT_IN_A_DRY_RUN = "the error that lossy steps add, and the comparison with a reference: nothing was written"


@dataclass(frozen=True)
class _Request:
    source: Source
    reference: Source | None
    destination: Path
    options: Options
    deployment: Deployment
    force: bool
    blank: ConvertReport
    """A report with only the request filled in."""

    @property
    def served_path(self) -> str:
        path = self.blank.destination
        return f"./{path}" if path.startswith("-") else path

    def plan(self, context: Context) -> Conversion:
        source, reference = self.source, self.reference
        if not self.blank.dry_run:
            source, reference = source.download(), reference and reference.download()
        return plan_conversion(source, reference, self.options, self.deployment, context)

    def job(self) -> Job:
        return Job.of(self.source, self.reference, self.options, self.deployment)


def _planned_report(request: _Request, conversion: Conversion) -> ConvertReport:
    draft, stored = conversion.candidate.draft, conversion.candidate.stored
    for_vllm = draft.deployment.vllm or not request.deployment.vllm
    return replace(
        request.blank,
        ok=True,
        findings=fold(conversion.findings),
        not_checked=() if draft.model.has_data else ("scales and values: only headers were read",),
        deployment=draft.deployment,
        target=draft.target,
        fidelity=draft.fidelity,
        changed=conversion.changed,
        serve=serve_command(request.served_path, stored, draft.deployment) if for_vllm else [],
        steps=tuple(draft.steps),
        files=tuple(OutputFile(file.name, file.size) for file in conversion.files),
        output_bytes=sum(file.size for file in conversion.files),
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


def _manifest(job: Job, conversion: Conversion, report: ConvertReport, files: dict[str, FileRecord]) -> Manifest:
    architecture = conversion.baseline.architecture
    result = {
        name: plain(getattr(report, name)) for name in ("target", "fidelity", "added_error", "changed", "findings")
    }
    result["layout"] = layout_of(conversion.candidate.checkpoint.config)
    result["guessed"] = [name for name in ("vllm", "gpu") if report.deployment.origins[name] == "assumed"]
    result |= {"deployment": report.deployment.settings(), "serve_flags": report.serve[3:] if report.serve else None}
    sizes = {architecture.family.size_keys[axis]: size for axis, size in architecture.sizes.items()}
    return Manifest(
        __version__, RECIPE_REVISION, job.source, job.options, job.deployment, sizes, plain(report.steps), result, files
    )


def _current_report(request: _Request, manifest: Manifest) -> ConvertReport:
    result: Any = manifest.result
    try:
        return replace(
            request.blank,
            ok=True,
            current=True,
            findings=tuple(Finding(**{**item, "where": tuple(item["where"])}) for item in result["findings"]),
            deployment=replace(request.deployment, **result["deployment"]),
            serve=[]
            if result["serve_flags"] is None
            else ["vllm", "serve", request.served_path, *result["serve_flags"]],
            steps=tuple(Step(**step) for step in manifest.steps),
            files=tuple(OutputFile(name, record.size) for name, record in manifest.files.items()),
            output_bytes=sum(record.size for record in manifest.files.values()),
            **{name: result[name] for name in ("target", "fidelity", "added_error", "changed")},
        )
    except (KeyError, TypeError) as error:
        raise Refusal(finding("manifest-invalid", str(request.destination / MANIFEST))) from error


def _write(
    request: _Request, job: Job, conversion: Conversion, staging: Staging, old: Manifest | None, context: Context
) -> ConvertReport:
    team = context.team
    files = execution.write_files(conversion.files, staging, job.identity, context)
    try:
        measured = execution.check_written(staging.files, conversion, context)
        if team.lead(request.job) != job:
            raise EnvironmentFailure(finding("source-changed", request.source.name))
    except (Refusal, EnvironmentFailure) as error:
        if team.rank == 0 and (isinstance(error, Refusal) or error.findings[0].code == "source-changed"):
            staging.clear()  # These files are no use to a rerun.
        raise
    report = _with_measurements(_planned_report(request, conversion), measured)

    def commit() -> None:
        manifest = PlannedFile.of(MANIFEST, _manifest(job, conversion, report, files).encode())
        staging.write(job.identity, manifest, team, lambda count: None)
        staging.commit([*old.files, MANIFEST] if old else [])

    team.lead(commit)
    return report


def _current_manifest(destination: Path, job: Job, context: Context) -> Manifest | None:
    """A look without the lock. Anything amiss may be another replica's commit, so it is judged later, under it."""
    with suppress(Refusal, OSError):
        manifest = earlier_conversion(destination)
        if manifest and job.is_recorded_in(manifest) and not why_stale(destination, manifest, job, context):
            sweep(destination)
            return manifest
    return None


def _convert(request: _Request, context: Context) -> ConvertReport:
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
        reason = team.lead(lambda: old and why_stale(destination, old, job, alone))
        if old and not reason and job.is_recorded_in(old):
            return _current_report(request, old)
        if reason and not request.force:
            raise stale(destination, reason)
        conversion = request.plan(context)
        if old and not reason and execution.would_write(conversion.files, old, context):
            return _current_report(request, old)
        if old and not request.force:
            if old.source == job.source:
                raise stale(destination, "another revision of ckptfix's recipe")
            raise stale(destination, "another source, or one that has since changed")
        return _write(request, job, conversion, staging, old, context)


def _dry_run(request: _Request, context: Context) -> ConvertReport:
    old, alone = earlier_conversion(request.destination), Context(Team(context.team.workers), context.progress)
    report = _planned_report(request, request.plan(context))
    if old and not request.force and (reason := why_stale(request.destination, old, request.job(), alone)):
        foreseen = (replace(item, severity="warning") for item in stale(request.destination, reason).findings)
        report = replace(report, findings=fold([*report.findings, *foreseen]))
    unmeasured = (_NOT_IN_A_DRY_RUN,) * (report.fidelity == "lossy" or request.reference is not None)
    return replace(report, not_checked=report.not_checked + unmeasured)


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
        request = _Request(source, other, destination, options, deployment, force, blank)
        try:
            report = _dry_run(request, context) if dry_run else _convert(request, context)
        except Refusal as refusal:
            return replace(blank, findings=refusal.findings)
        return report.ignoring(options.ignore or ())
