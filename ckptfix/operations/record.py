"""Store a conversion's report and deployment in its manifest, and give them back to a later run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix import __version__
from ckptfix.engines.fleet import CardVerdict
from ckptfix.engines.gpus import card_named
from ckptfix.findings import Finding, Refusal, finding
from ckptfix.operations.destination import Job
from ckptfix.operations.planning import ConversionPlan
from ckptfix.remedies import Command, Remedy
from ckptfix.reports import ConvertReport, OutputFile, Step, plain
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import Document, section, texts
from ckptfix.storage.manifest import FileRecord, Manifest
from ckptfix.targets import RECIPE_REVISION
from ckptfix.validators.hashes import layout_of

_COPIED_FIELDS = ("target", "fidelity", "added_error", "changed")


def _stored_finding(item: Finding) -> Document:
    """Replicas mount DST at different paths, so a remedy is stored before any path is put into it."""
    stored = {name: value for name, value in plain(item).items() if name != "command"}
    return {**stored, "remedy": plain(item.remedy)} if item.remedy and item.remedy.command else stored


def _restored_finding(stored: Document) -> Finding:
    fields = {**stored, "where": tuple(stored["where"])}
    if not (remedy := fields.pop("remedy", None)):
        return Finding(**fields, remedy=Remedy(fields["fix"]))
    command = Command(**remedy["command"])
    command = replace(command, options=tuple(map(str, command.options)), without=tuple(command.without))
    return Finding(**fields, remedy=Remedy(remedy["prose"], command, tuple(remedy["choices"])))


def manifest_of(job: Job, plan: ConversionPlan, report: ConvertReport, files: dict[str, FileRecord]) -> Manifest:
    """Build the manifest of a conversion whose files are written. Its report has none of the engine's findings yet."""
    result = {name: plain(getattr(report, name)) for name in _COPIED_FIELDS}
    result["findings"] = list(map(_stored_finding, report.findings))
    fleet = plan.candidate.fleet
    result["layout"] = layout_of(plan.candidate.checkpoint.config)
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


def recorded_report(blank: ConvertReport, manifest: Manifest, destination: Path) -> ConvertReport:
    """Fill in a report, but for the engine's part, from the manifest of a DST that is current."""
    result: Any = manifest.result
    try:
        return replace(
            blank,
            ok=True,
            current=True,
            findings=tuple(map(_restored_finding, result["findings"])),
            steps=tuple(Step(**step) for step in manifest.steps),
            files=tuple(OutputFile(name, record.size) for name, record in manifest.files.items()),
            output_bytes=sum(record.size for record in manifest.files.values()),
            **{name: result[name] for name in _COPIED_FIELDS},
        )
    except (KeyError, TypeError) as error:
        raise Refusal(finding("manifest-invalid", str(destination / MANIFEST))) from error


def converted_for(manifest: Manifest | None) -> Document:
    """Return the recorded settings. What `convert` only guessed is left open, so that the real one is judged."""
    result = manifest.result if manifest else {}
    settings, guessed = dict(section(result, "deployment")), texts(result.get("guessed"))
    if "cards" in settings:
        settings["gpu"] = settings.pop("cards")
    return {name: value for name, value in settings.items() if name not in guessed or value is None}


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
