"""`ckptfix convert`: find DST current, or else plan the output, write it, check it and commit it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context, working
from ckptfix.engines.resolution import resolve_deployment
from ckptfix.findings import EnvironmentFailure, Finding, Refusal, finding, usage_error
from ckptfix.forward.prompts import read_prompts
from ckptfix.manifest import FileRecord, Manifest
from ckptfix.operations.destination import UsersFiles, check_separate, earlier_conversion, seal_for
from ckptfix.operations.loading import invocation_of, locate_inputs, unjudged_models, with_weights
from ckptfix.operations.output_checks import added_error, compare_output, reopen, run_tokens
from ckptfix.operations.planning import ConversionPlan, plan_conversion
from ckptfix.operations.record import comparison_of, manifest_of, planned_report, recording, with_comparison
from ckptfix.operations.request import ConvertRequest, Job
from ckptfix.operations.rerun import Examined, confirm, examine
from ckptfix.options import ConvertOptions
from ckptfix.remedies import Command
from ckptfix.reports import ConvertReport
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import parse_document
from ckptfix.storage.locating import notes_on
from ckptfix.storage.model_files import is_read_by_engines
from ckptfix.storage.plan import PlannedFile, share_of_rank
from ckptfix.storage.seal import put_seal
from ckptfix.storage.staging import Staging, locked_staging
from ckptfix.storage.writer import may_link
from ckptfix.validators.hashes import holds_weights

# Room for the manifest, the receipts and the file system's own records.
_SPARE_BYTES = 1 << 20


def run_convert(options: ConvertOptions) -> ConvertReport:
    """Convert the checkpoint `src` into the folder `dst`, with the options of `ckptfix convert`.

    A refused conversion is a report whose `ok` is false. Wrong usage and a failing environment raise CkptfixError.
    """
    deployment = resolve_deployment(vars(options), options.engine_flags)
    with working(options.dst, options.workers) as context:
        source, reference = locate_inputs(options.src, "SRC", options, deployment.engine_flags)
        request = ConvertRequest(
            source=source,
            reference=reference,
            dst=os.path.expanduser(options.dst),  # noqa: PTH111 - Path.expanduser raises on an unknown user.
            options=options,
            deployment=deployment,
            prompts=read_prompts(options.prompts),
            force=options.force,
            forward=options.forward,
        )
        report = convert_or_refuse(request, context)
        invocation = replace(
            invocation_of(source, reference, options, deployment),
            destination=request.dst,
            is_written=report.ok and not options.dry_run,
            is_occupied=Path(request.dst, MANIFEST).exists(),
        )
        if invocation.is_written:
            compared = invocation if with_weights(reference) else replace(invocation, reference=None)
            report = replace(report, verify=Command("verify").arguments(compared))
        report = report.extended(not_checked=unjudged_models(deployment, source.name, request.dst))
        return report.for_invocation(invocation)


def convert_or_refuse(request: ConvertRequest, context: Context) -> ConvertReport:
    """Convert, or find DST current. The report's remedies have no paths in them yet."""
    destination = request.destination
    if not request.dst or (destination.exists() and not destination.is_dir()):
        raise usage_error(request.dst, "DST is not a folder.", "Name a new or empty folder.")
    check_separate(destination, request.source, "SRC")
    if request.reference:
        check_separate(destination, request.reference, "REF")
    notes = notes_on(request.source, request.reference)
    try:
        report = _dry_run(request, context) if request.options.dry_run else _convert(request, context)
    except Refusal as refusal:
        return request.empty_report().extended([*refusal.findings, *notes])
    return report.extended(notes).ignoring(request.options.ignore)


def _convert(request: ConvertRequest, context: Context) -> ConvertReport:
    team = context.team
    destination = request.destination

    # A DST that is current needs no lock. Anything amiss may be another replica's commit, and is judged again below.
    first_job = team.on_rank_zero(request.job)
    examined = None
    with suppress(Refusal, OSError):
        if old := team.on_rank_zero(partial(earlier_conversion, destination)):
            examined = examine(request, old, context)
    if examined and examined.current is not None:
        return confirm(request, examined, context)

    with ExitStack() as held:
        on_wait = partial(context.progress.note, f"Waiting for another ckptfix that is writing {destination}.")
        staging = team.on_rank_zero(lambda: held.enter_context(locked_staging(destination, context.patience, on_wait)))
        old = team.on_rank_zero(partial(earlier_conversion, destination))
        job = team.on_rank_zero(request.job)
        has_plan = examined and examined.plan and examined.manifest == old and job == first_job
        if not has_plan:
            examined = examine(request, old, context) if old else None
        if examined is None or examined.current is None:
            plan = _plan(request, examined, context)
            report, manifest = _write_and_check(request, job, plan, staging, context)
            return team.on_rank_zero(partial(_commit, request, plan, staging, old, manifest, report))
    return confirm(request, examined, context)


def _dry_run(request: ConvertRequest, context: Context) -> ConvertReport:
    """Take the run's own steps up to the first write. A commit that a kill cut short counts as an empty DST."""
    destination = request.destination
    old = None if Staging.of(destination).is_committing else earlier_conversion(destination)
    examined = examine(request, old, context) if old else None
    if examined and examined.current is not None:
        return confirm(request, examined, context)
    plan = _plan(request, examined, context)
    report = request.with_verdict(planned_report(request, plan), plan.candidate.fleet).extended(_left_out(plan))
    if old:
        report = report.extended(UsersFiles.in_the_way(destination, old, plan.files).findings)
    if report.fidelity == "lossy" or plan.reference:
        unmeasured = "the error that lossy steps add, and the comparison with a reference: nothing was written"
        report = report.extended(not_checked=[unmeasured])
    return report


