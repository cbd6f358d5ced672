"""Settle what the engine will load: the source as it is, or a conversion of it in the cache."""

from contextlib import ExitStack
from dataclasses import dataclass, fields, replace

from ckptfix.context import Context
from ckptfix.engines.deployment import Deployment
from ckptfix.findings import Refusal, finding, usage_error
from ckptfix.operations import verify
from ckptfix.operations.cache import Cache
from ckptfix.operations.convert import run_conversion
from ckptfix.operations.forward import NO_FORWARD
from ckptfix.operations.rehearsal import convert_command
from ckptfix.reports import ConvertReport, DeploymentReport, ServeReport, VerifyReport
from ckptfix.storage.sources import Source
from ckptfix.targets.options import Options

_NOT_THIS_ENTRY = ("destination-stale", "destination-occupied", "manifest-invalid")


@dataclass(frozen=True, kw_only=True)
class ServeRequest:
    """The arguments of `serve` that decide what is loaded."""

    source: Source
    reference: Source | None
    options: Options
    deployment: Deployment
    cache: Cache
    dry_run: bool


def _asks_for_conversion(options: Options) -> bool:
    shaping = (options.gate_up, options.pad_hidden, options.pad_intermediate, options.weight_only, options.undo)
    return options.to != "auto" or any(shaping)


def _as_it_is(request: ServeRequest, context: Context) -> VerifyReport | None:
    """Return the verdict on the source if it serves, under corrected flags. Its headers mostly say that it will not."""
    options, report = request.options, None
    for quick in (True,) if request.dry_run else (True, False):
        checks = verify.VerifyRequest(
            source=request.source,
            reference=request.reference,
            gate_up=options.source_gate_up,
            quick=quick,
            min_cosine=options.min_cosine,
            ignore=options.ignore or [],
            takes_corrections=True,
        )
        report, checked = verify.check(checks, request.deployment, context)
        if checked and checked.fleet.engine.runs_unasked_code(checked.reading.model, request.deployment):
            raise Refusal(finding("remote-code-needed", "auto_map"))
        gains_side_files = any(item.code == "side-file-missing" and convert_command(item) for item in report.findings)
        if not report.ok or gains_side_files or _asks_for_conversion(options):
            return None
    return report


def _converted(request: ServeRequest, held: ExitStack, context: Context) -> ConvertReport:
    """Find a conversion that is current, or make one under a new name. None is ever replaced, nor linked."""
    source, reference, deployment = request.source, request.reference, request.deployment
    options = replace(request.options, link=None)
    folders = request.cache.conversions(source, reference, options, deployment)
    while True:
        folder = next(folders)
        with ExitStack() as trying:
            trying.enter_context(request.cache.holding(folder))
            report = run_conversion(
                source,
                reference,
                folder,
                options,
                deployment,
                context,
                force=False,
                dry_run=request.dry_run,
                tries_inversions=False,
            )
            is_foreign = any(item.code in _NOT_THIS_ENTRY for item in report.findings)
            if not (is_foreign and folder.exists()):
                held.enter_context(trying.pop_all())
                return report.extended(
                    [finding("files-copied", "--link", severity="info")] if request.options.link else ()
                )


def prepare(request: ServeRequest, held: ExitStack, context: Context) -> ServeReport:
    """Return the verdict on what the engine will load. A conversion stays in the cache for as long as `held` lasts."""
    refused = ServeReport(ok=False, deployment=request.deployment, source=request.source.name, dry_run=request.dry_run)
    try:
        as_it_is = _as_it_is(request, context)
        verdict = _converted(request, held, context) if as_it_is is None else as_it_is
    except Refusal as refusal:
        return refused.extended(refusal.findings)
    shared = {item.name: getattr(verdict, item.name) for item in fields(DeploymentReport)}
    report = replace(refused, **shared, comparison=verdict.comparison)
    report = replace(report, not_checked=tuple(text for text in report.not_checked if text != NO_FORWARD))
    if not report.ok:
        return report
    if not report.fleet:
        raise usage_error("--to", "The engine does not load that layout of this model.", "Leave out --to.")
    if isinstance(verdict, ConvertReport):
        return replace(report, checkpoint=verdict.destination, target=verdict.target, converted=not verdict.current)
    return replace(report, checkpoint=request.source.name)
