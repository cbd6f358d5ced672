"""Whether DST already is the conversion that is asked for. Where it is said to be, `verify` passes it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.deployment import ENGINE_TITLES, engine_named_in
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Refusal, failures
from ckptfix.operations import execution
from ckptfix.operations.destination import Job, earlier_conversion, first_difference
from ckptfix.operations.integrity import condition_of
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.planning import ConversionPlan
from ckptfix.operations.record import Compared, last_comparison, recorded_report, was_for_no_engine, with_comparison
from ckptfix.operations.request import ConvertRequest, with_engine
from ckptfix.reports import ConvertReport
from ckptfix.storage.manifest import Manifest
from ckptfix.storage.seal import put_seal
from ckptfix.storage.sources import Folder
from ckptfix.storage.staging import locked_staging, sweep
from ckptfix.workers import Team

# These decide what the output is compared with. Where a reference changes the bytes too, the bytes show it.
_COMPARISON_OPTIONS = ("reference", "min_cosine")


@dataclass(frozen=True)
class Examined:
    """An earlier conversion: its report if it is current, or else why it is not."""

    manifest: Manifest
    current: ConvertReport | None = None
    reason: str = ""
    plan: ConversionPlan | None = None
    """Where it took one to tell."""
    seal: int = 0


def _if_it_serves(request: ConvertRequest, old: Manifest) -> ConvertReport | None:
    """Report DST as current, unless the engine's flags or this ckptfix's rules find an error in it."""
    deployment, ignored = request.deployment, request.options.ignore or ()
    if was_for_no_engine(old):
        deployment = deployment.without_engine()
    fleet = Fleet.judge(load(Folder(request.destination), headers_only=True).model, deployment, ignored).corrected()
    if failures(fleet.verdict.findings, ignored):
        return None
    return with_engine(recorded_report(request.blank, old), fleet)


def _has_same_bytes(job: Job, destination: Path, plan: ConversionPlan, old: Manifest, context: Context) -> bool:
    """Other inputs, or another recipe, cost a read of the source. A dry run on the Hub goes by the commit."""
    if job.is_recorded_in(old):
        return execution.takes_same_steps(plan, old)
    if not plan.is_readable:
        return job.has_source_of(old) and execution.has_same_sizes(plan.files, old)
    return execution.would_write(plan, destination, old, context)


def _other_deployment(job: Job, old: Manifest) -> str | None:
    """An older manifest lacks the settings that came later. Whether they matter shows when DST is judged under them."""
    if (engine := engine_named_in(old.deployment)) != engine_named_in(job.deployment):
        return f"another engine ({ENGINE_TITLES.get(engine or '', 'none')})"
    known = {name: value for name, value in job.deployment.items() if name in old.deployment}
    return first_difference(old.deployment, known)


def _why_other_bytes(job: Job, old: Manifest) -> str:
    if not job.has_source_of(old):
        return "another source, or one that has since changed"
    if difference := _other_deployment(job, old):
        return difference
    if not job.has_inputs_of(old):
        return f"another --reference ({str(old.options['reference'])[:60]}), or one that has since changed"
    return "other flags for the engine" if job.is_recorded_in(old) else "another revision of ckptfix's recipe"


def examine(request: ConvertRequest, old: Manifest, context: Context) -> Examined:
    """Judge DST, reading as little as will tell. Nothing is written, so a dry run does the very same."""
    team, request = context.team, request.as_stored(old)
    job, alone = team.lead(partial(request.job_of_destination, old)), Context(Team(team.workers), context.progress)
    options = {name: value for name, value in job.options.items() if name not in _COMPARISON_OPTIONS}
    if reason := first_difference(old.options, options):
        return Examined(old, reason=reason)
    condition = team.lead(partial(condition_of, request.destination, old, alone))
    if condition.damage:
        return Examined(old, reason=condition.damage)
    is_known = job.is_recorded_in(old) or (condition.was_sealed and job.has_inputs_of(old))
    is_same_job = is_known and not _other_deployment(job, old)
    try:
        report = team.lead(partial(_if_it_serves, request, old)) if is_same_job else None
    except Refusal as refusal:
        return Examined(old, reason=f"files that cannot be read ({refusal.findings[0].code})")
    if report is None:
        plan = request.plan(old, context)
        if not _has_same_bytes(job, request.destination, plan, old, context):
            return Examined(old, reason=_why_other_bytes(job, old), plan=plan)
        report = replace(recorded_report(request.blank, old), findings=tuple(plan.findings))
        report = with_engine(report, plan.candidate.fleet)
    return Examined(old, report.extended(condition.edits), seal=condition.seal)


def _comparison(request: ConvertRequest, old: Manifest, context: Context) -> Compared | None:
    """Return the recorded comparison if it was with this reference as it is now. Raises Refusal if a new one fails."""
    if (reference := request.reference) is None:
        return None
    wanted = Compared.asked_by(context.team.lead(partial(request.job_of_destination, old)))
    last = last_comparison(old)
    if last and (last.stamp, last.min_cosine) == (wanted.stamp, wanted.min_cosine):
        return last
    if with_weights(reference) is None:
        return wanted
    reference = request.fetched(reference)
    model = load_reference(reference, headers_only=not isinstance(reference, Folder))
    return wanted.having(execution.compare_output(request.destination, model, request.options, context))


def _keep(request: ConvertRequest, examined: Examined, compared: Compared | None) -> None:
    """Save the next rerun what this one had to read. A DST that is read-only, or in use, is left as it is."""
    destination, old = request.destination, examined.manifest
    sweep(destination)
    if compared and compared != last_comparison(old):
        with suppress(OSError, Refusal), locked_staging(destination) as staging:
            if earlier_conversion(destination) == old:
                staging.replace_manifest(with_comparison(old, compared).encode())
    put_seal(destination, examined.seal)


def confirm(request: ConvertRequest, examined: Examined, context: Context) -> ConvertReport:
    """Report a current DST, once it has been compared with any reference. Raises Refusal if it differs from that."""
    assert examined.current is not None
    compared = _comparison(request, examined.manifest, context)
    if not request.blank.dry_run:
        context.team.lead(partial(_keep, request, examined, compared))
    return compared.added_to(examined.current) if compared else examined.current