def _plan(request: ConvertRequest, stale: Examined | None, context: Context) -> ConversionPlan:
    """Plan what goes into DST. Raises Refusal where that may not take the place of what is there."""
    scan = not request.options.dry_run
    if stale is None:
        return plan_conversion(request, None, context, scan)
    if not request.force:
        detail = f"DST holds a conversion with {stale.reason}."
        raise Refusal(finding("destination-stale", str(request.destination), detail))
    plan = stale.plan
    if plan is None or plan.candidate.conversion.options != request.options:
        plan = plan_conversion(request, stale.manifest, context, scan)
    context.team.on_rank_zero(partial(UsersFiles.in_the_way, request.destination, stale.manifest, plan.files))
    return plan


def _write_and_check(
    request: ConvertRequest, job: Job, plan: ConversionPlan, staging: Staging, context: Context
) -> tuple[ConvertReport, Manifest]:
    """Write the plan into the work folder, and read it back. Raises Refusal if the files fail a check."""
    team = context.team
    originals = [file.original for file in plan.files if file.original and may_link(file)]

    def require_unchanged(before: Job, linked: list[Path]) -> None:
        if team.on_rank_zero(partial(request.job, linked)) != before:
            raise EnvironmentFailure(finding("source-changed", request.source.name))

    try:
        while_linking = team.on_rank_zero(partial(request.job, originals))
        require_unchanged(job, [])
        files = _write_files(plan.files, staging, while_linking.identity(plan.files), context)
        job = team.on_rank_zero(partial(request.job, [staging.files / name for name in files]))

        team.on_rank_zero(partial(reopen, staging.files, plan))
        planned = planned_report(request, plan, added_error(staging.files, plan, context))
        manifest = manifest_of(job, plan, planned, files)
        compared = None
        if request.reference:
            compared = comparison_of(job, compare_output(staging.files, plan.reference, request.options, context))
            manifest = recording(manifest, compared)
        report = run_tokens(request, with_comparison(planned, compared), staging.files, context)
        require_unchanged(while_linking, originals)
    except (Refusal, EnvironmentFailure) as error:
        if team.rank == 0 and (isinstance(error, Refusal) or error.findings[0].code == "source-changed"):
            staging.clear()  # These files are no use to a rerun.
        raise
    return report, manifest


def _write_files(files: list[PlannedFile], staging: Staging, identity: str, context: Context) -> dict[str, FileRecord]:
    """Write the files that an earlier run did not finish, and return each file's size and hash."""
    team = context.team
    if len(set(team.gather(lambda: tuple((file.name, file.size) for file in files)))) > 1:
        raise EnvironmentFailure(finding("rank-failed", (), "The ranks planned different outputs from the same paths."))

    def resume() -> dict[str, str]:
        staging.begin(identity, {path.parent for file in files if holds_weights(file.name) for path in file.sources})
        finished = {file.name: digest for file in files if (digest := staging.finished_hash(identity, file))}
        to_write = (file for file in files if file.name not in finished and not staging.can_link(file))
        staging.require_space(sum(file.size for file in to_write) + _SPARE_BYTES)
        return finished

    def write_own() -> dict[str, str]:
        return {file.name: staging.write(identity, file, team, context.progress.advance) for file in own}

    digests = team.on_rank_zero(resume)
    if digests:
        context.progress.note(f"Resuming: {len(digests)} of {len(files)} files are already written.")
    own = share_of_rank([file for file in files if file.name not in digests], team)
    context.progress.start("Writing", sum(file.size for file in own))
    for written in team.gather(write_own):
        digests |= written
    return {file.name: FileRecord(file.size, digests[file.name]) for file in sorted(files, key=lambda file: file.name)}


def _commit(
    request: ConvertRequest,
    plan: ConversionPlan,
    staging: Staging,
    old: Manifest | None,
    manifest: Manifest,
    report: ConvertReport,
) -> ConvertReport:
    """Put the output in DST's place, and complete its report."""
    destination = request.destination
    data = manifest.encode()
    parse_document(data, MANIFEST)  # An output whose manifest is past the reader's limits is not committed.
    staging.write_manifest(data)
    if old:
        users_files = UsersFiles.in_the_way(destination, old, plan.files)  # An hour may have passed since the plan.
        users_files.set_aside()
        report = report.extended(users_files.findings)
    staging.commit([*old.files, MANIFEST] if old else [])
    put_seal(destination, seal_for(destination, manifest))

    report = report.extended(_left_out(plan))
    for file in plan.files:
        if file.original and file.original.samefile(destination / file.name):
            report = replace(report, linked_bytes=report.linked_bytes + file.size)
        elif file.original:
            report = report.extended([finding("files-copied", file.name)])
    return request.with_verdict(report, plan.candidate.fleet)


def _left_out(plan: ConversionPlan) -> Iterator[Finding]:
    detail = "The engine would read these files, but they are links that lead outside the source, and were not copied."
    for file in plan.left_out:
        if is_read_by_engines(file):
            yield finding("files-left-out", file, detail, severity="warning")
        else:
            yield finding("files-left-out", file)
