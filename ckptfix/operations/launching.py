"""Put into a report how its checkpoint is served: the command for each card, and what else that takes."""

from dataclasses import replace
from typing import TypeVar

from ckptfix.engines.fleet import Fleet
from ckptfix.findings import Finding
from ckptfix.operations.served_tokenizer import unjudged_tokenizer
from ckptfix.reports import DeploymentReport
from ckptfix.storage.sources import Place
from ckptfix.validators.side_files import TEMPLATES, TOKENIZER_FILES, TOKENIZERS

AnyDeploymentReport = TypeVar("AnyDeploymentReport", bound=DeploymentReport)


def _less_supplied_files(findings: tuple[Finding, ...], fleet: Fleet) -> tuple[Finding, ...]:
    """A side file is not missed where the engine's flags bring their own."""
    supplied: tuple[str, ...] = TEMPLATES if fleet.engine.brings_chat_template(fleet.asked) else ()
    if fleet.engine.brings_tokenizer(fleet.asked):
        supplied = TOKENIZER_FILES
    kept = []
    for item in findings:
        if item.code != "side-file-missing":
            kept.append(item)
        elif missing := tuple(name for name in item.where if name not in supplied):
            kept.append(replace(item, where=missing))
    return tuple(kept)


def with_launches(report: AnyDeploymentReport, fleet: Fleet, place: Place) -> AnyDeploymentReport:
    """Return the report with the commands that serve the checkpoint at this place. Its findings must be in it."""
    findings = _less_supplied_files(report.findings, fleet)
    lacks_tokenizer = any(item.code == "side-file-missing" and TOKENIZERS[0] in item.where for item in findings)
    report = replace(report, findings=findings, needs_tokenizer=lacks_tokenizer)
    if fleet.asked.has_engine != report.deployment.has_engine:  # The output is for other engines.
        return replace(report, deployment=fleet.asked)
    launches = fleet.launches(place)
    report = report.extended(not_checked=unjudged_tokenizer(fleet.asked))
    report = replace(report, deployment=fleet.deployment, fleet=launches, memory=launches[0].memory)
    if not fleet.verdict.is_supported:
        return report
    return replace(
        report,
        serve=launches[0].serve,
        serve_env=launches[0].serve_env,
        suggested_flags=fleet.engine.suggested_flags(fleet.model, fleet.asked),
    )
