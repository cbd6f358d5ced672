"""Store a conversion's report in its manifest, and give it back when a rerun finds DST current."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptfix import __version__
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, Refusal, finding
from ckptfix.operations.destination import Job
from ckptfix.operations.planning import ConversionPlan
from ckptfix.remedies import Command, Remedy
from ckptfix.reports import ConvertReport, OutputFile, Step, plain
from ckptfix.storage.checkpoint import MANIFEST
from ckptfix.storage.documents import Document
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
    """Build the manifest of a conversion whose files are written."""
    result = {name: plain(getattr(report, name)) for name in _COPIED_FIELDS}
    result["findings"] = list(map(_stored_finding, report.findings))
    result["layout"] = layout_of(plan.candidate.checkpoint.config)
    result["guessed"] = report.deployment.guessed()
    result["deployment"] = report.deployment.settings()
    result["serve_flags"] = plan.serve_flags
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
    """Fill in a report from the manifest of a DST that is current."""
    result: Any = manifest.result
    try:
        deployment, flags = replace(blank.deployment, **result["deployment"]), result["serve_flags"]
        return replace(
            blank,
            ok=True,
            current=True,
            findings=tuple(map(_restored_finding, result["findings"])),
            deployment=deployment,
            serve=[] if flags is None else engine_for(deployment).serve_command(blank.destination, flags),
            steps=tuple(Step(**step) for step in manifest.steps),
            files=tuple(OutputFile(name, record.size) for name, record in manifest.files.items()),
            output_bytes=sum(record.size for record in manifest.files.values()),
            **{name: result[name] for name in _COPIED_FIELDS},
        )
    except (KeyError, TypeError) as error:
        raise Refusal(finding("manifest-invalid", str(destination / MANIFEST))) from error
