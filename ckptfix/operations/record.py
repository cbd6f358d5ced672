"""Store a conversion's report and deployment in its manifest, and give them back to a later run."""

import math
from dataclasses import dataclass, replace
from typing import Any

from ckptfix import __version__
from ckptfix.engines.deployment import ENGINE_TITLES, engine_named_in
from ckptfix.engines.fleet import CardVerdict
from ckptfix.engines.gpus import card_named
from ckptfix.findings import Finding, fold
from ckptfix.operations.destination import Job
from ckptfix.operations.planning import ConversionPlan
from ckptfix.operations.stored_findings import rebuilt, restored_finding, stored_finding
from ckptfix.reports import Comparison, ConvertReport, LayerComparison, MatrixComparison, OutputFile, Step, plain
from ckptfix.reports.comparison import summarize
from ckptfix.storage.documents import Document, section, texts
from ckptfix.storage.manifest import FileRecord, Manifest
from ckptfix.targets import RECIPE_REVISION
from ckptfix.validators.hashes import layout_of
from ckptfix.validators.reference import ReferenceCheck

_COPIED_FIELDS = ("target", "fidelity", "added_error", "changed")
_FIGURES = ("cosine", "norm_ratio", "relative_error", "limit")


def _restored_summary(stored: Document) -> Comparison:
    def restored_layer(layer: Document) -> LayerComparison:
        worst = layer["worst"]
        figures = {name: math.nan for name in _FIGURES if worst[name] is None}
        rows = tuple(map(tuple, worst["worst_rows"]))
        return rebuilt(LayerComparison, layer, worst=rebuilt(MatrixComparison, worst, worst_rows=rows, **figures))

    figures = {name: math.nan for name in ("min_cosine", "max_relative_error") if stored[name] is None}
    return rebuilt(Comparison, stored, layers=tuple(map(restored_layer, stored["layers"])), **figures)


def _rounded(value: Any) -> Any:
    """The last digits of a sum depend on the CPU, and the manifest should not."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return round(value, 5) if isinstance(value, float) else value


@dataclass(frozen=True)
class Compared:
    """A comparison that the output passed, and what it was made with."""

    name: str
    stamp: str
    min_cosine: float | None
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[str, ...] = ()
    summary: Comparison | None = None

    @classmethod
    def asked_by(cls, job: Job) -> "Compared":
        """Return the comparison that a job with a reference asks for, with no result in it."""
        return cls(job.options["reference"], job.source["reference_stamp"], job.options["min_cosine"])

    def having(self, result: ReferenceCheck) -> "Compared":
        summary = summarize(result.differences)
        return replace(self, findings=fold(result.findings), not_checked=tuple(result.not_checked), summary=summary)

    def added_to(self, report: ConvertReport) -> ConvertReport:
        return replace(report.extended(self.findings, self.not_checked), comparison=self.summary)


def with_comparison(manifest: Manifest, compared: Compared) -> Manifest:
    """Return the manifest with this as its last comparison."""
    stored = {
        "reference": {"name": compared.name, "stamp": compared.stamp},
        "min_cosine": compared.min_cosine,
        "findings": list(map(stored_finding, compared.findings)),
        "not_checked": list(compared.not_checked),
        "summary": _rounded(plain(compared.summary)),
    }
    return replace(manifest, result={**manifest.result, "comparison": stored})


def last_comparison(manifest: Manifest) -> Compared | None:
    """Return the comparison that the manifest records, if there has been one."""
    if not (stored := manifest.result.get("comparison")):
        return None
    return Compared(
        stored["reference"]["name"],
        stored["reference"]["stamp"],
        stored["min_cosine"],
        tuple(map(restored_finding, stored["findings"])),
        tuple(stored["not_checked"]),
        stored["summary"] and _restored_summary(stored["summary"]),
    )


def manifest_of(job: Job, plan: ConversionPlan, report: ConvertReport, files: dict[str, FileRecord]) -> Manifest:
    """Build the manifest of a conversion whose files are written, from a report with the plan's findings alone."""
    result = {name: plain(getattr(report, name)) for name in _COPIED_FIELDS}
    result["findings"] = list(map(stored_finding, report.findings))
    result["guessed_repairs"] = list(map(stored_finding, fold(plan.guessed_repairs)))
    fleet = plan.candidate.fleet
    result["layout"] = layout_of(plan.candidate.checkpoint.config)
    result["settings"] = plan.candidate.stored.architecture.settings
    result["guessed"] = fleet.asked.guessed()
    result["deployment"] = fleet.asked.settings()
    result["worked_around"] = {
        card.deployment.card.name: [item.rule for item in card.verdict.corrections] for card in fleet.cards
    }
    return Manifest(
        ckptfix_version=__version__,
        recipe_revision=RECIPE_REVISION,
        source=job.source,
        options=job.options,
        deployment=job.deployment,
        original_sizes=plan.baseline.architecture.sizes_by_key,
        steps=plain(report.steps),
        result=result,
        files=files,
    )


def recorded_report(blank: ConvertReport, manifest: Manifest) -> ConvertReport:
    """Fill in a report, but for the engine's part and any comparison, from the manifest of a DST that is current."""
    return replace(
        blank,
        ok=True,
        current=True,
        findings=tuple(map(restored_finding, manifest.result["findings"])),
        steps=tuple(rebuilt(Step, step) for step in manifest.steps),
        files=tuple(OutputFile(name, record.size) for name, record in manifest.files.items()),
        output_bytes=sum(record.size for record in manifest.files.values()),
        **{name: manifest.result[name] for name in _COPIED_FIELDS},
    )


def converted_for(manifest: Manifest | None) -> Document:
    """Return the recorded settings. What `convert` only guessed is left open, so that the real one is judged."""
    result = manifest.result if manifest else {}
    settings, guessed = dict(section(result, "deployment")), texts(result.get("guessed"))
    if "cards" in settings:
        settings["gpu"] = settings.pop("cards")
    open_settings = {name for name in guessed if settings.get(name) is not None}
    if engine_named_in(settings) in open_settings:
        open_settings.update(ENGINE_TITLES)
    return {name: value for name, value in settings.items() if name not in open_settings}


def was_for_no_engine(manifest: Manifest) -> bool:
    """Whether the output was judged for its files alone."""
    settings = section(manifest.result, "deployment")
    return bool(settings) and engine_named_in(settings) is None


def was_worked_around(manifest: Manifest | None, card: CardVerdict) -> bool:
    """Whether the command that `convert` printed for such a GPU had all the workarounds that it needs now."""
    recorded = section(manifest.result, "worked_around") if manifest else {}
    gpu = card.deployment.gpu
    rules = {
        rule
        for name in recorded
        if (other := card_named(name, True)) and other.gpu == gpu
        for rule in texts(recorded[name])
    }
    return not card.deployment.has_users_command and all(item.rule in rules for item in card.verdict.corrections)
