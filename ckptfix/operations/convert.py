"""`ckptfix.convert`: write a checkpoint that serves correctly on a deployment."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.registry import engine_for
from ckptfix.engines.resolution import resolve_deployment
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, finding, fold, usage_error
from ckptfix.operations import execution
from ckptfix.operations.destination import (
    Job,
    check_separate,
    earlier_conversion,
    stale,
)
from ckptfix.operations.forward import ForwardOptions
from ckptfix.operations.integrity import seal_for
from ckptfix.operations.loading import with_weights
from ckptfix.operations.options import as_words, check_min_cosine, conversion_options, invocation_of, unjudged_models
from ckptfix.operations.output_tokens import with_tokens_run
from ckptfix.operations.planning import ConversionPlan
from ckptfix.operations.record import Compared, manifest_of, with_comparison
from ckptfix.operations.request import ConvertRequest, with_engine
from ckptfix.operations.rerun import Examined, confirm, examine
from ckptfix.operations.users_files import UsersFiles
from ckptfix.remedies import Command
from ckptfix.reports import ConvertReport, worst_fidelity
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import parse_document
from ckptfix.storage.locating import locate, notes_on, refuse_url
from ckptfix.storage.manifest import Manifest, parse_manifest
from ckptfix.storage.model_files import is_read_by_engines
from ckptfix.storage.seal import put_seal
from ckptfix.storage.sources import PathLike, Source, portable_name
from ckptfix.storage.staging import Staging, locked_staging
from ckptfix.storage.writer import may_link
from ckptfix.targets.options import Options

_NOT_IN_A_DRY_RUN = "the error that lossy steps add, and the comparison with a reference: nothing was written"


def _with_added_error(report: ConvertReport, added_error: float | None) -> ConvertReport:
    """A requantization that changed no value, as of weights that were MXFP4 once, was exact after all."""
    steps = tuple(
        replace(s, fidelity="exact") if s.name == "requantize" and added_error == 0 else s for s in report.steps
    )
    return replace(report, steps=steps, fidelity=worst_fidelity(steps), added_error=added_error)


def _with_links(report: ConvertReport, plan: ConversionPlan, folder: Path) -> ConvertReport:
    wanted = {file.name: file for file in plan.files if file.original}
    copied = [name for name, file in wanted.items() if file.original and not file.original.samefile(folder / name)]
    return replace(
        report,
        findings=fold([*report.findings, *([finding("files-copied", copied)] if copied else [])]),
        linked_bytes=sum(file.size for name, file in wanted.items() if name not in copied),
    )


def _left_out(plan: ConversionPlan) -> list[Finding]:
    detail = "The engine would read these files, but they are links that lead outside the source, and were not copied."
    return [
        finding("files-left-out", file, detail, severity="warning")
        if is_read_by_engines(file)
        else finding("files-left-out", file)
        for file in plan.left_out
    ]


def _commit(
    request: ConvertRequest, plan: ConversionPlan, staging: Staging, old: Manifest | None, manifest: Manifest
) -> list[Finding]:
    """Put the output in DST's place, and say which of the user's files had to make way."""
    data = manifest.encode()
    parse_manifest(parse_document(data, MANIFEST))  # An output that could not be read again is not committed.
    staging.write_manifest(data)
    in_the_way = old and UsersFiles.in_the_way(request.destination, old, plan.files)  # An hour may have passed.
    if in_the_way:
        in_the_way.set_aside()
    staging.commit([*old.files, MANIFEST] if old else [])
    put_seal(request.destination, seal_for(request.destination, manifest))
    return in_the_way.findings if in_the_way else []


def _write(
    request: ConvertRequest, job: Job, plan: ConversionPlan, staging: Staging, old: Manifest | None, context: Context
) -> ConvertReport:
    team = context.team
    originals = [file.original for file in plan.files if file.original and may_link(file)]

    def require_unchanged(before: Job, linked: list[Path]) -> None:
        if team.lead(partial(request.job, linked)) != before:
            raise EnvironmentFailure(finding("source-changed", request.source.name))

    try:
        while_linking = team.lead(partial(request.job, originals))
        require_unchanged(job, [])
        files = execution.write_files(plan.files, staging, while_linking.identity(plan.files), context)
        measured = execution.check_written(staging.files, plan, context)
        planned = _with_added_error(request.planned_report(plan), measured.added_error)
        compared = Compared.asked_by(job).having(measured.against_reference) if request.reference else None
        report = with_tokens_run(request, compared.added_to(planned) if compared else planned, staging.files, context)
        job = team.lead(partial(request.job, [staging.files / name for name in files]))
        require_unchanged(while_linking, originals)
    except (Refusal, EnvironmentFailure) as error:
        if team.rank == 0 and (isinstance(error, Refusal) or error.findings[0].code == "source-changed"):
            staging.clear()  # These files are no use to a rerun.
        raise
    manifest = manifest_of(job, plan, planned, files)
    if compared:
        manifest = with_comparison(manifest, replace(compared, stamp=job.source["reference_stamp"]))
    report = report.extended(team.lead(partial(_commit, request, plan, staging, old, manifest)))
    report = report.extended(_left_out(plan))
    return with_engine(team.lead(partial(_with_links, report, plan, request.destination)), plan.candidate.fleet)


def _plan_to_write(request: ConvertRequest, stale_output: Examined | None, context: Context) -> ConversionPlan:
    """Plan what goes into DST. Raises Refusal where that may not take the place of what is there."""
    scan = not request.blank.dry_run
    if stale_output is None:
        return request.plan(None, context, scan)
    if not request.force:
        raise stale(request.destination, stale_output.reason)
    old, plan = stale_output.manifest, stale_output.plan
    if plan is None or request.as_stored(old).options != request.options:
        plan = request.plan(old, context, scan)
    context.team.lead(partial(UsersFiles.in_the_way, request.destination, old, plan.files))
    return plan


def _without_lock(request: ConvertRequest, context: Context) -> Examined | None:
    """Anything amiss may be another replica's commit, and is judged again under the lock."""
    with suppress(Refusal, OSError):
        old = context.team.lead(partial(earlier_conversion, request.destination))
        return examine(request, old, context) if old else None
    return None


