"""Between a conversion's plan, its report and its manifest."""

from dataclasses import is_dataclass, replace
from typing import Any

from ckptfix import __version__
from ckptfix.engines.deployment import ENGINE_TITLES, engine_named_in
from ckptfix.engines.fleet import GpuVerdict
from ckptfix.engines.gpus import card_named
from ckptfix.findings import fold
from ckptfix.manifest import FileRecord, Manifest, Stamp, StoredComparison, StoredResult
from ckptfix.operations.planning import ConversionPlan
from ckptfix.operations.request import ConvertRequest, Job
from ckptfix.reports import ConvertReport, OutputFile, worst_fidelity
from ckptfix.storage.documents import Document
from ckptfix.targets import RECIPE_REVISION
from ckptfix.validators.hashes import layout_of
from ckptfix.validators.reference import ReferenceCheck, summarize


def planned_report(request: ConvertRequest, plan: ConversionPlan, added_error: float | None = None) -> ConvertReport:
    """Report a plan, but for the engine's part and any comparison."""
    conversion = plan.candidate.conversion
    steps = conversion.steps
    if added_error == 0:  # A requantization that changed no value, as of weights that were MXFP4 once, was exact.
        steps = [replace(step, fidelity="exact") if step.name == "requantize" else step for step in steps]
    return replace(
        request.empty_report(),
        ok=True,
        findings=fold(plan.findings),
        not_checked=tuple(plan.not_checked),
        target=conversion.target,
        fidelity=worst_fidelity(steps),
        added_error=added_error,
        changed=plan.changed,
        steps=tuple(steps),
        files=tuple(OutputFile(file.name, file.size) for file in plan.files),
        output_bytes=sum(file.size for file in plan.files),
        recalibration=plan.recalibration,
        restoration=plan.restoration,
    )


def recorded_report(request: ConvertRequest, manifest: Manifest) -> ConvertReport:
    """Report a DST that is current, but for the engine's part and any comparison."""
    result = manifest.result
    return replace(
        request.empty_report(),
        ok=True,
        current=True,
        findings=result.findings,
        target=result.target,
        fidelity=result.fidelity,
        added_error=result.added_error,
        changed=result.changed,
        recalibration=result.recalibration,
        restoration=result.restoration,
        steps=manifest.steps,
        files=tuple(OutputFile(name, record.size) for name, record in manifest.files.items()),
        output_bytes=sum(record.size for record in manifest.files.values()),
    )


def manifest_of(job: Job, plan: ConversionPlan, planned: ConvertReport, files: dict[str, FileRecord]) -> Manifest:
    """Build the manifest of a conversion whose files are written."""
    candidate = plan.candidate
    fleet = candidate.fleet
    result = StoredResult(
        target=candidate.conversion.target,
        fidelity=worst_fidelity(planned.steps),
        added_error=planned.added_error,
        changed=plan.changed,
        findings=planned.findings,
        guessed_repairs=fold(plan.guessed_repairs),
        layout=layout_of(candidate.checkpoint.config),
        settings=candidate.stored.architecture.settings,
        guessed=tuple(fleet.asked.guessed()),
        deployment=fleet.asked.settings(),
        worked_around={
            card.deployment.card.name: [item.rule or "" for item in card.verdict.corrections] for card in fleet.cards
        },
        recalibration=_rounded(plan.recalibration),
        restoration=_rounded(plan.restoration),
    )
    return Manifest(
        ckptfix_version=__version__,
        recipe_revision=RECIPE_REVISION,
        source=job.source,
        options=job.options,
        deployment=job.deployment,
        original_sizes=plan.baseline.architecture.sizes_by_key,
        steps=planned.steps,
        result=result,
        files=files,
    )


def _rounded(value: Any) -> Any:
    """The last digits of a sum depend on the CPU, and the manifest should not."""
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{name: _rounded(item) for name, item in vars(value).items()})
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    return round(value, 5) if isinstance(value, float) else value


def comparison_of(job: Job, result: ReferenceCheck) -> StoredComparison:
    """Return what comparing the output with the job's reference found."""
    return StoredComparison(
        reference=Stamp(job.options["reference"], job.source.reference_stamp or ""),
        min_cosine=job.options["min_cosine"],
        findings=fold(result.findings),
        not_checked=tuple(result.not_checked),
        summary=summarize(result.differences),
    )


def with_comparison(report: ConvertReport, compared: StoredComparison | None) -> ConvertReport:
    """Return the report with the comparison in it, if there was one."""
    if compared is None:
        return report
    return replace(report.extended(compared.findings, compared.not_checked), comparison=compared.summary)


def recording(manifest: Manifest, compared: StoredComparison) -> Manifest:
    """Return the manifest with this as its last comparison."""
    if compared.summary:
        compared = replace(compared, summary=_rounded(replace(compared.summary, details=())))
    return replace(manifest, result=replace(manifest.result, comparison=compared))


def converted_for(manifest: Manifest | None) -> Document:
    """Return the recorded settings. What `convert` only guessed is left open, so that the real one is judged."""
    if manifest is None:
        return {}
    settings = dict(manifest.result.deployment)
    settings["gpu"] = settings.pop("cards")
    left_open = {name for name in manifest.result.guessed if settings.get(name) is not None}
    if engine_named_in(settings) in left_open:
        left_open.update(ENGINE_TITLES)
    return {name: value for name, value in settings.items() if name not in left_open}


def was_worked_around(manifest: Manifest | None, card: GpuVerdict) -> bool:
    """Whether the command that `convert` printed for such a GPU had all the workarounds that it needs now."""
    recorded = manifest.result.worked_around if manifest else {}
    avoided = set()
    for name, rules in recorded.items():
        if (other := card_named(name, any_name=True)) and other.gpu == card.deployment.gpu:
            avoided.update(rules)
    return not card.deployment.has_users_command and all(item.rule in avoided for item in card.verdict.corrections)
