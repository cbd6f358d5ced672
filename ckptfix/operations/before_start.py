"""The checks of `serve` that run tokens: the forward pass, and getting the probe ready."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckptfix.codes import Severity
from ckptfix.context import Context
from ckptfix.engines import flags
from ckptfix.engines.deployment import Deployment
from ckptfix.engines.fleet import Fleet
from ckptfix.engines.registry import engine_for
from ckptfix.findings import Finding, errors, finding, usage_error
from ckptfix.models.model import Model
from ckptfix.operations.cache import digest
from ckptfix.operations.forward import (
    COULD_NOT_RUN,
    NO_FORWARD,
    ForwardOptions,
    not_run,
    settled,
    why_tokens_cannot_run,
)
from ckptfix.operations.gate import Gate
from ckptfix.operations.loading import load, with_weights
from ckptfix.operations.options import invocation_of
from ckptfix.operations.preparing import ServeRequest
from ckptfix.operations.served_tokenizer import flagged_tokenizer
from ckptfix.operations.token_checks import TokenJob, TokenResults, token_results
from ckptfix.probe.expected import Expected
from ckptfix.reports import ServeReport
from ckptfix.storage.manifest import read_manifest
from ckptfix.storage.sources import Folder, Source
from ckptfix.targets.options import Options

_NO_PROBE = "whether the running server gives the checkpoint's numbers"


@dataclass(frozen=True, kw_only=True)
class TokenOptions:
    """The options of `serve` for the forward pass and the probe."""

    forward: ForwardOptions | None
    probes: bool
    must_decide: bool
    """From --probe: a probe that cannot tell stops the server."""
    expected: Expected | None
    """From --expected."""
    device: str | None
    prompts: list[Any] | None
    wait: float

    @property
    def is_probe_asked(self) -> bool:
        return self.must_decide or self.expected is not None

    def require_probe_possible(self, obstacle: str | None) -> None:
        """Raise UsageError if the probe was asked for and something rules it out."""
        if obstacle and self.is_probe_asked:
            raise usage_error("--probe", f"--probe cannot run: {obstacle}.", "Change that, or pass --no-probe.")

    def without_probe(self, report: ServeReport, reason: str) -> ServeReport:
        """Say that the probe cannot run. Raises UsageError if it was asked for."""
        self.require_probe_possible(reason)
        item = finding("check-not-run", "--probe", f"The probe will not run: {reason}.")
        return report.extended([item], [_NO_PROBE])


def _plain(source: Source | None) -> Folder | None:
    """Return the checkpoint on this machine, in a form that another process can be given."""
    folder = source.download() if source else None
    return folder and Folder(folder.root, folder.place, folder.commit)


def _results(job: TokenJob, request: ServeRequest, context: Context) -> TokenResults:
    if not (job.forward or job.wants_expected):
        return TokenResults()
    contents = {"source": request.source.stamp(), "served": request.source.stamp()}
    if job.source and (manifest := read_manifest(job.served)):
        contents["served"] = digest(files={name: record.xxh3_128 for name, record in manifest.files.items()})
    if job.reference and request.reference:
        contents["reference"] = request.reference.stamp()
    if job.tokenizer:
        contents["tokenizer"] = job.tokenizer.stamp()
    return token_results(job, contents, request.cache, context)


def _failures(results: TokenResults, options: TokenOptions) -> list[Finding]:
    """A check that could not run is an error only if it was asked for."""
    is_asked = options.is_probe_asked and not (results.expected or options.expected)
    is_asked = is_asked or bool(options.forward and options.forward.is_asked and not results.forward)
    severity: Severity = "error" if is_asked else "warning"
    return [replace(item, severity=severity) if item.code in COULD_NOT_RUN else item for item in results.failure]


def _doubt(model: Model, started: Deployment) -> str | None:
    is_dense = all(matrix.is_dense for matrix in model.matrices.values())
    if is_dense and flags.choice(started.engine_flags, "--quantization"):
        return "--quantization has the engine quantize the weights as it loads them"
    return engine_for(started).endpoint(started).doubt


def check_tokens(
    report: ServeReport, request: ServeRequest, options: TokenOptions, started: Deployment, context: Context
) -> tuple[ServeReport, Gate | None]:
    """Run the forward pass on what the engine will load, and return the probe, if there is to be one."""
    endpoint = engine_for(started).endpoint(started)
    if not options.forward:
        report = report.extended(not_checked=[NO_FORWARD])
    if not options.probes:
        report = report.extended(not_checked=[f"{_NO_PROBE}: --no-probe leaves that out"])
    elif endpoint.obstacle:
        report, options = options.without_probe(report, endpoint.obstacle), replace(options, probes=False)
    if request.dry_run or not (options.forward or options.probes):
        return report, None

    is_converted = report.target is not None
    source = _plain(request.source)
    served = Folder(Path(report.checkpoint or "")) if is_converted else source
    assert served is not None
    model = load(served, headers_only=True).model
    if reason := why_tokens_cannot_run(model):
        if options.forward:
            skipped = not_run(options.forward, reason, "warning")
            report, options = report.extended(skipped.findings, skipped.not_checked), replace(options, forward=None)
        if options.probes and not options.expected:
            report, options = options.without_probe(report, reason), replace(options, probes=False)
    is_compared = options.forward and options.forward.takes_reference(request.options.min_cosine)
    job = TokenJob(
        served=served,
        source=source if is_converted else None,
        reference=_plain(with_weights(request.reference)) if is_compared else None,
        tokenizer=flagged_tokenizer(started),
        options=request.options,
        verdict=Fleet.judge(model, started).verdict,
        forward=options.forward,
        wants_expected=options.probes and not options.expected,
        device=options.device,
        prompts=options.prompts,
    )
    results = _results(job, request, context)
    if results.forward:
        report = replace(report, findings=settled(report.findings, results.forward), forward=results.forward.summary)
        report = report.extended(results.forward.findings, results.forward.not_checked)
    elif options.forward:
        report = report.extended(not_checked=["the forward pass: it could not be run"])
    report = report.extended(_failures(results, options)).ignoring(request.options.ignore or ())

    expected = options.expected or results.expected
    if errors(report.findings) or not options.probes:
        return report, None
    if expected is None:
        return options.without_probe(report, "what the server should answer could not be computed"), None
    longest, allowed = max(map(len, expected.prompts)), report.memory and report.memory.context_length
    if allowed and allowed <= longest:
        reason = f"it sends prompts of {longest} tokens, and the server will take only {allowed}"
        return options.without_probe(report, reason), None
    return report, Gate(
        expected=expected,
        endpoint=endpoint,
        deployment=started,
        invocation=invocation_of(served, None, Options(), started),
        doubt=_doubt(model, started),
        is_asked=options.must_decide,
        ignored=request.options.ignore or [],
        wait=options.wait,
    )