def _convert(request: ConvertRequest, context: Context) -> ConvertReport:
    team, destination = context.team, request.destination
    job = team.lead(request.job)
    examined = _without_lock(request, context)
    if examined and examined.current is not None:
        return with_tokens_run(request, confirm(request, examined, context), destination, context)
    with ExitStack() as held:
        on_wait = partial(context.progress.note, f"Waiting for another ckptfix that is writing {destination}.")
        staging = team.lead(lambda: held.enter_context(locked_staging(destination, context.patience, on_wait)))
        old = team.lead(partial(earlier_conversion, destination))
        planned_from, job = job, team.lead(request.job)
        if not (examined and examined.plan and examined.manifest == old and planned_from == job):
            examined = examine(request, old, context) if old else None
        if examined is None or examined.current is None:
            return _write(request, job, _plan_to_write(request, examined, context), staging, old, context)
    return with_tokens_run(request, confirm(request, examined, context), destination, context)


def _dry_run(request: ConvertRequest, context: Context) -> ConvertReport:
    """Take the run's own steps up to the first write. A commit that a kill cut short counts as an empty DST."""
    destination = request.destination
    old = None if Staging.of(destination).is_committing else earlier_conversion(destination)
    examined = examine(request, old, context) if old else None
    if examined and examined.current is not None:
        return confirm(request, examined, context)
    plan = _plan_to_write(request, examined, context)
    report = with_engine(request.planned_report(plan), plan.candidate.fleet).extended(_left_out(plan))
    return report.extended(
        UsersFiles.in_the_way(destination, old, plan.files).findings if old else (),
        [_NOT_IN_A_DRY_RUN] if report.fidelity == "lossy" or plan.reference else (),
    )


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
    forward: ForwardOptions | None = None,
    tries_inversions: bool = True,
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
    request = ConvertRequest(
        source=source,
        reference=reference,
        destination=destination,
        options=replace(options, reference=portable_name(reference) if reference else None),
        deployment=deployment,
        force=force,
        forward=forward,
        tries_inversions=tries_inversions,
        blank=blank,
    )
    try:
        report = _dry_run(request, context) if dry_run else _convert(request, context)
    except Refusal as refusal:
        return blank.extended([*refusal.findings, *notes_on(source, reference)])
    return report.extended(notes_on(source, reference)).ignoring(options.ignore or ())


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str = "auto",
    vllm: str | None = None,
    sglang: str | None = None,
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
    forward: bool = False,
) -> ConvertReport:
    """Convert the checkpoint `src` into the folder `dst`, with the options of `ckptfix convert`.

    A refused conversion is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    settings = {"vllm": vllm, "sglang": sglang, "gpu": gpu, "gpu_memory": gpu_memory, "tp": tp, "dp": dp, "ep": ep}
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
    if forward and dry_run:
        raise usage_error("--forward", "--forward runs the output, and --dry-run writes none.", "Leave one out.")
    tokens = ForwardOptions(is_asked=True) if forward else None
    with working(dst, workers) as context:
        source = locate(src, "SRC", engine_for(deployment).revision(deployment.engine_flags))
        other = None if reference is None else locate(reference, "REF")
        check_min_cosine(min_cosine, with_weights(other) is not None)
        report = run_conversion(
            source, other, dst, options, deployment, context, force=force, dry_run=dry_run, forward=tokens
        )
        invocation = replace(
            invocation_of(source, other, options, deployment),
            destination=report.destination,
            is_written=report.ok and not dry_run,
            is_occupied=Path(report.destination, MANIFEST).exists(),
        )
        if invocation.is_written:
            compared = replace(invocation, reference=invocation.reference if with_weights(other) else None)
            report = replace(report, verify=Command("verify").arguments(compared))
        unjudged = unjudged_models(deployment, source.name, report.destination)
        return report.extended(not_checked=unjudged).for_invocation(invocation)
