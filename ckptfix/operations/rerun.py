"""Whether DST already is the conversion that is asked for. Where it is said to be, `verify` passes it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ckptfix.context import Context
from ckptfix.engines.deployment import ENGINE_TITLES, engine_named_in
from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Refusal, failures
from ckptfix.manifest import Manifest, StoredComparison
from ckptfix.operations.destination import condition_of, earlier_conversion
from ckptfix.operations.loading import load, load_reference, with_weights
from ckptfix.operations.output_checks import compare_output, run_tokens
from ckptfix.operations.planning import ConversionPlan, plan_conversion
from ckptfix.operations.record import comparison_of, recorded_report, recording, with_comparison
from ckptfix.operations.request import ConvertRequest, Job
from ckptfix.reports import ConvertReport
from ckptfix.storage.checkpoint import CONFIG, MODEL_CARD, read_document
from ckptfix.storage.documents import Document, parse_document
from ckptfix.storage.plan import PlannedFile, share_of_rank
from ckptfix.storage.seal import put_seal
from ckptfix.storage.sources import Folder
from ckptfix.storage.staging import locked_staging, sweep
from ckptfix.storage.writer import hash_planned

# These decide what the output is compared with. Where a reference changes the bytes too, the bytes show it.
_COMPARISON_OPTIONS = ("reference", "min_cosine")
# These note the deployment, so their bytes may differ between outputs that serve alike.
_DESCRIBING = (MODEL_CARD, CONFIG)


@dataclass(frozen=True)
class Examined:
    """An earlier conversion: its report if it is current, or else why it is not."""

    manifest: Manifest
    current: ConvertReport | None = None
    reason: str = ""
    plan: ConversionPlan | None = None
    """Where it took one to tell."""
    seal: int = 0


def _job_of_destination(request: ConvertRequest, old: Manifest) -> Job:
    files = [request.destination / file for file in old.files] if old.options.get("link") else []
    return request.job(filter(Path.exists, files))


def _first_difference(before: Document, now: Document) -> str | None:
    """Name an option that had another value before, with that value."""
    for key in now:
        if before.get(key) != now[key]:
            option = "gpu" if key == "cards" else key.replace("_", "-")
            value = before.get(key)
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            return f"another --{option} ({str(shown or 'none')[:60]})"
    return None


def _other_deployment(job: Job, old: Manifest) -> str | None:
    if (engine := engine_named_in(old.deployment)) != engine_named_in(job.deployment):
        return f"another engine ({ENGINE_TITLES.get(engine or '', 'none')})"
    # Whether a setting that the manifest lacks matters shows when DST is judged under it.
    recorded = {name: value for name, value in job.deployment.items() if name in old.deployment}
    return _first_difference(old.deployment, recorded)


def _if_it_serves(request: ConvertRequest, old: Manifest) -> ConvertReport | None:
    """Report DST as current, unless the engine's flags or this ckptfix's rules find an error in it."""
    deployment = request.deployment
    if engine_named_in(old.result.deployment) is None:  # It was judged for its files alone.
        deployment = deployment.without_engine()
    model = load(Folder(request.destination), headers_only=True).model
    fleet = Fleet.judge(model, deployment, request.options.ignore).corrected()
    if failures(fleet.verdict.findings, request.options.ignore):
        return None
    return request.with_verdict(recorded_report(request, old), fleet)


def _has_same_config(files: list[PlannedFile], destination: Path) -> bool:
    """By what it says, since releases have written its keys in other orders."""
    (planned,) = (file.parts[0].read().tobytes() for file in files if file.name == CONFIG)
    try:
        return read_document(Folder(destination), CONFIG) == parse_document(planned, CONFIG)
    except Refusal:
        return False


def _has_same_bytes(job: Job, destination: Path, plan: ConversionPlan, old: Manifest, context: Context) -> bool:
    """Whether the plan gives what an intact DST holds, as a source that was only copied again does."""
    files = [file for file in plan.files if file.name not in _DESCRIBING]
    sizes = {name: record.size for name, record in old.files.items() if name not in _DESCRIBING}
    if {file.name: file.size for file in files} != sizes:
        return False
    if job.is_recorded_in(old):  # From the same source, the same steps give the same weights.
        conversion = plan.candidate.conversion
        steps = [step.description for step in conversion.steps]
        return conversion.target == old.result.target and steps == [step.description for step in old.steps]
    if not plan.is_readable:  # A dry run on the Hub goes by the commit.
        return job.has_source_of(old)
    if not _has_same_config(plan.files, destination):
        return False

    def is_same(file: PlannedFile) -> bool:
        return hash_planned(file, context.team, context.progress.advance) == old.files[file.name].xxh3_128

    own = sorted(share_of_rank(files, context.team), key=lambda file: file.size)  # The first to differ ends it.
    context.progress.start("Checking DST against the source", sum(file.size for file in own))
    return all(context.team.gather(lambda: all(map(is_same, own))))


def _other_source(job: Job, old: Manifest) -> str | None:
    return None if job.has_source_of(old) else "another source, or one that has since changed"


def _why_other_bytes(job: Job, old: Manifest) -> str:
    if difference := _other_source(job, old) or _other_deployment(job, old):
        return difference
    if not job.has_inputs_of(old):
        return f"another --reference ({str(old.options.get('reference'))[:60]}), or one that has since changed"
    return "other flags for the engine" if job.is_recorded_in(old) else "another revision of ckptfix's recipe"


def examine(request: ConvertRequest, old: Manifest, context: Context) -> Examined:
    """Judge DST, reading as little as will tell. Nothing is written, so a dry run does the very same."""
    team = context.team
    # Whether DST's files are links or copies has no bearing on whether it is current.
    request = replace(request, options=replace(request.options, link=bool(old.options.get("link"))))
    job = team.on_rank_zero(partial(_job_of_destination, request, old))
    options = {name: value for name, value in job.options.items() if name not in _COMPARISON_OPTIONS}
    if reason := _first_difference(old.options, options):
        return Examined(old, reason=_other_source(job, old) or reason)

    alone = Context(team.alone(), context.progress)
    condition = team.on_rank_zero(partial(condition_of, request.destination, old, alone))
    if condition.damage:
        return Examined(old, reason=condition.damage)

    report = None
    is_known = job.is_recorded_in(old) or (condition.was_sealed and job.has_inputs_of(old))
    if is_known and not _other_deployment(job, old):
        try:
            report = team.on_rank_zero(partial(_if_it_serves, request, old))
        except Refusal as refusal:
            return Examined(old, reason=f"files that cannot be read ({refusal.findings[0].code})")
    if report is None:
        plan = plan_conversion(request, old, context)
        if not _has_same_bytes(job, request.destination, plan, old, context):
            return Examined(old, reason=_why_other_bytes(job, old), plan=plan)
        report = replace(recorded_report(request, old), findings=tuple(plan.findings))
        report = request.with_verdict(report, plan.candidate.fleet)
    return Examined(old, report.extended(condition.edits), seal=condition.seal)


def _comparison(request: ConvertRequest, old: Manifest, context: Context) -> StoredComparison | None:
    """Return the recorded comparison if it was with this reference as it is now. Raises Refusal if a new one fails."""
    if request.reference is None:
        return None
    job = context.team.on_rank_zero(partial(_job_of_destination, request, old))
    last = old.result.comparison
    if last and last.reference.stamp == job.source.reference_stamp and last.min_cosine == request.options.min_cosine:
        return last
    model = None
    if with_weights(request.reference):
        reference = request.fetched(request.reference)
        model = load_reference(reference, headers_only=not isinstance(reference, Folder))
    return comparison_of(job, compare_output(request.destination, model, request.options, context))


def _keep(destination: Path, examined: Examined, compared: StoredComparison | None) -> None:
    """Save the next rerun what this one had to read. A DST that is read-only, or in use, is left as it is."""
    old = examined.manifest
    sweep(destination)
    if compared and compared != old.result.comparison:
        with suppress(OSError, Refusal), locked_staging(destination) as staging:
            if earlier_conversion(destination) == old:
                staging.replace_manifest(recording(old, compared).encode())
    put_seal(destination, examined.seal)


def confirm(request: ConvertRequest, examined: Examined, context: Context) -> ConvertReport:
    """Report a current DST, once it has passed any reference and any forward pass. Raises Refusal if it does not."""
    assert examined.current is not None
    compared = _comparison(request, examined.manifest, context)
    if not request.options.dry_run:
        context.team.on_rank_zero(partial(_keep, request.destination, examined, compared))
    return run_tokens(request, with_comparison(examined.current, compared), request.destination, context)
