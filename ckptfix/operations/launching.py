"""How a checkpoint is served: the tokenizer that the engine will use, and its command for each GPU."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding
from ckptfix.mappers.reading import Reading
from ckptfix.models.model import PLUGIN_DIALECTS
from ckptfix.reports import DeploymentReport
from ckptfix.storage.checkpoint import CONFIG
from ckptfix.storage.sources import Folder, Place, Source
from ckptfix.validators.side_files import TEMPLATES, TOKENIZER_FILES, TOKENIZERS
from ckptfix.validators.tokenizer import check_tokenizer

AnyDeploymentReport = TypeVar("AnyDeploymentReport", bound=DeploymentReport)


def flagged_tokenizer(deployment: Deployment) -> Folder | None:
    """Return the tokenizer that the engine's flags name, if that is a folder here."""
    named = flags.value_of(deployment.engine_flags, engine_for(deployment).command_line.tokenizer_flag)
    return Folder(Path(named)) if named and os.path.isdir(named) else None  # noqa: PTH112 - it never raises.


def _brings_tokenizer(deployment: Deployment) -> bool:
    return engine_for(deployment).command_line.brings_tokenizer(deployment.engine_flags)


def check_served_tokenizer(reading: Reading, own: Source, deployment: Deployment, quick: bool) -> list[Finding]:
    """Check the tokenizer that the flags name, or else the checkpoint's `own`."""
    source = flagged_tokenizer(deployment) if _brings_tokenizer(deployment) else own
    if source is None:
        return []
    findings = check_tokenizer(reading, source, quick or source.path(CONFIG) is None)
    brings_template = flags.has(deployment.engine_flags, "--chat-template")
    return [item for item in findings if not (brings_template and item.code == "chat-template-invalid")]


def _unread_tokenizer(deployment: Deployment) -> Iterator[str]:
    flag = engine_for(deployment).command_line.tokenizer_flag
    if flags.has(deployment.engine_flags, flag) and flagged_tokenizer(deployment) is None:
        yield f"the tokenizer that {flag} names: it is not a folder on this machine"
    if flags.has(deployment.engine_flags, "--chat-template"):
        yield "the template that --chat-template names"


def _less_supplied_files(findings: tuple[Finding, ...], deployment: Deployment) -> Iterator[Finding]:
    """A side file is not missed where the engine's flags bring their own."""
    supplied: tuple[str, ...] = ()
    if _brings_tokenizer(deployment):
        supplied = TOKENIZER_FILES
    elif flags.has(deployment.engine_flags, "--chat-template"):
        supplied = TEMPLATES
    for item in findings:
        if item.code != "side-file-missing":
            yield item
        elif missing := tuple(name for name in item.where if name not in supplied):
            yield replace(item, where=missing)


def with_launches(report: AnyDeploymentReport, fleet: Fleet, place: Place) -> AnyDeploymentReport:
    """Return the report with the commands that serve the checkpoint at this place. Its findings must be in it."""
    findings = tuple(_less_supplied_files(report.findings, fleet.asked))
    lacks_tokenizer = any(item.code == "side-file-missing" and TOKENIZERS[0] in item.where for item in findings)
    needs_plugin = fleet.model.dialect in PLUGIN_DIALECTS
    report = replace(report, findings=findings, needs_tokenizer=lacks_tokenizer, needs_plugin=needs_plugin)
    if fleet.asked.has_engine != report.deployment.has_engine:  # The output is for other engines.
        return replace(report, deployment=fleet.asked)
    launches = fleet.launches(place)
    report = report.extended(not_checked=_unread_tokenizer(fleet.asked))
    report = replace(report, deployment=fleet.deployment, fleet=launches, memory=launches[0].memory)
    if not fleet.verdict.is_supported:
        return report
    return replace(
        report,
        serve=launches[0].serve,
        serve_env=launches[0].serve_env,
        suggested_flags=fleet.engine.suggested_flags(fleet.model, fleet.asked.engine_flags),
    )
