"""Settle what the engine will load: the source as it is, or a conversion of it in the cache."""

from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ckptfix import __version__
from ckptfix.context import Context
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Finding, Refusal, finding, usage_error
from ckptfix.live.expected import Expected
from ckptfix.manifest import read_manifest
from ckptfix.operations.cache import Cache, digest
from ckptfix.operations.convert import convert_or_refuse
from ckptfix.operations.fixes import convert_command
from ckptfix.operations.launching import flagged_tokenizer
from ckptfix.operations.request import ConvertRequest
from ckptfix.operations.verify import VerifyRequest, check_without_tokens, concluded
from ckptfix.options import ServeOptions
from ckptfix.reports import Comparison, ConvertReport, DeploymentReport, ServeReport, VerifyReport
from ckptfix.storage.sources import Folder, Source

_CONVERTING = ("to", "gate_up", "pad_hidden", "pad_intermediate", "weight_only", "undo", "recalibrate", "restore")
# With these the engine starts, and its answers may be wrong.
_WORTH_CONVERTING = ("side-file-missing", "stop-token-missing", "head-not-tied", "kv-cache-unsupported", "act-order")
_NOT_THIS_ENTRY = ("destination-stale", "destination-occupied", "manifest-invalid")
# Each replica may have its own, and none chooses a kernel.
_OF_THE_SERVER = ("--host", "--port", "--uds", "--api-key", "--served-model-name", "--model", "--model-path")


@dataclass(frozen=True, kw_only=True)
class ServeRequest:
    """The arguments of `serve`, located and read."""

    source: Source
    reference: Source | None
    options: ServeOptions
    deployment: Deployment
    cache: Cache
    prompts: list[Any] | None = None
    expected: Expected | None = None
    program: str
    """The engine's. Empty in a dry run."""
    env: dict[str, str]
    """What the engine needs set in this working folder."""


def flags_of_any_replica(deployment: Deployment) -> list[object]:
    """Return the engine's flags, less those that have no bearing on a check's result."""
    given = deployment.engine_flags
    return [(flag.name, flag.words or flag.value) for flag in given if flag.name not in _OF_THE_SERVER]


@dataclass(frozen=True)
class _ValuesRead:
    """What is found in the source once its weights are read, and not only its headers."""

    findings: tuple[Finding, ...]
    not_checked: tuple[str, ...]
    comparison: Comparison | None


def _verdict(request: ServeRequest, quick: bool, context: Context) -> VerifyReport | None:
    """Return the verdict on the source under corrected flags, or None where it cannot be read."""
    checks = VerifyRequest(
        source=request.source,
        reference=request.reference,
        deployment=request.deployment,
        options=request.options,
        quick=quick,
        takes_corrections=True,
    )
    report, checked = check_without_tokens(checks, context)
    if checked is None:
        return None
    profile = checked.fleet.engine.profile_of(checked.reading.model)
    needs_code = profile and profile.needs_remote_code(checked.reading.model.architecture)
    if needs_code and not flags.has(request.deployment.engine_flags, "--trust-remote-code"):
        raise Refusal(finding("remote-code-needed", "auto_map"))
    return concluded(report, request.options.ignore)


def _needs_no_conversion(report: VerifyReport) -> bool:
    warned = [item for item in report.findings if item.severity == "warning" and convert_command(item)]
    return report.ok and not any(item.code in _WORTH_CONVERTING for item in warned)


def _with_values_read(by_headers: VerifyReport, request: ServeRequest, context: Context) -> VerifyReport | None:
    """Return the full verdict. A restart reads no weights for it, unless their values change the engine's command."""
    options, deployment = request.options, request.deployment
    inputs = (request.source, request.reference, flagged_tokenizer(deployment))
    name = digest(
        inputs=[(source.name, source.stamp()) if source else None for source in inputs],
        options=[options.source_gate_up, options.min_cosine, options.ignore],
        deployment=[deployment.settings(), flags_of_any_replica(deployment), dict(deployment.engine_env)],
        by_headers=[(item.code, item.message) for item in by_headers.findings],
        ckptfix=__version__,
    )
    if kept := request.cache.recall_result(f"{name}.values", _ValuesRead):
        return concluded(replace(by_headers, **vars(kept)), options.ignore)
    report = _verdict(request, False, context)
    if report is not None and (report.fleet == by_headers.fleet or not _needs_no_conversion(report)):
        request.cache.keep_result(f"{name}.values", _ValuesRead(report.findings, report.not_checked, report.comparison))
    return report


def _as_it_is(request: ServeRequest, context: Context) -> VerifyReport | None:
    """Return the verdict on the source if it serves. Its headers mostly say that it will not."""
    report = _verdict(request, True, context)
    if report is None or not _needs_no_conversion(report) or request.options.given(*_CONVERTING):
        return None
    if not request.options.dry_run:
        report = _with_values_read(report, request, context)
    return report if report is not None and _needs_no_conversion(report) else None


def _converted(request: ServeRequest, held: ExitStack, context: Context) -> ConvertReport:
    """Find a conversion that is current, or make one under a new name. None is ever replaced, nor linked."""
    options = replace(request.options, link=False)
    folders = request.cache.conversions(request.source, request.reference, options, request.deployment)
    while True:
        folder = next(folders)
        conversion = ConvertRequest(
            source=request.source,
            reference=request.reference,
            dst=str(folder),
            options=options,
            deployment=request.deployment,
            prompts=request.prompts,
            tries_inversions=False,
            default_device="cpu",  # This process lives on, and would keep what torch takes of the engine's GPU.
        )
        with ExitStack() as trying:
            trying.enter_context(request.cache.holding(folder))
            report = convert_or_refuse(conversion, context)
            if folder.exists() and any(item.code in _NOT_THIS_ENTRY for item in report.findings):
                continue
            held.enter_context(trying.pop_all())
        if request.options.link:
            report = report.extended([finding("files-copied", "--link", severity="info")])
        return report


def choose_checkpoint(request: ServeRequest, held: ExitStack, context: Context) -> ServeReport:
    """Return the verdict on what the engine will load. A conversion stays in the cache for as long as `held` lasts."""
    report = ServeReport(
        ok=False, deployment=request.deployment, source=request.source.name, dry_run=request.options.dry_run
    )
    try:
        verdict = _as_it_is(request, context) or _converted(request, held, context)
    except Refusal as refusal:
        return report.extended(refusal.findings)
    shared = {item.name: getattr(verdict, item.name) for item in fields(DeploymentReport)}
    report = replace(report, **shared, comparison=verdict.comparison)
    if not report.ok:
        return report
    if not report.fleet:
        raise usage_error("--to", "The engine does not load that layout of this model.", "Leave out --to.")
    if isinstance(verdict, ConvertReport):
        return replace(report, checkpoint=verdict.destination, target=verdict.target, converted=not verdict.current)
    return replace(report, checkpoint=request.source.name)


def on_this_machine(source: Source) -> Folder:
    """Return a checkpoint in a form that another process can be given."""
    folder = source.download()
    return Folder(folder.root, folder.place, folder.commit)


def served_folder(report: ServeReport, request: ServeRequest) -> Folder:
    """Return what the engine will load."""
    return Folder(Path(report.checkpoint or "")) if report.target else on_this_machine(request.source)


def served_stamp(report: ServeReport, request: ServeRequest) -> str:
    """Name what the engine will load by its content."""
    if report.target and (manifest := read_manifest(served_folder(report, request))):
        return digest(files={name: record.xxh3_128 for name, record in manifest.files.items()})
    return request.source.stamp()
